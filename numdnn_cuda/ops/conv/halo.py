"""3×3 convolution with narrow groups, and its gradients, reading each pixel about once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from numdnn.backend import CHANNELS_LAST, Candidate, Order, Planner, Proposals, Refusal, Tensor
from numdnn.backend.problems.conv import Conv, ConvBackwardInput, ConvBackwardWeight

from ...arguments import Divisor, Long, check_counts
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div, round_up
from ...skeletons.contraction.definition_geometry import Definition
from ...skeletons.contraction.fragments import BLOCK, RUN
from ...skeletons.epilogue import formula_of
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.vectors import lanes_along
from ...skeletons.window import check_positions
from ...target import WARP
from .halo_geometry import HALO, RUNS, SIZE, SLAB, Filters, Forward, Gradient, Images, Mosaic, Variant
from .roles import FILTERS_LAST, AnyPass, Roles, sum_over_parts, with_plain_epilogue


class _Choice(NamedTuple):
    warps: int  # That fit one multiprocessor, with their filters or their sums in registers.
    columns: tuple[int, ...]  # The strips to offer, best first.


# By the channels in a group. Each block of the weight gradient writes a part, so it prefers few and wide ones.
_FORWARD = {**dict.fromkeys((4, 8, 16), _Choice(16, (32, 16, 64))), 32: _Choice(12, (16, 48))}
_GRADIENT = {**dict.fromkeys((4, 8, 16), _Choice(16, (64, 32))), 32: _Choice(8, (32, 16))}
_MOST_ACROSS = 64  # Cells side by side. This many fill any strip.
_FEWEST_ROWS, _MOST_ROWS = 4, 1024  # In a part. The latter keeps the weight gradient's sums from drifting.
_START_ROWS = 8  # What it costs to start and end a block.
_LEAST_USE = 0.5  # The share of the slabs and of the cells that must be filled, for this to be the first guess.


def propose(problem: AnyPass, gpu: Gpu, rivals: Proposals) -> Proposals:
    """Each width of strip, before or after the `rivals`."""
    x, weight, _, window = Roles.of(problem)
    filters, group = weight.shape[1:3]
    if filters != group or group not in _FORWARD or window.size != (1, SIZE, SIZE):
        return rivals
    if reason := _refuse(problem, gpu):
        return [*rivals, Refusal("halo", reason)]
    choice = (_GRADIENT if isinstance(problem, ConvBackwardWeight) else _FORWARD)[group]
    build = partial(_BUILDERS[problem.op], problem)
    own = [Candidate(f"halo/{columns}", partial(build, columns, choice.warps)) for columns in choice.columns]
    batch, channels, _, height, width = x.shape
    is_full = x.size >= _LEAST_USE * batch * round_up(channels, SLAB) * (height + 1) * (width + 1)
    # Gaps waste most products. That pays only in the input gradient, whose rivals take a launch for each phase.
    leads = is_full and (window.stride[1] == 1 or isinstance(problem, ConvBackwardInput))
    return [*own, *rivals] if leads else [*rivals, *own]


def _refuse(problem: AnyPass, gpu: Gpu) -> str:
    x, _, y, window = Roles.of(problem)
    if not gpu.target.has_mma or x.dtype not in ("float16", "bfloat16"):
        return "needs sm_80 or later, and float16 or bfloat16"
    if max(*window.dilation, x.shape[2], y.shape[2]) > 1 or window.before[0] or x.shape[1] % RUN:
        return f"needs 2 spatial axes, no dilation, and channels in multiples of {RUN}"
    if window.stride[1:] not in ((1, 1), (2, 2)):
        return "needs stride 1 or 2"
    return "" if x.size and y.size else "needs an image that is not empty"


def _cell(size: int, outputs: int, before: int) -> int:
    """The length that holds an image's windows, which may end in the padding before the next image."""
    return min(outputs + HALO, max(outputs, size + before, outputs + HALO - before))


