"""Walking down a strip of a mosaic of images, with a ring of its rows in shared memory."""

from __future__ import annotations

from typing import NamedTuple

from ..geometry.fragments import BLOCK, RUN
from ..geometry.halo import HALO, RUNS, SLAB, STAGES, Images, Mosaic
from ..language import WARP, Pointer, block_index, long, thread_index, where, within
from ..language.memory import advanced, copy_async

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


def job_of(g: Mosaic, columns: int) -> Job:
    rest, slab = divmod(block_index(), g.slabs)
    part, strip = divmod(rest, g.strips)
    return Job(slab * SLAB, strip * columns, part * g.rows, part * g.rows + min(g.rows, g.height - part * g.rows))


def exists(images: Images, index: int, size: int) -> bool:
    return within(index, size) & (index & images.gaps == 0)


def has_row(g: Mosaic, images: Images, row: int) -> bool:
    return exists(images, divmod(row, g.cell_height)[1] - images.top, images.height)


def column_of(g: Mosaic, images: Images, job: Job, run: int) -> Column:
    """For a run that is counted along a row of the strip."""
    image, column = divmod(job.column + run // RUNS, g.cell_width)
    j, channel = column - images.left, job.channel + run % RUNS * RUN
    inside = (image < g.across) & exists(images, j, images.width) & (channel < g.channels)
    return Column(long(image) * images.image + j * images.column + channel, where(inside, g.batch - image, 0))


def pixel_of(g: Mosaic, images: Images, column: Column, row: int) -> tuple[int, bool]:
    """The offset of a column's run in a row of the mosaic, and whether it exists."""
    cell, i = divmod(row, g.cell_height)
    offset = advanced(advanced(column.offset, cell * g.across, images.image), i - images.top, images.row)
    return offset, has_row(g, images, row) & (cell * g.across < column.images)


def place(row: Pointer, column: int, channel: int) -> Pointer:
    """A pixel's runs are shuffled, so that the same run of eight neighbours lies in different banks."""
    return row + (column * SLAB + (channel ^ column % RUNS * RUN))


def fetch(stage: Pointer, data: Pointer, g: Mosaic, images: Images, job: Job, run: int, row: int, end: int) -> None:
    """Start to copy a run, or zeros. The compiler hoists the column's arithmetic from a loop over rows."""
    offset, inside = pixel_of(g, images, column_of(g, images, job, run), row)
    copy_async(place(stage, run // RUNS, run % RUNS * RUN), data + offset, inside & (row < end))


def fetch_inputs(stage: Pointer, x: Pointer, g: Mosaic, job: Job, threads: int, row: int) -> None:
    fetch(stage, x, g, g.source, job, thread_index(), row, job.end + HALO)
    if thread_index() < HALO * RUNS:
        fetch(stage, x, g, g.source, job, threads + thread_index(), row, job.end + HALO)


def warp_corner() -> tuple[int, int]:
    """A warp's first column and filter."""
    return thread_index() // TEAM * BLOCK, thread_index() % TEAM // WARP * BLOCK


def transposed_corner() -> tuple[int, int]:
    """The depth and row that this thread names to `load_fragment_transposed`."""
    return thread_index() % RUN + thread_index() % WARP // BLOCK * RUN, thread_index() & RUN


def following(stage: int, size: int) -> int:
    """The offset of the next stage in the ring."""
    return where(stage < AHEAD * size, stage + size, 0)
