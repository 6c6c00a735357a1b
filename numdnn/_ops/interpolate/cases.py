"""Interpolation."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ...testing._case import Case
from ...testing._rows import ORDERS, unary


def table() -> Iterator[Case]:
    case = partial(unary, "interpolate", "interpolate", dtype="float32")
    for order, other in zip(ORDERS, ORDERS[::-1], strict=True):
        nearest = partial(case, layout=order, exact=True)
        linear = partial(case, layout=order, mode="linear")
        yield nearest((2, 8, 5, 7), size=(10, 14))
        yield nearest((1, 4, 9, 4), size=(4, 11), accumulate=True)  # Some inputs get no gradient.
        yield linear((5, 20, 5, 7), size=(10, 14))
        yield linear((2, 4, 9, 4), size=(4, 11), align_corners=True, dy=other, out=other)
        yield linear((2, 4, 3, 1, 5), size=(7, 3, 5), layout=f"{order} sliced", dy="broadcast")
        yield linear((2, 4, 50), size=1, align_corners=True)
        cubic = partial(case, layout=order, mode="cubic")
        yield cubic((2, 4, 5, 7), size=(11, 4), fenced=True)
        yield cubic((2, 4, 2, 9), size=(9, 30), align_corners=True)  # Several taps read one edge.
        yield cubic((1, 4, 23, 19), size=(4, 6), antialias=True, accumulate=True)  # On a GPU, an axis at a time.
        yield linear((2, 4, 17, 5), scale_factor=(0.3, 1.7), antialias=True)
        yield linear((2, 4, 9, 4), size=(4, 7), antialias=True, align_corners=True)
        yield linear((2, 4, 7, 5), scale_factor=(1.3, 0.7))
        yield nearest((2, 4, 7, 9), scale_factor=(1.5, 0.4))
    yield case((2, 20, 2, 5, 3), layout="last", size=(5, 3, 7), exact=True, fenced=True)  # Over a vector of channels.
    yield case((3, 8, 2, 1), dtype="float16", layout="last", size=40, mode="linear")  # Long sums in the gradient.
    yield case((2, 8, 4, 4), dtype="bfloat16", layout="last", size=8, mode="linear")
    yield case((2, 3, 4, 4), dtype="float16", layout="first offset", size=7, mode="linear", out="offset3")
    yield case((2, 5, 4, 3), dtype="float64", layout="", size=(3, 9), mode="linear", channel_axis=-1)
    yield case((1, 2, 6, 13), dtype="float64", layout="", scale_factor=(2.6, 0.45), mode="cubic", antialias=True)
    yield case((0, 3, 4, 4), layout="first", size=8)
    yield case((1, 1, 35000), layout="", size=70000, exact=True)  # More pixels than a grid's second axis can count.
