"""The bounds of the recurrent time loops, whose errors feed back through the weight.

The worst case, in which the errors of all hidden units conspire at every step, grows so fast that
it would soon allow anything. So errors that meet in the product with the weight add in quadrature,
and the result is widened by a fixed margin.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from ..._numbers import FORMATS, Values, magnitude
from ...testing._terms import Terms
from . import reference as definitions
from .problems import GATES, ClearPadding, Recur, RecurBackward
from .reference import Arrays, order, states, taken

_MARGIN = 3  # An evenly spread error deviates by 1 / sqrt(3) of its bound, so this is over five deviations.


def _spread(function: Callable[..., Arrays], point: Arrays, errors: Arrays) -> Arrays:
    """How much each result of an elementwise function changes when its first arguments are off by `errors`."""
    middle, total = np.array(function(*point)), 0.0
    for index, error in enumerate(errors):
        sides = (function(*point[:index], point[index] + shift, *point[index + 1 :]) for shift in (-error, error))
        total += np.maximum(*(abs(np.array(side) - middle) for side in sides))
    return list(np.asarray(total))


def _cell_errors(cell: str, point: Arrays, errors: Arrays) -> Arrays:
    """The errors of one step's results, before the margin."""
    if cell != "relu":
        return _spread(partial(definitions.step, cell), point, errors)
    # A sum below zero may cross the corner by its whole error, where a part of that error would change nothing.
    total, error = point[2] + point[3], errors[2] + errors[3]
    h_error = np.clip(total / _MARGIN + error, 0, error)
    return [h_error, errors[1], h_error]


def _product_error(values: np.ndarray, errors: np.ndarray, matrix: np.ndarray, dtype: str, unit: float) -> np.ndarray:
    """That of `values @ matrix`, where the values are first rounded to `dtype`."""
    errors = errors + FORMATS[dtype].spacing(values) / 2
    return np.sqrt(errors**2 @ matrix**2) + unit / _MARGIN * abs(values) @ abs(matrix)


def _moved(active: np.ndarray, new: Arrays, old: Arrays) -> Arrays:
    return [np.where(active, *pair) for pair in zip(new, old, strict=True)]


def recur(problem: Recur, terms: Terms) -> Values:
    values, unit, shape, gates = terms.values, terms.unit / _MARGIN, problem.y.shape, GATES[problem.cell]
    active, step, dtype = taken(shape, values), partial(definitions.step, problem.cell), problem.y.dtype
    (h, c), (h_error, c_error) = (states(problem, shape, each, "h0 c0") for each in (values, terms.errors))
    u_error, bias_error = terms.doubt("inputs"), terms.doubts("bias").get("bias", 0.0)
    y, previous, unprojected, memory = np.zeros(shape), np.zeros(shape), np.zeros((shape[0], *c.shape)), {}
    for t in order(shape[0], problem.reverse):
        v = h @ values["weight"].T + values.get("bias", 0.0)
        v_error = _product_error(h, h_error, values["weight"].T, dtype, terms.unit) + bias_error
        h_part = [np.zeros_like(c)] * 2 if problem.projection else [h, h_error]  # An LSTM reads `h` only through `v`.
        point = [h_part[0], c, *np.split(values["inputs"][t], gates, 1), *np.split(v, gates, 1)]
        doubts = [h_part[1], c_error, *np.split(u_error[t] / _MARGIN, gates, 1), *np.split(v_error, gates, 1)]
        results, carried = step(*point), _cell_errors(problem.cell, point, doubts)
        errors = [error + unit * (1 + abs(z)) for error, z in zip(carried, results, strict=True)]
        if problem.projection:
            unprojected[t], matrix = errors[0], values["projection"].T
            results[0], errors[0] = (
                results[0] @ matrix,
                _product_error(results[0], errors[0], matrix, dtype, terms.unit),
            )
        y[t], previous[t], memory[t] = errors[0], h_error, np.hstack(errors[2:])
        errors[0] += FORMATS[dtype].spacing(results[0]) / 2
        h, c, h_error, c_error = _moved(active[t], [*results[:2], *errors[:2]], [h, c, h_error, c_error])
    sequences = {"y": y, "previous": previous, "memory": np.array([memory[t] for t in range(shape[0])])}
    sequences["unprojected"] = unprojected
    bounds = {"h": h_error, "c": c_error} | {name: np.where(active, array, 0) for name, array in sequences.items()}
    return {name: _MARGIN * bound for name, bound in bounds.items()}


def recur_backward(problem: RecurBackward, terms: Terms) -> Values:
    values, unit, shape, dtype = terms.values, terms.unit / _MARGIN, problem.previous.shape, problem.previous.dtype
    active, step = taken(shape, values), partial(definitions.step_backward, problem.cell)
    (dh, dc), (dh_error, dc_error) = (states(problem, shape, each, "dh dc") for each in (values, terms.errors))
    totals = np.zeros(shape)
    dy, dy_error = values.get("dy", np.zeros(shape)), terms.errors.get("dy", np.zeros(shape))
    points, (du, dv) = definitions.starting_points(problem, values), np.zeros((2, *problem.dinputs.shape))
    for t in order(shape[0], not problem.reverse):
        total, size, doubt, kept = (
            dh + dy[t],
            magnitude(dh) + magnitude(dy[t]),
            dh_error + dy_error[t] / _MARGIN,
            points[t],
        )
        if problem.projection:
            totals[t], matrix, kept = doubt + unit * size, values["projection"], [np.zeros_like(dc), *kept[1:]]
            doubt = _product_error(total, totals[t], matrix, dtype, terms.unit)
            total, size = total @ matrix, magnitude(total @ matrix)
        point, own = [total, dc, *kept], unit * (size + magnitude(dc)) * (1 + magnitude(np.array(kept)).max(0))
        direct, new_dc, *gates = step(*point)
        errors = [error + own for error in _spread(step, point, [doubt, dc_error])]
        du[t], dv[t] = np.split(np.where(active[t], np.hstack(errors[2:]), 0), 2, 1)
        through = np.hstack(gates[GATES[problem.cell] :])
        direct, errors[0] = [np.zeros_like(dh)] * 2 if problem.projection else (direct, errors[0])
        new_error = errors[0] + _product_error(through, dv[t], values["weight"], dtype, terms.unit)
        new = [direct + through @ values["weight"], new_dc, new_error, errors[1]]
        dh, dc, dh_error, dc_error = _moved(active[t], new, [dh, dc, dh_error, dc_error])
    bounds = {"dinputs": du, "dhidden": dv, "dh0": dh_error, "dc0": dc_error, "dprojected": np.where(active, totals, 0)}
    return {name: _MARGIN * bound for name, bound in bounds.items()}


def clear_padding(problem: ClearPadding, terms: Terms) -> Values:
    return {"y": np.where(taken(problem.y.shape, terms.values), terms.errors["y"], 0)}