def _mosaic(x: Tensor, source: Images, target: Images, kernel: Kernel, gpu: Gpu) -> tuple[Mosaic, int]:
    """The arrangement that ends soonest, and its blocks for each slab."""
    batch, channels, slabs, columns = x.shape[0], x.shape[1], ceil_div(x.shape[1], SLAB), kernel.threads // RUNS
    cell_height = _cell(source.height, target.height, source.top)
    cell_width = _cell(source.width, target.width, source.left)
    capacity = min(kernel.resident, gpu.target.shared_bytes // kernel.shared_bytes) * gpu.multiprocessors

    def arrange(across: int) -> tuple[int, ...]:
        strips = ceil_div((across - 1) * cell_width + target.width, columns)
        height = (ceil_div(batch, across) - 1) * cell_height + target.height
        rows = min(max(ceil_div(height, max(capacity // (slabs * strips), 1)), _FEWEST_ROWS), _MOST_ROWS)
        count = strips * ceil_div(height, rows)
        time = ceil_div(slabs * count, capacity) * (min(rows, height) + _START_ROWS)
        return time, count, across, strips, rows, height

    _, count, across, strips, rows, height = min(map(arrange, range(1, min(batch, _MOST_ACROSS) + 1)))
    check_counts(batch, height, strips * columns)
    divisors: Any = map(Divisor.of, (cell_height, cell_width, slabs, strips))
    return Mosaic._make((batch, channels, across, *divisors, rows, height, source, target)), count


def _kernel(factory: str, dtype: str, tiling: Forward | Gradient, warps: int, *options: Any) -> Kernel:
    resident = warps * WARP // tiling.threads
    return Kernel(f"conv.halo.{factory}", (dtype, tiling, *options), tiling.threads, resident, tiling.shared_bytes)


def _copies(**tensors: Tensor | None) -> dict[str, Order]:
    return {name: CHANNELS_LAST for name, t in tensors.items() if t is not None and not t.has_vectors(1, RUN)}


def _images(roles: Roles) -> tuple[Images, Images]:
    x, _, y, window = roles
    check_positions(x, window)
    return Images.of(x, window.before[1], window.before[2]), Images.of(y, spread=window.stride[1])


def _definition(roles: Roles, source: Images) -> Definition:
    """In the mosaic's terms: stride 1, with the gaps counted as pixels."""
    plain = Definition.of(*roles)
    sides = (source.height, source.top, source.row), (source.width, source.left, source.column)
    axes = (
        axis._replace(inputs=inputs, stride=1, before=before, input_step=Long(step), gaps=source.gaps)
        for axis, (inputs, before, step) in zip(plain.axes[1:], sides, strict=True)
    )
    return plain._replace(axes=(plain.axes[0], *axes))


def _slide(
    plan: Planner,
    roles: Roles,
    images: tuple[Images, Images],
    columns: int,
    warps: int,
    formula: str,
    epilogue: Epilogue,
) -> None:
    (x, weight, y, _), gaps = roles, bool(images[0].gaps)
    definition = _definition(roles, images[0])
    if transposed := abs(weight.strides[1]) < abs(weight.strides[2]):
        weight = weight.permute(0, 2, 1, 3, 4, 5)
    ending = epilogue.is_scaled, epilogue.adds, formula
    variant = Variant(lanes_along(2, weight), transposed, gaps, gaps or weight.shape[1] < BLOCK, *ending)
    kernel = _kernel("convolve", x.dtype, Forward(columns, weight.shape[1]), warps, variant)
    mosaic, count = _mosaic(x, *images, kernel, gpu_of(plan))
    filters = Filters(*(Long(weight.strides[axis]) for axis in (0, 1, 2, 4, 5)))
    launch(plan, kernel, mosaic.slabs.value * count, x, weight, y, mosaic, filters, definition, epilogue)


def _forward(problem: Conv, columns: int, warps: int, plan: Planner) -> None:
    with (
        plan.staged(problem, **_copies(x=problem.x, residual=problem.residual, y=problem.y)) as staged,
        with_plain_epilogue(plan, staged) as p,
    ):
        formula, epilogue = formula_of(p.activation), Epilogue.of(p.x.dtype, p)
        _slide(plan, Roles.of(p), _images(Roles.of(p)), columns, warps, formula, epilogue)


def _backward_input(problem: ConvBackwardInput, columns: int, warps: int, plan: Planner) -> None:
    """A convolution of `dy`, gaps and all, with the filters flipped and transposed."""
    with plan.staged(problem, **_copies(dy=problem.dy, dx=problem.dx)) as staged, plan.dense(staged, bias=None) as p:
        dx, dy = _images(Roles.of(p))
        images = dy._replace(top=HALO - dx.top, left=HALO - dx.left), dx._replace(top=0, left=0)
        flipped = p.weight.permute(0, 2, 1, 3, 4, 5).slice(4, HALO, SIZE, -1).slice(5, HALO, SIZE, -1)
        epilogue = Epilogue.of(p.dy.dtype, p)
        _slide(plan, Roles(p.dy, flipped, p.dx, p.window), images, columns, warps, "identity", epilogue)


def _backward_weight(problem: ConvBackwardWeight, columns: int, warps: int, plan: Planner) -> None:
    with plan.staged(problem, **_copies(x=problem.x, dy=problem.dy)) as p:
        kernel = _kernel("correlate", p.x.dtype, Gradient(columns, p.dweight.shape[1]), warps)
        mosaic, count = _mosaic(p.x, *_images(Roles.of(p)), kernel, gpu_of(plan))

        def write(parts: Tensor) -> None:
            launch(plan, kernel, mosaic.slabs.value * count, p.x, p.dy, parts, mosaic)

        sum_over_parts(plan, p, FILTERS_LAST, count, write)


_BUILDERS: dict[str, Callable[..., None]] = {
    Conv.op: _forward,
    ConvBackwardInput.op: _backward_input,
    ConvBackwardWeight.op: _backward_weight,
}
