"""The product of a tile's rows with a packed panel."""

import functools
from collections.abc import Callable
from typing import Any

from numba import njit

from ...language import Pointer, Tile, Values, load, pair_products, prefetch, resize, settled, splat

_SUMS_IN_FLIGHT = 8  # Two FMA units with a latency of four cycles. A smaller tile would be no faster.
Ahead = tuple[Pointer, int]  # What will be needed next, and how many of its elements to fetch per step.


@functools.cache
def multiplier(T: Tile, listed: bool = False, hungry: bool = False) -> Callable[..., Values]:
    """The inner loop of every dense convolution. With its operands in cache, the FMA units bound it.

    If `listed`, the depth is given as a list of the steps to take, which begins with their number.
    A step fetches one cache line of what is ahead, or if `hungry` as many as it uses.
    """
    in_pairs, FETCHED = T.element == "int32", T.with_rows(1) if hungry else Tile(1, 1, 1, T.element)
    columns, fewer = T.columns, T.rows - _SUMS_IN_FLIGHT // T.vectors
    can_shrink = fewer * T.vectors >= _SUMS_IN_FLIGHT
    SHORT = T.with_rows(fewer) if can_shrink else T
    multiply_short: Any = multiplier(SHORT, listed, hungry) if can_shrink else None

    @njit
    def multiply(
        sums: Values, rows: Pointer, count: int, step: int, panel: Pointer, depth: Any, ahead: Ahead
    ) -> Values:
        """Add `rows @ panel`, where the rows from `count` on repeat the last and a row's elements are `step` apart."""
        if can_shrink and count <= fewer:
            return resize(T, multiply_short(resize(SHORT, sums), resize(SHORT, rows), count, step, panel, depth, ahead))
        upcoming, pace = ahead
        for i in range(depth[0] if listed else depth):
            k = depth[i + 1] if listed else i
            if in_pairs:
                sums += pair_products(load(T, panel + k * columns), splat(T, rows + k * step))
            else:
                sums += load(T, panel + k * columns) * splat(T, rows + k * step)
            prefetch(upcoming + k * pace, FETCHED)
        return settled(sums)

    return multiply
