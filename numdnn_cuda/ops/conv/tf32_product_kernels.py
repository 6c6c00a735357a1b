"""Products of float32 on Hopper's ring, whose operands are prepared on their way to the tensor cores.

`wgmma` transposes only halves, and reads only the 11 bits of TF32. So the left operand passes through registers,
and helper warps rewrite the right one in its stage: they *turn* it if the depth is not innermost, and *split* it
if the product must have float32's accuracy.

A split value is its nearest TF32 and the rest. Of the four products, that of the two rests is below float32's
rounding. Tensor cores truncate as they add, so they sum only one stage, and the totals are kept outside them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from ...language import (
    ACCUMULATOR,
    FRAGMENT,
    WARP,
    Pointer,
    Registers,
    Vector,
    join,
    load,
    load_fragment,
    recast,
    registers,
    store,
    unroll,
    vector,
    zeros,
)
from ...language.chaining import as_floats, as_fragment, fused
from ...language.hopper import (
    WARPGROUP,
    Panels,
    arrive,
    await_total,
    await_turn,
    init_barrier,
    multiplier,
    publish,
    wait,
)
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.geometry import STAGE_BYTES
from ...skeletons.contraction.geometry import TF32_DEPTH as DEPTH
from ...skeletons.contraction.pipeline_geometry import Stages
from ...skeletons.contraction.ring_kernels import Ring, Turn, open_rings, ring_of
from ...tensor_map import PANEL
from .tf32_geometry import HELPERS, Block

SQUARE = DEPTH * DEPTH  # Elements in a panel of 32 rows.

_STEPS, _RUN = 4, 4  # Instructions in a stage, and elements in 16 bytes.
_LOST_BITS = 13  # That TF32 lacks.
_LIFT = 2.0**_LOST_BITS  # With this factor, the rest of even the smallest float32 is in TF32's range.
_DROP = _LIFT**-2
_PAIR, _FRAGMENTS = vector("float32", 2), registers(FRAGMENT, _STEPS)


class Product(NamedTuple):
    open: Callable[[], None]
    ring: Ring
    prepare: Callable[[Turn, int], Turn]  # For the helpers: the next so many stages.
    drain: Callable[[Registers, Turn, int], Turn]  # For the others: add those to the totals.


@cuda.jit(device=True)
def _split(words: Vector) -> tuple[Vector, Vector]:
    """Both parts are lifted. The rest of what is not finite then is NaN."""
    lifted = as_floats(words) * _LIFT
    high = as_fragment("float32", lifted) + (1 << _LOST_BITS - 1) & -(1 << _LOST_BITS)
    return high, as_fragment("float32", lifted - as_floats(high))


@cuda.jit(device=True)
def _at(row: int, run: int) -> int:
    """Of a run of 16 bytes in swizzled panels."""
    return row * DEPTH + (run ^ row % 8) * _RUN


def _preparer(rows: int, turns: bool, splits: bool) -> Callable[[Pointer, Pointer], None]:
    """Makes `prepare(panel, rests)`, for a warp."""
    count = rows * DEPTH // (WARP * _RUN)
    Runs = registers(FRAGMENT, count)

    @cuda.jit(device=True)
    def put(panel: Pointer, rests: Pointer, offset: int, words: Vector) -> None:
        if splits:
            words, rest = _split(words)
            store(rests + offset, rest)
        store(panel + offset, words)

    @cuda.jit(device=True)
    def in_place(panel: Pointer, rests: Pointer) -> None:
        first, runs = cuda.threadIdx.x % WARP * _RUN, zeros(Runs)
        for k in unroll(count):
            runs[k] = load(FRAGMENT, panel + (first + k * WARP * _RUN))
        for k in unroll(count):
            put(panel, rests, first + k * WARP * _RUN, runs[k])

    @cuda.jit(device=True)
    def turned(panel: Pointer, rests: Pointer) -> None:
        """A thread turns two squares of 4 × 4, chosen so that no banks conflict. Even steps come first in every 8."""
        lane, runs = cuda.threadIdx.x % WARP, zeros(Runs)
        deep, aside = lane % 8, lane & 6 ^ lane // 8
        for k in unroll(count):
            runs[k] = load(FRAGMENT, panel + _at(deep // 2 * 8 + deep % 2 + k % 4 * 2, aside ^ k & 4))
        cuda.syncwarp()
        for k in unroll(count):
            first, i = k & 4, k % 4
            words = join(runs[first][i], runs[first + 1][i], runs[first + 2][i], runs[first + 3][i])
            put(panel, rests, _at((aside ^ first) * 4 + i, deep), words)

    return turned if turns else in_place


@cuda.jit(device=True)
def _left(panels: Pointer, step: int) -> Vector:
    thread = cuda.threadIdx.x
    return load_fragment(panels + _at(thread // WARP * BLOCK + thread % BLOCK, 2 * step + thread // BLOCK % 2))


@cuda.jit(device=True)
def _left_turned(panels: Pointer, step: int) -> Vector:
    """A thread's two rows are neighbours in memory, and so are its two steps of the depth."""
    row, deep = cuda.threadIdx.x // 4 * 2, cuda.threadIdx.x % 4 * 2
    mine, run = panels + (row // DEPTH * SQUARE + row % _RUN) + step * 8 * DEPTH, row % DEPTH // _RUN
    return as_fragment("float32", join(load(_PAIR, mine + _at(deep, run)), load(_PAIR, mine + _at(deep + 1, run))))


def prepared(b: Block, turns: bool) -> Product:
    """A warpgroup has 64 rows.

    Operands that it `turns` lie in square panels, with a row for each step of the depth. A thread's totals are then of
    the rows `thread // 4 * 2` and the next.
    """
    tile, splits, barriers, first_rests = b.tile, b.splits, b.ready, b.rests
    ring = ring_of("float32", Stages.of(tile), tile.rows // BLOCK)
    rows, left = min(tile.columns, DEPTH), _left_turned if turns else _left
    panels, prepare_panel, start = tile.columns // rows, _preparer(rows, turns, splits), tile.rows * DEPTH
    begin, multiply = (multiplier(None, Panels(), STAGE_BYTES, adds=adds) for adds in (False, True))
    width = min(tile.columns, PANEL)  # Of the columns that are summed at once. More would need too many registers.
    blocks = width // BLOCK
    Sums = registers(ACCUMULATOR, blocks)

    @cuda.jit(device=True)
    def ready(stage: int) -> Pointer:
        return recast("int64", cuda.shared.array(0, "uint8") + barriers) + stage

    @cuda.jit(device=True)
    def rests_of(stage: int) -> Pointer:
        return recast("float32", cuda.shared.array(0, "uint8") + first_rests) + stage * tile.columns * DEPTH

    @cuda.jit(device=True)
    def open_() -> None:
        """A kernel touches no global memory before this."""
        if cuda.threadIdx.x == 0:
            ring.prepare()
            for stage in unroll(tile.stages):
                init_barrier(ready(stage), HELPERS * WARP)
        open_rings()
        await_turn()

    @cuda.jit(device=True)
    def prepare(turn: Turn, steps: int) -> Turn:
        panel = cuda.threadIdx.x % WARPGROUP // WARP
        for _ in range(steps):
            right, rests = recast("int32", ring.take(turn) + start), recast("int32", rests_of(turn.stage))
            while panel < panels:
                prepare_panel(right + panel * SQUARE, rests + panel * SQUARE)
                panel += HELPERS
            publish()
            arrive(ready(turn.stage))
            panel, turn = panel - panels, ring.advance(turn)
        return turn

    @cuda.jit(device=True)
    def add_rounded(totals: Registers, stage: Pointer, turn: Turn) -> None:
        fragments = zeros(_FRAGMENTS)
        for step in unroll(_STEPS):
            fragments[step] = left(stage, step)
        wait(ready(turn.stage), turn.parity)
        multiply(totals, fragments, stage + start)
        await_total(totals, 0)

    @cuda.jit(device=True)
    def add_split(totals: Registers, stage: Pointer, turn: Turn) -> None:
        highs, rests, sums = zeros(_FRAGMENTS), zeros(_FRAGMENTS), zeros(Sums)
        for step in unroll(_STEPS):
            highs[step], rests[step] = _split(left(stage, step))
        wait(ready(turn.stage), turn.parity)
        for part in unroll(tile.columns // width):
            right = stage + (start + part * width * DEPTH)
            begin(sums, rests, right)
            multiply(sums, highs, rests_of(turn.stage) + part * width * DEPTH)
            multiply(sums, highs, right)
            await_total(sums, 0)
            for block in unroll(blocks):
                totals[part * blocks + block] = fused(sums[block], _DROP, totals[part * blocks + block])
            await_total(totals, 0)  # Or LLVM would put that off, and hold two sets of sums.

    add = add_split if splits else add_rounded

    @cuda.jit(device=True)
    def drain(totals: Registers, turn: Turn, steps: int) -> Turn:
        for _ in range(steps):
            add(totals, ring.take(turn), turn)
            if cuda.threadIdx.x % WARP == 0:
                ring.release(turn.stage)
            turn = ring.advance(turn)
        return turn

    return Product(open_, ring, prepare, drain)
