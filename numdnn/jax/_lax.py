"""Functions with the signatures and the semantics of `jax.lax`'s, which Flax's layers take in place of those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from .._errors import UnsupportedError
from .._integration import lift
from .._ops.conv import functions
from ._primitive import run

_conv, _conv_transpose = (lift(function, run, __package__) for function in (functions.conv, functions.conv_transpose))


def conv_general_dilated(
    lhs: Any,
    rhs: Any,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> Any:
    """`jax.lax.conv_general_dilated` on numdnn's kernels, for floats with up to three spatial axes.

    The arithmetic follows `numdnn.options` and not `precision`. By default it is JAX's "highest".
    """
    lhs, rhs = jax.numpy.asarray(lhs), jax.numpy.asarray(rhs)
    settings = (window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers, feature_group_count)
    result = jax.eval_shape(  # JAX's own rules refuse a wrong call.
        lambda x, w: lax.conv_general_dilated(x, w, *settings, batch_group_count, precision, preferred_element_type),
        *(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (lhs, rhs)),
    )
    if lhs.ndim > 5:
        raise UnsupportedError(f"conv_general_dilated: lhs has {lhs.ndim - 2} spatial axes, and may have up to 3")
    if not (result.size and lhs.size and rhs.size):
        return jax.numpy.zeros(result.shape, result.dtype, out_sharding=out_sharding)

    lhs_axes, rhs_axes, result_axes = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    last = lhs_axes[1] == lhs.ndim - 1  # If so, the channels stay there, and XLA has nothing to transpose.
    order = [0, *range(2, lhs.ndim), 1] if last else list(range(lhs.ndim))
    x, dtype = lhs.transpose(lhs_axes), jax.numpy.promote_types(lhs.dtype, result.dtype)
    if batch_group_count > 1:  # Each part of the batch becomes a group of channels.
        x = x.reshape(batch_group_count, -1, *x.shape[1:]).swapaxes(0, 1)
        x = lax.collapse(x, 1, 3)
    y = _convolve(
        x.transpose(order).astype(dtype),
        rhs.transpose(rhs_axes).astype(dtype),
        *[
            (1,) * (x.ndim - 2) if steps is None else tuple(steps)
            for steps in (window_strides, lhs_dilation, rhs_dilation)
        ],
        padding=padding,
        groups=feature_group_count * batch_group_count,
        last=last,
    )
    y = y.transpose(np.argsort(np.take(result_axes, order))).astype(result.dtype)
    return y if out_sharding is None else jax.reshard(y, out_sharding)


def _convolve(x: Any, weight: Any, *steps: tuple[int, ...], padding: Any, groups: int, last: bool) -> Any:
    """The core takes no negative padding, and a dilated input is a transposed convolution there."""
    if x.ndim == 2:
        return _conv(x[..., None], weight[..., None], groups=groups)[..., 0]
    (stride, spread, dilation), sizes = steps, x.shape[1:-1] if last else x.shape[2:]
    options = {"dilation": dilation, "groups": groups, "channel_axis": -1 if last else 1}
    reach = (np.array(weight.shape[2:]) - 1) * dilation + 1
    pads = np.array(lax.padtype_to_pads(sizes, reach, stride, padding) if isinstance(padding, str) else padding)

    def padded(array: Any, amounts: np.ndarray) -> Any:
        sides = [(int(before), int(after), 0) for before, after in amounts]
        sides = [(0, 0, 0), *sides, (0, 0, 0)] if last else [(0, 0, 0)] * 2 + sides
        return lax.pad(array, np.zeros((), array.dtype), sides) if amounts.any() else array

    if max(spread) == 1:
        inside = pads * (pads.min() >= 0)
        return _conv(padded(x, pads - inside), weight, stride=stride, padding=inside.tolist(), **options)

    flipped = lax.rev(weight, range(2, x.ndim)).reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    extra = pads - (reach - 1)[:, None]  # Beyond the windows that touch the input.
    cropped = np.maximum(-extra, 0)
    cropped *= (cropped.sum(1) < (np.array(sizes) - 1) * spread + reach).all()  # The core leaves something.
    y = _conv_transpose(x, lax.collapse(flipped, 0, 2), stride=spread, padding=cropped.tolist(), **options)
    y = padded(y, extra + cropped)
    return lax.slice(y, (0,) * y.ndim, y.shape, (1, *stride, 1) if last else (1, 1, *stride))
