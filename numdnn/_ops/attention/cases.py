"""Attention. `q` is `(..., heads, queries, size)`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..._numbers import FORMATS
from ...testing._case import Case, Fill, Input, named, normal, repeating, sprinkled, whole
from ...testing._rows import row

_IN_PLACE = "permuted2"  # Of four axes: the heads lie inside the length, as a projection leaves them.


def _case(
    shape: tuple[int, ...],
    keys: int,
    dtype: str = "float32",
    layout: str = "",
    fills: dict[str, Fill] | None = None,
    **options: Any,
) -> Case:
    """`mask` is a shape, with `kind` for its dtype and `lying` for its layout. `shared` are the leading axes of `k`."""
    name, fills = named("attention", shape, f"on{keys}", dtype, layout, **options), fills or {}
    options.pop("values", None)  # It only names the fills.
    leading, value_size = options.pop("shared", shape[:-2]), options.pop("value_size", shape[-1])
    shapes = {"q": shape, "k": (*leading, keys, shape[-1]), "v": (*leading, keys, value_size)}
    inputs = {name: Input(own, dtype, layout, fills.get(name, normal())) for name, own in shapes.items()}
    if "mask" in options:
        kind = options.pop("kind", dtype)
        fill = fills.get("mask", whole(0, 1) if kind == "bool" else normal())
        inputs["mask"] = Input(options.pop("mask"), kind, options.pop("lying", ""), fill)
    if "seeds" in options:
        inputs["seed"] = Input((1,), options.pop("seeds"), fill=whole(-(2**30), 2**30))
    work = math.prod(shape[:-1]) * keys * (shape[-1] + value_size)
    return row(name, "attention", inputs, multiply_adds=work, **options)


def _padding(value: float, hidden: int) -> Fill:
    """It hides the first keys."""
    return lambda random, shape: np.broadcast_to(np.where(np.arange(shape[-1]) < hidden, value, 0.0), shape)


def table() -> Iterator[Case]:
    yield _case((2, 2, 5, 4), 7, mask=(5, 7))
    yield _case((2, 3, 49, 32), 49, layout=_IN_PLACE, mask=(3, 49, 49), fenced=True)
    yield _case((1, 2, 197, 64), 197, layout=_IN_PLACE)
    yield _case((1, 4, 70, 20), 130, shared=(1, 2), value_size=28, causal="lower_right", fenced=True)
    yield _case((2, 1, 130, 8), 70, causal="lower_right")  # The first queries have no key.
    yield _case((1, 1, 70, 8), 130, causal=True, scale=-0.7)  # The last keys have no query.
    yield _case((1, 2, 300, 16), 300, window=(37, 5), mask=(300, 300), kind="bool")
    yield _case((1, 8, 1, 64), 333, shared=(1, 2), causal="lower_right", window=(200, None))  # A step of decoding.
    yield _case((2, 6, 1, 20), 700, shared=(2, 2), mask=(6, 1, 700), fills={"mask": _padding(-math.inf, 300)})
    yield _case((2, 3, 1, 20), 150, layout=_IN_PLACE, mask=(150,), fenced=True)
    yield _case((2, 2, 33, 20), 101, dropout=0.3, seed=2**63 + 5, mask=(2, 1, 1, 101))
    yield _case((2, 2, 33, 20), 40, dropout=0.5, seeds="int32", causal=True, precision="tf32")
    yield _case((1, 1, 9, 8), 9, dropout=1.0, seeds="int64", mask=(9,))
    yield _case((1, 1, 20, 300), 21, value_size=260)
    yield _case((1, 2, 80, 64), 150, precision="tf32", mask=(2, 80, 150))
    # Each way for a mask to repeat, and for its gradient to be summed.
    yield _case((3, 4, 2, 9, 8), 9, mask=(4, 2, 9, 9))
    yield _case((40, 4, 9, 8), 11, shared=(40, 2), mask=(9, 11), lying="transposed", needs=("mask",))
    yield _case((2, 3, 20, 8), 9, mask=(2, 3, 20, 1), needs=("q", "mask"))
    yield _case((2, 3, 2, 1, 5, 4), 6, mask=(2, 1, 2, 1, 5, 6), layout="gapped", out="gapped")
    yield _case((3, 2, 5, 4), 6, shared=(2,), mask=(), accumulate=True)
    yield _case((17, 5), 3, layout="transposed flipped", out="strided", dy="broadcast", needs=("k",))
    yield _case((2, 17, 8), 19, layout="offset", out="offset3", dy="offset2", needs=("v",))
    # No rows, no keys, and no key that counts.
    yield _case((2, 0, 4), 3)
    yield _case((2, 3, 4), 0)
    yield _case((2, 6, 4), 2, mask=(6, 2), fills={"mask": repeating(-math.inf, -math.inf, 0, 1)}, values="empty")
    yield _case((2, 70, 8), 70, fills={"q": normal(0, 300), "k": normal(0, 300)}, values="large")
    yield _case((1, 2, 20, 12), 23, "float64", mask=(20, 23), causal=True, dropout=0.25, seed=1)
    yield from _halves()
    yield from _awkward()


def _halves() -> Iterator[Case]:
    yield _case((2, 3, 49, 32), 49, "bfloat16", _IN_PLACE, mask=(3, 49, 49))
    yield _case((3, 2, 2, 20, 24), 33, "bfloat16", mask=(2, 1, 20, 1))
    yield _case((1, 1, 197, 64), 197, "bfloat16", _IN_PLACE)
    yield _case((1, 2, 100, 40), 170, "bfloat16", shared=(1, 1), causal="lower_right")
    yield _case((1, 1, 260, 64), 260, "bfloat16", window=(70, 9))
    yield _case((2, 1, 64, 64), 128, "bfloat16", mask=(2, 1, 1, 128), dropout=0.1, seeds="int64")
    yield _case((1, 1, 140, 128), 140, "bfloat16", causal=True)
    yield _case((1, 1, 70, 256), 70, "bfloat16", value_size=160)
    yield _case((1, 2, 35, 20), 67, "float16", "offset", mask=(35, 67), kind="bool", value_size=9)
    yield _case((1, 2, 35, 80), 70, "float16", mask=(2, 35, 70), kind="float32", causal=True)


def _awkward() -> Iterator[Case]:
    """Whole tiles are masked, and values that are not finite stand inside and outside the band."""
    for dtype in ("float32", "bfloat16"):
        for word, value in (("infinite", -math.inf), ("lowest", -FORMATS[dtype].largest)):
            yield _case((1, 1, 3, 32), 200, dtype, mask=(3, 200), fills={"mask": _padding(value, 192)}, values=word)
        spoilt = sprinkled(normal(), [math.nan, math.inf])
        banded = partial(
            _case, (1, 2, 75, 64), 75, dtype, shared=(1, 1), window=(40, 0), mask=(75, 75), dropout=0.2, seed=3
        )
        for name in ("q", "k", "v"):
            yield banded(fills={name: spoilt}, values=f"spoilt-{name}")
        yield banded(dy_fill=spoilt, values="spoilt-dy")
        yield _case((1, 3, 9, 32), 9, dtype, mask=(9, 9), fills={"mask": spoilt}, values="spoilt-mask")
