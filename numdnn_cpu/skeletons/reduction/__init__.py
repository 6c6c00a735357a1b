"""Sums that are split between items: each writes a part, and one more kernel adds the parts in order."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from numdnn.backend import Order, Planner, Tensor, accumulator_dtype
from numdnn.backend.problems.conv import ConvBackwardWeight
from numdnn.backend.problems.elementwise import Transform

from ...launch import Work, launch, variant_of
from ...variants import Shape
from ..blocking import ITEM_ELEMENTS, cut
from ..geometry import FETCH_AHEAD, SHORT_SUM
from .geometry import Channels, Totals

_VECTORS = 2
_MOST_PARTS = 128  # Of a channel's sum, unless the parts would then be long runs in one plane.
_FEWEST_ROWS = 64  # With fewer, the parts would be a fair share of the data.


def channel_tile(plan: Planner, dtype: str) -> Shape:
    return variant_of(plan).shape(1, _VECTORS, dtype)


def totals_of(plan: Planner, parts: Tensor, scale: float = 1.0) -> Totals:
    """`parts` is dense, with the parts on its first axis and the results on its last."""
    elements = cut(parts.shape[-1], ITEM_ELEMENTS // parts.shape[0], channel_tile(plan, "float64").columns)
    return Totals(elements, parts.shape[0], math.prod(parts.shape[1:]), scale)


def add_up(plan: Planner, parts: Tensor, y: Tensor) -> None:
    g = totals_of(plan, parts)
    work = Work(g.elements.blocks, parts.nbytes + y.nbytes)
    launch(plan, "reduction.totals", (channel_tile(plan, "float64"),), work, g, [parts, y])


@contextmanager
def split_weights(plan: Planner, problem: ConvBackwardWeight, order: Order, splits: int) -> Iterator[Tensor]:
    """Where the block's kernel writes `splits` weight gradients, each dense in `order`. Their sum goes to `dweight`."""
    dweight, dtype = problem.dweight, accumulator_dtype(problem.dweight.dtype)
    in_place = dweight.dtype == dtype and dweight.is_dense(order) and not problem.accumulate
    total = dweight if in_place else plan.scratch(dweight.shape, dtype, order)
    # One part is added up too if that is cheap, so that a larger batch needs no other kernel.
    parts = plan.scratch((splits, dweight.size), dtype) if splits > 1 or dweight.size <= ITEM_ELEMENTS else total
    yield parts
    if parts is not total:
        add_up(plan, parts, total)
    if not in_place:
        plan.run(Transform(x=total, y=dweight, accumulate=problem.accumulate))


def channel_layout(shape: tuple[int, ...], planar: bool, columns: int, reduces: bool) -> Channels:
    """Blocks of a dense `(N, C, ...)`, channels first if it is `planar` and otherwise last."""
    batch, channels, plane = shape[0], shape[1], math.prod(shape[2:])
    rows, planes, width = (batch, channels, plane) if planar else (batch * plane, 1, channels)
    long_run = reduces and planar
    blocks = cut(width, max(ITEM_ELEMENTS, width // _MOST_PARTS if long_run else 0), columns)
    height = ITEM_ELEMENTS // blocks.block
    if reduces:
        height = max(height, rows * (blocks.blocks if planar else 1) // _MOST_PARTS, 1 if planar else _FEWEST_ROWS)
    ahead = FETCH_AHEAD + (SHORT_SUM * width if reduces and not planar else 0)
    return Channels(cut(rows, height), planes, blocks, channels, ahead)


def items_of(layout: Channels) -> int:
    return layout.rows.blocks * layout.planes * layout.columns.blocks


def parts_for(plan: Planner, layout: Channels, planar: bool) -> Tensor:
    """Room for the two sums per channel that each block gives."""
    return plan.scratch((layout.rows.blocks * (layout.columns.blocks if planar else 1), 2, layout.channels), "float64")
