"""Layer and RMS normalisation."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from ...testing._case import Case, Input, named, normal, repeating
from ...testing._rows import parameters, row


def norm(op: str, shape: tuple[int, ...], dtype: str = "float32", layout: str = "", **options: Any) -> Case:
    name = named("layer_norm", op, shape, dtype, layout, **options)
    options.pop("values", None)  # It only names the fill.
    x = Input(shape, dtype, layout, options.pop("fill", normal(1, 2)))
    names = ("weight", "bias") if op == "layer_norm" else ("weight",)
    vectors = parameters(options.setdefault("normalized_shape", shape[-1:]), dtype, names, options)
    return row(name, op, {"x": x, **vectors}, **options)


def table() -> Iterator[Case]:
    layer, rms = partial(norm, "layer_norm"), partial(norm, "rms_norm")
    for case in (layer, rms):
        # Rows for a part of a warp, for a block, and for several blocks.
        for shape in ((300, 100), (5, 2040), (1, 40004)):
            yield case(shape)
        yield case((37, 7), "float64", eps=1e-2)
        yield case((5, 264), "bfloat16", narrow=True)
        yield case((2, 100, 3, 2), layout="last", normalized_shape=(100,), axis=1, dy="first")
        yield case((0, 100))
    yield layer((9, 13), "float16", "offset", out="offset3", dy="offset2", vectors="offset")
    yield layer((2, 100, 3, 2), layout="first", normalized_shape=(100,), axis=-3, accumulate=True)
    yield layer((3, 10, 5, 2), layout="last", normalized_shape=(10, 5, 2), vectors="transposed")
    yield layer((6, 100), layout="sliced flipped", out="strided", dy="broadcast", absent=("weight", "bias"))
    yield layer((6, 100), needs=("weight",), absent=("bias",))
    yield layer((6, 100), needs=("x", "bias"), absent=("weight",))
    yield rms((6, 100), absent=("weight",))
    yield layer((3, 20000), gradients=False)  # The longest that registers hold.
    yield layer((4, 1), "float64")
    # The mean of squares less the square of the mean would cancel.
    for shape in ((6, 100), (1, 40004)):
        yield layer(shape, fill=normal(10000, 1), values="distant")
    yield layer((6, 100), fill=repeating(3), values="constant")
    yield layer((70000, 100))  # More rows than a grid's second axis can count, and many for each thread.
    yield layer((2, 2**21), fill=repeating(0.1, 0.1, 0.3, 0.3), gradients=False)  # A sum that is not split drifts.
