"""Builders that the families' tables share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ..backend import accumulator_dtype
from ..backend.activations import CLAMPS
from ._case import Case, Fill, Input, named, normal

ORDERS = ("first", "last")
HALVES = ("float16", "bfloat16")

_CASE_FIELDS = {entry.name for entry in fields(Case)}


def row(name: str, op: str, inputs: Mapping[str, Input], **options: Any) -> Case:
    """A case. Options that are not fields of Case are the op's own arguments."""
    own = {key: value for key, value in options.items() if key in _CASE_FIELDS}
    attributes = {key: value for key, value in options.items() if key not in own}
    return Case(name=name, op=op, inputs=inputs, attributes=attributes, **own)


def unary(family: str, op: str, shape: tuple[int, ...], dtype: str, layout: str, **options: Any) -> Case:
    """A case of an op with one array argument. `fill` gives its values."""
    name = named(family, op, shape, dtype, layout, **options)
    options.pop("values", None)  # It only names the fill.
    return row(name, op, {"x": Input(shape, dtype, layout, options.pop("fill", normal()))}, **options)


def parameters(shape: tuple[int, ...], dtype: str, names: tuple[str, ...], options: dict[str, Any]) -> dict[str, Input]:
    """A norm's parameters. It takes out the options `absent` (names), `narrow` (the data's dtype) and `vectors`."""
    kind = dtype if options.pop("narrow", False) else accumulator_dtype(dtype)
    layout, absent = options.pop("vectors", ""), options.pop("absent", ())
    return {name: Input(shape, kind, layout, normal(0, 2)) for name in names if name not in absent}


def layer(
    name: str,
    op: str,
    x: Input,
    weight_shape: tuple[int, ...],
    y_shape: tuple[int, ...],
    channels: int,
    *,
    weight: str | None = None,
    constant: bool = False,
    bias: bool | str = False,
    residual: bool | str = False,
    **options: Any,
) -> Case:
    """A case of `conv`, `conv_transpose` or `linear`, with `channels` outputs.

    `weight` and `residual` are layouts, by default in the order of `x`. `bias` may be "wide", for
    the accumulator's dtype, or a layout.
    """
    order = "last" if "last" in x.layout.split() else ""
    terms = math.prod(weight_shape) // channels
    fill = normal(0, 2 / math.sqrt(terms))  # So that the sums meet both ends of relu6.
    inputs = {"x": x, "weight": Input(weight_shape, x.dtype, order if weight is None else weight, fill, constant)}
    if bias:
        dtype = accumulator_dtype(x.dtype) if bias == "wide" else x.dtype
        inputs["bias"] = Input((channels,), dtype, "" if bias in (True, "wide") else str(bias), constant=constant)
    if residual:
        inputs["residual"] = Input(y_shape, x.dtype, order if residual is True else str(residual))
    options.setdefault("exact", options.get("activation", "identity") in CLAMPS)
    return row(name, op, inputs, multiply_adds=math.prod(y_shape) * terms, **options)


def conv(
    family: str,
    shape: tuple[int, ...],
    outputs: int,
    kernel: int | tuple[int, ...],
    dtype: str = "float32",
    layout: str = "last",
    fill: Fill | None = None,
    op: str = "conv",
    **options: Any,
) -> Case:
    """A convolution of an `(N, C, *spatial)` input, whose axes are rearranged if `channel_axis` is -1."""
    name = named(family, shape, f"to{outputs}", "k" + named("", kernel)[1:], dtype, layout, **options)
    options.pop("values", None)  # It only names the fill.
    (batch, channels, *extent), groups = shape, options.get("groups", 1)
    sizes = _each(kernel, len(extent))
    geometry = [_each(options.get(key, default), len(extent)) for key, default in _GEOMETRY.items()]
    counts = [_count(op, *axis) for axis in zip(extent, sizes, *geometry, strict=True)]
    weight_shape = (outputs, channels // groups, *sizes) if op == "conv" else (channels, outputs // groups, *sizes)
    y_shape = (batch, outputs, *counts)
    if options.get("channel_axis") == -1:
        shape, y_shape = (batch, *extent, channels), (batch, *counts, outputs)
    return layer(name, op, Input(shape, dtype, layout, fill or normal()), weight_shape, y_shape, outputs, **options)


_GEOMETRY = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}


def _each(value: Any, count: int) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,) * count


def _count(op: str, n: int, size: int, stride: int, padding: Any, dilation: int, extra: int) -> int:
    if padding == "same":
        return -(-n // stride) if op == "conv" else n * stride
    overhang = (size - 1) * dilation + 1 - (0 if padding == "valid" else sum(_each(padding, 2)))
    return (n - overhang) // stride + 1 if op == "conv" else (n - 1) * stride + overhang + extra
