"""Convolution of float32 on Hopper's pipeline, whose copy engine rounds the operands to TF32.

A stage is half as deep as one of halves, and takes as long, so the tensor cores bound a deep product and
memory a shallow one. Results go straight from the accumulators to memory, since four threads have a
whole sector of it in either memory order.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda, int64

from ...arguments import Divisor
from ...language import Pointer, Registers, Vector, join, load, registers, store, unroll, vector, zeros
from ...language.hopper import WARPGROUP
from ...language.tensor_cores import ACCUMULATOR
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.geometry import TF32_DEPTH, Matrix, Pixels, Sliding, Tile
from ...skeletons.contraction.kernels import place_of
from ...skeletons.contraction.pipeline_kernels import (
    Taps,
    first_column,
    first_row,
    no_errand,
    pipeline,
    window_producer,
)
from ...skeletons.contraction.ring_kernels import Turn
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.kernels import hook
from ...tensor_map import PANEL

_ONE = vector("float32")


@cuda.jit(device=True)
def _read(row: Pointer, step: int, column: int, room: int) -> tuple[Vector, Vector]:
    """A thread's two pairs of one accumulator's row."""
    near, far = row + int64(column) * step, row + int64(column + 8) * step
    return (
        join(load(_ONE, near, column < room), load(_ONE, near + step, column < room)),
        join(load(_ONE, far, column + 8 < room), load(_ONE, far + step, column + 8 < room)),
    )


def convolve(tile: Tile, paired: bool, formula: str) -> Callable[..., None]:
    """Rows are output pixels and columns are filters. If `paired`, the result's channels are adjacent."""
    groups, blocks, end = tile.rows // PANEL, tile.columns // BLOCK, hook("float32", 1, 1, formula)
    Totals, product = registers(ACCUMULATOR, blocks), pipeline("float32", tile, False, False, no_errand, TF32_DEPTH)
    produce = window_producer(product.ring, tile, False, TF32_DEPTH)

    @cuda.jit(device=True)
    def write(row: Pointer, step: int, column: int, room: int, first: Vector, second: Vector) -> None:
        if paired:
            store(row + column, join(first, second), column < room)
        else:
            store(row + int64(column) * step, first, column < room)
            store(row + int64(column + 1) * step, second, column < room)

    @cuda.jit(device=True)
    def finish(totals: Registers, y: Matrix, pixel: int, channel: int, epilogue: Epilogue) -> None:
        """For a thread's rows `pixel` and 8 on. The loads all come first, so that they can be under way together."""
        pixels, step, room = y.rows.length, 1 if paired else y.columns.strides[0], y.columns.length - channel
        upper = place_of(y.rows, pixel, pixels).offset + int64(channel) * step
        lower = place_of(y.rows, pixel + 8, pixels).offset + int64(channel) * step
        upper_room, lower_room = room if pixel < pixels else 0, room if pixel + 8 < pixels else 0

        if epilogue.scales.wide:
            for block in unroll(blocks):
                near, far = _read(epilogue.scales.wide + channel, 1, block * BLOCK, room)
                totals[block] *= join(near, near, far, far)
        if epilogue.bias.wide:
            for block in unroll(blocks):
                near, far = _read(epilogue.bias.wide + channel, 1, block * BLOCK, room)
                totals[block] += join(near, near, far, far)
        if epilogue.residual:
            for block in unroll(blocks):
                above = _read(epilogue.residual + upper, step, block * BLOCK, upper_room)
                below = _read(epilogue.residual + lower, step, block * BLOCK, lower_room)
                totals[block] += join(above[0], below[0], above[1], below[1])
        for block in unroll(blocks):
            values = end.activate(totals[block], epilogue)
            for half in unroll(2):
                column, lane = block * BLOCK + half * 8, half * 4
                write(y.data + upper, step, column, upper_room, values[lane], values[lane + 1])
                write(y.data + lower, step, column, lower_room, values[lane + 2], values[lane + 3])

    @cuda.jit
    def kernel(
        x: Pixels, weight: Pointer, taps: Taps, y: Matrix, g: Sliding, tiles: int, across: Divisor, epilogue: Epilogue
    ) -> None:
        product.open()
        if cuda.threadIdx.x >= groups * WARPGROUP:
            if cuda.threadIdx.x == groups * WARPGROUP:
                produce(x, weight, taps, g, tiles, across)
            return

        turn, row = Turn(0, 0), first_row(cuda.threadIdx.x)
        for index in range(cuda.blockIdx.x, tiles, cuda.gridDim.x):
            (down, aside), totals = divmod(index, across), zeros(Totals)
            turn = product.drain(totals, turn, g.size[0] * g.size[1] * g.panels, None)
            finish(totals, y, down * tile.rows + row, aside * tile.columns + first_column(), epilogue)

    return kernel
