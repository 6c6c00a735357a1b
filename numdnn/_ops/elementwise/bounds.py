"""The bounds of copies and of Exprs."""

from __future__ import annotations

import numpy as np

from ..._numbers import Values, magnitude
from ...backend import FLOATS, Activation, Expr, Problem
from ...testing._terms import Terms, activated
from . import reference
from .evaluation import value_of, values_of
from .problems import Map, MapEach, Reduce, Transform

_EXACT = {
    "number", "named", "cast", "where", "negative", "absolute", "sign", "copysign", "maximum", "minimum",
    "floor", "ceil", "rint", "trunc", "fmod",
}  # fmt: skip


def transform(problem: Transform, terms: Terms) -> Values:
    return {"y": terms.errors["x"] if problem.scale == 1 else terms.doubt("x") * abs(problem.scale)}


def zero(problem: Problem, terms: Terms) -> Values:
    return {name: np.zeros(result.shape) for name, result in terms.results.items()}


def map(problem: Map | Reduce, terms: Terms) -> Values:
    return _named(_errors(problem, range(len(problem.inputs)), terms))


def reduce(problem: Reduce, terms: Terms) -> Values:
    errors, values = map(problem, terms), reference.map(problem, terms.values)
    for (name, error), term, result in zip(errors.items(), problem.expr.results, problem.results, strict=True):
        if result.shape != error.shape:
            doubt = error + terms.unit * magnitude(values[name]) * (term.type in FLOATS)
            errors[name] = reference.summed(doubt, result.shape)
    return errors


def map_each(problem: MapEach, terms: Terms) -> Values:
    maps = problem.maps()
    reads = len(maps[0].inputs)
    return _named([e for k, each in enumerate(maps) for e in _errors(each, range(k * reads, (k + 1) * reads), terms)])


def _named(errors: list[np.ndarray]) -> Values:
    return {f"results.{place}": error for place, error in enumerate(errors)}


def _errors(problem: Map | Reduce, places: range, terms: Terms) -> list[np.ndarray]:
    shape, names = (*problem.inputs, *problem.results)[0].shape, [f"inputs.{place}" for place in places]
    return errors_of(problem.expr, [terms.values[n] for n in names], [terms.errors[n] for n in names], shape, terms)


def errors_of(
    expr: Expr, inputs: list[np.ndarray], given: list[np.ndarray], shape: tuple[int, ...], terms: Terms
) -> list[np.ndarray]:
    """A term's error is its own rounding, and how far it moves when each argument is off by that one's error."""
    values, errors = values_of(expr, inputs, shape), dict[Expr, np.ndarray]()
    for term, value in values.items():
        arguments = [values[argument] for argument in term.arguments]
        error = given[term.detail] if term.op == "operand" else _own(term, value, arguments, terms)
        for place, doubt in enumerate(errors[argument] for argument in term.arguments):
            if doubt.any():
                moved = (_moved(term, arguments, place, side * doubt) for side in (-1, 1))
                error = error + np.where(doubt > 0, np.fmax(*(abs(other - value * 1.0) for other in moved)), 0.0)
        errors[term] = np.where(np.isnan(error), 0.0, error)
    return [np.broadcast_to(errors[result], shape) for result in expr.results]


def _moved(term: Expr, arguments: list[np.ndarray], place: int, change: np.ndarray) -> np.ndarray:
    old = arguments[place]
    new = old ^ (change != 0) if old.dtype == bool else old + change.astype(old.dtype)
    return value_of(term, [*arguments[:place], new, *arguments[place + 1 :]]) * 1.0


def _own(term: Expr, value: np.ndarray, arguments: list[np.ndarray], terms: Terms) -> np.ndarray:
    if term.type not in FLOATS or term.op in _EXACT or term.detail == "clamp":
        return np.zeros(())
    if term.op == "slope":
        return magnitude(arguments[0]) * terms.unit * (1 + magnitude(arguments[1]))
    if term.op == "activate":
        return activated(Activation(term.detail, arguments[1]), arguments[0], np.zeros(()), terms)
    return terms.unit * magnitude(value) + terms.underflow * (term.op in ("exp", "power"))
