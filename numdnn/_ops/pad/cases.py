"""Padding, alone and in a convolution."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from ...testing._case import Case
from ...testing._rows import ORDERS, conv, unary


def table() -> Iterator[Case]:
    case = partial(unary, "pad", "pad", dtype="float32")
    for order, other in zip(ORDERS, ORDERS[::-1], strict=True):
        padded = partial(case, layout=order)
        yield padded((2, 4, 4, 5), padding=(1, 2), mode="reflect", exact=True, fenced=True)
        yield padded((3, 20, 3, 4), padding=((2, 2), (3, 0)), mode="reflect", accumulate=True)  # The mirrors overlap.
        yield padded((2, 4, 3, 1, 5), padding=((0, 3), 1, (5, 2)), mode="circular", dy=other, out=other)
        yield padded((9, 4, 1, 37), padding=((2, 1), (0, 4)), mode="replicate", layout=f"{order} sliced")
        yield padded((2, 4, 3, 2, 3), padding=(1, (0, 2), (4, 1)), value=-math.inf, dy="broadcast")
    yield case((2, 3, 9), layout="", padding=((2, 0),), value=0.1, channel_axis=-1)
    yield case((1, 8, 2, 2), dtype="float16", layout="last", padding=20, mode="replicate")  # Long sums in the gradient.
    yield case((2, 3, 4, 4), dtype="bfloat16", layout="first offset", padding=3, mode="reflect", out="offset3")
    yield case((2, 3, 5), dtype="float64", layout="", padding=2, mode="circular")
    yield case((0, 3, 4, 4), layout="first", padding=1, mode="reflect")
    layer = partial(conv, "pad", (2, 4, 6, 7))
    yield layer(8, 3, padding=1, padding_mode="reflect", bias=True, residual=True, activation="relu")
    yield layer(8, 3, padding="same", stride=2, padding_mode="circular", accumulate=True, channel_axis=-1, layout="")
    yield layer(4, 3, padding=((2, 0), 1), groups=4, padding_mode="replicate")
