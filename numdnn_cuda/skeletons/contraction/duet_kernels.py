"""A block in which two warpgroups multiply, and one thread of a third starts the copies.

The two may take turns on the tensor cores, so that each does its other work during the other's products.
"""

from __future__ import annotations

from numba import cuda

from ...language import FULL_MASK
from ...language.hopper import WARPGROUP, meet_other, signal_other

_TURNS = 8  # The first of two barriers, after those that warpgroups have to themselves.


@cuda.jit(device=True)
def my_group() -> int:
    """The shuffle tells the assembler that a whole warp has the same."""
    return cuda.shfl_sync(FULL_MASK, cuda.threadIdx.x // WARPGROUP, 0)


@cuda.jit(device=True)
def take_turn(group: int) -> None:
    meet_other(_TURNS + group)


@cuda.jit(device=True)
def pass_turn(group: int) -> None:
    signal_other(_TURNS + 1 - group)


@cuda.jit(device=True)
def open_turns(group: int) -> None:
    if group == 1:
        pass_turn(group)


@cuda.jit(device=True)
def close_turns(group: int, next_up: int) -> None:
    """The warpgroup that is `next_up` takes the last turn that was passed, so that no barrier is left half full."""
    if group == next_up:
        take_turn(group)
