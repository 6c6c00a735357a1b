"""Convolution with few channels in a group and any filter: large, dilated, 1-D or 3-D, in any layout.

A thread keeps a strip of outputs along the middle axis of the geometry, and takes that axis's taps
in chunks, so that the pixels it loads for a chunk serve every output of the strip. Multiply-adds
bound the speed. A strip and a chunk of 1 share nothing, and so allow any stride and dilation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda, int64

from numdnn.backend import accumulator_dtype

from ...language import Pointer, Registers, load, registers, store, unroll, vector, within, zeros
from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.epilogue.kernels import hook
from ...skeletons.epilogue.quantized_geometry import Requantization, Scaling, sum_dtype
from ...skeletons.epilogue.quantized_kernels import requantizer, terms_reader
from ...skeletons.sweep.kernels import reducer, share_in, share_of
from ...skeletons.window.geometry import Axis, Filters, Volume
from ...skeletons.window.volume_kernels import output_offset, position_of


@cuda.jit(device=True)
def source_index(axis: Axis, output: int, tap: int) -> int:
    return output * axis.stride - axis.before + tap * axis.dilation


def _line_loader(V: Any, count: int) -> Callable[..., None]:
    @cuda.jit(device=True)
    def load_line(pixels: Registers, line: Pointer, axis: Axis, first: int, inside: bool) -> None:
        source = line + first * axis.input_step
        for j in unroll(count):
            pixels[j] = load(V, source, inside & within(first + j, axis.inputs))
            source += axis.input_step

    return load_line


def _ending(dtype: str, lanes: int, formula: str | Requantization) -> tuple[Callable[..., Any], Callable[..., None]]:
    """`begin(epilogue, channel)` gives the terms that `finish` needs."""
    if isinstance(formula, Requantization):
        requantize = requantizer(formula)

        @cuda.jit(device=True)
        def finish_bytes(y: Pointer, offset: int, sums: Any, terms: Any, scaling: Scaling, inside: bool) -> None:
            store(y + offset, requantize(sums, terms, scaling), inside)

        return terms_reader(lanes), finish_bytes
    end = hook(dtype, lanes, lanes, formula)

    @cuda.jit(device=True)
    def finish(y: Pointer, offset: int, sums: Any, terms: Any, epilogue: Epilogue, inside: bool) -> None:
        end.finish(y, offset, end.affine(sums, terms), epilogue, inside)

    return end.factors, finish


def convolve(dtype: str, lanes: int, length: int, chunk: int, threads: int, formula: Any) -> Callable[..., None]:
    """With several lanes, the convolution is depthwise and the filters are stored channel-innermost."""
    V, count = vector(sum_dtype(dtype), lanes), length + chunk - 1
    Strip, Line, load_line = registers(V, length), registers(V, count), _line_loader(V, count)
    begin, finish = _ending(dtype, lanes, formula)

    @cuda.jit(device=True)
    def add_line(totals: Registers, line: Pointer, taps: Pointer, axis: Axis, output: int, inside: bool) -> None:
        pixels = zeros(Line)
        for first in range(0, axis.size, chunk):
            load_line(pixels, line, axis, source_index(axis, output, first), inside)
            for s in unroll(chunk):
                if first + s < axis.size:
                    tap = load(V, taps + (first + s) * axis.tap_step)
                    for q in unroll(length):
                        totals[q] += pixels[q + s] * tap

    @cuda.jit
    def kernel(x: Pointer, weight: Pointer, y: Pointer, g: Volume, filters: Filters, epilogue: Epilogue) -> None:
        share, totals = share_of(g.sweep, threads, lanes), zeros(Strip)
        outer, middle, inner = g.axes
        group, member = divmod(share.channel, filters.outputs)
        terms = begin(epilogue, share.channel)
        for item in range(share.first, share.end, share.step):
            at = position_of(g, item, length)
            for q in unroll(length):
                totals[q] = zeros(V)
            for k in range(filters.inputs):
                plane = x + at.image * g.input_image + (group * filters.inputs + k) * g.input_channel
                taps = weight + group * filters.group_step + member * filters.output_step + k * filters.input_step
                for t in range(outer.size):
                    for r in range(inner.size):
                        i, j = source_index(outer, at.outer, t), source_index(inner, at.inner, r)
                        line = plane + i * outer.input_step + j * inner.input_step
                        inside = within(i, outer.inputs) & within(j, inner.inputs)
                        add_line(
                            totals, line, taps + t * outer.tap_step + r * inner.tap_step, middle, at.middle, inside
                        )
            offset = output_offset(g, at, share.channel)
            for q in unroll(length):
                finish(y, offset + q * middle.output_step, totals[q], terms, epilogue, at.middle + q < middle.outputs)

    return kernel


def correlate(dtype: str, lanes: int, length: int, chunk: int, threads: int) -> Callable[..., None]:
    """The weight gradient. A block sums one chunk of taps over one part of the strips.

    The blocks of one part are neighbours in the grid, so that they find each other's data in L2.
    """
    wide, count = accumulator_dtype(dtype), length + chunk - 1
    V = vector(wide, lanes)
    Sums, Line, load_line = registers(V, chunk), registers(V, count), _line_loader(V, count)
    reduce = reducer(wide, lanes, threads)

    @cuda.jit
    def kernel(
        x: Pointer, dy: Pointer, parts: Pointer, g: Volume, filters: Filters, chunks: Any, part_step: int
    ) -> None:
        block, job = divmod(cuda.blockIdx.x, chunks)
        share, sums, pixels = share_in(block, g.sweep, threads, lanes), zeros(Sums), zeros(Line)
        outer, middle, inner = g.axes
        group, member = divmod(share.channel, filters.outputs)
        r, t = job % inner.size, job // inner.size % outer.size
        rest = job // (inner.size * outer.size)
        k, first = rest % filters.inputs, rest // filters.inputs * chunk
        for item in range(share.first, share.end, share.step):
            at = position_of(g, item, length)
            i, j = source_index(outer, at.outer, t), source_index(inner, at.inner, r)
            plane = x + at.image * g.input_image + (group * filters.inputs + k) * g.input_channel
            line, inside = plane + i * outer.input_step + j * inner.input_step, within(i, outer.inputs)
            load_line(pixels, line, middle, source_index(middle, at.middle, first), inside & within(j, inner.inputs))
            slopes = dy + output_offset(g, at, share.channel)
            for q in unroll(length):
                real = at.middle + q < middle.outputs
                slope = load(V, slopes + q * middle.output_step, real)
                if real:
                    for s in unroll(chunk):
                        sums[s] += pixels[q + s] * slope
        taps = parts + int64(share.part) * part_step + group * filters.group_step + member * filters.output_step
        taps += k * filters.input_step + t * outer.tap_step + r * inner.tap_step
        for s in unroll(chunk):
            total = reduce(sums[s], g.sweep.shift)
            if share.leads and first + s < middle.size:
                for lane in unroll(lanes):
                    store(taps + (first + s) * middle.tap_step + lane * filters.group_step, total[lane])

    return kernel
