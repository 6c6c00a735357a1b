"""Batch normalisation and its gradients: sums per channel, a little arithmetic on those, and a map.

Memory bounds the sums and the map.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import njit

from ...language import Kernel, Pointer, Tile, Values, load, local, maximum, sqrt, store
from ...skeletons.epilogue.kernels import activation_formula
from ...skeletons.indexing import block_of
from ...skeletons.reduction.geometry import Totals
from ...skeletons.reduction.kernels import add_parts, channel_reader, mapper, moment_reducer, read, reducer, write
from ...variants import Shape
from .geometry import Norm, Statistics

Affine = tuple[Pointer, Pointer, Pointer, Pointer]  # Mean, rstd, weight and bias.


def moments(shape: Shape, planar: bool) -> Kernel:
    reduce_block = moment_reducer(shape, planar)

    @njit
    def kernel(item: int, g: Norm, x: Pointer, pivots: Pointer, parts: Pointer) -> None:
        reduce_block(item, g.layout, parts, g, (x, pivots))

    return kernel


def statistics(shape: Shape) -> Kernel:
    """From the moments, or outside training from the running statistics, to `mean` and `rstd`."""
    T, columns = Tile(*shape, "float64"), shape.columns

    @njit
    def move(running: Pointer, c: int, count: int, batch: Values, momentum: float) -> None:
        if running:
            store(running + c, load(T, running + c, count) * (1.0 - momentum) + batch * momentum, count)

    @njit
    def kernel(
        item: int, g: Statistics, pivots: Pointer, parts: Pointer, running_mean: Pointer, running_var: Pointer,
        mean: Pointer, rstd: Pointer,
    ) -> None:  # fmt: skip
        begin, end = block_of(g.totals.elements, item)
        for c in range(begin, end, columns):
            count = min(end - c, columns)
            if g.training:
                gathered = local(T)
                for i in range(count):
                    gathered[i] = pivots[(c + i) * g.pivot_stride]
                shift = add_parts(T, parts + c, count, g.totals) * g.totals.scale
                square = add_parts(T, parts + (g.totals.elements.size + c), count, g.totals) * g.totals.scale
                centre, variance = load(T, gathered, count) + shift, maximum(square - shift * shift, 0.0)
                move(running_mean, c, count, centre, g.momentum)
                move(running_var, c, count, variance * g.unbias, g.momentum)
            else:
                centre, variance = load(T, running_mean + c, count), load(T, running_var + c, count)
            store(mean + c, centre, count)
            store(rstd + c, 1.0 / sqrt(variance + g.eps), count)

    return kernel


@functools.cache
def _normaliser(T: Tile, planar: bool) -> Callable[..., tuple[Values, Values, Values]]:
    """Both directions use this, so the gradient sees the very value that was activated."""
    per_channel = channel_reader(T, planar)

    @njit
    def normalise(x: Values, affine: Affine, channel: int, count: int) -> tuple[Values, Values, Values]:
        mean, rstd, weight, bias = affine
        deviation = x - per_channel(mean, 0.0, channel, count)
        scale = per_channel(rstd, 1.0, channel, count) * per_channel(weight, 1.0, channel, count)
        return deviation * scale + per_channel(bias, 0.0, channel, count), deviation, scale

    return normalise


def forward(shape: Shape, dtype: str, planar: bool, activation: str) -> Kernel:
    T = Tile(*shape, dtype)
    normalise, activate = _normaliser(T, planar), activation_formula(activation, dtype).value

    @njit
    def handle(at: int, channel: int, count: int, g: Norm, operands: Any) -> None:
        x, affine, residual, y = operands
        values, _, _ = normalise(read(T, x, at, count, g.layout), affine, channel, count)
        if residual:
            values += read(T, residual, at, count, g.layout)
        write(T, y, at, activate(values, g.a, g.b), count, g.layout)

    @njit
    def in_row(operands: Any, row: int, g: Norm) -> Any:
        x, affine, residual, y = operands
        return x + row * g.x_gap, affine, residual, y + row * g.y_gap

    map_block = mapper(T, planar, handle, in_row)

    @njit
    def kernel(
        item: int, g: Norm, x: Pointer, mean: Pointer, rstd: Pointer, weight: Pointer, bias: Pointer,
        residual: Pointer, y: Pointer,
    ) -> None:  # fmt: skip
        map_block(item, g.layout, g, (x, (mean, rstd, weight, bias), residual, y))

    return kernel


@functools.cache
def _inner_gradient(T: Tile, planar: bool, activation: str) -> Callable[..., tuple[Values, Values, Values]]:
    normalise, gradient = _normaliser(T, planar), activation_formula(activation, T.element).gradient

    @njit
    def inner_gradient(at: int, channel: int, count: int, g: Norm, inputs: Any) -> tuple[Values, Values, Values]:
        """The gradient at the activation's input, with `x - mean` and `rstd * weight`."""
        dy, x, y, affine = inputs
        values, deviation, scale = normalise(read(T, x, at, count, g.layout), affine, channel, count)
        if y:
            values = read(T, y, at, count, g.layout)
        return gradient(read(T, dy, at, count, g.layout), values, g.a, g.b), deviation, scale

    return inner_gradient


