"""A ring of stages in shared memory, between Hopper's copy engine and its tensor cores.

One thread fills the stages in turn, and some warpgroups read each. A stage has a barrier that says it is full, and
one that says it is empty again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from numdnn.backend import ITEMSIZES

from ...language import Pointer, recast, unroll
from ...language.hopper import arrive, expect, init_barrier, publish, wait
from .pipeline_geometry import Stages


class Turn(NamedTuple):
    """A place in the ring. Each side starts from `Turn(0, 0)`."""

    stage: int
    parity: int  # Of the lap.


class Ring(NamedTuple):
    prepare: Callable[[], None]  # For one thread, before `open_rings`.
    advance: Callable[[Turn], Turn]
    claim: Callable[[Turn], tuple[Pointer, Pointer]]  # Wait for a free stage. Also gives the barrier for its copies.
    claim_less: Callable[[Turn, int], tuple[Pointer, Pointer]]  # For copies that leave so many bytes as they were.
    take: Callable[[Turn], Pointer]  # Wait for a full one.
    release: Callable[[int], None]  # For one thread of a warpgroup that is done with that stage.


def ring_of(dtype: str, stages: Stages, readers: int) -> Ring:
    """`readers` warpgroups read each stage."""
    start, size, barriers = (nbytes // ITEMSIZES[dtype] for nbytes in (stages.start, stages.each, stages.barriers))

    @cuda.jit(device=True)
    def full(stage: int) -> Pointer:
        return recast("int64", cuda.shared.array(0, dtype) + barriers) + stage

    @cuda.jit(device=True)
    def empty(stage: int) -> Pointer:
        return full(stages.number + stage)

    @cuda.jit(device=True)
    def prepare() -> None:
        for stage in unroll(stages.number):
            init_barrier(full(stage), 1)
            init_barrier(empty(stage), readers)

    @cuda.jit(device=True)
    def advance(turn: Turn) -> Turn:
        return Turn(turn.stage + 1, turn.parity) if turn.stage + 1 < stages.number else Turn(0, turn.parity ^ 1)

    @cuda.jit(device=True)
    def claim_less(turn: Turn, spared: int) -> tuple[Pointer, Pointer]:
        wait(empty(turn.stage), turn.parity ^ 1)
        expect(full(turn.stage), stages.each - spared)
        return cuda.shared.array(0, dtype) + start + turn.stage * size, full(turn.stage)

    @cuda.jit(device=True)
    def claim(turn: Turn) -> tuple[Pointer, Pointer]:
        return claim_less(turn, 0)

    @cuda.jit(device=True)
    def take(turn: Turn) -> Pointer:
        panels = cuda.shared.array(0, dtype) + start + turn.stage * size
        wait(full(turn.stage), turn.parity)
        return panels

    @cuda.jit(device=True)
    def release(stage: int) -> None:
        arrive(empty(stage))

    return Ring(prepare, advance, claim, claim_less, take, release)


@cuda.jit(device=True)
def open_rings() -> None:
    """For the whole block, once its barriers are prepared."""
    publish()
    cuda.syncthreads()
