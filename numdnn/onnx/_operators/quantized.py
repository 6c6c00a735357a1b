"""8-bit numbers. A layer between DequantizeLinear and QuantizeLinear runs on the bytes."""

from __future__ import annotations

import functools
import math
from operator import add
from typing import Any

import numpy as np

import numdnn

from ..._graph.builder import clamp
from ..._ops.quantized.problems import MAX_TERMS, RANGES, ZERO_POINTS, weight_dtype
from ...backend import FLOAT8, Expr, Tensor
from ...backend._rules import REALS, SCALES
from ...backend.expr import apply, cast, where
from .._folding import known
from .._lowering import Origin
from .._patterns import pattern
from .._table import operator
from .._values import (
    along,
    axis_of,
    computed,
    converted,
    filled,
    is_constant,
    origin_of,
    require,
    reshaped,
    scalar,
    summed,
    taken,
    values,
    with_absent,
)
from .layers import ordered_for, window
from .products import transposed

_MIDDLES = {"int8": 0, "uint8": 128}
_EXACT_TERMS = 1024  # Each is at most 2**14.
_LAST_TIE = 464.0  # Between the largest float8 and the step that would follow it.


def _spread(x: Tensor, each: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, shaped to broadcast."""
    if each.size == 1:
        return each.reshape()
    axis = axis_of(axis, x.ndim)
    if block_size:
        return taken(each, known(np.arange(x.shape[axis]) // block_size), axis)
    require(each.shape == (x.shape[axis],), f"the shape {each.shape} is not that of axis {axis} of {x.shape}")
    return along(each, axis, x.ndim)


@operator(precision=[0, "float32"], output_dtype=[0, *ZERO_POINTS])
def QuantizeLinear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = 0,
    precision: Any = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero_point.dtype if zero_point else output_dtype or "uint8"
    is_float8, zero_point = dtype == FLOAT8, _widened(zero_point or filled(0, (), "uint8"))
    if is_float8 and saturate and scalar(zero_point) == 0 and _is_scale(step := scalar(scale)) and x.dtype in REALS:
        return numdnn.quantize(x, step, dtype=FLOAT8)

    def quantized(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
        quotient = cast(cast(x / scale, "float64"), "float32")  # Folding too must round it, or it would miss ties.
        if not is_float8:
            return clamp(apply("rint", quotient) + zero_point, *RANGES[dtype])
        return quotient + zero_point if saturate else where(abs(quotient) > _LAST_TIE, math.nan, quotient + zero_point)

    spread = (_spread(x, each, axis, block_size) for each in (scale, zero_point))
    y = computed(quantized, x, *spread, dtype="float32" if is_float8 else dtype)
    return numdnn.quantize(y, 1.0, dtype=FLOAT8) if is_float8 else y


def _widened(x: Tensor) -> Tensor:
    """As something that an Expr can read."""
    return numdnn.dequantize(x, 1.0) if x.dtype == FLOAT8 else x


def _is_scale(value: Any) -> bool:
    return isinstance(value, float) and SCALES[0] <= value <= SCALES[1]


@operator()
def DequantizeLinear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = 0,
) -> Tensor:
    def real(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
        return (cast(x, "float32") - cast(zero_point, "float32")) * scale

    x = _widened(x)
    spread = (_spread(x, each, axis, block_size) for each in (scale, _widened(zero_point or filled(0, (), x.dtype))))
    return computed(real, x, *spread, dtype=output_dtype or scale.dtype)


def _is_zero(zero_point: Tensor | None) -> bool:
    return not zero_point or (is_constant(zero_point) and not values(zero_point).any())


def _shifted(x: Tensor, zero_point: Tensor | None, axis: int, dtype: str) -> Tensor:
    zero_point = zero_point or filled(0, (), x.dtype)
    shift = _spread(x, zero_point, axis, 0) if zero_point.ndim < 2 else zero_point
    return computed(lambda x, shift: x - shift, x, shift, dtype=dtype)


def _centred_product(a: Tensor, b: Tensor) -> Tensor:
    """Of `a` less the middle of its range, in parts whose sums float32 holds exactly."""
    middle, parts = _MIDDLES[a.dtype], []
    for first in range(0, b.shape[0], _EXACT_TERMS):
        count = min(_EXACT_TERMS, b.shape[0] - first)
        x, weight = a.slice(-1, first, count), transposed(b.slice(0, first, count))
        part = numdnn.quantized_linear(x, weight, x_scale=1.0, weight_scale=1.0, x_zero_point=middle)
        parts.append(converted(part, "int32"))
    return functools.reduce(functools.partial(computed, add), parts)


@operator()
def MatMulInteger(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    """A layer runs on the bytes, and is then corrected for its input's zero point. float64 holds any other sum."""
    is_layer = b.ndim == 2 and b.size and b.dtype == "int8" and is_constant(b) and a.shape[-1:] == b.shape[:1]
    if is_layer and _is_zero(b_zero_point) and (not a_zero_point or a_zero_point.size == 1):
        excess = _shifted(filled(_MIDDLES[a.dtype], (), "int32"), a_zero_point and a_zero_point.reshape(), 0, "int32")
        totals = reshaped(summed(lambda b: b, (1, b.shape[1]), b), b.shape[1:])
        return computed(lambda y, excess, total: y + excess * total, _centred_product(a, b), excess, totals)
    product = numdnn.matmul(_shifted(a, a_zero_point, -2, "float64"), _shifted(b, b_zero_point, -1, "float64"))
    return converted(product, "int32")


def _numbers(node: Origin) -> tuple[float, int] | None:
    """The one scale and zero point of a QuantizeLinear or a DequantizeLinear, if they are known."""
    scale, zero_point = (scalar(each or 0) for each in with_absent(node.inputs[1:], 2))
    is_plain = _is_scale(scale) and (isinstance(zero_point, int) or zero_point == 0)
    return (scale, int(zero_point)) if is_plain and node.inputs[1].dtype == "float32" else None


def _weight(node: Origin, axis: int) -> tuple[Tensor, Tensor] | None:
    """Symmetric bytes, and a scale for each index of `axis`."""
    weight, scale, zero_point = with_absent(node.inputs, 3)
    if scale.dtype != "float32" or node.attributes.get("block_size"):
        return None
    if not is_constant(scale) or not _is_zero(zero_point):
        return None
    is_along = scale.size == 1 or node.attributes.get("axis", 1) % weight.ndim == axis
    is_valid = ((SCALES[0] <= values(scale)) & (values(scale) <= SCALES[1])).all()
    is_short = weight.dtype == FLOAT8 or weight.size <= MAX_TERMS * weight.shape[axis]
    return (weight, reshaped(scale, (scale.size,))) if is_along and is_valid and is_short else None


@pattern(*(f"{op}(DequantizeLinear(x), DequantizeLinear(weight))" for op in ("Conv", "Gemm", "MatMul")))
def _on_bytes(node: Origin, x: Tensor, weight: Tensor, **others: Any) -> Tensor | None:
    (source, filters), given = (origin_of(each, "DequantizeLinear") for each in node.inputs[:2]), dict(node.attributes)
    assert source and filters
    bias, is_conv = with_absent(node.inputs, 3)[2], node.op == "Conv"
    axis = 0 if is_conv or given.get("transB") else 1
    if x.dtype not in ZERO_POINTS or weight.dtype != weight_dtype(x.dtype):
        return None
    if node.value.dtype != "float32" or not (is_conv or weight.ndim == 2) or not weight.size:
        return None
    if given.get("transA") or {given.get("alpha", 1), given.get("beta", 1)} != {1}:
        return None
    if not (numbers := _numbers(source)) or not (scaled := _weight(filters, axis)):
        return None
    if bias and bias.shape != (weight.shape[axis],):
        return None
    others |= {"x_scale": numbers[0], "x_zero_point": numbers[1], "weight_scale": scaled[1]}
    if not is_conv:
        return numdnn.quantized_linear(x, transposed(weight) if axis else weight, bias, **others)
    groups, _ = given.pop("group", 1), given.pop("kernel_shape", None)
    geometry = window(x, weight.shape[2:], **given)
    return numdnn.quantized_conv(ordered_for(x, weight), weight, bias, groups=groups, **geometry, **others)


@pattern("QuantizeLinear(Relu(y))", "QuantizeLinear(y)")
def _into_bytes(node: Origin, y: Tensor) -> Tensor | None:
    layer, numbers = origin_of(y, "Conv", "Gemm", "MatMul"), _numbers(node)
    sources = [origin_of(each, "DequantizeLinear") for each in layer.inputs[:2]] if layer else [None]
    x, weight = (source and source.inputs[0] for source in (sources[0], sources[-1]))
    if not (layer and numbers and x and weight) or x.dtype != node.value.dtype:
        return None
    if x.dtype == FLOAT8 and not node.attributes.get("saturate", 1):
        return None
    activation = None if y is node.inputs[0] else "relu"
    return _on_bytes(layer, x, weight, y_scale=numbers[0], y_zero_point=numbers[1], activation=activation)
