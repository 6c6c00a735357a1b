"""How Hopper's copy engine sees a convolution's tensors."""

from __future__ import annotations

import math

from numdnn.backend import CHANNELS_LAST, Tensor, Window

from ...arguments import MAX_COUNT, Divisor
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.geometry import Pixels, Sliding
from ...target import WIDEST
from ...tensor_map import PANEL, TensorMap
from .roles import Roles
from .wgmma_geometry import REACH, SIDE, SIZE

TAP_AXES = (3, 4, 5)  # Of a weight.

_MAX_CORNER, _MAX_DEEP_CORNER, _MAX_STRIDE = 127, 15, 8  # What the fields of an im2col map hold, of 4 and of 5 axes.


def refuse_window(roles: Roles) -> str:
    """Why the copy engine cannot gather these windows, or nothing if it can."""
    x, _, y, window = roles
    (low, high), most = _corners(roles), _MAX_DEEP_CORNER if _is_deep(roles) else _MAX_CORNER
    if max(map(abs, (*low, *high, *window.reach))) > most or max(window.stride[-len(low) :]) > _MAX_STRIDE:
        return f"needs strides up to {_MAX_STRIDE}, and padding and filters that reach up to {most}"
    if max(y.size // y.shape[1], x.shape[1]) > MAX_COUNT:
        return "needs counts of pixels and channels that fit its 32-bit coordinates"
    return ""


def is_mappable(tensor: Tensor, inner: int, signed: tuple[int, ...] = ()) -> bool:
    """Whether a tensor map can describe it, with `inner` innermost. Only the `signed` axes may run backwards."""
    others = [(axis, step) for axis, step in enumerate(tensor.strides) if axis != inner and tensor.shape[axis] > 1]
    usable = all(
        step * tensor.itemsize % WIDEST == 0 and (step > 0 or (step < 0 and axis in signed)) for axis, step in others
    )
    return tensor.strides[inner] == 1 and tensor.alignment == WIDEST and usable


def _is_deep(roles: Roles) -> bool:
    x, _, y, window = roles
    return max(x.shape[2], y.shape[2], window.size[0]) > 1 or window.before[0] != 0


def _corners(roles: Roles) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How far the first and the last window's corners lie from the image's, along its two or three axes."""
    (x, _, y, window), axes = roles, range(0 if _is_deep(roles) else 1, 3)
    gaps = [(y.shape[2 + axis] - 1) * window.stride[axis] - (x.shape[2 + axis] - 1) for axis in range(3)]
    return tuple(-window.before[axis] for axis in axes), tuple(gaps[axis] - window.before[axis] for axis in axes)


def pixels_of(tensor: Tensor, rows: int, roles: Roles | None = None, run: int = PANEL) -> Pixels:
    """The tensor's own pixels, or with `roles` the windows of that convolution over it."""
    batch, channels, *extent = tensor.shape
    image, stride = tensor.permute(*CHANNELS_LAST), Window().stride
    if roles is None or roles.is_pointwise:
        if matrix := image.try_reshape((tensor.size // channels, channels)):
            return Pixels(TensorMap(matrix, rows, run=run), True)
        origin, axes = (0, 0, 0), 2 + (extent[0] > 1)
        corners: tuple[tuple[int, ...], tuple[int, ...]] = origin[:axes], origin[:axes]
    else:
        corners, stride, (front, top, left) = _corners(roles), roles.window.stride, roles.window.before
        origin, axes = (-front, -top, -left), len(corners[0])
    layout = TensorMap(image.reshape(batch, *extent[-axes:], channels), rows, corners, stride[-axes:], run)
    return Pixels(layout, False, axes == 3, stride, origin)


def sliding_of(roles: Roles, depth: int = PANEL) -> Sliding:
    (planes, height, width), (filters, channels) = map(Divisor.of, roles.y.shape[2:]), roles.weight.shape[1:3]
    window, panels = roles.window, ceil_div(channels, depth)
    return Sliding(planes, height, width, window.size, window.dilation, window.taps, panels, Divisor.of(filters))


def slides_over_patches(roles: Roles) -> bool:
    _, weight, y, window = roles
    is_plain = window.size[1:] == (SIZE, SIZE) and max(*window.stride[1:], *window.dilation[1:]) == 1
    return is_plain and weight.shape[0] == 1 and count_patches(y) * PANEL <= MAX_COUNT


def count_patches(y: Tensor) -> int:
    batch, _, planes, height, width = y.shape
    return batch * planes * ceil_div(height, SIDE) * ceil_div(width, SIDE)


def has_whole_patches(y: Tensor) -> bool:
    return y.shape[3] % SIDE == y.shape[4] % SIDE == 0


def patches_of(tensor: Tensor, run: int, window: Window | None = None, layers: int = 1) -> Pixels:
    """The tensor's own patches, or with a `window` its inputs under each patch of that convolution.

    Only one plane in every so many `layers` is counted.
    """
    side, window = (REACH, window) if window else (SIDE, Window())
    layout = TensorMap(tensor.permute(*CHANNELS_LAST), side, run=run, axis=2, width=side)
    origin = tuple(-padding for padding in window.before)
    return Pixels(layout, False, True, (layers * window.stride[0], SIDE, SIDE), origin)


def patchwise(roles: Roles, depth: int, layers: int = 1) -> Sliding:
    """Its pixels are patches, and its taps are planes of them."""
    height, width = (Divisor.of(ceil_div(size, SIDE)) for size in roles.y.shape[3:])
    planes = Divisor.of(roles.y.shape[2] // layers)
    return sliding_of(roles, depth)._replace(depth=planes, height=height, width=width, taps=roles.window.size[0])


def has_a_map(weight: Tensor, inner: int) -> bool:
    """Whether `filters_of` can describe it. The groups must follow each other along the other channel."""
    outer = 3 - inner
    in_a_row = weight.shape[0] == 1 or weight.strides[0] == weight.shape[outer] * weight.strides[outer]
    return in_a_row and is_mappable(weight, inner, TAP_AXES)


def filters_of(weight: Tensor, inner: int, rows: int, run: int = PANEL) -> tuple[TensorMap, tuple[int, ...]]:
    """A map over (the other channel of every group, tap, `inner` channel), and the number in it of each tap."""
    outer, steps = 3 - inner, weight.strides[3:]
    reaches = [(size - 1) * step for size, step in zip(weight.shape[3:], steps, strict=True)]
    unit, lowest = math.gcd(*steps) or WIDEST // weight.itemsize, sum(min(reach, 0) for reach in reaches)
    shape = (weight.shape[0] * weight.shape[outer], sum(map(abs, reaches)) // unit + 1, weight.shape[inner])
    view = weight.view(shape, (weight.strides[outer], unit, 1), lowest)
    return TensorMap(view, rows, run=run), (-lowest // unit, *(step // unit for step in steps))
