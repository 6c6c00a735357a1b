"""Sampling at the points of a grid."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from ...testing._case import Case, Fill, Input, named, repeating, uniform
from ...testing._rows import row

_AROUND = uniform(-1.6, 1.6)


def sample(
    shape: tuple[int, ...],
    size: tuple[int, ...],
    dtype: str = "float32",
    layout: str = "first",
    points: Fill = _AROUND,
    **options: Any,
) -> Case:
    """`grid` is a layout, and `wide` makes it float32."""
    name = named("grid_sample", shape, "at", size, dtype, layout, **options)
    options.pop("values", None)  # It only names the points.
    kind = "float32" if options.pop("wide", False) else dtype
    grid = Input((shape[0], *size, len(size)), kind, options.pop("grid", ""), points)
    return row(name, "grid_sample", {"x": Input(shape, dtype, layout), "grid": grid}, **options)


def table() -> Iterator[Case]:
    last, cubic = partial(sample, layout="last"), partial(sample, mode="cubic")
    yield sample((2, 3, 4, 5), (3, 6), fenced=True)
    yield sample((2, 3, 5, 4), (19, 17), padding_mode="border", align_corners=True, grid="first", accumulate=True)
    yield sample((1, 2, 1, 3), (5, 5), padding_mode="reflection", align_corners=True, points=uniform(-9, 9))
    yield sample((1, 3, 3, 3), (40, 41), padding_mode="border", points=uniform(-9, 2), values="crowded")
    yield sample((1, 2, 4, 8), (5, 3), points=repeating(-1, -0.75, 0.125, 1, 0.875, 1e30, -1.25), values="exact")
    yield last((2, 36, 5, 4), (6, 7), padding_mode="reflection", dy="first", grid="sliced", fenced=True)
    yield last((2, 3, 4, 5), (13, 11), fenced=True)  # Fewer channels than the narrowest vector has lanes.
    yield last((1, 16, 2, 2), (37, 31), points=uniform(-0.5, 0.4), values="crowded")
    yield sample((2, 5, 6, 12), (4, 3), layout="", channel_axis=-1, dy="broadcast")
    yield sample((2, 3, 5, 4), (9, 7), mode="nearest", padding_mode="reflection")
    yield sample((1, 2, 4, 8), (5, 3), mode="nearest", points=repeating(-1, -0.75, 0.5, 1, 0.25), values="ties")
    yield cubic((2, 3, 5, 6), (7, 8))
    yield cubic((2, 3, 2, 3), (21, 20), padding_mode="border", out="strided")
    yield cubic((1, 2, 5, 2), (9, 8), padding_mode="reflection", points=uniform(-5, 5))
    yield cubic((1, 2, 2, 6), (9, 8), padding_mode="reflection", align_corners=True)
    yield sample((2, 2, 3, 4, 5), (4, 3, 6))
    yield sample((1, 3, 2, 1, 3), (9, 8, 7), padding_mode="border", align_corners=True)
    yield last((2, 8, 4, 5), (6, 3), "float16", wide=True, gradients=False)
    yield sample((2, 3, 4, 5), (6, 3), "bfloat16")
    yield sample((1, 2, 2, 3), (15, 16), "float64", padding_mode="border")
    yield sample((0, 3, 4, 4), (2, 2))
