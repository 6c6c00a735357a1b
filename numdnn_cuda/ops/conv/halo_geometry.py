"""The geometry of 3×3 convolution with narrow groups, whose blocks walk down strips of a mosaic of images."""

from __future__ import annotations

from typing import NamedTuple

from numdnn.backend import Tensor

from ...arguments import Divisor, Long, narrow
from ...skeletons.contraction.fragments import BLOCK, RUN

SIZE = 3  # Of the filter.
HALO, TAPS = SIZE - 1, SIZE * SIZE
SLAB = 64  # A block's channels, which are one cache line of each pixel.
RUNS = SLAB // RUN
STAGES = 6  # Rows in shared memory. All but one are on their way.


class Tiling(NamedTuple):
    """What is compiled in."""

    columns: int  # Of outputs in a strip. Each BLOCK of them has a team of warps.
    group: int  # Channels in one, in and out alike.

    @property
    def threads(self) -> int:
        """One for each run of a row."""
        return self.columns * RUNS

    @property
    def bundle(self) -> int:
        """The input channels that a warp's filters meet."""
        return max(self.group, BLOCK)

    @property
    def steps(self) -> int:
        return self.bundle // BLOCK

    @property
    def inputs(self) -> int:
        """Halves in a row of the strip, with its halo."""
        return (self.columns + HALO) * SLAB


class Forward(Tiling):
    """Shared memory has the stages, and then the table of filters, which two rows of sums replace."""

    @property
    def stage(self) -> int:
        return self.inputs

    @property
    def table_pitch(self) -> int:
        """Halves for one channel. An odd count of runs puts neighbours in different banks."""
        return TAPS * self.bundle + RUN

    @property
    def sums_half(self) -> int:
        """A pixel has the first four floats of each run, and this far on the rest, so that no access shares a bank."""
        return (SLAB + RUN) // 2

    @property
    def sums(self) -> int:
        """Floats in a row."""
        return self.columns * 2 * self.sums_half

    @property
    def shared_bytes(self) -> int:
        return 2 * STAGES * self.stage + max(2 * SLAB * self.table_pitch, 2 * 4 * self.sums)


class Gradient(Tiling):
    """A stage has a row of `x` and then one of `dy`. At the end each tap's sums in turn replace the stages."""

    @property
    def stage(self) -> int:
        return self.inputs + self.columns * SLAB

    @property
    def sums_pitch(self) -> int:
        """Floats for one filter of one team, padded so that four filters share no bank."""
        return self.bundle + RUN

    @property
    def shared_bytes(self) -> int:
        return max(2 * STAGES * self.stage, 4 * self.columns // BLOCK * SLAB * self.sums_pitch)


class Variant(NamedTuple):
    """What else is compiled into the forward kernel."""

    lanes: int  # In one load of the weight.
    transposed: bool  # They lie along the filters, not the input channels.
    skips: bool  # Half the input's rows are gaps, which is worth a branch.
    mends: bool  # Zeros stand for those gaps, or for other groups' channels.
    scaled: bool
    adds: bool  # There is a residual, or the output accumulates.
    formula: str


class Filters(NamedTuple):
    """A weight's strides. Of its two kinds of channel, `inner` is the one that vectors lie along."""

    group: Long
    outer: Long
    inner: Long
    row: Long
    column: Long


class Images(NamedTuple):
    """Where a tensor's pixels lie in their cell of the mosaic, and its strides.

    A convolution of stride 2 is one of stride 1 whose output has gaps. Sizes and strides count those as pixels.
    """

    top: int
    left: int
    height: int
    width: int
    gaps: int  # 1 if only the even rows and columns exist, or else 0.
    image: int
    row: int
    column: Long

    @classmethod
    def of(cls, tensor: Tensor, top: int = 0, left: int = 0, spread: int = 1) -> Images:
        height, width = ((size - 1) * spread + 1 for size in tensor.shape[3:])
        image, _, _, row, column = tensor.strides
        return cls(top, left, height, width, spread - 1, narrow(image), narrow(row // spread), Long(column // spread))


class Mosaic(NamedTuple):
    """The batch as one large image: a grid of cells, each with an image and the padding between it and the next.

    Blocks count through the slabs, then the strips, and then the parts of a strip.
    """

    batch: int
    channels: int
    across: int  # Cells side by side.
    cell_height: Divisor
    cell_width: Divisor
    slabs: Divisor
    strips: Divisor
    rows: int  # Of outputs, in a part.
    height: int  # Likewise, in all.
    source: Images
    target: Images
