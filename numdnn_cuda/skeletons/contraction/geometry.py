"""The geometry of the contraction kernels, which see every convolution as a matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...arguments import MAX_COUNT, Divisor, Long, narrow
from ...target import WIDEST

MAX_COORDINATE = 2**30
FEW_CHANNELS = 4  # In a group, below which a matrix product is mostly padding.
SUM_BYTES = 4  # A float32 or an int32.
RESULT_PADDING = 8  # Elements after each row of a finished tile in shared memory, against bank conflicts.
PORTABLE_DEPTH = 16  # Elements of the contracted index in one step of the portable tier.
STAGE_BYTES = 128  # Bytes of it in one stage on tensor cores.
WORD_BYTES = 4  # The least that an asynchronous copy moves.
TF32_DEPTH = STAGE_BYTES // 4  # Elements of it in such a stage of float32.
_MOST_SUMS = 128 * 128  # That fit the shared memory of sm_86.


class Tile(NamedTuple):
    """The outputs of one block, and the threads that compute them."""

    rows: int
    columns: int
    threads: int
    stages: int = 1
    resident: int = 1  # Blocks that share a multiprocessor.

    @property
    def shelf(self) -> Tile:
        """The rows whose sums pass through shared memory at once."""
        return self._replace(rows=min(self.rows, _MOST_SUMS // self.columns))

    @property
    def result_bytes(self) -> int:
        """In shared memory: its sums, and then an int64 offset and two factors for each row."""
        return self.rows * ((self.columns + RESULT_PADDING) * SUM_BYTES + 16)

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


class Form(NamedTuple):
    """The digits that a Walk may have. Each costs a division."""

    channel: bool = True
    plane: bool = True  # Width and height.
    depth: bool = True
    image: bool = True


class Access(NamedTuple):
    """What a kernel may assume in finding a Matrix's elements. By default, nothing."""

    rows: Form = Form()
    columns: Form = Form()
    padded: int = 3  # The axes whose positions it must check: none, width and height, or all.
    is_near: bool = False  # The rows' offsets fit 32 bits.


class Operand(NamedTuple):
    """What the `mma.sync` tier compiles in of an operand, and so its layout in shared memory."""

    rows: int
    itemsize: int
    along_rows: bool  # Its vectors run along the rows, so a line in shared memory is one step of the depth.
    grain: int  # Bytes in one load.
    access: Access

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

    def digits(self) -> list[tuple[int, int, int]]:
        """The size, stride and move of each that counts."""
        sizes = [radix.value for radix in self.radices]
        digits = zip([*sizes, self.length // math.prod(sizes)], self.strides, (0, *self.moves, 0), strict=True)
        return [digit for digit in digits if digit[0] > 1]

    def form(self) -> Form:
        """Of a walk that is straightened if it can be. Like walks share one, whatever their sizes."""
        channels, *_, depth = sizes = [radix.value for radix in self.radices]
        if channels == self.length:
            return Form(True, False, False, False)
        return Form(channels > 1, True, depth > 1, channels == 1 or self.length > math.prod(sizes))

    def reach(self) -> int:
        """No offset is further from 0."""
        return abs(self.start) + sum(abs(size * stride) for size, stride, _ in self.digits())

    def run(self) -> int:
        """It divides into aligned runs of so many adjacent elements, each at one position."""
        count, digits = 1, self.digits()
        while digits and digits[0][1:] == (count, 0):
            count *= digits.pop(0)[0]
        return math.gcd(count, *(stride for _, stride, _ in digits))

    def straightened(self) -> Walk | None:
        """The same walk in its first digit alone, if one stride covers it and its position stays put."""
        step, count = 0, 1
        for size, stride, move in self.digits():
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
    grain: int = 0  # The bytes that are adjacent and aligned that way. With 0, tensor cores take whole runs on trust.

    def transposed(self) -> Matrix:
        return self._replace(rows=self.columns, columns=self.rows, along_rows=not self.along_rows)

    def straightened(self) -> Matrix:
        rows, columns = (walk.straightened() or walk for walk in (self.rows, self.columns))
        return self._replace(rows=rows, columns=columns)

    def access(self) -> Access:
        """For the straightened matrix."""
        rows, columns = self.straightened()[1:3]
        heights = (abs(walk.origin[1]) + abs(walk.moves[1]) * walk.radices[2].value for walk in (rows, columns))
        has_depth = any(walk.origin[2] or walk.radices[3].value > 1 for walk in (rows, columns))
        padded = 3 if has_depth or self.extent[1] + sum(heights) > MAX_COORDINATE // 2 else 2
        form = Form() if rows.form().plane else rows.form()  # Rows are found only once, so they share more kernels.
        return Access(form, columns.form(), padded if any(self.rows.moves) else 0, rows.reach() <= MAX_COUNT)

    def lanes(self) -> int:
        """The widest vector of columns, up to 16 bytes."""
        steps = self.rows.start + self.columns.start, *self.group_steps, *(digit[1] for digit in self.rows.digits())
        return math.gcd(self.columns.run(), *steps, min(self.data.alignment, WIDEST) // self.data.itemsize)

    def grained(self) -> Matrix:
        """With the direction that allows the widest accesses, and their bytes."""
        across, down = (matrix.lanes() * self.data.itemsize for matrix in (self, self.transposed()))
        return self._replace(along_rows=self.along_rows if down == across else down > across, grain=max(across, down))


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
    deep: bool = False  # It has three spatial axes, not two.
    stride: tuple[int, ...] = (1, 1, 1)  # Depth, height, width.
    origin: tuple[int, ...] = (0, 0, 0)


class Outputs(NamedTuple):
    """A result as a plain matrix, with a row for each pixel."""

    data: Any
    pitch: Long
    pixels: int
    filters: int


class Sliding(NamedTuple):
    """A convolution, for the kernels on the copy engine."""

    depth: Divisor  # Of the output.
    height: Divisor
    width: Divisor
    size: tuple[int, ...]
    dilation: tuple[int, ...]
    taps: int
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
