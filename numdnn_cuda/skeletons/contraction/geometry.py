"""The geometry of the contraction kernels, which see every convolution as a matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...arguments import Divisor, Long, narrow

MAX_COORDINATE = 2**30
FEW_CHANNELS = 4  # In a group, below which a matrix product is mostly padding.
SUM_BYTES = 4  # A float32 or an int32.
RESULT_PADDING = 8  # Elements after each row of a finished tile in shared memory, against bank conflicts.
PORTABLE_DEPTH = 16  # Elements of the contracted index in one step of the portable tier.
STAGE_BYTES = 128  # Bytes of it in one stage on tensor cores.
TF32_DEPTH = STAGE_BYTES // 4  # Elements of it in such a stage of float32.


class Tile(NamedTuple):
    """The outputs of one block, and the threads that compute them."""

    rows: int
    columns: int
    threads: int
    stages: int = 1
    resident: int = 1  # Blocks that share a multiprocessor.

    @property
    def result_bytes(self) -> int:
        """In shared memory: its sums, and then an int64 offset for each row."""
        return self.rows * ((self.columns + RESULT_PADDING) * SUM_BYTES + 8)

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


class Operand(NamedTuple):
    """What the `mma.sync` tier compiles in of an operand, and so its layout in shared memory."""

    rows: int
    itemsize: int
    along_rows: bool  # Its vectors run along the rows, so a line in shared memory is one step of the depth.
    windowed: bool
    straight: bool  # Its depth is a single stride.

    @property
    def depth(self) -> int:
        """Of a stage. It is also the elements in a line, so lines along the rows lie in square panels."""
        return STAGE_BYTES // self.itemsize

    @property
    def size(self) -> int:
        """Elements in a stage."""
        return self.depth * (max(self.rows, self.depth) if self.along_rows else self.rows)


class Walk(NamedTuple):
    """An index of the product, read as the digits (channel, w, h, d, image), fastest first.

    The digits give an offset in memory, and the three spatial ones a position in the image.
    """

    length: int
    radices: tuple[Divisor, ...]  # Four.
    strides: tuple[int, ...]  # Five.
    moves: tuple[int, ...] = (0, 0, 0)  # Of the position, for a step in w, h and d.
    origin: tuple[int, ...] = (0, 0, 0)
    start: Long = Long(0)

    @classmethod
    def over(cls, sizes: Sequence[int], strides: Sequence[int], *position: Any) -> Walk:
        steps = *map(narrow, strides[:4]), Long(strides[4])
        return cls(math.prod(sizes), tuple(map(Divisor.of, sizes[:4])), steps, *position)

    @classmethod
    def line(cls, length: int, stride: int) -> Walk:
        return cls.over((length, 1, 1, 1, 1), (stride, 0, 0, 0, 0))

    def straightened(self) -> Walk | None:
        """The same walk in its first digit alone, if one stride covers it and its position stays put."""
        sizes = [radix.value for radix in self.radices]
        digits = zip([*sizes, self.length // math.prod(sizes)], self.strides, (0, *self.moves, 0), strict=True)
        step, count = 0, 1
        for size, stride, move in (digit for digit in digits if digit[0] > 1):
            step = stride if count == 1 else step
            if move or stride != step * count:
                return None
            count *= size
        return Walk.over((count, 1, 1, 1, 1), (int(step), 0, 0, 0, 0), (0, 0, 0), self.origin, self.start)


class Matrix(NamedTuple):
    """An operand or the result. Element (i, j) lies at the sum of the two walks' offsets.

    It is zero if the sum of their positions is outside `extent`: that is the padding.
    """

    data: Any
    rows: Walk
    columns: Walk  # For an operand, the contracted index.
    group_steps: tuple[Long, ...]  # For each of a group's three digits.
    extent: tuple[int, ...] = (1, 1, 1)
    along_rows: bool = False  # Consecutive rows are closer in memory than consecutive columns.


def group_steps(*steps: int) -> tuple[Long, ...]:
    return tuple(map(Long, (*steps, 0, 0, 0)[:3]))


class Grid(NamedTuple):
    """Blocks count through column tiles, row tiles, groups, and last the splits of the contracted index."""

    across: Divisor
    down: Divisor
    groups: tuple[Divisor, ...]  # Three, fastest first. A convolution has only the first, and a batch any.
    span: int  # Of the contracted index, in one split.
    split_step: Long  # From one split's result to the next.
    bias_step: int  # From one group's channels to the next's.
    bias_by_row: bool
    definition: Any  # If the weight is bundled, or else an empty tuple.


class Pixels(NamedTuple):
    """How Hopper's copy engine finds a run of output pixels in one array."""

    layout: Any  # A tensor map.
    flat: bool  # It is a plain matrix, with a row for each pixel.
    stride: tuple[int, int] = (1, 1)  # Height, width.
    origin: tuple[int, int] = (0, 0)


class Outputs(NamedTuple):
    """A result as a plain matrix, with a row for each pixel."""

    data: Any
    pitch: Long
    pixels: int
    filters: int


class Sliding(NamedTuple):
    """A 2-D convolution, for the kernels on the copy engine."""

    height: Divisor  # Of the output.
    width: Divisor
    size: tuple[int, int]
    dilation: tuple[int, int]
    panels: int  # Across the input channels of a group.
    filters: Divisor  # In a group.


class Tally(NamedTuple):
    """How a convolution on the copy engine shares out what it sums for a batch norm.

    Rows of tiles that lie `period` apart go to the same blocks, and each of their warpgroups makes one part.
    """

    target: Any  # Parts, or an empty tuple.
    period: Divisor
    down: int  # Rows of tiles.
    pixels: int


class Correlation(NamedTuple):
    """A weight gradient on the copy engine. Blocks count through column tiles, row tiles, and last the parts."""

    across: Divisor
    down: Divisor
    filters: int
    channels: int  # Of a group.
    pixels: int
    span: int  # Pixels in a part.


class Fold(NamedTuple):
    """A copy that puts the rows under a filter side by side, as channels."""

    items: int
    width: Divisor  # Of the copy.
    height: Divisor
    stride: int
    dilation: int
    before: tuple[int, int]
    extent: tuple[int, int]  # Of the source.
    steps: tuple[Long, ...]  # Of the source: image, channel, row, pixel.
