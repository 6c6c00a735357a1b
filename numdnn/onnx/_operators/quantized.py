"""8-bit integers. A layer between DequantizeLinear and QuantizeLinear runs on the bytes."""

from __future__ import annotations

from typing import Any

import numpy as np

import numdnn

from ..._graph.builder import clamp
from ..._ops.quantized.problems import MAX_TERMS, RANGES
from ...backend import Expr, Tensor
from ...backend._rules import SCALES
from ...backend.expr import apply, cast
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
    taken,
    values,
    with_absent,
)
from .layers import ordered_for, window
from .products import transposed


def _spread(x: Tensor, each: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, shaped to broadcast."""
    if each.size == 1:
        return each.reshape()
    axis = axis_of(axis, x.ndim)
    if block_size:
        return taken(each, known(np.arange(x.shape[axis]) // block_size), axis)
    require(each.shape == (x.shape[axis],), f"the shape {each.shape} is not that of axis {axis} of {x.shape}")
    return along(each, axis, x.ndim)


@operator(precision=[0, "float32"], output_dtype=[0, *RANGES])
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
    zero_point = zero_point or filled(0, (), output_dtype or "uint8")
    low, high = RANGES[zero_point.dtype]

    def quantized(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
        quotient = cast(cast(x / scale, "float64"), "float32")  # Folding too must round it, or it would miss ties.
        return clamp(apply("rint", quotient) + zero_point, low, high)

    spread = (_spread(x, each, axis, block_size) for each in (scale, zero_point))
    return computed(quantized, x, *spread, dtype=zero_point.dtype)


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

    spread = (_spread(x, each, axis, block_size) for each in (scale, zero_point or filled(0, (), x.dtype)))
    return computed(real, x, *spread, dtype=output_dtype or scale.dtype)


def _exact(x: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    """float64 holds every sum of products of bytes."""
    zero_point = zero_point or filled(0, (), x.dtype)
    shift = _spread(x, zero_point, axis, 0) if zero_point.ndim < 2 else zero_point
    return computed(lambda x, shift: x - shift, x, shift, dtype="float64")


@operator()
def MatMulInteger(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    return converted(numdnn.matmul(_exact(a, a_zero_point, -2), _exact(b, b_zero_point, -1)), "int32")


def _numbers(node: Origin) -> tuple[float, int] | None:
    """The one scale and zero point of a QuantizeLinear or a DequantizeLinear, if they are known."""
    scale, zero_point = (scalar(each or 0) for each in with_absent(node.inputs[1:], 2))
    is_plain = isinstance(scale, float) and isinstance(zero_point, int) and node.inputs[1].dtype == "float32"
    return (scale, zero_point) if is_plain and SCALES[0] <= scale <= SCALES[1] else None


def _weight(node: Origin, axis: int) -> tuple[Tensor, Tensor] | None:
    """Symmetric bytes, and a scale for each index of `axis`."""
    weight, scale, zero_point = with_absent(node.inputs, 3)
    if weight.dtype != "int8" or scale.dtype != "float32" or node.attributes.get("block_size"):
        return None
    if not all(is_constant(each) for each in (scale, zero_point) if each) or (zero_point and values(zero_point).any()):
        return None
    is_along = scale.size == 1 or node.attributes.get("axis", 1) % weight.ndim == axis
    is_valid = ((SCALES[0] <= values(scale)) & (values(scale) <= SCALES[1])).all()
    is_short = weight.size <= MAX_TERMS * weight.shape[axis]
    return (weight, reshaped(scale, (scale.size,))) if is_along and is_valid and is_short else None


@pattern(*(f"{op}(DequantizeLinear(x), DequantizeLinear(weight))" for op in ("Conv", "Gemm", "MatMul")))
def _on_bytes(node: Origin, x: Tensor, weight: Tensor, **others: Any) -> Tensor | None:
    (source, filters), given = (origin_of(each, "DequantizeLinear") for each in node.inputs[:2]), dict(node.attributes)
    assert source and filters
    bias, is_conv = with_absent(node.inputs, 3)[2], node.op == "Conv"
    axis = 0 if is_conv or given.get("transB") else 1
    if x.dtype not in RANGES or node.value.dtype != "float32" or not (is_conv or weight.ndim == 2) or not weight.size:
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
    activation = None if y is node.inputs[0] else "relu"
    return _on_bytes(layer, x, weight, y_scale=numbers[0], y_zero_point=numbers[1], activation=activation)