def gradient_sums(shape: Shape, dtype: str, planar: bool, activation: str, keeps: bool) -> Kernel:
    """Sums of the inner gradient, and of its product with `x - mean`. `keeps` also stores that gradient."""
    T = Tile(*shape, dtype)
    inner_gradient = _inner_gradient(T, planar, activation)

    @njit
    def terms(at: int, channel: int, count: int, g: Norm, operands: Any) -> tuple[Values, Values]:
        inputs, kept = operands
        gradient, deviation, _ = inner_gradient(at, channel, count, g, inputs)
        if keeps:
            write(T, kept, at, gradient, count, g.layout)
        return gradient, gradient * deviation

    reduce_block = reducer(T, planar, terms)

    @njit
    def kernel(
        item: int, g: Norm, dy: Pointer, x: Pointer, y: Pointer, mean: Pointer, rstd: Pointer, weight: Pointer,
        bias: Pointer, kept: Pointer, parts: Pointer,
    ) -> None:  # fmt: skip
        reduce_block(item, g.layout, parts, g, ((dy, x, y, (mean, rstd, weight, bias)), kept))

    return kernel


def parameter_gradients(shape: Shape) -> Kernel:
    """From those sums to `dweight`, `dbias` and the `(2, channel)` coefficients of the statistics' share in `dx`."""
    T, columns = Tile(*shape, "float64"), shape.columns

    @njit
    def kernel(
        item: int, g: Totals, parts: Pointer, rstd: Pointer, dweight: Pointer, dbias: Pointer, coefficients: Pointer
    ) -> None:
        begin, end = block_of(g.elements, item)
        for c in range(begin, end, columns):
            count, second = end - c, g.elements.size + c
            scale = load(T, rstd + c, count)
            plain, weighted = add_parts(T, parts + c, count, g), add_parts(T, parts + second, count, g) * scale
            if dweight:
                store(dweight + c, weighted, count)
            if dbias:
                store(dbias + c, plain, count)
            store(coefficients + c, plain * g.scale, count)
            store(coefficients + second, weighted * scale * g.scale, count)

    return kernel


def backward(shape: Shape, dtype: str, planar: bool, activation: str) -> Kernel:
    T = Tile(*shape, dtype)
    inner_gradient, per_channel = _inner_gradient(T, planar, activation), channel_reader(T, planar)

    @njit
    def handle(at: int, channel: int, count: int, g: Norm, operands: Any) -> None:
        inputs, coefficients, dx, dresidual = operands
        gradient, deviation, scale = inner_gradient(at, channel, count, g, inputs)
        if dresidual:
            write(T, dresidual, at, gradient, count, g.layout)
        if g.training:
            gradient -= per_channel(coefficients, 0.0, channel, count)
            gradient -= per_channel(coefficients, 0.0, g.layout.channels + channel, count) * deviation
        if dx:
            write(T, dx, at, gradient * scale, count, g.layout)

    map_block = mapper(T, planar, handle)

    @njit
    def kernel(
        item: int, g: Norm, dy: Pointer, x: Pointer, y: Pointer, mean: Pointer, rstd: Pointer, weight: Pointer,
        bias: Pointer, coefficients: Pointer, dx: Pointer, dresidual: Pointer,
    ) -> None:  # fmt: skip
        map_block(item, g.layout, g, ((dy, x, y, (mean, rstd, weight, bias)), coefficients, dx, dresidual))

    return kernel
