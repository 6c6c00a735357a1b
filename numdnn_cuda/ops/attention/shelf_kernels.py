"""Moving attention's tiles between global and shared memory, in runs of 16 bytes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from numba import cuda

from ...language import WARP, Pointer, Registers, join, load, recast, store, unroll
from ...language.memory import copy_async
from ...language.tensor_cores import FRAGMENT
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.fragments import BLOCK
from ...target import WIDEST
from .geometry import LINE, Shelf
from .score_kernels import thread

_RUNS = LINE // WIDEST


@functools.cache
def locator(shelf: Shelf) -> Callable[..., Pointer]:
    """Makes `at(tile, row, column, down, across)`. The last two are constants, and cost no register."""
    pitch, run, line, is_swizzled = shelf.pitch, shelf.run, _RUNS * shelf.run, shelf.is_swizzled

    @cuda.jit(device=True)
    def at(tile: Pointer, row: int, column: int, down: int, across: int) -> Pointer:
        if is_swizzled:
            return (
                tile
                + (row * pitch + (column + across % line ^ row % _RUNS * run))
                + (down * pitch + across // line * line)
            )
        return tile + (row * pitch + column) + (down * pitch + across)

    return at


@functools.cache
def fetcher(shelf: Shelf, threads: int, is_async: bool) -> Callable[..., None]:
    """Makes `fetch(tile, corner, stride, rows, columns)`, for a whole block. Beyond those counts it writes zeros."""
    at, run, height = locator(shelf), shelf.run, shelf.rows
    sharing = math.gcd(shelf.columns // run, _RUNS)  # Threads to a row.
    apart, passes = threads // sharing, shelf.columns // (run * sharing)
    rounds, is_exact = ceil_div(height, apart), height % apart == 0

    @cuda.jit(device=True)
    def fetch(tile: Pointer, corner: Pointer, stride: int, rows: int, columns: int) -> None:
        me = thread()
        row, column = me // sharing, me % sharing * run
        source = corner + (row * stride + column)
        for down in unroll(rounds):
            if is_exact or row + down * apart < height:
                for across in unroll(passes):
                    target = at(tile, row, column, down * apart, across * sharing * run)
                    inside = (row < rows - down * apart) & (column + across * sharing * run < columns)
                    if is_async:
                        copy_async(target, source + across * sharing * run, inside)
                    else:
                        words = load(FRAGMENT, recast("int32", source + across * sharing * run), inside)
                        store(recast("int32", target), words)
            source += apart * stride

    return fetch


def putter(shelf: Shelf, tall: int, across: int) -> Callable[[Registers, Pointer], None]:
    """Makes the function with which a warp leaves its blocks in its rows of a tile."""
    at = locator(shelf)

    @cuda.jit(device=True)
    def put(blocks: Registers, tile: Pointer) -> None:
        lane = thread() % WARP
        for i in unroll(tall):
            for e in unroll(across):
                for pair in unroll(4):
                    place = at(tile, lane // 4, lane % 4 * 2, i * BLOCK + pair % 2 * 8, e * BLOCK + pair // 2 * 8)
                    store(place, join(blocks[i, e][2 * pair], blocks[i, e][2 * pair + 1]))

    return put


@functools.cache
def writer(shelf: Shelf, tall: int, across: int) -> Callable[..., None]:
    """Makes the function with which a warp stores its sums. They become runs in its own rows of a tile."""
    at, run, put = locator(shelf), shelf.run, putter(shelf, tall, across)
    sharing = math.gcd(across * BLOCK // run, _RUNS)
    apart, passes = WARP // sharing, across * BLOCK // (run * sharing)
    rounds = tall * BLOCK // apart

    @cuda.jit(device=True)
    def write(sums: Registers, tile: Pointer, corner: Pointer, stride: int, rows: int, columns: int) -> None:
        lane = thread() % WARP
        put(sums, tile)
        cuda.syncwarp()
        for down in unroll(rounds):
            row, column = lane // sharing + down * apart, lane % sharing * run
            for step in unroll(passes):
                words = load(FRAGMENT, recast("int32", at(tile, row, column, 0, step * sharing * run)))
                target = corner + (row * stride + column + step * sharing * run)
                store(recast("int32", target), words, (row < rows) & (column + step * sharing * run < columns))

    return write
