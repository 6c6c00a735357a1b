"""The bounds of layer norm, RMS norm and their gradients."""

from ..._numbers import Values
from ...backend import IDENTITY
from ...testing._terms import Terms
from ..norm.bounds import forward_errors, gradient_errors
from .problems import LayerNorm, LayerNormBackward
from .reference import ROWS


def layer_norm(problem: LayerNorm, terms: Terms) -> Values:
    return forward_errors(ROWS, terms, None)


def layer_norm_backward(problem: LayerNormBackward, terms: Terms) -> Values:
    return gradient_errors(ROWS, terms, IDENTITY)
