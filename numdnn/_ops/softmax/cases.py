"""Softmax and log-softmax."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from ...testing._case import Case, normal, repeating, sprinkled
from ...testing._rows import unary

# Each side of a vector, a warp and a block, and rows that outgrow registers and then shared memory.
_LENGTHS = (1, 2, 7, 32, 33, 128, 1000, 1025, 4096, 9001, 40000)


def table() -> Iterator[Case]:
    wide = normal(0, 4)
    for op in ("softmax", "log_softmax"):
        case = partial(unary, "softmax", op)
        for length in _LENGTHS if op == "softmax" else _LENGTHS[::2]:
            yield case((37 if length < 1000 else 3, length), "float32", "", fill=wide)
        for length in (10, 1000, 40000) if op == "softmax" else (1000,):
            yield case((5, length), "float16", "", fill=wide)
        yield case((5, 264), "bfloat16", "", fill=wide)
        yield case((5, 19), "float64", "", fill=wide)
        yield case((2, 21, 9, 8), "float32", "first", axis=1, fill=wide)  # Classes of a segmentation.
        yield case((2, 21, 9, 8), "float32", "last", axis=1, dy="first")
        yield case((700, 3), "float32", "", axis=0, accumulate=True)  # A long axis over few columns.
        # Large values must not overflow, a mask gives exact zeros, and a NaN or a full mask spoils only its row.
        yield case((4, 50), "float32", "", fill=normal(1000, 100), values="large")
        masked = sprinkled(normal(), [-math.inf] * 150 + [math.nan, math.inf])
        for axis in (0, 1):
            yield case((9, 70), "float32", "", axis=axis, fill=masked, values="masked", gradients=False)
        yield case((2, 3), "float32", "", fill=repeating(*[-math.inf] * 5, 0), values="empty", gradients=False)
    softmax = partial(unary, "softmax", "softmax")
    # A running maximum starts with nothing but masked values.
    late = repeating(*[-math.inf] * 19000, *range(-999, 1))
    yield softmax((2, 20000), "float32", "", fill=late, values="late", gradients=False)
    yield softmax((3, 10, 16), "float16", "", axis=1)
    yield softmax((3, 10, 5), "float64", "", axis=-2)
    yield softmax((6, 64), "float32", "offset", out="offset3", dy="offset2")
    yield softmax((6, 64), "float16", "offset", out="offset5", dy="broadcast")
    yield softmax((6, 20), "float32", "sliced flipped", out="strided", dy="transposed")
    yield softmax((), "float32", "")
    yield softmax((0, 5), "float32", "")
    yield softmax((70000, 2), "float32", "")  # More rows than a grid's second axis can count.
    yield softmax((70000, 2, 2), "float32", "", axis=1)
