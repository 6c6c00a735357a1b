"""Planning on the window skeletons, for depthwise convolution and pooling alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numdnn.backend import Tensor, Window

from ...arguments import INT32_MAX, Divisor, Long, check_counts
from ..blocking import ceil_div
from ..sweep.geometry import Sweep, width_for
from .geometry import Axis, Patch, Patches, Plane, Volume

THREADS = 128
_MARGIN = 64  # Rows and columns by which a patch's offsets may overshoot an image.


def square_of(window: Window | None, *tensors: Tensor) -> tuple[int, int] | None:
    """The size and stride of a 2-D window that patches could run over these tensors, if it is one."""
    if window is None or window.size[0] != 1 or window.before[0] or max(window.dilation) > 1:
        return None
    if window.size[1] != window.size[2] or window.stride[1] != window.stride[2] or min(window.before) < 0:
        return None
    for tensor in tensors:
        reach = sum(
            (tensor.shape[axis] + window.before[axis - 2] + _MARGIN) * abs(tensor.strides[axis]) for axis in (3, 4)
        )
        if tensor.shape[2] != 1 or 2 * reach > INT32_MAX:
            return None
    return window.size[1], window.stride[1]


def check_positions(x: Tensor, window: Window) -> None:
    """Kernels count channels, and positions in the padded input, in 32 bits."""
    sides = zip(x.shape[2:], window.before, window.after, window.stride, strict=True)
    depth, height, width = (sum(map(abs, side)) for side in sides)
    check_counts(x.shape[1], 2 * depth, height, width)  # A contraction puts what is absent 2³⁰ planes away.


def has_unit_pixels(*tensors: Tensor) -> bool:
    return all(tensor.strides[4] == 1 or tensor.shape[4] == 1 for tensor in tensors)


def fit(patch: Patch, window: Window, target: Tensor, *alike: Tensor | None) -> Patch:
    """The patch with what it needs to know of the padding and of the target's alignment."""
    phase = (window.before[1] % patch.stride, window.before[2] % patch.stride) if patch.transposed else (0, 0)
    even = all(tensor is None or tensor.has_vectors(4, 2) for tensor in (target, *alike))
    return patch._replace(phase=phase, paired=patch.unit_pixels and patch.columns % 2 == 0 and even)


def patches_of(patch: Patch, window: Window, source: Tensor, target: Tensor, blocks: int) -> Patches:
    """The geometry of a launch of at most about `blocks` blocks."""
    batch, channels, _, height, width = target.shape
    check_counts(channels)
    down, across, vectors = ceil_div(height, patch.rows), ceil_div(width, patch.columns), channels // patch.lanes
    breadth = 1 if patch.unit_pixels else width_for(vectors)
    sweep = Sweep.filling(vectors, batch * down * across, breadth, THREADS, blocks)
    top, left = window.before[1:]
    if patch.transposed:
        top, left = patch.back(0) - top // patch.stride, patch.back(1) - left // patch.stride
    return Patches(sweep, Divisor.of(down), Divisor.of(across), top, left, Plane.of(source), Plane.of(target))


def waste(patch: Patch, target: Tensor) -> float:
    """The work of whole patches over that of the target."""
    height, width = target.shape[3:]
    return ceil_div(height, patch.rows) * patch.rows * ceil_div(width, patch.columns) * patch.columns / (height * width)


def volume_of(
    window: Window | None,
    x: Tensor,
    y: Tensor,
    visited: Sequence[int],
    lanes: int,
    blocks: int,
    roles: tuple[int, ...] = (0, 1, 2),
    tap_steps: Sequence[int] = (0, 0, 0),
) -> Volume:
    """The geometry of a window from `x` to `y`, whose threads visit `visited` items on each spatial axis.

    `roles` are the spatial axes that become the kernel's outer, middle and inner ones.
    """
    check_positions(x, window or Window())
    columns = (x.shape[2:], y.shape[2:], *(window or Window(size=(0, 0, 0))))
    step_columns = (map(Long, steps) for steps in (x.strides[2:], y.strides[2:], tap_steps))
    every = [Axis._make(fields) for fields in zip(*columns, *step_columns, strict=True)]
    axes: Any = tuple(every[a] for a in roles)
    vectors, items = y.shape[1] // lanes, y.shape[0] * visited[0] * visited[1] * visited[2]
    # With too few pixels to fill a block, its threads are better spread over the channels.
    breadth = width_for(vectors) if y.channels_last or items < THREADS else 1
    radices: Any = tuple(Divisor.of(visited[a]) for a in roles[::-1])
    steps = (Long(step) for step in (*x.strides[:2], *y.strides[:2]))
    return Volume(Sweep.filling(vectors, items, breadth, THREADS, blocks), radices, axes, *steps)
