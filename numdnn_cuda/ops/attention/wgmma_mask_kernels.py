"""A mask for Hopper's attention. Each thread reads its own terms, which are under way while the scores are found."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda

from ...language import (
    ACCUMULATOR,
    Registers,
    Vector,
    convert,
    join,
    load,
    registers,
    scalar,
    unroll,
    vector,
    where,
    zeros,
)
from ...language.chaining import fused
from .geometry import BLOCK, Attending
from .score_kernels import HIDDEN, Head, my_columns, my_rows, row_of
from .wgmma_geometry import Duet


def scorer(t: Duet) -> tuple[Any, Callable[..., None], Callable[..., Vector]]:
    """The type of a warp's terms of a tile, `fetch(g, head, row, other, terms)`, and `score(g, dots, terms, j)`."""
    if not t.mask:
        nothing = cuda.jit(lambda g, head, row, other, terms: None, device=True)
        return (
            registers(ACCUMULATOR, 1),
            nothing,
            cuda.jit(lambda g, dots, terms, j: fused(dots, g.scale, 0.0), device=True),
        )
    owns_keys, is_boolean, blocks = t.result == "dk", t.mask == "uint8", t.others // BLOCK
    Stored = vector(t.mask, 1 if owns_keys else 2)  # Only neighbouring keys are adjacent.
    Terms = registers(Stored, blocks, 4, 2)

    @cuda.jit(device=True)
    def fetch(g: Attending, head: Head, first_row: int, first_other: int, terms: Registers) -> None:
        upper, near = scalar(my_rows(first_row)[0]), scalar(my_columns(first_other)[0])
        corner = row_of(g.mask, head, near) + upper if owns_keys else row_of(g.mask, head, upper) + near
        for j in unroll(blocks):
            for pair in unroll(4):
                down, across = pair % 2 * 8, j * BLOCK + pair // 2 * 8
                if owns_keys:
                    for k in unroll(2):
                        inside = (down < g.band.others - upper) & (across + k < g.band.rows - near)
                        terms[j, pair, k] = load(Stored, corner + down + (across + k) * g.mask.row, inside)
                else:
                    inside = (down < g.band.rows - upper) & (across < g.band.others - near)
                    terms[j, pair, 0] = load(Stored, corner + down * g.mask.row + across, inside)

    @cuda.jit(device=True)
    def pair_of(terms: Registers, j: int, pair: int) -> Vector:
        if owns_keys:
            return join(convert("float32", terms[j, pair, 0]), convert("float32", terms[j, pair, 1]))
        return convert("float32", terms[j, pair, 0])

    @cuda.jit(device=True)
    def score(g: Attending, dots: Vector, terms: Registers, j: int) -> Vector:
        block = join(pair_of(terms, j, 0), pair_of(terms, j, 1), pair_of(terms, j, 2), pair_of(terms, j, 3))
        return fused(dots, g.scale, where(block == 0.0, HIDDEN, zeros(ACCUMULATOR)) if is_boolean else block)

    return Terms, fetch, score
