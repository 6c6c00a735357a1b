"""Elementwise maps over any strides, and transposition. Memory bounds the speed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda, int64

from ...arguments import Long
from ...language import Pointer, Vector, gather, load, registers, store, unroll, vector, zeros
from ...skeletons.epilogue.kernels import activation
from ...skeletons.epilogue.quantized_kernels import rounded, without_nan
from .geometry import THREADS, TILE, UNROLL, Span, Strided


@cuda.jit(device=True)
def _linear(array: Strided, span: Span, item: int) -> Pointer:
    return array.data + item * array.steps[0]


@cuda.jit(device=True)
def _strided(array: Strided, span: Span, item: int) -> Pointer:
    offset = int64(0)
    item, digit = divmod(item, span.radices[0])
    offset += digit * array.steps[0]
    item, digit = divmod(item, span.radices[1])
    offset += digit * array.steps[1]
    item, digit = divmod(item, span.radices[2])
    offset += digit * array.steps[2]
    item, digit = divmod(item, span.radices[3])
    return array.data + (offset + digit * array.steps[3] + item * array.steps[4])


def _mapper(
    V: Any, linear: bool, arity: int, function: Callable[..., Vector], stretches: bool = False
) -> Callable[..., None]:
    """Makes a kernel for `y = function(u, v, a, b)`. It reads the first `arity` of u and v, if they are not null.

    If v `stretches`, one of its elements serves a whole vector.
    """
    Held, locate = registers(V, 2, UNROLL), _linear if linear else _strided
    Second = vector(V.dtype) if stretches else V

    @cuda.jit
    def kernel(y: Strided, u: Strided, v: Strided, span: Span, a: float, b: float) -> None:
        first, held = cuda.blockIdx.x * (THREADS * UNROLL) + cuda.threadIdx.x, zeros(Held)
        for k in unroll(UNROLL):
            item = first + k * THREADS
            if arity > 0:
                held[0, k] = load(V, locate(u, span, item), item < span.items)
            if arity > 1:
                held[1, k] = load(Second, locate(v, span, item), (item < span.items) & bool(v.data))
        for k in unroll(UNROLL):
            item = first + k * THREADS
            if item < span.items:
                store(locate(y, span, item), function(held[0, k], held[1, k], a, b))

    return kernel


@cuda.jit(device=True)
def _first(u: Vector, v: Vector, a: float, b: float) -> Vector:
    return u


@cuda.jit(device=True)
def _scaled(x: Vector, previous: Vector, scale: float, accumulate: float) -> Vector:
    return x * scale + previous if accumulate > 0.0 else x * scale


def zero(dtype: str, lanes: int, linear: bool) -> Callable[..., None]:
    return _mapper(vector(dtype, lanes), linear, 0, _first)


def copy(dtype: str, lanes: int, linear: bool) -> Callable[..., None]:
    return _mapper(vector(dtype, lanes), linear, 1, _first)


def scale(dtype: str, lanes: int, linear: bool) -> Callable[..., None]:
    return _mapper(vector(dtype, lanes), linear, 2, _scaled)


def activate(dtype: str, lanes: int, linear: bool, formula: str) -> Callable[..., None]:
    value = activation(formula, dtype).value
    return _mapper(vector(dtype, lanes), linear, 1, cuda.jit(lambda x, _, a, b: value(x, a, b), device=True))


def activate_backward(dtype: str, lanes: int, linear: bool, formula: str) -> Callable[..., None]:
    return _mapper(vector(dtype, lanes), linear, 2, activation(formula, dtype).gradient)


def add(dtype: str, lanes: int, linear: bool, stretches: bool) -> Callable[..., None]:
    return _mapper(vector(dtype, lanes), linear, 2, cuda.jit(lambda u, v, a, b: u * a + v * b, device=True), stretches)


def multiply(dtype: str, lanes: int, linear: bool, stretches: bool) -> Callable[..., None]:
    return _mapper(vector(dtype, lanes), linear, 2, cuda.jit(lambda u, v, a, b: u * v, device=True), stretches)


def constant(dtype: str, lanes: int, linear: bool) -> Callable[..., None]:
    return _mapper(vector(dtype, lanes), linear, 0, cuda.jit(lambda zero, _, value, b: zero + value, device=True))


@cuda.jit(device=True)
def _quantized(x: Vector, scale: Vector, zero_point: Vector) -> Vector:
    return rounded(without_nan(x / scale), zero_point)


@cuda.jit(device=True)
def _dequantized(x: Vector, scale: Vector, zero_point: Vector) -> Vector:
    return (x - zero_point) * scale


def rescale(dtype: str, lanes: int, linear: bool, to_bytes: bool, arrays: int) -> Callable[..., None]:
    """Quantise or dequantise. The scale and the zero point are numbers, and the first `arrays` of them arrays too."""
    V, function = vector(dtype, lanes), _quantized if to_bytes else _dequantized
    if arrays == 0:
        return _mapper(V, linear, 1, cuda.jit(lambda x, _, a, b: function(x, a, b), device=True))
    if arrays == 1:
        return _mapper(V, linear, 2, cuda.jit(lambda x, scales, a, b: function(x, scales * a, b), device=True))

    @cuda.jit
    def kernel(y: Strided, x: Strided, scales: Strided, zero_points: Strided, span: Span, a: float, b: float) -> None:
        for k in unroll(UNROLL):
            item = (cuda.blockIdx.x * UNROLL + k) * THREADS + cuda.threadIdx.x
            if item < span.items:
                scale, zero_point = load(V, _strided(scales, span, item)), load(V, _strided(zero_points, span, item))
                store(_strided(y, span, item), function(load(V, _strided(x, span, item)), scale * a, zero_point + b))

    return kernel


def transpose(dtype: str, read: int, written: int, scaled: bool) -> Callable[..., None]:
    """A block turns one tile in shared memory, so that both arrays are touched in runs.

    `x` is adjacent along the first digit of the span and `y` along the second, and those two count
    tiles. A thread loads `read` elements at a time, and stores `written`.
    """
    In, Out, One = vector(dtype, read), vector(dtype, written), vector(dtype)
    loads, stores = TILE * TILE // (THREADS * read), TILE * TILE // (THREADS * written)
    Held, Run, pitch = registers(In, loads), registers(One, written), TILE + 1

    @cuda.jit
    def kernel(y: Strided, x: Strided, span: Span, sizes: Any, steps: tuple[Long, Long], a: float, b: float) -> None:
        rest, across = divmod(cuda.blockIdx.x, span.radices[0])
        width, height = sizes[0] - across * TILE, sizes[1] - divmod(rest, span.radices[1])[1] * TILE
        source, target = _strided(x, span, cuda.blockIdx.x), _strided(y, span, cuda.blockIdx.x)
        tile, held, run = cuda.shared.array(0, dtype), zeros(Held), zeros(Run)
        for k in unroll(loads):
            element = (k * THREADS + cuda.threadIdx.x) * read
            row, column = element // TILE, element % TILE
            held[k] = load(In, source + row * steps[0] + column, (row < height) & (column < width))
        for k in unroll(loads):
            element = (k * THREADS + cuda.threadIdx.x) * read
            for lane in unroll(read):
                store(tile + element // TILE * pitch + element % TILE + lane, held[k][lane])
        cuda.syncthreads()
        for k in unroll(stores):
            element = (k * THREADS + cuda.threadIdx.x) * written
            column, row = element // TILE, element % TILE
            if (row < height) & (column < width):
                for lane in unroll(written):
                    run[lane] = load(One, tile + (row + lane) * pitch + column)
                value, place = gather(run), target + column * steps[1] + row
                if scaled:
                    value = _scaled(value, load(Out, place, b > 0.0), a, b)
                store(place, value)

    return kernel
