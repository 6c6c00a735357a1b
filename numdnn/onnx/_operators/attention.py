"""Attention, as an operator and as exporters spell it out."""

from __future__ import annotations

import math
from operator import add, invert
from typing import Any, NamedTuple

import numpy as np

import numdnn

from ..._ops import registry
from ..._runtime.calling import execute
from ...backend import Tensor, accumulator_dtype
from ...backend.expr import apply, where
from .._lowering import Origin, lowering
from .._patterns import pattern
from .._table import operator
from .._values import computed, converted, filled, is_constant, joined, origin_of, reshaped, scalar, summed, values
from .products import transposed
from .reductions import running

_WIDEST = 256  # With longer heads, the products are quicker apart.
_SCALES = 1e-30, 1e30
_MOST_MASKS = 2


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x if x.ndim == 4 else reshaped(x, (*x.shape[:2], heads, x.shape[2] // heads)).permute(0, 2, 1, 3)


@operator(without=["nonpad_kv_seqlen"], softcap=[0], softmax_precision=[1])
def Attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> Any:
    past = past_key.shape[2] if past_key else 0
    is_usual = not mask or (mask.dtype in ("bool", q.dtype) and mask.shape[-1:] == (past + k.shape[-2],))
    if not is_usual or v.dtype != q.dtype or any(lowering().outputs[3:]) or 0 <= left_window_size < past:
        return NotImplemented
    k, v = _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    k, v = (joined([earlier, x], 2) if earlier else x for earlier, x in ((past_key, k), (past_value, v)))
    right = 0 if is_causal else right_window_size
    window = None if left_window_size < 0 else left_window_size - past, None if right < 0 else right + past
    y = numdnn.attention(_by_head(q, q_num_heads), k, v, mask, scale=scale, window=window)
    return y if q.ndim == 4 else reshaped(y.permute(0, 2, 1, 3), (*q.shape[:2], y.shape[1] * y.shape[3])), k, v


def _uncast(x: Tensor) -> Tensor:
    """Half-precision models take their softmax in float32, as the kernels do anyway."""
    source = node.inputs[0] if (node := origin_of(x, "Cast")) else x
    return source if {x.dtype, source.dtype} <= {"float32", "float16", "bfloat16"} else x


def _is_scale(number: Any) -> bool:
    return isinstance(number, float) and _SCALES[0] < number < _SCALES[1]


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    """What was multiplied or divided by a positive number to give `x`, and the factor."""
    if node := origin_of(x := _uncast(x), "Mul", "Div"):
        for source, other in (node.inputs, node.inputs[::-1])[: 1 + (node.op == "Mul")]:
            if _is_scale(factor := scalar(other)) and source.shape == x.shape:
                source, earlier = _unscaled(source)
                return source, earlier * factor if node.op == "Mul" else earlier / factor
    return x, 1.0


class _Scores(NamedTuple):
    """`q @ k * scale + mask`, of which a query sees the keys up to `reach` places after its own."""

    q: Tensor
    k: Tensor
    scale: float
    mask: Tensor | None = None
    reach: int | None = None


def _reach(shown: Tensor) -> int | None:
    """Of a constant that is one lower triangle."""
    if any(shown.strides[:-2]) or not is_constant(shown):
        return None
    square = values(shown.view(shown.shape[-2:], shown.strides[-2:]))
    (queries, keys), reach = square.shape, int(np.count_nonzero(square[0])) - 1
    return reach if 0 <= reach <= keys - queries and np.array_equal(square, np.tri(queries, keys, reach)) else None


def _scores(x: Tensor, masks: int = _MOST_MASKS) -> _Scores | None:
    """What `x` is, with one mask to add in place of up to so many.

    A Where hides even a NaN, and a sum does not. So it must hide whole keys, which become zeros, or be causal.
    And it must put -inf there: keys with a finite score would get all the weight of an infinite query.
    """
    y, scale = _unscaled(x)
    if product := origin_of(y, "MatMul"):
        (q, q_scale), (k, k_scale) = map(_unscaled, product.inputs)
        return _Scores(q, k, scale * q_scale * k_scale) if q.ndim == k.ndim > 1 and q.size and k.size else None
    if scale != 1 or not masks or not (node := origin_of(y, "Add", "Where")):
        return None
    for place, (source, other) in enumerate((node.inputs[-2:], node.inputs[:-3:-1])):
        is_mask = node.op == "Add" or scalar(other) == -math.inf
        if not (is_mask and source.shape == x.shape and (found := _scores(source, masks - 1))):
            continue
        if node.op == "Add" and not found.mask:
            return found._replace(mask=other)
        if node.op == "Where":
            shown = (computed(invert, node.inputs[0]) if place else node.inputs[0]).broadcast(x.shape)
            if shown.strides[-2]:
                reach = _reach(shown) if masks == _MOST_MASKS and not found.mask else None
                return None if reach is None else found._replace(reach=reach)
            found = found._replace(k=computed(lambda k, shown: where(shown, k, 0.0), found.k, shown.slice(-2, 0, 1)))
        inputs = list(node.inputs)  # The same node, on the earlier mask in place of the scores.
        inputs[place - 2] = converted(found.mask, y.dtype) if found.mask else filled(0, (), y.dtype)
        return found._replace(mask=node.function(*inputs))
    return None


def _with_later_values(y: Tensor, v: Tensor, reach: int) -> Tensor:
    """The kernels skip the keys out of reach. A file multiplies their values by 0, which may give NaN."""
    later = running(False, computed(lambda v: v * 0.0, v), [-2], exclusive=1, reverse=1)
    return computed(add, y, later.slice(-2, reach, y.shape[-2]))


def _with_zero_weights(y: Tensor, v: Tensor) -> Tensor:
    """A softmax has NaN in whole rows, which are to give `0 @ v`. Any other NaN comes from `v`, so that has it too."""
    unweighted = summed(lambda v: v * 0.0, (*v.shape[:-2], 1, v.shape[-1]), v)
    return computed(lambda y, unweighted: where(apply("not_equal", y, y), unweighted, y), y, unweighted)


# PyTorch exports its own attention with the first, so that a row with no key gives zeros.
@pattern("MatMul(Where(IsNaN(weights), 0, weights), v)", "MatMul(weights, v)")
def _spelt_out(node: Origin, weights: Tensor, v: Tensor) -> Tensor | None:
    softmax = origin_of(_uncast(weights), "Softmax")
    found = softmax and softmax.attribute("axis") in (-1, weights.ndim - 1) and _scores(softmax.inputs[0])
    if not found:
        return None
    q, k, scale, mask, reach = found
    is_alike = len({(x.shape[:-2], x.ndim, x.dtype) for x in (q, k, v)}) == 1
    if not is_alike or not _is_scale(scale) or max(q.shape[-1], v.shape[-1]) > _WIDEST:
        return None
    mask = converted(mask, accumulator_dtype(q.dtype)) if mask and mask.dtype != q.dtype else mask
    window, unguarded = None if reach is None else (None, reach), weights is node.inputs[0]
    attributes = False, scale, window, 0.0, None, unguarded  # As `attention` has them, and one more.
    y = execute(registry.entry("attention").op, (q, transposed(k), v, mask, None), attributes)
    y = y if reach is None else _with_later_values(y, v, reach)
    return y if unguarded else _with_zero_weights(y, v)
