"""Depthwise convolution of bytes with a small square filter, on the patch skeleton, channels-last.

A thread keeps four channels, which are one word of each pixel. It transposes the words under a
row of the filter, so that one `dp4a` takes up to four taps of a channel. That is about 15
instructions for each output of a 3×3 filter, so memory still bounds the speed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda

from ...language import WARP, Pointer, Registers, load, recast, registers, store, unroll, vector, within, zeros
from ...language.integers import QUAD, dot_add, interleave
from ...skeletons.blocking import ceil_div
from ...skeletons.epilogue.quantized_geometry import Requantization, Scaling
from ...skeletons.epilogue.quantized_kernels import Terms, requantizer, terms_reader
from ...skeletons.sweep.kernels import share_of
from ...skeletons.window.geometry import Patch, Patches
from ...skeletons.window.kernels import Spot, addresser, locator, mover, putter, writer
from ..conv.depthwise_kernels import filters_of_block

_WORD, _REALS = vector("int32"), vector("float32", 4)
_PITCH = 4 * WARP  # The channels that a block can have.


def convolve(dtype: str, patch: Patch, threads: int, ending: Requantization) -> Callable[..., None]:
    """Padding reads as the zero point, so every sum is off by the same multiple of its filter's total."""
    size, stride, down, across = patch.size, patch.stride, patch.reach(0), patch.reach(1)
    quads = ceil_div(size, 4)  # Words in a row of the filter.
    Taps, Pixels = registers(QUAD, size, quads), registers(_WORD, down, across)
    Sums, Weights = registers(QUAD, patch.rows, patch.columns), registers(_WORD, size, size)
    address, moved, locate, put_plainly = addresser(patch), mover(patch), locator(patch), putter(patch)
    read, requantize = terms_reader(1), requantizer(ending)

    @cuda.jit(device=True)
    def stage_channel(weight: Pointer, steps: Any, channel: int, zero_point: int, scaling: Scaling) -> None:
        """A thread puts one channel's filter in shared memory, as words, and then its three terms."""
        weights, total, mine = zeros(Weights), zeros(_WORD), cuda.shared.array(0, "int32") + cuda.threadIdx.x
        for r in unroll(size):
            for s in unroll(size):
                weights[r, s] = load(_WORD, weight + (channel * steps[0] + r * steps[1] + s * steps[2]))
        terms = read(scaling, channel)
        for r in unroll(size):
            for k in unroll(quads):
                word = zeros(_WORD)
                for byte in unroll(4):
                    if 4 * k + byte < size:
                        word |= (weights[r, 4 * k + byte] & 0xFF) << 8 * byte
                        total += weights[r, 4 * k + byte]
                store(mine + (3 + r * quads + k) * _PITCH, word)
        store(mine, total * -zero_point)
        store(recast("float32", mine + _PITCH), terms.gain)
        store(recast("float32", mine + 2 * _PITCH), terms.bias)

    @cuda.jit(device=True)
    def meet(sums: Registers, pixels: Registers, taps: Registers, i: int, q: int) -> None:
        """Source row i, for every output of column q. The taps past the filter's end are zero."""
        for k in unroll(quads):
            j, left = q * stride + 4 * k, size - 4 * k
            first, second, third = pixels[i, j], pixels[i, j + min(1, left - 1)], pixels[i, j + min(2, left - 1)]
            run = interleave(first, second, third, pixels[i, j + 3]) if left > 3 else interleave(first, second, third)
            for p in unroll(patch.rows):
                if within(i - p * stride, size):
                    sums[p, q] = dot_add(dtype, sums[p, q], run, taps[i - p * stride, k])

    @cuda.jit(device=True)
    def put(target: tuple[Pointer, Terms, Scaling], spot: Spot, sums: Any) -> None:
        y, terms, scaling = target
        put_plainly(y, spot, requantize(sums, terms, scaling))

    write = writer(patch, put)

    @cuda.jit
    def kernel(x: Pointer, weight: Pointer, steps: Any, y: Pointer, g: Patches, zero_point: int, s: Scaling) -> None:
        share, taps, pixels, sums = share_of(g.sweep, threads, 4), zeros(Taps), zeros(Pixels), zeros(Sums)
        first, channels = filters_of_block(g.sweep, 4)
        if cuda.threadIdx.x < channels:
            stage_channel(weight, steps, first + cuda.threadIdx.x, zero_point, s)
        cuda.syncthreads()
        mine = cuda.shared.array(0, "int32") + (share.channel - first)
        for r in unroll(size):
            for k in unroll(quads):
                taps[r, k] = load(QUAD, mine + (3 + r * quads + k) * _PITCH)
        reals, correction = recast("float32", mine), load(QUAD, mine)
        terms = Terms(zeros(QUAD), load(_REALS, reals + _PITCH), load(_REALS, reals + 2 * _PITCH))
        padding = (zero_point << 8 | zero_point & 0xFF) & 0xFFFF
        padding |= padding << 16

        for item in range(share.first, share.end, share.step):
            source, target = locate(g, item, share.channel)
            for i in unroll(down):
                for j in unroll(across):
                    spot = moved(source, g.source, i, j)
                    pixels[i, j] = load(_WORD, recast("int32", address(x, spot)), spot.inside, padding)
            for p in unroll(patch.rows):
                for q in unroll(patch.columns):
                    sums[p, q] = correction
            for i in unroll(down):
                for q in unroll(patch.columns):
                    meet(sums, pixels, taps, i, q)
            write((y, terms, s), g.target, target, sums)

    return kernel
