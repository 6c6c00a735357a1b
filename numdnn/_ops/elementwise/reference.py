"""Definitions of the problems that treat each element alone."""

import numpy as np

from ..._numbers import Values
from . import activations
from .evaluation import evaluate
from .problems import Activate, ActivateBackward, Map, MapEach, Reduce, Transform, Zero


def transform(problem: Transform, values: Values) -> Values:
    return {"y": values["x"] * problem.scale}


def zero(problem: Zero, values: Values) -> Values:
    return {"y": np.zeros(problem.y.shape)}


def activate(problem: Activate, values: Values) -> Values:
    return {"y": activations.value(problem.activation, values["x"])}


def activate_backward(problem: ActivateBackward, values: Values) -> Values:
    return {"dx": activations.gradient(problem.activation, values["dy"], values["x"])}


def map(problem: Map | Reduce, values: Values) -> Values:
    inputs = [values[f"inputs.{place}"] for place in range(len(problem.inputs))]
    results = evaluate(problem.expr, inputs, (*problem.inputs, *problem.results)[0].shape)
    return {f"results.{place}": result for place, result in enumerate(results)}


def reduce(problem: Reduce, values: Values) -> Values:
    sums = {}
    for (name, terms), result in zip(map(problem, values).items(), problem.results, strict=True):
        axes = [axis for axis, size in enumerate(result.shape) if size != terms.shape[axis]]
        rows = np.moveaxis(terms, axes, range(-len(axes), 0)).reshape(result.size, -1)
        sums[name] = np.ascontiguousarray(rows).sum(-1).reshape(result.shape)  # Pairwise only along a contiguous axis.
    return sums


def map_each(problem: MapEach, values: Values) -> Values:
    inputs, results = iter([values[f"inputs.{place}"] for place in range(len(problem.inputs))]), []
    for each in problem.maps():
        results += evaluate(each.expr, [next(inputs) for _ in each.inputs], each.results[0].shape)
    return {f"results.{place}": result for place, result in enumerate(results)}
