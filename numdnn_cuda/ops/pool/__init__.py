"""Max and average pooling, and their gradients."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from numdnn.backend import CHANNELS_FIRST, Candidate, Planner, Problem, Proposals, Tensor, Window, sum_dtype
from numdnn.backend.problems.pool import AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, readers

from ...arguments import check_counts, optional
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.orders import order_of
from ...skeletons.plain import ending_plainly, launch_plainly
from ...skeletons.reduction import sum_channels, sum_in_parts
from ...skeletons.vectors import lanes_along
from ...skeletons.window import THREADS, fit, has_unit_pixels, patches_of, square_of, volume_of
from ...skeletons.window.geometry import Patch
from .geometry import axes_of

Pool = MaxPool | AvgPool | MaxPoolBackward | AvgPoolBackward

_KERNELS = {
    MaxPool: "maximum",
    AvgPool: "average",
    MaxPoolBackward: "maximum_backward",
    AvgPoolBackward: "average_backward",
}
_SQUARES = ((2, 2), (3, 2), (3, 1))  # The sizes and strides that have patch kernels.
# (lanes, rows, columns), by whether pixels are adjacent and whether the patch is transposed.
_PATCHES = {
    (False, False): ((8, 2, 1), (4, 4, 1)),
    (False, True): ((8, 2, 2), (4, 4, 2)),
    (True, False): ((1, 4, 2),),
    (True, True): ((1, 4, 4),),
}
_RESIDENT, _WAVES = 4, 16
_WORTH_A_BLOCK = 256  # Pixels in a plane of its own from which a block sums it, and not a thread.


def _sides(problem: Pool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The tensor shaped as the input, that shaped as the output, and the indices."""
    tensors = problem.tensors
    return tensors.get("x") or tensors["dx"], tensors.get("y") or tensors["dy"], tensors.get("indices")


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    assert isinstance(problem, Pool)
    return ending_plainly(problem, _tiled(problem), _plainly)


def _plainly(problem: Pool, plan: Planner) -> None:
    x, y, indices = _sides(problem)
    check_counts(*x.shape[2:], *y.shape[2:])  # An adaptive pool multiplies them.
    source, target = (y, x) if "dx" in problem.outputs else (x, y)
    if isinstance(problem, AvgPool | AvgPoolBackward):
        detail: Any = problem.count_include_pad
    else:
        detail = indices or replace(y.slice(0, 0, 0), dtype="uint8")
    name, axes = f"pool.plain.{_KERNELS[type(problem)]}", axes_of(problem.window, x.shape, y.shape)
    launch_plainly(plan, name, target, source, target, detail, axes)


def _tiled(problem: Pool) -> Proposals:
    x, y, _ = _sides(problem)
    layout = "nhwc" if x.channels_last else "nchw"
    if isinstance(problem, AvgPool) and problem.window and problem.window.size == x.shape[2:]:
        whole = y.size == x.shape[0] * x.shape[1] and not any(problem.window.before + problem.window.after)
        if whole and problem.window.taps >= (2 if x.channels_last else _WORTH_A_BLOCK):
            yield Candidate(f"pool/{layout}/global", partial(_global_average, problem))
    for patch in _patches(problem):
        name = f"pool/{layout}/{patch.rows}x{patch.columns}x{patch.lanes}"
        yield Candidate(name, partial(_with_patches, problem, patch))
    yield Candidate(f"pool/{layout}/any", partial(_with_any_window, problem))


def _patches(problem: Pool) -> Iterator[Patch]:
    x, y, indices = _sides(problem)
    square, transposed = square_of(problem.window, x, y), "dx" in problem.outputs
    if problem.window is None or square not in _SQUARES:
        return
    if indices is not None and (indices.dtype != "uint8" or indices.strides != y.strides):
        return
    unit_pixels = has_unit_pixels(x, y) and not x.channels_last
    for lanes, rows, columns in _PATCHES[unit_pixels, transposed]:
        if unit_pixels or (lanes * x.itemsize <= 16 and lanes_along(1, x, y, indices, most=lanes) == lanes):
            patch = Patch(*square, lanes, rows, columns, unit_pixels, transposed=transposed)
            yield fit(patch, problem.window, x) if transposed else fit(patch, problem.window, y, indices)


