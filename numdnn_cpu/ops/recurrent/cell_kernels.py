"""One step of each recurrent cell, and its gradient, on a tile of one sequence's hidden units."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import njit

from numdnn.backend import Arithmetic, Elementary

from ...language import Pointer, Tile, Values, exp, full, load, polynomial, where

Parts = tuple[Pointer, int, int]  # The first of several gates, the distance between them, and how many units exist.


class Cell(NamedTuple):
    """`u`, `v` and `memory` are Parts, and mean what they do in `numdnn.backend.problems.recurrent`."""

    step: Callable[..., Any]  # (u, v, h, c) -> h, c, the parts of memory
    gradient: Callable[..., Any]  # (memory, h, c, dh, dc) -> dh but for its path through v, dc, du, dv


@functools.cache
def cell_named(name: str, ROW: Tile) -> Cell:
    functions = Elementary.derive(Arithmetic(ROW.element, njit, where, exp, polynomial))
    sigmoid, tanh = functions.sigmoid, functions.tanh

    @njit
    def part(parts: Parts, number: int) -> Values:
        first, distance, count = parts
        return load(ROW, first + number * distance, count)

    def lstm(u: Parts, v: Parts, h: Values, c: Values) -> Any:
        i, f = sigmoid(part(u, 0) + part(v, 0)), sigmoid(part(u, 1) + part(v, 1))
        g, o = tanh(part(u, 2) + part(v, 2)), sigmoid(part(u, 3) + part(v, 3))
        c = f * c + i * g
        return o * tanh(c), c, (i, f, g, o, c)

    def lstm_gradient(memory: Parts, h: Values, c: Values, dh: Values, dc: Values) -> Any:
        i, f, g, o, squashed = part(memory, 0), part(memory, 1), part(memory, 2), part(memory, 3), tanh(part(memory, 4))
        dc += dh * o * (1.0 - squashed * squashed)
        du = dc * g * i * (1.0 - i), dc * c * f * (1.0 - f), dc * i * (1.0 - g * g), dh * squashed * o * (1.0 - o)
        return full(ROW, 0.0), dc * f, du, du

    def gru(u: Parts, v: Parts, h: Values, c: Values) -> Any:
        r, z, candidate = sigmoid(part(u, 0) + part(v, 0)), sigmoid(part(u, 1) + part(v, 1)), part(v, 2)
        n = tanh(part(u, 2) + r * candidate)
        return (1.0 - z) * n + z * h, c, (r, z, n, candidate)

    def gru_gradient(memory: Parts, h: Values, c: Values, dh: Values, dc: Values) -> Any:
        r, z, n, candidate = part(memory, 0), part(memory, 1), part(memory, 2), part(memory, 3)
        dn = dh * (1.0 - z) * (1.0 - n * n)
        dr, dz = dn * candidate * r * (1.0 - r), dh * (h - n) * z * (1.0 - z)
        return dh * z, dc, (dr, dz, dn), (dr, dz, dn * r)

    rectifies = name == "relu"

    def elman(u: Parts, v: Parts, h: Values, c: Values) -> Any:
        total = part(u, 0) + part(v, 0)
        h = where(total < 0.0, 0.0, total) if rectifies else tanh(total)
        return h, c, (h,)

    def elman_gradient(memory: Parts, h: Values, c: Values, dh: Values, dc: Values) -> Any:
        y = part(memory, 0)
        du = where(y <= 0.0, 0.0, dh) if rectifies else dh * (1.0 - y * y)
        return full(ROW, 0.0), dc, (du,), (du,)

    def linear(u: Parts, v: Parts, h: Values, c: Values) -> Any:
        return part(v, 0), c, (c,)

    def linear_gradient(memory: Parts, h: Values, c: Values, dh: Values, dc: Values) -> Any:
        return full(ROW, 0.0), dc, (dh,), (dh,)

    cells = {"lstm": Cell(lstm, lstm_gradient), "gru": Cell(gru, gru_gradient), "linear": Cell(linear, linear_gradient)}
    return Cell(*map(njit, cells.get(name, Cell(elman, elman_gradient))))
