"""How a warp's float32 totals leave: by the copy engine if their channels are adjacent, or else one by one."""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda, int64

from ...language import WARP, Pointer, Registers, Vector, join, load, recast, store, unroll, vector
from ...language.hopper import await_stores, commit_stores, publish, thread_afresh
from ...skeletons.contraction.fragments import BLOCK
from ...skeletons.contraction.geometry import TF32_DEPTH as DEPTH
from ...skeletons.contraction.geometry import Sliding
from ...skeletons.contraction.kernels import place_of
from ...skeletons.contraction.pipeline_kernels import corner_of, store_pixels
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.kernels import hook
from .tf32_geometry import WARP_ROWS, Block, Result

_ONE, _PAIR = vector("float32"), vector("float32", 2)


@cuda.jit(device=True)
def _read_apart(row: Pointer, step: int, column: int, room: int) -> Vector:
    first = row + int64(column) * step
    return join(load(_ONE, first, column < room), load(_ONE, first + step, column + 1 < room))


@cuda.jit(device=True)
def _read_pair(row: Pointer, step: int, column: int, room: int) -> Vector:
    return load(_PAIR, row + column, column < room)


@cuda.jit(device=True)
def _by_column(values: Pointer, column: int, room: int) -> Vector:
    near, far = _read_apart(values, 1, column, room), _read_apart(values, 1, column + 8, room)
    return join(near, near, far, far)


@cuda.jit(device=True)
def _line(y: Result, pixel: int, channel: int) -> tuple[int, int]:
    """The offset of that element, and how many channels there are from it on."""
    rows, columns = y.matrix.rows, y.matrix.columns
    offset = place_of(rows, pixel, rows.length).offset + int64(channel) * columns.strides[0]
    return offset, columns.length - channel if pixel < rows.length else 0


def _writer(b: Block) -> Callable[..., None]:
    blocks = b.columns // BLOCK

    @cuda.jit(device=True)
    def write(totals: Registers, first: int, y: Result, g: Sliding, pixel: int, channel: int) -> None:
        for half in unroll(2):
            offset, room = _line(y, pixel + 8 * half, channel)
            for k in unroll(4 * blocks):
                column, value = k // 2 * 8 + k % 2, totals[first + k // 4][k // 2 % 2 * 4 + 2 * half + k % 2]
                store(y.matrix.data + (offset + int64(column) * y.matrix.columns.strides[0]), value, column < room)

    return write


def _sender(b: Block) -> Callable[..., None]:
    held, start, size, lots = b.held, b.outgoing, WARP_ROWS * DEPTH, b.columns // (b.held * DEPTH)

    @cuda.jit(device=True)
    def send(totals: Registers, first: int, y: Result, g: Sliding, pixel: int, channel: int) -> None:
        thread = thread_afresh()
        panels = recast("float32", cuda.shared.array(0, "uint8") + start) + thread // WARP * held * size
        row, leads = thread % WARP // 4, thread % WARP == 0
        for lot in unroll(lots):
            if leads:
                await_stores()
            cuda.syncwarp()
            for k in unroll(4 * held):
                values, lane = totals[first + lot * 2 * held + k // 2], k % 2 * 4
                mine = panels + (k // 4 * size + row * DEPTH + (k % 4 * 8 + thread % 4 * 2 ^ row * 4))
                store(mine, join(values[lane], values[lane + 1]))
                store(mine + 8 * DEPTH, join(values[lane + 2], values[lane + 3]))
            publish()
            cuda.syncwarp()
            if leads:
                at = corner_of(y.pixels, g, pixel)
                for panel in unroll(held):
                    store_pixels(panels + panel * size, y.pixels, at, channel + (lot * held + panel) * DEPTH)
                commit_stores()

    return send


def finisher(b: Block, formula: str) -> Callable[..., None]:
    """Makes `finish`, for the totals from `first` on, which are of a thread's rows `pixel` and 8 on."""
    read, leave = (_read_pair, _sender(b)) if b.held else (_read_apart, _writer(b))
    blocks, end = b.columns // BLOCK, hook("float32", 1, 1, formula)

    @cuda.jit(device=True)
    def finish(totals: Registers, first: int, y: Result, g: Sliding, pixel: int, channel: int, e: Epilogue) -> None:
        """The loads all come first, so that they can be under way together."""
        step, room = y.matrix.columns.strides[0], y.matrix.columns.length - channel
        if e.scales.wide:
            for block in unroll(blocks):
                totals[first + block] *= _by_column(e.scales.wide + channel, block * BLOCK, room)
        if e.bias.wide:
            for block in unroll(blocks):
                totals[first + block] += _by_column(e.bias.wide + channel, block * BLOCK, room)
        if e.residual:
            (upper, upper_room), (lower, lower_room) = _line(y, pixel, channel), _line(y, pixel + 8, channel)
            above, below = e.residual + upper, e.residual + lower
            for block in unroll(blocks):
                near, far = block * BLOCK, block * BLOCK + 8
                totals[first + block] += join(
                    join(read(above, step, near, upper_room), read(below, step, near, lower_room)),
                    join(read(above, step, far, upper_room), read(below, step, far, lower_room)),
                )
        for block in unroll(blocks):
            totals[first + block] = end.activate(totals[first + block], e)
        leave(totals, first, y, g, pixel, channel)

    return finish
