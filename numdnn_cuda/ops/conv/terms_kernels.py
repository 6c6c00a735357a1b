"""Collecting the terms of a result. The second-level cache bounds the speed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda

from ...language import Pointer, Registers, load, registers, store, unroll, vector, within, zeros
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.kernels import hook
from .terms_geometry import CHANNELS, THREADS, Collection, Reach

AHEAD = 4  # Taps whose loads are under way together.


@cuda.jit(device=True)
def _reaching(axis: Reach, position: int) -> tuple[int, int, int]:
    """How many taps may reach a position, the last output that does, and its tap."""
    output, tap = divmod(position + axis.before, axis.stride)
    return divmod(axis.size - 1 - tap + axis.stride.value, axis.stride)[0], output, tap


@cuda.jit(device=True)
def _term(axis: Reach, reaching: tuple[int, int, int], k: int) -> tuple[int, bool]:
    """The offset of the k-th of those taps, and whether it is there and has an output."""
    output, tap = reaching[1] - k * axis.dilation, reaching[2] + k * axis.stride.value
    return output * axis.output_step + tap * axis.tap_step, within(output, axis.outputs) & (k < reaching[0])


def collect(dtype: str, lanes: int, formula: Any) -> Callable[..., None]:
    """A thread sums a few channels of one pixel, in the order of the taps. It moves `lanes` of them at a time."""
    V, vectors, end = vector("float32", lanes), CHANNELS // lanes, hook(dtype, lanes, lanes, formula)
    Sums = registers(V, vectors)

    @cuda.jit(device=True)
    def add_line(sums: Registers, line: Pointer, g: Collection, columns: tuple[int, int, int], channels: int) -> None:
        for first in range(0, columns[0], AHEAD):
            for k in unroll(AHEAD):
                column, inside = _term(g.axes[2], columns, first + k)
                for c in unroll(vectors):
                    sums[c] += load(V, line + column + c * g.channel_step, inside & (c < channels))

    @cuda.jit
    def kernel(terms: Pointer, y: Pointer, g: Collection, epilogue: Epilogue, is_bare: bool) -> None:
        item, sums = cuda.blockIdx.x * THREADS + cuda.threadIdx.x, zeros(Sums)
        if item >= g.items:
            return
        rest, inner = divmod(item, g.radices[0])
        rest, w = divmod(rest, g.radices[1])
        rest, h = divmod(rest, g.radices[2])
        rest, d = divmod(rest, g.radices[3])
        image, outer = divmod(rest, g.radices[4])
        channel, (deep, down, across) = (inner + outer) * CHANNELS, g.axes
        planes, rows, columns = _reaching(deep, d), _reaching(down, h), _reaching(across, w)
        mine = terms + (image * g.image_step + channel * g.channel_step)
        for t in range(planes[0]):
            plane, has_plane = _term(deep, planes, t)
            for r in range(rows[0]):
                row, has_row = _term(down, rows, r)
                if has_plane & has_row:
                    add_line(sums, mine + (plane + row), g, columns, g.channels - channel)
        pixel = image * g.steps[0] + channel * g.steps[1] + d * g.steps[2] + h * g.steps[3] + w * g.steps[4]
        for c in unroll(vectors):
            if is_bare:
                store(y + (pixel + c * g.steps[1]), sums[c], channel + c < g.channels)
            elif channel + c < g.channels:
                value = end.affine(sums[c], end.factors(epilogue, channel + c))
                end.finish(y, pixel + c * g.steps[1], value, epilogue, True)

    return kernel
