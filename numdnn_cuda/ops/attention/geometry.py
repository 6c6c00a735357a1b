"""The arguments of attention's kernels, and what is compiled into them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from numdnn.backend import ITEMSIZES, Tensor, accumulator_dtype
from numdnn.backend.problems.attention import DRAW_BITS, Attention, AttentionBackward

from ...arguments import Divisor, Long, check_counts, optional, real
from ...skeletons.blocking import round_up
from ...skeletons.contraction.fragments import BLOCK
from ...target import WARP, WIDEST

SUMMARY = 4  # For the gradient, a query has its largest score, its sum's logarithm, `sum(dy * y)` and dropout's word.
LINE = 128  # Bytes, across all the banks of shared memory.
LEVEL = 128  # The copies that are made of each term of a mask that is the same for all keys. No tile is wider.

Either = Attention | AttentionBackward


def mask_dtype(p: Either) -> str | None:
    """As the kernels read it."""
    return None if p.mask is None else "uint8" if p.mask.dtype == "bool" else p.mask.dtype


class Rows(NamedTuple):
    """An array of five axes, and its strides."""

    data: Any
    outer: int
    inner: int
    head: int
    row: int
    column: int

    @classmethod
    def of(cls, tensor: Tensor | None, dtype: str) -> Rows:
        tensor = replace(tensor, dtype="uint8") if tensor and tensor.dtype == "bool" else tensor
        return cls(optional(tensor, dtype), *map(Long, tensor.strides[-5:] if tensor else (0,) * 5))


class Band(NamedTuple):
    """Each of `rows` queries or keys meets those of the `others` from `before` its own place to `after` it."""

    rows: int
    others: int
    before: int
    after: int


class Attending(NamedTuple):
    """A problem, in either direction."""

    q: Rows
    k: Rows
    v: Rows
    mask: Rows
    y: Rows
    stats: Any
    seed: Any
    inner: Divisor
    heads: Divisor
    group: Divisor
    size: int
    value_size: int
    band: Band  # Of the queries.
    scale: float
    threshold: Long  # That a whole word must reach, without its sign.
    share: float  # Of the weights, that dropout keeps.
    boost: float
    seed_offset: int
    unguarded: bool
    span: int = 0  # If there is one, the outer axis counts parts of the keys, which have so many each.

    @classmethod
    def of(cls, p: Either) -> Attending:
        dtype, (queries, keys) = p.q.dtype, p.scores[3:]
        check_counts(2 * (queries + keys), math.prod(p.scores[:3]))
        arrays: Any = {name: Rows.of(getattr(p, name), dtype) for name in ("q", "k", "v", "mask", "y")}
        return cls(
            **arrays,
            stats=optional(p.stats, accumulator_dtype(dtype)),
            seed=optional(p.seed, "int64"),
            inner=Divisor.of(p.scores[1]),
            heads=Divisor.of(p.scores[2]),
            group=Divisor.of(p.group),
            size=p.q.shape[4],
            value_size=p.v.shape[4],
            band=Band(queries, keys, *p.band),
            scale=real(p.scale, dtype),
            threshold=Long(min(p.threshold << 32 - DRAW_BITS, 2**32 - 1)),
            share=real(1 - p.dropout, dtype),
            boost=real(p.boost, dtype),
            seed_offset=Long(p.seed_offset),
            unguarded=p.unguarded,
        )


class Repeats(NamedTuple):
    """How the scores' five axes, counted in tiles, go into a mask's gradient. The radices run from the last axis."""

    kept: tuple[Divisor, ...]  # 1 on an axis that is summed. What is left of a number is its part.
    summed: tuple[Divisor, ...]  # 1 on the others. The first axis needs none.
    terms: int  # In each sum.
    run: int  # Of those in a part.
    rows: int  # Of the result.
    columns: int
    part: int  # The stride from one part's result to the next.

    @classmethod
    def of(cls, shape: tuple[int, ...], tiles: tuple[int, ...], run: int, sums: Tensor) -> Repeats:
        kept = [count if size > 1 else 1 for size, count in zip(shape, tiles, strict=True)]
        summed = [count // own for count, own in zip(tiles, kept, strict=True)]
        outside, inside = (tuple(map(Divisor.of, counts[::-1])) for counts in (kept, summed[1:]))
        return cls(outside, inside, math.prod(summed), run, sums.shape[-2], sums.shape[-1], Long(sums.strides[0]))


class Shelf(NamedTuple):
    """A matrix in shared memory. The 16-byte runs of its rows are shuffled, or else the rows are padded by one."""

    dtype: str
    rows: int
    columns: int
    is_swizzled: bool = False

    @property
    def run(self) -> int:
        return WIDEST // ITEMSIZES[self.dtype]

    @property
    def pitch(self) -> int:
        return self.columns + (0 if self.is_swizzled else self.run)

    @property
    def nbytes(self) -> int:
        return self.rows * self.pitch * ITEMSIZES[self.dtype]


class Tiling(NamedTuple):
    """A block owns some rows, which are queries or keys, and the others pass by it a tile at a time."""

    result: str  # "y", "dq", "dk" (with dv) or "dmask".
    dtype: str
    arithmetic: str  # "portable", "mma", or "split" for float32 as three TF32 products.
    width: int  # Head sizes are padded to it.
    mask: str | None  # Its dtype.
    mask_has_rows: bool
    drops: bool
    scales_late: bool  # A positive scale with no mask can wait until the largest product is subtracted.
    is_banded: bool  # And its products, being the tensor cores', cannot leave out the pairs that do not meet.
    warps: int = 4
    tall: int = 1  # A warp's accumulators down its own rows,
    broad: int = 1  # and across a tile of the others.
    slices: int = 1  # So many blocks share the result's columns, and each finds all the scores.
    is_whole: bool = False  # A head is one tile. Then "dq" and "dmask" come with dk and dv.
    is_careful: bool = False  # Its products leave out the pairs that do not meet.

    @property
    def careful(self) -> Tiling:
        """For the same rows, slowly, and in few registers."""
        return self._replace(broad=1, slices=self.width // BLOCK, is_careful=True)

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def rows(self) -> int:
        return self.warps * self.tall * BLOCK

    @property
    def others(self) -> int:
        return self.broad * BLOCK

    @property
    def across(self) -> int:
        """A warp's accumulators across a result."""
        return self.width // (self.slices * BLOCK)

    @property
    def registers(self) -> int:
        """Those that a thread's accumulators take."""
        sums = {
            "y": self.across,
            "dq": self.across,
            "dk": 2 * self.across,
        }.get(self.result, self.broad)
        blocks = self.tall * (sums + self.broad * self.own_shelves)
        return blocks * BLOCK**2 // WARP * ITEMSIZES[accumulator_dtype(self.dtype)] // 4

    @property
    def own_shelves(self) -> int:
        return 1 if self.result == "y" else 2

    @property
    def own(self) -> Shelf:
        in_lines = ITEMSIZES[self.dtype] == 2 and self.arithmetic == "mma" and self.across * BLOCK * 2 % LINE == 0
        return Shelf(self.dtype, self.rows, self.width, in_lines)

    @property
    def passing(self) -> Shelf:
        return self.own._replace(rows=self.others)

    @property
    def masks(self) -> Shelf:
        queries, keys = (self.others, self.rows) if self.result == "dk" else (self.rows, self.others)
        return Shelf(self.mask or self.dtype, (queries if self.mask_has_rows else 1) * bool(self.mask), keys)

    @property
    def factors(self) -> Shelf:
        """For a whole head's gradients, two of these follow the one stage."""
        return Shelf(self.dtype, self.rows, self.others, True)

    @property
    def summary_start(self) -> int:
        return 2 * self.passing.nbytes + self.masks.nbytes

    @property
    def stage_bytes(self) -> int:
        """A stage has two tiles of the others, then the mask's, and then any summaries of queries."""
        summaries = self.others * SUMMARY * ITEMSIZES[accumulator_dtype(self.dtype)] * (self.result == "dk")
        return round_up(self.summary_start + summaries, LINE)

    @property
    def first_stage(self) -> int:
        """It follows a line for the alarm of a band, and the block's own rows."""
        return LINE + self.own_shelves * self.own.nbytes

    @property
    def shared_bytes(self) -> int:
        second = self.stage_bytes * (self.result != "dmask")
        second = 2 * self.factors.nbytes * (self.result != "y") if self.is_whole else second
        own = self.first_stage + self.stage_bytes + second
        return max(own, self.careful.shared_bytes) if self.is_banded and not self.is_careful else own
