"""The activations, and what every convolution does with its sums."""

import functools
from collections.abc import Callable
from typing import Any

from numba import njit

from numdnn.backend import Arithmetic, Expr, Formula, formula
from numdnn.backend.problems.quantized import ROUNDER

from ...language import Pointer, Tile, Values, cast, exp, full, load, local, polynomial, splat, store, strided, where
from ...language.expressions import evaluator
from .geometry import Epilogue

_SHORT = ("clamp", "leaky_relu", "hardswish", "hardsigmoid")
_ONE_EXPONENTIAL = ("sigmoid", "silu")  # Short too, on a small tile or where AVX-512 has an instruction for the power.
_SMALL_TILE, _AVX512_LANES = 8, 16
_TOGETHER = 7  # The most vectors that a longer formula takes at once.

Affine = tuple[Pointer, Pointer]  # Any scales, and then the bias. Without scales the sums begin as the bias instead.


@njit
def _silu_gradient(dy: Values, x: Values, a: float, b: float) -> Values:
    """The shared formula, with the sigmoids of `x` and `-x` from one exponential, which no instruction gives here."""
    e = exp(-abs(x))
    high = 1.0 / (1.0 + e)
    return dy * where(x < 0.0, e * high, high) * (1.0 + x * where(x < 0.0, high, e * high))


@functools.cache
def activation_formula(name: str, dtype: str) -> Formula:
    shared = formula(name, Arithmetic(dtype, njit, where, exp, polynomial))
    return shared._replace(gradient=_silu_gradient) if name == "silu" else shared


@njit
def load_or(T: Tile, default: float, vector: Pointer, start: int, count: int) -> Values:
    """A part of an optional vector, such as a bias, in every row."""
    return load(T, vector + start, count) if vector else full(T, default)


@njit
def scaled(T: Tile, sums: Values, affine: Affine, channel: int, count: int) -> Values:
    """Of sums whose columns are the channels from `channel` on."""
    scales, bias = affine
    return sums * load(T, scales + channel, count) + load_or(T, 0.0, bias, channel, count) if scales else sums


@njit
def scaled_planes(T: Tile, sums: Values, affine: Affine, channel: int, count: int) -> Values:
    """Of sums whose first `count` rows are the channels from `channel` on. The other rows are of the last of those."""
    scales, bias = affine
    if not scales:
        return sums
    sums *= splat(T, strided(T, scales + channel, 1, count))
    return sums + splat(T, strided(T, bias + channel, 1, count)) if bias else sums


@functools.cache
def epilogue(T: Tile, activation: Any) -> Callable[..., None]:
    """Every load comes before any store, so rows may repeat and `y` may be the residual.

    `activation` is a formula: a name, or the structure of a function.
    """
    is_function, count = isinstance(activation, Expr), T.rows * T.vectors
    short = _SHORT + _ONE_EXPONENTIAL * (count <= _SMALL_TILE or T.lanes == _AVX512_LANES)
    is_short = (not is_function and activation in short) or count <= _TOGETHER
    PART = T if is_short else Tile(1, max(n for n in range(1, _TOGETHER + 1) if not count % n), T.lanes, T.element)
    formula: Any = evaluator(activation, PART) if is_function else activation_formula(activation, T.element).value
    columns, step = T.columns, PART.columns
    size = T.rows * columns

    @njit
    def apply(values: Values, e: Epilogue) -> Values:
        return formula((values,), e.numbers)[0] if is_function else formula(values, e.a, e.b)

    @njit
    def activate(sums: Values, e: Epilogue) -> Values:
        """A long formula takes a few vectors at a time, which leaves registers for its terms and constants."""
        if is_short:
            return apply(sums, e)
        waiting = local(T)
        store(strided(T, waiting, columns), sums)
        for i in range(0, size, step):
            store(waiting + i, apply(load(PART, waiting + i), e))
        return load(T, strided(T, waiting, columns))

    @njit
    def finish(sums: Values, y: Pointer, residual: Pointer, count: int, e: Epilogue) -> None:
        if e.has_residual:
            sums += load(T, residual, count)
        sums = activate(sums, e)
        if e.accumulate:
            sums += load(T, y, count)
        store(y, sums, count)

    return finish


@njit
def rounded(steps: Values, zero_point: Values) -> Values:
    """The zero point is added after rounding, since an odd one would send ties the other way. A store saturates."""
    return (where(steps != steps, 0.0, steps) + ROUNDER) - (ROUNDER - zero_point)


@functools.cache
def requantizer(T: Tile, activation: str, to_bytes: bool) -> Callable[..., None]:
    """The epilogue of an 8-bit convolution, whose exact sums are scaled before they get their bias."""
    REAL = T.of("float32")
    activate = activation_formula(activation, "float32").value

    @njit
    def finish(sums: Values, y: Pointer, scales: Pointer, bias: Pointer, channel: int, count: int, e: Epilogue) -> None:
        gains = load_or(REAL, 1.0, scales, channel, count) * e.scaling.gain
        values = activate(cast(REAL, sums) * gains + load_or(REAL, 0.0, bias, channel, count), e.a, e.b)
        if to_bytes:
            values = rounded(values * e.scaling.steps, full(REAL, e.scaling.zero_point))
        store(y, values, count)

    return finish
