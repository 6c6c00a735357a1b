"""Definitions of the problems that treat each element alone."""

import math

import numpy as np

from ..._numbers import Values
from .evaluation import evaluate
from .problems import Map, MapEach, Reduce, Transform, Zero


def transform(problem: Transform, values: Values) -> Values:
    return {"y": values["x"] * problem.scale}


def zero(problem: Zero, values: Values) -> Values:
    return {"y": np.zeros(problem.y.shape)}


def map(problem: Map | Reduce, values: Values) -> Values:
    inputs = [values[f"inputs.{place}"] for place in range(len(problem.inputs))]
    results = evaluate(problem.expr, inputs, (*problem.inputs, *problem.results)[0].shape)
    return {f"results.{place}": result for place, result in enumerate(results)}


def reduce(problem: Reduce, values: Values) -> Values:
    results = zip(map(problem, values).items(), problem.results, strict=True)
    return {name: summed(terms, result.shape) for (name, terms), result in results}


def summed(terms: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if terms.shape == shape:
        return terms
    axes = [axis for axis, size in enumerate(shape) if size != terms.shape[axis]]
    rows = np.moveaxis(terms, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return np.ascontiguousarray(rows).sum(-1).reshape(shape)  # Pairwise only along a contiguous axis.


def map_each(problem: MapEach, values: Values) -> Values:
    inputs, results = iter([values[f"inputs.{place}"] for place in range(len(problem.inputs))]), []
    for each in problem.maps():
        results += evaluate(each.expr, [next(inputs) for _ in each.inputs], each.results[0].shape)
    return {f"results.{place}": result for place, result in enumerate(results)}
