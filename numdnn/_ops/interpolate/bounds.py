"""The bounds of interpolation."""

from ..._numbers import Values
from ...testing._terms import Terms
from .problems import Interpolate, InterpolateBackward
from .reference import resampled


def interpolate(problem: Interpolate, terms: Terms) -> Values:
    return {"y": resampled(problem, terms.doubt("x"), magnitudes=True)}


def interpolate_backward(problem: InterpolateBackward, terms: Terms) -> Values:
    return {"dx": resampled(problem, terms.doubt("dy"), magnitudes=True)}
