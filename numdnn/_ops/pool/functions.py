"""Max and average pooling, with fixed or adaptive windows."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._errors import ArgumentError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op, flag
from ...backend import Tensor, Window
from ...backend._rules import MAX_COMPACT_TAPS
from ...backend.tensor import Shape
from ...backend.window import MAX_INTEGER, misses_input
from ..arguments import check_float, check_matches
from ..gradients import Form, gradient, wanted, with_gradient
from ..registry import register
from ..spatial import Axes
from .problems import AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward


def max_pool(
    x: Any,
    kernel_size: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    channel_axis: int = 1,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """The maximum of each window. A NaN wins.

    x: `(N, C, *spatial)`, with 1 to 3 spatial axes.
    kernel_size: an integer, or one for each spatial axis.
    stride: likewise; by default, `kernel_size`.
    padding: as in `conv`, but at most half of the window where it is the same on both sides.
    ceil_mode: keep a last window that overhangs the padding.
    dilation: the spacing of a window's elements.
    return_indices: return `(y, indices)`, with each maximum's int64 position in its flattened plane.
    """
    op = _MAX_WITH_INDICES if _wanted(return_indices) else _MAX
    attributes = (return_indices, channel_axis, kernel_size, stride, padding, dilation, ceil_mode)
    return execute(op, (x,), attributes, out, accumulate, save)


def avg_pool(
    x: Any,
    kernel_size: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channel_axis: int = 1,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """The mean of each window.

    x: `(N, C, *spatial)`, with 1 to 3 spatial axes.
    kernel_size: an integer, or one for each spatial axis.
    stride: likewise; by default, `kernel_size`.
    padding: as in `conv`, but at most half of the window where it is the same on both sides.
    ceil_mode: keep a last window that overhangs the padding.
    count_include_pad: whether the divisor counts padding.
    """
    attributes = (count_include_pad, channel_axis, kernel_size, stride, padding, 1, ceil_mode)
    return execute(_AVG, (x,), attributes, out, accumulate, save)


def adaptive_max_pool(
    x: Any,
    output_size: Any,
    *,
    return_indices: bool = False,
    channel_axis: int = 1,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """Max pooling, with the windows that give a result of a chosen size.

    x: `(N, C, *spatial)`, with 1 to 3 spatial axes.
    output_size: an integer, or one for each spatial axis, where None keeps the axis as it is.
    return_indices: return `(y, indices)`, with each maximum's int64 position in its flattened plane.
    """
    op = _ADAPTIVE_MAX_WITH_INDICES if _wanted(return_indices) else _ADAPTIVE_MAX
    return execute(op, (x,), (return_indices, channel_axis, output_size), out, accumulate, save)


def adaptive_avg_pool(
    x: Any, output_size: Any, *, channel_axis: int = 1, out: Any = None, accumulate: bool = False, save: bool = False
) -> Any:
    """Average pooling, with the windows that give a result of a chosen size.

    x: `(N, C, *spatial)`, with 1 to 3 spatial axes.
    output_size: an integer, or one for each spatial axis, where None keeps the axis as it is.
    """
    return execute(_ADAPTIVE_AVG, (x,), (channel_axis, output_size), out, accumulate, save)


def _wanted(return_indices: Any) -> bool:
    return return_indices is not False and flag("return_indices", return_indices)


class _Pool(NamedTuple):
    axes: Axes
    window: Window | None
    x: Form
    y: Form

    @classmethod
    def of(cls, x: Tensor, axes: Axes, window: Window | None, counts: Shape) -> _Pool:
        check_float(x)
        y_shape, order = axes.shape((*axes.canonical(x).shape[:2], *counts)), axes.order(x)
        return cls(axes, window, Form(x.shape, x.dtype, order), Form(y_shape, x.dtype, order))


def _sliding(x: Tensor, channel_axis: Any, size: Any, stride: Any, padding: Any, dilation: Any, ceil: Any) -> _Pool:
    axes = Axes.of(x, channel_axis)
    extent = axes.canonical(x).shape[2:]
    window = axes.window(
        extent, axes.per_axis("kernel_size", size), size if stride is None else stride, padding, dilation
    )
    if window.taps > MAX_INTEGER:
        raise ArgumentError(f"kernel_size={size!r} gives a window of more than {MAX_INTEGER} elements")
    counts = axes.output_extent(extent, window, flag("ceil_mode", ceil))
    for reach, before, after in zip(window.reach, window.before, window.after, strict=True):
        if before == after > reach // 2:
            raise ArgumentError(f"padding={padding!r} must be at most half of the window, which spans {reach}")
    if misses_input(window, extent, counts):
        raise ArgumentError(f"padding={padding!r} leaves a window with nothing but padding in it")
    return _Pool.of(x, axes, window, counts)


def _adaptive(x: Tensor, channel_axis: Any, output_size: Any) -> _Pool:
    axes = Axes.of(x, channel_axis)
    extent = axes.output_extent(axes.canonical(x).shape[2:], Window())
    if isinstance(output_size, tuple) and len(output_size) == axes.spatial:
        given = zip(output_size, extent[3 - axes.spatial :], strict=True)
        output_size = tuple(n if count is None else count for count, n in given)
    counts = axes.per_axis("output_size", output_size)
    size = tuple(n // count for n, count in zip(extent, counts, strict=True))
    regular = all(n % count == 0 for n, count in zip(extent, counts, strict=True))
    return _Pool.of(x, axes, Window(size, size) if regular else None, counts)


def _maximum(call: Description, x: Tensor, pool: _Pool, return_indices: Any) -> None:
    y, indices = call.result(*pool.y), None
    if return_indices:
        indices = call.result(pool.y.shape, "int64", pool.y.order)
    elif call.saving:
        compact = pool.window is not None and pool.window.taps <= MAX_COMPACT_TAPS
        indices = call.kept(pool.y.shape, "uint8" if compact else "int64", pool.y.order)
    five = pool.axes.canonical
    call.run(MaxPool(x=five(x), y=five(y), indices=five(indices), window=pool.window))
    call.batched(x)
    call.save((indices,), pool)


def _average(call: Description, x: Tensor, pool: _Pool, count_include_pad: Any) -> None:
    padded = pool.window is not None and any(pool.window.before + pool.window.after)
    counted = flag("count_include_pad", count_include_pad) and padded
    x, y = pool.axes(x, call.result(*pool.y))
    call.run(AvgPool(x=x, y=y, window=pool.window, count_include_pad=counted))
    call.batched(x)
    call.save((), pool, counted)


def _describe_max(call: Description, x: Tensor, return_indices: Any, *geometry: Any) -> None:
    _maximum(call, x, _sliding(x, *geometry), return_indices)


def _describe_adaptive_max(call: Description, x: Tensor, return_indices: Any, *geometry: Any) -> None:
    _maximum(call, x, _adaptive(x, *geometry), return_indices)


def _describe_avg(call: Description, x: Tensor, count_include_pad: Any, *geometry: Any) -> None:
    _average(call, x, _sliding(x, *geometry), count_include_pad)


def _describe_adaptive_avg(call: Description, x: Tensor, *geometry: Any) -> None:
    _average(call, x, _adaptive(x, *geometry), False)


def _describe_max_backward(call: Description, dy: Tensor, indices: Tensor, needs: Any, pool: _Pool) -> None:
    check_matches(dy, pool.y.shape, pool.y.dtype)
    if (dx := gradient(call, wanted(needs, x=pool.x)[0])) is not None:
        dy, indices, dx = pool.axes(dy, indices, dx)
        call.run(MaxPoolBackward(dy=dy, indices=indices, dx=dx, window=pool.window))


def _describe_avg_backward(call: Description, dy: Tensor, needs: Any, pool: _Pool, counted: bool) -> None:
    check_matches(dy, pool.y.shape, pool.y.dtype)
    if (dx := gradient(call, wanted(needs, x=pool.x)[0])) is not None:
        dy, dx = pool.axes(dy, dx)
        call.run(AvgPoolBackward(dy=dy, dx=dx, window=pool.window, count_include_pad=counted))


_MAX = with_gradient(Op("max_pool", _describe_max, ("x",)), _describe_max_backward, "indices")
_AVG = with_gradient(Op("avg_pool", _describe_avg, ("x",)), _describe_avg_backward)
_ADAPTIVE_MAX = with_gradient(
    Op("adaptive_max_pool", _describe_adaptive_max, ("x",)), _describe_max_backward, "indices"
)
_ADAPTIVE_AVG = with_gradient(Op("adaptive_avg_pool", _describe_adaptive_avg, ("x",)), _describe_avg_backward)
_MAX_WITH_INDICES = _MAX._replace(gather=lambda y, indices: (y, indices))
_ADAPTIVE_MAX_WITH_INDICES = _ADAPTIVE_MAX._replace(gather=_MAX_WITH_INDICES.gather)

register(max_pool, _MAX)
register(avg_pool, _AVG)
register(adaptive_max_pool, _ADAPTIVE_MAX)
register(adaptive_avg_pool, _ADAPTIVE_AVG)
