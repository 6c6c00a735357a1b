"""Per-channel parameters, activations, and the epilogue that applies them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from numdnn.backend import Expr, Formula, accumulator_dtype, formula

from ...compiler.elementary import arithmetic
from ...language import Pointer, Vector, gather, load, maximum, minimum, registers, store, unroll, vector, where, zeros
from ...language.elementary import logistic
from ...language.expressions import evaluate
from .geometry import Epilogue, PerChannel


@cuda.jit(device=True)
def _clamp(x: Vector, low: float, high: float) -> Vector:
    return minimum(maximum(x, low), high)


@cuda.jit(device=True)
def _silu_gradient(dy: Vector, x: Vector, a: float, b: float) -> Vector:
    gate = logistic(x)
    return dy * gate * (1.0 + x * (1.0 - gate))


@functools.cache
def activation(name: str | Expr, dtype: str) -> Formula:
    """The contract's formula, but with the hardware's two-instruction clamp, or "identity" to leave even that out."""
    if isinstance(name, Expr):  # A function, whose numbers are `a`. Its gradient is a Map's work.
        return Formula(cuda.jit(lambda x, a, b: evaluate(name, (x,), a)[0], device=True), NotImplemented)
    if name == "identity":
        return Formula(cuda.jit(lambda x, a, b: x, device=True), cuda.jit(lambda dy, x, a, b: dy, device=True))
    if name == "silu" and dtype != "float64":  # With exact divisions, arithmetic would bound a fused norm.
        return Formula(cuda.jit(lambda x, a, b: x * logistic(x), device=True), _silu_gradient)
    shared = formula(name, arithmetic(accumulator_dtype(dtype)))
    return shared._replace(value=_clamp) if name == "clamp" else shared


@functools.cache
def per_channel(dtype: str, lanes: int, aligned: bool = False) -> tuple[Callable[..., Any], Callable[..., None]]:
    """Functions that read and write `lanes` channels of a parameter. If `aligned`, a read is one access."""
    One, V = vector(accumulator_dtype(dtype)), vector(accumulator_dtype(dtype), lanes)
    Lanes = registers(One, lanes)

    @cuda.jit(device=True)
    def read(parameter: PerChannel, channel: int, absent: float) -> Vector:
        values = zeros(Lanes)
        for lane in unroll(lanes):
            values[lane] = absent
        if parameter.narrow:
            for lane in unroll(lanes):
                values[lane] = load(One, parameter.narrow + channel + lane)
        if parameter.wide:
            for lane in unroll(lanes):
                values[lane] = load(One, parameter.wide + channel + lane)
        return gather(values)

    @cuda.jit(device=True)
    def read_aligned(parameter: PerChannel, channel: int, absent: float) -> Vector:
        narrow, wide = parameter
        values = where(bool(wide), load(V, wide + channel, bool(wide)), load(V, narrow + channel, bool(narrow)))
        return where(bool(wide) | bool(narrow), values, absent)

    @cuda.jit(device=True)
    def write(parameter: PerChannel, channel: int, values: Vector) -> None:
        for lane in unroll(lanes):
            if parameter.narrow:
                store(parameter.narrow + channel + lane, values[lane])
            if parameter.wide:
                store(parameter.wide + channel + lane, values[lane])

    return read_aligned if aligned else read, write


class Factors(NamedTuple):
    """An epilogue's values for some channels."""

    scale: Vector
    bias: Vector


class Hook(NamedTuple):
    """The steps of an epilogue. A kernel calls them in turn, wherever it keeps its sums."""

    factors: Callable[[Epilogue, int], Factors]  # From a channel on.
    affine: Callable[[Vector, Factors], Vector]
    activate: Callable[[Vector, Epilogue], Vector]  # For a kernel that fetches its own residual, and stores.
    finish: Callable[
        [Pointer, int, Vector, Epilogue, bool], None
    ]  # (y, offset, value, epilogue, inside) does all that.


@functools.cache
def hook(dtype: str, channels: int, lanes: int, name: str, scaled: bool = True, adds: bool = True) -> Hook:
    """For vectors of `lanes` results, of so many `channels`.

    A kernel that is short of registers compiles in whether there are scales, and whether it `adds` a residual or its
    output. The others find out as they run.
    """
    V, read = vector(accumulator_dtype(dtype), lanes), per_channel(dtype, channels)[0]
    value_of = activation(name, dtype)[0]

    @cuda.jit(device=True)
    def factors(epilogue: Epilogue, channel: int) -> Factors:
        bias = read(epilogue.bias, channel, 0.0)
        return Factors(read(epilogue.scales, channel, 1.0) if scaled else bias, bias)

    @cuda.jit(device=True)
    def affine(sums: Vector, mine: Factors) -> Vector:
        return sums * mine.scale + mine.bias if scaled else sums + mine.bias

    @cuda.jit(device=True)
    def activate(value: Vector, epilogue: Epilogue) -> Vector:
        return value_of(value, epilogue.a, epilogue.b)

    @cuda.jit(device=True)
    def finish(y: Pointer, offset: int, value: Vector, epilogue: Epilogue, inside: bool) -> None:
        if adds:
            residual = load(V, epilogue.residual + offset, inside & bool(epilogue.residual))
            previous = load(V, y + offset, inside & epilogue.accumulate)
            store(y + offset, activate(value + residual, epilogue) + previous, inside)
        else:
            store(y + offset, activate(value, epilogue), inside)

    return Hook(factors, affine, activate, finish)
