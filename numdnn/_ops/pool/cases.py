"""Max and average pools."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from ...testing._case import Case, repeating, whole
from ...testing._rows import ORDERS, unary

maximum = partial(unary, "pool", "max_pool")
average = partial(unary, "pool", "avg_pool")
adaptive_maximum = partial(unary, "pool", "adaptive_max_pool")
adaptive_average = partial(unary, "pool", "adaptive_avg_pool")

_TIES: dict[str, Any] = {"fill": whole(-2, 2), "values": "ties"}
_SPECIAL: dict[str, Any] = {
    "fill": repeating(1, math.nan, -math.inf, -math.inf, math.nan, 6, -math.inf, -math.inf),
    "values": "special",
}


def table() -> Iterator[Case]:
    for order in ORDERS:
        for dtype in ("float32", "float16"):
            yield maximum((2, 24, 13, 12), dtype, order, kernel_size=3, stride=2, padding=1)  # ResNet's.
            yield maximum((2, 16, 8, 16), dtype, order, kernel_size=2, **_TIES)
            yield maximum((2, 5, 9, 10), dtype, order, kernel_size=3, stride=1, padding=1, return_indices=True, **_TIES)
            yield average((2, 24, 13, 12), dtype, order, kernel_size=3, stride=2, padding=1)
            yield average((2, 5, 9, 10), dtype, order, kernel_size=2, accumulate=True)  # The last row is unread.
            yield adaptive_average((3, 136, 7, 7), dtype, order, output_size=1)  # Before a classifier.
        yield from _windows(order)
        yield from _layouts(order)
        # A float16 sum would overflow, and a float32 one that is not split would drift.
        yield adaptive_average((1, 2, 256, 256), "float16", order, output_size=1, fill=repeating(1))
        yield adaptive_average((1, 2, 2**21), "float32", order, output_size=1, fill=repeating(0.1), gradients=False)
    for dtype, order in (("bfloat16", "last"), ("float64", "first")):
        yield maximum((2, 8, 7, 6), dtype, order, kernel_size=3, stride=2, padding=1)
        yield average((2, 8, 7, 6), dtype, order, kernel_size=3, stride=2, padding=1)
    yield maximum((2, 7, 6, 8), "float32", "", kernel_size=2, channel_axis=-1, return_indices=True)
    yield average((2, 7, 6, 8), "float32", "", kernel_size=3, stride=2, padding="same", channel_axis=-1)
    yield maximum((0, 3, 4, 4), "float32", "first", kernel_size=2)
    for shape in ((2, 3, 5, 1), (2, 3, 1, 5)):  # A padded axis of size 1, whose stride is 0.
        yield maximum(shape, "float32", "first", kernel_size=3, stride=1, padding=1)
    # More planes than a grid's second axis can count.
    yield maximum((2, 66000, 2), "float32", "first", kernel_size=2)
    yield average((66000, 2, 2), "float32", "last", kernel_size=2)


def _windows(order: str) -> Iterator[Case]:
    single: dict[str, Any] = {"dtype": "float32", "layout": order}
    # The last NaN wins, and a window of -inf still has an index.
    yield maximum((1, 3, 2, 4), **single, kernel_size=2, return_indices=True, **_SPECIAL)
    yield maximum((1, 8, 6, 4), **single, kernel_size=(3, 2), stride=(1, 2), padding=(1, 0), **_SPECIAL)
    yield maximum((1, 8, 6, 4), **single, kernel_size=2, gradients=False, **_SPECIAL)
    yield maximum((2, 8, 10, 11), **single, kernel_size=3, stride=2, ceil_mode=True)
    yield maximum((1, 8, 11, 12), **single, kernel_size=(2, 3), stride=(1, 2), dilation=2, padding=1)
    yield maximum((2, 6, 41), **single, kernel_size=4, stride=3, padding=((0, 2),), accumulate=True)
    yield maximum((1, 8, 5, 6, 7), **single, kernel_size=(2, 3, 2), stride=2, padding=(0, 1, 1), **_TIES)
    yield maximum((1, 4, 19, 20), **single, kernel_size=17, stride=2)  # Too many taps for an index of one byte.
    for counted in (True, False):
        # With ceil_mode the last window overhangs the padding, and that part never counts.
        yield average(
            (2, 8, 10, 9), **single, kernel_size=3, stride=2, padding=1, ceil_mode=True, count_include_pad=counted
        )
    yield average((2, 6, 41), **single, kernel_size=5, stride=1, padding=2, count_include_pad=False)
    yield average((1, 8, 5, 6, 7), **single, kernel_size=(2, 3, 2), stride=(1, 2, 3), padding=1)
    for pool in (adaptive_average, adaptive_maximum):
        yield pool((2, 8, 10, 13), **single, output_size=(3, 5))  # Windows that overlap, and differ in size.
        yield pool((1, 5, 3, 4), **single, output_size=(7, None))  # More outputs than inputs.
        yield pool((1, 8, 2, 1), **single, output_size=(40, 15))  # Long sums in the gradient.
        yield pool((1, 8, 5, 6, 7), **single, output_size=(2, 3, 3))
        yield pool((2, 20, 23, 29), **single, output_size=1)
    yield adaptive_maximum((2, 6, 17), **single, output_size=5, return_indices=True, **_TIES)


def _layouts(order: str) -> Iterator[Case]:
    other = "first" if order == "last" else "last"
    for pool in (maximum, average):
        case = partial(pool, (2, 8, 7, 8), "float32", kernel_size=3, stride=2, padding=1)
        yield case(f"{order} offset", out="offset3", dy=other)
        yield case(f"{order} sliced", out=other, dy="broadcast")
        yield case(f"{order} flipped", out="strided", dy="sliced")
