"""Convolutions with one input channel in each group."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from ...testing import _rows as rows
from ...testing._case import Case, normal, sprinkled
from ...testing._rows import ORDERS


def depthwise(shape: tuple[int, ...], kernel: Any, dtype: str, layout: str, times: int = 1, **options: Any) -> Case:
    """With `times` outputs for each input channel. The weight is contiguous, as frameworks keep it."""
    options.setdefault("weight", "first")
    return rows.conv("depthwise", shape, shape[1] * times, kernel, dtype, layout, groups=shape[1], **options)


def table() -> Iterator[Case]:
    for dtype in ("float32", "float16"):
        for order in ORDERS:
            yield from _common(partial(depthwise, dtype=dtype, layout=order))
    for order in ORDERS:
        yield from _unusual(partial(depthwise, dtype="float32", layout=order), order)
        yield depthwise((2, 16, 9, 10), 3, "bfloat16", order, padding=1, bias="wide", activation="relu6")
        yield depthwise((2, 5, 7, 8), 3, "float64", order, stride=2, padding=1, bias=True)
    yield from _unusual(partial(depthwise, dtype="float16", layout="last"), "last")
    yield depthwise((1, 24, 9, 10), 5, "bfloat16", "last", stride=2, padding=2, accumulate=True)
    yield depthwise((1, 16, 8, 8), 3, "float32", "last", padding=1, bias=True, activation="hardswish")
    yield depthwise((1, 16, 8, 8), 3, "float16", "first", padding=1, residual=True, activation="silu")
    yield from _wide()
    # More groups than a grid's second axis can count.
    yield depthwise((1, 66000, 3), 3, "float32", "first", padding=1, exact=False)


def _common(case: Any) -> Iterator[Case]:
    """The filters that have kernels of their own."""
    for size in (3, 5, 7):
        for stride in (1, 2):
            # Odd sides end inside a tile, and 40 channels inside a group of vectors.
            yield case((2, 40, 13, 11), size, stride=stride, padding=size // 2, bias=True, activation="relu6")
    for stride in (1, 2):
        # Rows that are whole vectors, and more of them than one tile holds.
        yield case((2, 8, 36, 48), 3, stride=stride, padding=1, residual=True, constant=True)
        # MobileNet's last layers: planes smaller than a block, and channels for several.
        yield case((3, 520, 7, 7), 3, stride=stride, padding=1, accumulate=True)
        # Enough pixels for a weight gradient to be split.
        yield case((6, 32, 56, 56), 3, stride=stride, padding=1, exact=False)
    yield case((1, 16, 10, 12), 3, stride=2, padding="same")  # TensorFlow pads only after.
    yield case((1, 16, 9, 8), 3, bias="wide", residual=True, activation="relu", in_place="residual")
    yield case((1, 16, 5, 6), 3, padding=3)  # Some outputs see only padding.
    yield case((2, 16, 2, 1), 5, padding=2)  # The image is smaller than the filter.
    yield case((2, 13, 9, 10), 3, padding=1, bias=True)  # Odd channels allow no vector.
    nan = sprinkled(normal(), [math.nan] * 3)
    yield case((1, 24, 9, 10), 3, padding=1, activation="relu", fill=nan, values="nan", exact=False, gradients=False)


def _unusual(case: Any, order: str) -> Iterator[Case]:
    other = "first" if order == "last" else "last"
    yield case((2, 8, 9, 10), 3, times=2, padding=1, bias=True, activation="relu")
    yield case((1, 5, 9, 8), 3, times=3, stride=2, accumulate=True)
    yield case((1, 4, 7, 7), 5, times=8, padding=2, residual=True, constant=True)
    yield case((1, 16, 12, 13), 3, dilation=2, padding=2, bias=True)
    yield case((1, 8, 14, 15), 3, dilation=(3, 2), stride=2, padding=1)
    yield case((1, 8, 15, 16), 13, padding=6)
    yield case((1, 8, 16, 16), 31, padding=15, exact=False)  # RepLKNet's.
    yield case((1, 16, 9, 10), (1, 7), padding=(0, 3), stride=(2, 1))
    yield case((1, 16, 9, 10), 2, stride=3)
    yield case((2, 16, 5, 5), 1, bias=True)
    yield case((2, 24, 70), 4, padding=((3, 0),), bias=True)  # Causal, as in Mamba.
    yield case((1, 16, 50), 31, padding=15)  # As in Conformer.
    yield case((1, 8, 5, 6, 7), 3, padding=1, stride=(1, 2, 2), bias=True)
    plain = partial(case, (2, 16, 8, 9), 3, padding=1, bias=True)
    yield plain(weight="transposed", dy=other, residual=other)
    yield plain(weight="flipped", out=other, dy="broadcast")
    yield plain(layout=f"{order} offset", out="offset3", dy="offset2", weight="offset")
    yield plain(layout=f"{order} sliced", out="sliced", dy="sliced", accumulate=True)
    yield plain(layout=f"{order} flipped", out="strided")
    if order == "last":
        yield plain(layout="", channel_axis=-1, residual=True)


def _wide() -> Iterator[Case]:
    """Filters that tensor cores take as banded matrices, in tiles of 16 to 64 rows."""
    # Rows of whole vectors, with padding that is none, and more tiles than blocks.
    yield depthwise((3, 3, 20, 24), 9, "bfloat16", "last", padding=4, bias=True, residual=True, activation="relu")
    yield depthwise((1, 2, 53, 56), (3, 13), "float16", "first", padding=(1, 6), bias="wide", accumulate=True)
    # Odd rows allow no vector, and the filter's 19 rows do not halve.
    yield depthwise((2, 2, 13, 19), (19, 31), "float16", "first", padding=((11, 8), (13, 17)), weight="flipped")
    # Half vectors, in two tiles each way. The padding is wider than the filter, so the input gradient crops.
    yield depthwise((1, 2, 60, 68), (2, 9), "bfloat16", "first", padding=((0, 2), (10, 2)), exact=False)
    # The batch gives the rows of two long tiles, and ends inside a stripe.
    yield depthwise((9, 2, 488), 31, "bfloat16", "first", padding=15, residual=True, in_place="residual")
