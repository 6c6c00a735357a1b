"""The arguments of the recurrent kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

from numdnn.backend import ITEMSIZES

from ...arguments import Long

UNITS, SEQUENCES = 8, 16  # A team's tile of the state.
TEAM = UNITS * SEQUENCES  # Threads: one for each cell of the tile.
WARPS = TEAM // 32  # They split the depth of the tile's product.
LAP = 8  # Steps. A polled exchange has slots for three laps: one is read, one is cleared, and one rests.


class Product(NamedTuple):
    """What is compiled in of each step's matrix product."""

    dtype: str
    gates: int  # Rows of the weight for each unit: the cell's gates, or 1 going backwards.
    lanes: int  # Of the depth, in one load.
    tensor_cores: bool
    resident: bool  # A block's rows of the weight stay in shared memory.
    teams: int  # In a block.
    polls: bool = False  # A step waits for its operands themselves, and for a barrier only once in a LAP.

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def slots(self) -> int:
        """Of the exchange."""
        return 3 * LAP if self.polls else 2

    @property
    def sums(self) -> int:
        """Elements of shared memory in which the warps hand over their parts."""
        return self.teams * WARPS * self.gates * TEAM


class Loop(NamedTuple):
    """Blocks form bands. A band shares out the units, owns some sequences, and waits only for itself."""

    steps: int
    sequences: int
    units: int
    depth: int
    reverse: bool
    band: int  # Blocks in one.
    lengths: Any
    weight: Any  # (gates * units, depth)
    pitch: int  # Of its rows in shared memory.
    exchange: Any  # (slots, sequences, depth): what one step writes for the next to multiply.
    carried: Any  # (sequences, units, 2), in the accumulator's type: what a cell keeps between steps.
    arrivals: Any  # A counter for each band, which starts at zero.


class Series(NamedTuple):
    """A `(T, N, H)` array with any strides in the first two axes."""

    data: Any
    step: Long
    sequence: Long


class Forward(NamedTuple):
    inputs: Any
    bias: Any
    h0: Any
    c0: Any
    y: Series
    h: Any
    c: Any
    memory: Any
    previous: Any


class Backward(NamedTuple):
    dy: Series
    dh: Any
    dc: Any
    memory: Any
    previous: Any
    c0: Any
    dinputs: Any
    dhidden: Any
    dh0: Any
    dc0: Any
