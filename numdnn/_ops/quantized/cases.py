"""The 8-bit ops. Where the scales are powers of two nothing is rounded on the way, so results must be exact."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...backend import FLOAT8
from ...testing import _rows as rows
from ...testing._case import Case, Fill, Input, named, normal, repeating, sprinkled, uniform, whole
from .problems import LARGEST_FLOAT8, RANGES, weight_dtype

_DEVIATION = 74  # Of a random byte.
_TIES = (0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 126.5, 127.5, -128.5, 254.5, 1e30, -1e30, math.inf, -math.inf, math.nan)


def _powers_of_two(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return 2.0 ** random.integers(-1, 2, shape)


def _any_bytes(dtype: str) -> Fill:
    return normal(0, _DEVIATION) if dtype == FLOAT8 else whole(*RANGES[dtype])


def rescale(op: str, shape: tuple[int, ...], source: str, to: str, layout: str = "", **options: Any) -> Case:
    """With an `axis` the scale is an array, and so is a `zero_point` that names its dtype."""
    name = named("quantized", op, shape, source, f"to-{to}", layout, **options)
    fill = options.pop("fill", _any_bytes(source) if source in (*RANGES, FLOAT8) else normal(0, 3))
    inputs = {"x": Input(shape, source, layout, fill)}
    if "axis" in options:
        inputs["scale"] = Input((shape[options["axis"]],), "float32", fill=uniform(0.02, 0.1))
        if isinstance(options.get("zero_point"), str):
            inputs["zero_point"] = inputs["scale"]._replace(dtype=options.pop("zero_point"), fill=whole(0, 99))
    return rows.row(name, op, inputs, dtype=to, gradients=False, **options)


def _quantized(case: Case, settings: dict[str, Any]) -> Case:
    """A float layer on bytes. Its results spread over a few units, and `y` names the scale of an 8-bit one."""
    x, weight, rounded = case.inputs["x"], case.inputs["weight"], settings.get("scales") == "any"
    channels, terms = weight.shape[0], math.prod(weight.shape[1:])
    small = settings.get("values") == "small"  # Many results are then ties.
    x_fill: Fill = whole(0, 3) if small else _any_bytes(x.dtype)
    weight_fill: Fill = whole(-1, 1) if small else _any_bytes(weight_dtype(x.dtype))
    if settings.get("values") == "extreme":
        x_fill, weight_fill = repeating(RANGES[x.dtype][1]), repeating(127)
    if settings.get("values") == "positive":  # Their roundings do not cancel.
        x_fill = weight_fill = uniform(0, 2 * _DEVIATION)
    if settings.get("values") == "nan":
        x_fill = sprinkled(x_fill, [math.nan])
    inputs = {"x": x._replace(fill=x_fill), "weight": weight._replace(dtype=weight_dtype(x.dtype), fill=weight_fill)}
    x_scale = 1.0 if small else 2.0 ** -round(math.log2(_DEVIATION**2 * math.sqrt(terms) / 2))
    attributes = {**case.attributes, "x_scale": x_scale * (1.1 if rounded else 1)}
    if bias := case.inputs.get("bias"):
        inputs["bias"] = bias._replace(dtype="float32", fill=normal() if rounded else whole(-2, 2))
    if settings.get("scales") == "one":
        attributes["weight_scale"] = 0.5
    else:
        fill = uniform(0.5, 2) if rounded else _powers_of_two
        inputs["weight_scale"] = Input((channels,), "float32", bias.layout if bias else "", fill, weight.constant)
    attributes |= {name: settings[name] for name in ("x_zero_point", "y_scale", "y_zero_point") if name in settings}
    name = named("", **settings).replace("/", f"{case.name},", 1).rstrip(",")
    changes: dict[str, Any] = {"inputs": inputs, "attributes": attributes, "gradients": False, "exact": False}
    return replace(case, name=name, op=f"quantized_{case.op}", **changes)


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    names = ("x_zero_point", "y_scale", "y_zero_point", "scales", "values")
    return {name: options.pop(name) for name in names if name in options}


def conv(shape: tuple[int, ...], outputs: int, kernel: Any, dtype: str, layout: str = "last", **options: Any) -> Case:
    """`scales` is "one" for a number, or "any" for some that are not powers of two."""
    settings = _settings(options)
    return _quantized(rows.conv("quantized", shape, outputs, kernel, dtype, layout, **options), settings)


def linear(shape: tuple[int, ...], outputs: int, dtype: str, **options: Any) -> Case:
    settings = _settings(options)
    name = named("quantized", "linear", shape, f"to{outputs}", dtype, **options)
    shapes = (outputs, shape[-1]), (*shape[:-1], outputs)
    return _quantized(rows.layer(name, "linear", Input(shape, dtype), *shapes, outputs, **options), settings)


def table() -> Iterator[Case]:
    yield from _conversions()
    yield from _dense()
    yield from _depthwise()
    yield from _float8()


def _conversions() -> Iterator[Case]:
    quantize, dequantize = partial(rescale, "quantize"), partial(rescale, "dequantize")
    ties = sprinkled(normal(0, 60), _TIES)
    yield quantize((4, 68), "float32", "int8", scale=1.0, zero_point=-3, fill=ties)  # An odd zero point moves no tie.
    yield quantize((3, 347), "float32", "uint8", scale=1.0, zero_point=1, fill=ties)
    yield quantize((2, 8, 5, 6), "float16", "int8", "last", scale=0.03)
    yield quantize((2, 8, 5, 6), "float32", "uint8", "flipped", scale=0.03, zero_point=128, out="strided")
    yield quantize((7, 5, 3, 3), "float32", "int8", axis=0, zero_point=2)
    yield quantize((2, 20, 3, 5), "float32", "uint8", "last", axis=1, zero_point="int32")
    yield dequantize((3, 347), "uint8", "float32", scale=0.03, zero_point=131, accumulate=True)
    yield dequantize((2, 8, 5, 6), "int8", "bfloat16", "last", scale=0.25, zero_point=-128)
    yield dequantize((3, 7, 5), "int8", "float32", axis=-2, zero_point="int8")
    yield dequantize((), "uint8", "float32", scale=2.0)
    yield quantize((0, 3), "float32", "int8", scale=1.0)


def _dense() -> Iterator[Case]:
    signed, unsigned = partial(conv, dtype="int8", bias=True), partial(conv, dtype="uint8", bias=True)
    relu: dict[str, Any] = {"activation": "relu", "y_scale": 2**-5}
    # Hopper's panels hold 64 or 128 channels. Pixels and filters end inside a tile.
    yield signed((2, 64, 9, 7), 80, 3, padding=1, **relu)
    yield signed((3, 128, 13, 11), 144, 3, padding=1, stride=2, constant=True, scales="any", **relu)
    yield signed((1, 80, 5, 5), 32, 3, padding=1, x_zero_point=-128, y_scale=2**-4, y_zero_point=-7, activation="relu6")
    yield signed((8, 64, 56, 56), 64, 3, padding=1, **relu)  # A block takes several tiles.
    yield signed((2, 256, 6, 6), 48, 1, y_scale=2.0, y_zero_point=3, values="small", activation="relu")
    yield signed((1, 128, 6, 5), 16, 3, y_scale=2.0, values="small", scales="one", bias=False, dilation=2, padding=2)
    yield unsigned((2, 128, 5, 6), 32, 3, padding=1, x_zero_point=131, constant=True)
    yield unsigned((1, 64, 4, 4), 16, 3, padding=1, values="extreme", bias=False)  # 16 bits would saturate.
    yield unsigned((2, 16, 7, 8), 24, 3, stride=2, x_zero_point=9, y_scale=0.03, y_zero_point=20, activation="silu")
    yield signed((1, 3, 17, 15), 20, 7, layout="first", stride=2, padding=3, x_zero_point=-14, **relu)  # A stem.
    yield signed((2, 32, 6, 6), 32, 3, groups=2, padding=1, weight="first", **relu)
    yield signed((1, 15, 6, 5), 9, 2, groups=3, padding="same", x_zero_point=5, **relu)  # Odd channels in a group.
    yield signed((1, 64, 6, 6), 16, 3, layout="last flipped", out="strided", weight="flipped", bias="strided", **relu)
    yield unsigned((2, 9, 20), 5, 4, layout="", padding=((3, 0),), x_zero_point=200, channel_axis=-1, accumulate=True)
    yield unsigned((1, 16, 3, 4, 5), 8, 3, padding=1, x_zero_point=77, scales="any")
    yield signed((1, 72, 4, 5), 16, 3, padding=1, x_zero_point=3, constant=True)  # Channels that end inside a run.
    yield unsigned((0, 16, 5, 5), 8, 3)
    yield linear((2, 5, 1200), 40, "uint8", bias=True, x_zero_point=100, constant=True)
    yield linear((37, 128), 112, "int8", bias=True, **relu)
    yield linear((2, 65536), 2, "uint8", values="extreme", scales="one")  # The longest sum.


def _depthwise() -> Iterator[Case]:
    def case(shape: tuple[int, ...], kernel: Any, dtype: str = "int8", times: int = 1, **options: Any) -> Case:
        return conv(shape, shape[1] * times, kernel, dtype, groups=shape[1], weight="first", bias=True, **options)

    relu6: dict[str, Any] = {"activation": "relu6", "y_scale": 2**-5}
    for stride in (1, 2):  # Odd sides end inside a patch, and 136 channels inside a block.
        yield case((2, 136, 9, 11), 3, stride=stride, padding=1, x_zero_point=-128, y_zero_point=-127, **relu6)
    yield case((1, 16, 15, 6), 3, padding=2, y_scale=2.0, y_zero_point=1, values="small", activation="relu")
    yield case((2, 32, 8, 8), 3, padding=1, scales="any", constant=True, **relu6)
    yield case((1, 24, 9, 10), 5, "uint8", stride=2, padding=2, x_zero_point=131)
    yield case((1, 8, 9, 10), 7, "uint8", padding=3, x_zero_point=3, y_scale=0.04, activation="hardswish")
    yield case((1, 13, 7, 8), 3, layout="first", padding=1, x_zero_point=7, **relu6)
    yield case((1, 5, 9, 8), 3, times=2, dilation=2, padding=2, **relu6)
    yield case((1, 4, 25, 25), 25, "uint8", values="extreme")  # Too long a sum for float32.


def _float8() -> Iterator[Case]:
    ends = (2**-10, 3 * 2**-10, 17, -19, LARGEST_FLOAT8, 464, 465, -1e30, math.inf, -math.inf, math.nan)
    yield rescale("quantize", (4, 68), "float32", FLOAT8, scale=1.0, fill=sprinkled(normal(0, 60), ends))
    yield rescale("quantize", (7, 5, 3, 3), "bfloat16", FLOAT8, axis=0)
    yield rescale("dequantize", (3, 347), FLOAT8, "float32", scale=0.03, fill=sprinkled(normal(0, 60), ends))
    layer = partial(conv, dtype=FLOAT8, bias=True)
    relu: dict[str, Any] = {"activation": "relu", "y_scale": 2**-7}
    yield layer((2, 128, 9, 7), 80, 3, padding=1, values="nan", constant=True, **relu)  # Some results saturate.
    yield layer((1, 80, 7, 6), 32, 3, stride=2, scales="any", activation="silu", accumulate=True)
    yield layer((1, 3, 9, 8), 6, 3, layout="first", groups=3, padding=1, scales="one", **relu)
    yield linear((5, 8192), 16, FLOAT8, values="positive")
