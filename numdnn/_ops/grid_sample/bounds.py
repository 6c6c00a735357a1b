"""The bounds of sampling. A weight comes from a rounded place, so even a small one counts as 1."""

from ..._numbers import Values
from ...testing._terms import Terms
from . import reference
from .problems import GridSample, GridSampleBackwardGrid, GridSampleBackwardInput


def grid_sample(problem: GridSample, terms: Terms) -> Values:
    return reference.grid_sample(problem, terms.values | terms.doubts("x"), rough=True)


def grid_sample_backward_input(problem: GridSampleBackwardInput, terms: Terms) -> Values:
    return reference.grid_sample_backward_input(problem, terms.values | terms.doubts("dy"), rough=True)


def grid_sample_backward_grid(problem: GridSampleBackwardGrid, terms: Terms) -> Values:
    values = terms.values | terms.doubts("dy") | {"x": abs(terms.values["x"])}
    return reference.grid_sample_backward_grid(problem, values, rough=True)
