"""Dense, grouped and transposed convolutions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from ...backend import FLOATS
from ...testing import _rows as rows
from ...testing._case import Case, normal, sprinkled
from ...testing._rows import HALVES, ORDERS
from . import depthwise_cases

dense = partial(rows.conv, "conv")
grouped = partial(rows.conv, "grouped")
transposed = partial(rows.conv, "transposed", op="conv_transpose")

_ONE_NAN: dict[str, Any] = {"fill": sprinkled(normal(), [math.nan]), "values": "nan", "gradients": False}


def table() -> Iterator[Case]:
    for part in (_types, _sizes, _geometry, _epilogues, _layouts, _groups, _transposed, depthwise_cases.table):
        yield from part()


def _types() -> Iterator[Case]:
    for dtype in FLOATS:
        for order in ORDERS:
            # Channels that fill 16-byte vectors but no tile, and pixels that end inside a tile.
            yield dense((2, 24, 9, 7), 40, 3, dtype, order, padding=1, bias=True, activation="relu")
            # Odd channels allow no vector.
            yield dense((2, 5, 8, 9), 7, 3, dtype, order, stride=2, padding=1, bias="wide", residual=True)
    for dtype in HALVES:
        # Whole 64-channel blocks, as TMA wants them, and 130 pixels: a tile of 128 and a tail.
        yield dense((1, 64, 10, 13), 128, 1, dtype, bias="wide", residual=True, activation="relu6", constant=True)
        yield dense((1, 64, 6, 7), 64, 3, dtype, padding=1, accumulate=True)
    for order in ORDERS:
        yield dense((2, 24, 9, 7), 40, 3, "float32", order, padding=1, bias=True, precision="tf32")
        yield dense((2, 16, 9, 7), 16, 3, "float32", order, padding=1, residual=True, precision="strict")
    yield dense((2, 40, 9, 8), 150, 3, layout="first", bias=True, residual=True, activation="relu", precision="tf32")
    yield dense((1, 64, 10, 13), 72, 1, precision="tf32", accumulate=True, constant=True)
    yield dense((2, 5, 8, 9), 7, 3, stride=2, precision="tf32", activation="relu")
    yield dense((3, 96, 14, 13), 160, 3, stride=2, padding=1, precision="tf32", residual=True)


def _sizes() -> Iterator[Case]:
    for dtype, order in (("float32", "last"), ("float32", "first"), ("float16", "last")):
        # Stems have three channels, which fill no vector.
        yield dense((2, 3, 23, 22), 32, 3, dtype, order, stride=2, padding=1, bias=True, activation="relu6")
        yield dense((1, 3, 21, 24), 64, 7, dtype, order, stride=2, padding=3, constant=True)
        yield dense((2, 3, 16, 16), 24, 4, dtype, order, stride=4)
        # Several tiles of pixels and of channels, with a tail in each and in the reduction.
        yield dense((3, 136, 13, 15), 264, 3, dtype, order, padding=1, bias=True, residual=True, activation="relu")
        yield dense((2, 200, 17, 19), 136, 1, dtype, order, constant=True)
        # Multiples of 64, with tiles that cross from one image into the next.
        yield dense((5, 128, 14, 14), 192, 3, dtype, order, stride=2, padding=1, constant=True, bias=True)
        yield dense((3, 192, 9, 9), 320, 1, dtype, order, stride=2)
        # Few pixels under a long reduction, and the reverse: each invites a split sum.
        yield dense((1, 1024, 3, 3), 64, 3, dtype, order, padding=1, bias=True, activation="relu")
        yield dense((4, 8, 61, 67), 16, 3, dtype, order, padding=1, accumulate=True)
        # One of everything, where every memory order fits.
        yield dense((1, 1, 1, 1), 1, 1, dtype, order, bias=True)
        yield dense((2, 1, 9, 9), 8, 3, dtype, order)
        yield dense((2, 16, 6, 6), 1, 3, dtype, order)
        # A tail of channels must not read the next pixel and trust a zero weight.
        yield dense((1, 72, 6, 6), 80, 1, dtype, order, exact=False, **_ONE_NAN)
        yield dense((1, 12, 7, 7), 16, 3, dtype, order, padding=1, exact=False, precision="strict", **_ONE_NAN)
    yield dense((3, 128, 13, 15), 256, 3, "bfloat16", padding=1, bias=True, residual=True, activation="relu")
    yield dense((2, 3, 4, 9, 8), 16, (3, 5, 5), "float16", stride=(1, 2, 2), padding=(1, 2, 2))  # A video's stem.
    yield dense((2, 24, 9, 7), 3, 1, "float16", needs=("weight",))  # A head's few filters fill no vector either.
    # More tiles than a large GPU has multiprocessors, so that a persistent kernel comes round again.
    yield dense((8, 64, 56, 56), 128, 1, "float16", bias=True, residual=True, exact=False)
    # Winograd's tiles: whole ones, a partial one on each axis, and an image smaller than one.
    for size, padding in (((12, 12), 1), ((15, 18), 0), ((2, 3), 2)):
        yield dense((2, 64, *size), 80, 3, padding=padding, bias=True, activation="relu", constant=padding == 1)
    yield dense((0, 3, 5, 5), 4, 3, bias=True)
    # More images than a grid's second axis can count.
    yield dense((66000, 2, 2), 3, 2, layout="first", exact=False)


def _geometry() -> Iterator[Case]:
    for dtype, order, channels in (("float32", "last", 8), ("float32", "first", 6), ("float16", "last", 64)):
        case = partial(dense, dtype=dtype, layout=order)
        yield case((2, channels, 37), 16, 5, padding=((4, 0),), bias=True)  # Causal.
        yield case((2, channels, 40), 16, 3, stride=3, dilation=2, padding="same")
        yield case((1, channels, 4, 5, 6), 8, 3, padding=1, residual=True)
        yield case((2, channels, 5, 6, 7), 8, (2, 1, 3), stride=(2, 1, 2), padding=(1, 0, 1), dilation=(2, 1, 1))
        yield case((1, channels, 11, 12), 16, 3, dilation=2, padding=2, activation="relu")
        yield case((1, channels, 9, 10), 16, (1, 7), padding=(0, 3))
        yield case((1, channels, 10, 11), 16, (4, 2), stride=(1, 2), padding="same")  # More padding after.
        # A stride beyond the filter, and one that shares a factor with the dilation, leave inputs unread.
        yield case((2, channels, 11, 10), 16, 2, stride=3, padding="valid", accumulate=True)
        yield case((1, channels, 12, 13), 16, 3, stride=2, dilation=2, padding=((0, 1), (2, 1)))
        # Padding beyond the filter: some outputs see nothing else.
        yield case((1, channels, 4, 5), 16, 1, padding=2, bias=True)
        yield case((1, channels, 2, 2), 8, 5, padding=2)


def _epilogues() -> Iterator[Case]:
    for dtype, order, channels in (("float32", "last", 16), ("float32", "first", 16), ("float16", "last", 64)):
        case = partial(dense, (1, channels, 6, 7), channels, 3, dtype, order, padding=1)
        yield case(bias=True, residual=True, activation="relu6", accumulate=True)
        yield case(residual=True, activation="relu", in_place="residual")
        yield case(bias="strided", residual="first" if order == "last" else "last", constant=True)
        yield case(bias=True, activation="relu", needs=("weight",))
        yield case(bias=True, residual=True, needs=("x", "bias"))
    yield dense((1, 16, 6, 7), 24, 1, bias=True, residual=True, activation="silu")
    yield dense((1, 64, 6, 7), 64, 1, "float16", bias="wide", activation="gelu", accumulate=True)
    yield dense((1, 5, 6, 7), 7, 2, layout="first", bias=True, activation=("leaky_relu", 0.2))


def _layouts() -> Iterator[Case]:
    for dtype in ("float32", "float16"):
        case = partial(dense, (2, 16, 6, 7), 24, 3, dtype, padding=1, bias=True)
        yield case("", channel_axis=-1, residual=True)
        yield case("last", weight="first", constant=True)
        yield case("first", weight="last")
        yield case("last", weight="transposed", out="first", dy="first")
        yield case("first", out="last", dy="last", accumulate=True)
        yield case("last offset", out="offset3", dy="offset2", weight="last offset", residual="last offset")
        yield case("last sliced", out="sliced", dy="sliced", residual="last sliced")
        yield case("last strided", out="strided", dy="broadcast", accumulate=True)
        yield case("first flipped", out="flipped", weight="flipped", residual="broadcast")
    yield dense((1, 64, 6, 7), 64, 1, "float16", "last sliced", out="sliced", dy="sliced", accumulate=True)
    yield dense((2, 6, 9), 5, 3, layout="transposed", channel_axis=-1)


def _groups() -> Iterator[Case]:
    for dtype, order in (("float32", "last"), ("float32", "first"), ("float16", "last")):
        case = partial(grouped, dtype=dtype, layout=order)
        yield case((2, 32, 7, 8), 48, 3, groups=2, padding=1, bias=True, activation="relu")
        # ResNeXt's groups of 4 and 8 channels are narrower than any tile.
        yield case((2, 128, 7, 7), 128, 3, groups=32, padding=1, constant=True, residual=True)
        yield case((1, 64, 9, 9), 64, 3, groups=8, stride=2, padding=1, accumulate=True)
        yield case((2, 9, 11), 15, 3, groups=3, dilation=2, bias=True)  # Groups that start at odd channels.
        yield case((1, 128, 6, 6), 256, 1, groups=2, bias=True)
        yield case((2, 12, 5, 5), 4, 3, groups=4)  # One output in each group, which is not depthwise.
    # Several tiles in each group, with unequal sides.
    yield grouped((2, 384, 9, 8), 768, 3, "bfloat16", groups=3, stride=2, padding=1, bias=True)
    yield grouped((1, 128, 5, 6), 256, 3, "float16", groups=16, stride=2, padding=1, constant=True)
    # Wider groups in a part of a 64-channel slab, with odd padding, and with several images in a strip of columns.
    yield grouped((5, 80, 6, 11), 80, 3, "bfloat16", groups=5, padding=((0, 2), (1, 0)), bias=True, activation="relu")
    yield grouped((3, 96, 8, 37), 96, 3, "bfloat16", groups=3, stride=2, padding=1)
    yield grouped((1, 16, 3, 4, 5), 32, 2, "bfloat16", groups=2, bias="wide")
    yield grouped((1, 6, 5, 5), 9, 3, "float64", "first", groups=3, stride=2)


def _transposed() -> Iterator[Case]:
    for dtype, order in (("float32", "last"), ("float32", "first"), ("float16", "last")):
        case = partial(transposed, dtype=dtype, layout=order)
        yield case((2, 16, 5, 6), 24, 4, stride=2, padding=1, bias=True)
        yield case((1, 64, 4, 5), 64, 3, stride=2, padding=1, output_padding=1, constant=True)
        yield case((2, 5, 7), 3, 2, stride=3, bias="wide", accumulate=True)  # Some outputs hold only the bias.
        yield case((1, 8, 3, 4, 3), 8, 2, stride=2, groups=2)
        yield case((1, 16, 6, 5), 16, 3, stride=2, padding="same", groups=16, bias=True)
        yield case((1, 16, 6, 5), 16, 3, padding=1, groups=16, bias=True)
    yield transposed((1, 6, 5, 4), 4, 3, "float64", "", dilation=2, channel_axis=-1, bias=True)
