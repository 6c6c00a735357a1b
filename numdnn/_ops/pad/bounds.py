"""The bounds of padding, which only copies, and of its gradient, which adds."""

from dataclasses import replace

from ..._numbers import Values
from ...testing._terms import Terms, positive_sum
from . import reference
from .problems import Pad

pad_backward = positive_sum


def pad(problem: Pad, terms: Terms) -> Values:
    return reference.pad(replace(problem, value=0.0), terms.errors)
