"""Convolution of bytes on Hopper's pipeline.

A stage is twice as deep as one of halves, and takes as long. The tensor cores bound a deep product, and
the epilogue or memory a shallow one.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda

from numdnn.backend import FLOAT8

from ...arguments import Divisor
from ...language import Pointer, Registers, Vector, join, load, recast, registers, store, unroll, vector, zeros
from ...language.hopper import (
    WARPGROUP,
    Panels,
    await_total,
    claim_registers,
    multiplier,
    shed_registers,
    warpgroup_barrier,
)
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.duet_kernels import my_group
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.geometry import Outputs, Pixels, Sliding, Tile
from ...skeletons.contraction.pipeline_geometry import ByteLayout
from ...skeletons.contraction.pipeline_kernels import (
    Taps,
    first_column,
    first_row,
    no_errand,
    pipeline,
    window_producer,
)
from ...skeletons.contraction.ring_kernels import Ring, Turn
from ...skeletons.epilogue.quantized_geometry import Requantization, Scaling, sum_dtype
from ...skeletons.epilogue.quantized_kernels import Terms, requantizer, terms_reader
from ...target import WIDEST
from ...tensor_map import PANEL

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 32, 160  # Of four warpgroups.
_WORDS, _REALS, _BYTES = vector("int32", 2), vector("float32", 2), vector("int32", WIDEST // 4)

_Corner = tuple[int, int]  # A warpgroup's first pixel and first filter.


def _drain_by_stage(ring: Ring, tile: Tile, depth: int) -> Callable[..., Turn]:
    """Tensor cores keep 14 bits of a sum of float8. So they sum only a stage, and the totals are kept outside them."""
    blocks, panels = tile.columns // BLOCK, Panels(False, PANEL, depth)
    Sums, multiply = registers(vector("float32", 8), blocks), multiplier(panels, panels, depth, adds=False)

    @cuda.jit(device=True)
    def drain(totals: Registers, turn: Turn, steps: int, errand: None) -> Turn:
        sums, mine = zeros(Sums), my_group() * PANEL * depth
        for _ in range(steps):
            stage = ring.take(turn)
            multiply(sums, stage + mine, stage + tile.rows * depth)
            await_total(sums, 0)
            if cuda.threadIdx.x % WARPGROUP == 0:
                ring.release(turn.stage)
            for block in unroll(blocks):
                totals[block] += sums[block]
            turn = ring.advance(turn)
        return turn

    return drain


def convolve(dtype: str, tile: Tile, depth: int, ending: Requantization) -> Callable[..., None]:
    """Rows are output pixels and columns are filters, and a panel is `depth` channels wide.

    A thread has only two adjacent results. Floats go straight to memory, and bytes are first
    gathered in shared memory, so that they leave in whole rows.
    """
    groups, columns, rounds = tile.rows // PANEL, tile.columns, ceil_div(tile.columns, WARPGROUP)
    layout, runs, is_float = ByteLayout.of(tile, depth), columns // WIDEST, ending.dtype == "float32"
    borrows = tile.threads % WARPGROUP == 0  # Registers, from the last warpgroup.
    Totals = registers(vector(sum_dtype(dtype), 8), columns // BLOCK)
    Words, Reals = registers(vector("int32"), rounds), registers(vector("float32"), rounds)
    product = pipeline(dtype, tile, False, False, no_errand, depth)
    drain = _drain_by_stage(product.ring, tile, depth) if dtype == FLOAT8 else product.drain
    produce, read, requantize = (
        window_producer(product.ring, tile, False, depth),
        terms_reader(1),
        requantizer(ending, dtype != FLOAT8),
    )

    @cuda.jit(device=True)
    def terms_at(table: Pointer, column: int) -> Terms:
        reals = recast("float32", table + column)
        return Terms(load(_WORDS, table + column), load(_REALS, reals + columns), load(_REALS, reals + 2 * columns))

    @cuda.jit(device=True)
    def finish(totals: Registers, table: Pointer, staging: Pointer, y: Outputs, corner: _Corner, s: Scaling) -> None:
        row = first_row(cuda.threadIdx.x % WARPGROUP)
        for eighth in unroll(columns // 8):
            column = eighth * 8 + first_column()
            terms, sums = terms_at(table, column), totals[eighth // 2]
            for half in unroll(2):
                lane, line = eighth % 2 * 4 + half * 2, row + half * 8
                value = requantize(join(sums[lane], sums[lane + 1]), terms, s)
                if is_float:
                    _put(y, corner[0] + line, corner[1] + column, value)
                else:
                    store(staging + (line * layout.pitch + column), value)

    @cuda.jit(device=True)
    def send(staging: Pointer, y: Outputs, corner: _Corner) -> None:
        for k in unroll(PANEL * runs // WARPGROUP):
            line = k * (WARPGROUP // runs) + cuda.threadIdx.x % WARPGROUP // runs
            column = cuda.threadIdx.x % runs * WIDEST
            pixel, channel = corner[0] + line, corner[1] + column
            run = load(_BYTES, recast("int32", staging + (line * layout.pitch + column)))
            target = recast("int32", y.data + (pixel * y.pitch + channel))
            store(target, run, (pixel < y.pixels) & (channel < y.filters))

    @cuda.jit
    def kernel(
        x: Pixels, weight: Pointer, taps: Taps, y: Outputs, g: Sliding, tiles: int, across: Divisor, s: Scaling
    ) -> None:
        group, thread = my_group(), cuda.threadIdx.x % WARPGROUP
        mine = cuda.shared.array(0, dtype) + layout.ring + group * layout.part
        table, staging = recast("int32", mine), mine + layout.table
        product.open()
        if group == groups:
            if borrows:
                shed_registers(_PRODUCER_REGISTERS)
            if thread == 0:
                produce(x, weight, taps, g, tiles, across)
            return

        if borrows:
            claim_registers(_CONSUMER_REGISTERS)
        turn, corrections, gains, biases = Turn(0, 0), zeros(Words), zeros(Reals), zeros(Reals)
        for index in range(cuda.blockIdx.x, tiles, cuda.gridDim.x):
            down, aside = divmod(index, across)
            corner, totals = (down * tile.rows + group * PANEL, aside * columns), zeros(Totals)
            for k in unroll(rounds):
                corrections[k], gains[k], biases[k] = read(s, min(corner[1] + k * WARPGROUP + thread, y.filters - 1))
            turn = drain(totals, turn, g.taps * g.panels, None)

            for k in unroll(rounds):
                if k * WARPGROUP + thread < columns:
                    entry = table + (k * WARPGROUP + thread)
                    store(entry, corrections[k])
                    store(recast("float32", entry + columns), gains[k])
                    store(recast("float32", entry + 2 * columns), biases[k])
            warpgroup_barrier(group + 1)
            finish(totals, table, staging, y, corner, s)
            warpgroup_barrier(group + 1)
            if not is_float:
                send(staging, y, corner)

    return kernel


@cuda.jit(device=True)
def _put(y: Outputs, pixel: int, channel: int, value: Vector) -> None:
    store(y.data + (pixel * y.pitch + channel), value, (pixel < y.pixels) & (channel < y.filters))
