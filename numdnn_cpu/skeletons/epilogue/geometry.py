"""Of what a convolution does with its sums."""

from typing import NamedTuple

from ..geometry import Strides


class Scaling(NamedTuple):
    """From an 8-bit convolution's sums to real numbers, and from those to its result."""

    gain: float = 1.0
    steps: float = 1.0  # One over the result's scale.
    zero_point: float = 0.0


class Epilogue(NamedTuple):
    a: float  # The activation's arguments.
    b: float
    numbers: tuple[int, ...]  # Or those of a function.
    accumulate: bool
    has_residual: bool
    residual: Strides
    scaling: Scaling