def _counted(window: Window, x: Tensor, with_padding: bool) -> tuple[tuple[int, int], ...]:
    """On each axis, the first position that a mean counts and the end of them, from the padding's start."""
    sides = zip(x.shape[3:], window.before[1:], window.after[1:], strict=True)
    return tuple((0, before + n + after) if with_padding else (before, before + n) for n, before, after in sides)


def _with_patches(problem: Pool, patch: Patch, plan: Planner) -> None:
    assert problem.window is not None
    x, y, indices = _sides(problem)
    source, target = (y, x) if patch.transposed else (x, y)
    geometry = patches_of(patch, problem.window, source, target, _RESIDENT * _WAVES * gpu_of(plan).multiprocessors)
    options: tuple[Any, ...] = (x.dtype, patch, THREADS)
    arguments: tuple[Any, ...]
    if isinstance(problem, MaxPool):
        options, arguments = (*options, indices is not None), (x, y, optional(indices, "uint8"), geometry)
    elif isinstance(problem, MaxPoolBackward):
        arguments = (y, x, geometry, indices)
    else:
        arguments = (source, target, geometry, _counted(problem.window, x, problem.count_include_pad))
    kernel = Kernel(f"pool.patch.{_KERNELS[type(problem)]}", options, THREADS, _RESIDENT)
    launch(plan, kernel, geometry.sweep.blocks, *arguments)


def _with_any_window(problem: Pool, plan: Planner) -> None:
    _, y, indices = _sides(problem)
    differ = indices is not None and indices.strides != y.strides
    order = order_of(y)
    with plan.dense(
        problem, **{name: order for name in ("y", "dy", "indices") if differ and name in problem.tensors}
    ) as p:
        x, y, indices = _sides(p)
        most = 8 if x.itemsize == 2 and (indices is None or indices.itemsize == 1) else 4
        lanes, backward = lanes_along(1, x, y, indices, most=most), "dx" in p.outputs
        apart = lanes == 1 and x.shape[1] % most == 0
        lanes, blocks = most if apart else lanes, 4 * _RESIDENT * _WAVES * gpu_of(plan).multiprocessors
        geometry = volume_of(p.window, x, y, (x if backward else y).shape[2:], lanes, blocks)
        wide = sum_dtype(x.dtype, readers(p.window, x, y) if backward else 1)
        options: tuple[Any, ...] = (wide, lanes, apart, THREADS)
        arguments: tuple[Any, ...]
        if isinstance(p, MaxPool | MaxPoolBackward):
            options = (*options, indices is None or indices.dtype == "uint8")
            arguments = (y, x, geometry, indices) if backward else (x, y, optional(indices, "uint8"), geometry)
        else:
            arguments = (y, x, geometry, p.count_include_pad) if backward else (x, y, geometry, p.count_include_pad)
        launch(plan, Kernel(f"pool.{_KERNELS[type(p)]}", options, THREADS), geometry.sweep.blocks, *arguments)


def _global_average(problem: AvgPool, plan: Planner) -> None:
    order = order_of(problem.x)
    with plan.dense(problem, x=order, y=order) as p:
        batch, channels, pixels = *p.x.shape[:2], p.x.size // p.y.size
        if order == CHANNELS_FIRST:
            sum_channels(plan, p.x, p.y, (1, batch * channels, pixels), pixels)
        elif batch == 1:
            sum_channels(plan, p.x, p.y, (pixels, channels, 1), pixels)
        else:
            sum_in_parts(plan, p.x, p.y, (batch * pixels, channels, 1), pixels)
