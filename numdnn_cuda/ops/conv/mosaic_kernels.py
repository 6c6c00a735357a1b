"""Walking down a strip of a mosaic of images, with a ring of its rows in shared memory."""

from __future__ import annotations

from typing import NamedTuple

from numba import cuda, int64

from ...language import WARP, Pointer, where, within
from ...language.memory import advanced, copy_async
from ...skeletons.contraction.fragments import BLOCK, RUN
from .halo_geometry import HALO, RUNS, SLAB, STAGES, Images, Mosaic

AHEAD = STAGES - 1
TEAM = SLAB // BLOCK * WARP  # The threads that share 16 columns.


class Job(NamedTuple):
    """A block's first channel and column, and its rows of outputs."""

    channel: int
    column: int
    first: int
    end: int


class Column(NamedTuple):
    """One run of channels, in one column of the mosaic."""

    offset: int
    images: int  # From its first to the end of the batch, or 0 in the padding.


@cuda.jit(device=True)
def job_of(g: Mosaic, columns: int) -> Job:
    rest, slab = divmod(cuda.blockIdx.x, g.slabs)
    part, strip = divmod(rest, g.strips)
    return Job(slab * SLAB, strip * columns, part * g.rows, part * g.rows + min(g.rows, g.height - part * g.rows))


@cuda.jit(device=True)
def exists(images: Images, index: int, size: int) -> bool:
    return within(index, size) & (index & images.gaps == 0)


@cuda.jit(device=True)
def has_row(g: Mosaic, images: Images, row: int) -> bool:
    return exists(images, divmod(row, g.cell_height)[1] - images.top, images.height)


@cuda.jit(device=True)
def column_of(g: Mosaic, images: Images, job: Job, run: int) -> Column:
    """For a run that is counted along a row of the strip."""
    image, column = divmod(job.column + run // RUNS, g.cell_width)
    j, channel = column - images.left, job.channel + run % RUNS * RUN
    inside = (image < g.across) & exists(images, j, images.width) & (channel < g.channels)
    return Column(int64(image) * images.image + j * images.column + channel, where(inside, g.batch - image, 0))


@cuda.jit(device=True)
def pixel_of(g: Mosaic, images: Images, column: Column, row: int) -> tuple[int, bool]:
    """The offset of a column's run in a row of the mosaic, and whether it exists."""
    cell, i = divmod(row, g.cell_height)
    offset = advanced(advanced(column.offset, cell * g.across, images.image), i - images.top, images.row)
    return offset, has_row(g, images, row) & (cell * g.across < column.images)


@cuda.jit(device=True)
def place(row: Pointer, column: int, channel: int) -> Pointer:
    """A pixel's runs are shuffled, so that the same run of eight neighbours lies in different banks."""
    return row + (column * SLAB + (channel ^ column % RUNS * RUN))


@cuda.jit(device=True)
def fetch(stage: Pointer, data: Pointer, g: Mosaic, images: Images, job: Job, run: int, row: int, end: int) -> None:
    """Start to copy a run, or zeros. The compiler hoists the column's arithmetic from a loop over rows."""
    offset, inside = pixel_of(g, images, column_of(g, images, job, run), row)
    copy_async(place(stage, run // RUNS, run % RUNS * RUN), data + offset, inside & (row < end))


@cuda.jit(device=True)
def fetch_inputs(stage: Pointer, x: Pointer, g: Mosaic, job: Job, threads: int, row: int) -> None:
    fetch(stage, x, g, g.source, job, cuda.threadIdx.x, row, job.end + HALO)
    if cuda.threadIdx.x < HALO * RUNS:
        fetch(stage, x, g, g.source, job, threads + cuda.threadIdx.x, row, job.end + HALO)


@cuda.jit(device=True)
def warp_corner() -> tuple[int, int]:
    """A warp's first column and filter."""
    return cuda.threadIdx.x // TEAM * BLOCK, cuda.threadIdx.x % TEAM // WARP * BLOCK


@cuda.jit(device=True)
def transposed_corner() -> tuple[int, int]:
    """The depth and row that this thread names to `load_fragment_transposed`."""
    return cuda.threadIdx.x % RUN + cuda.threadIdx.x % WARP // BLOCK * RUN, cuda.threadIdx.x & RUN


@cuda.jit(device=True)
def following(stage: int, size: int) -> int:
    """The offset of the next stage in the ring."""
    return where(stage < AHEAD * size, stage + size, 0)
