"""Problems that treat each element alone. Their tensors share one shape, of any rank.

An output may be exactly one of the inputs.
"""

from dataclasses import dataclass

from ...backend.activations import Activation
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, ITEMSIZES, Tensor


@dataclass(frozen=True, kw_only=True)
class Transform(Problem):
    """`y = x * scale`, or `y += x * scale`, between any strides and dtypes.

    `y` is of a float type unless this is a plain copy. The arithmetic is float32, or float64 if
    either side is, and rounds once, to nearest even. A plain copy keeps every bit.
    """

    op = "transform"
    outputs = ("y",)

    x: Tensor
    y: Tensor
    scale: float = 1.0
    accumulate: bool = False

    @property
    def is_copy(self) -> bool:
        return self.x.dtype == self.y.dtype and self.scale == 1 and not self.accumulate

    def _check(self) -> None:
        self._expect("y", self.x.shape, ITEMSIZES if self.is_copy else FLOATS)


@dataclass(frozen=True, kw_only=True)
class Zero(Problem):
    """`y = 0`, of any dtype."""

    op = "zero"
    outputs = ("y",)

    y: Tensor

    def _check(self) -> None:
        """Any tensor can be filled."""


@dataclass(frozen=True, kw_only=True)
class Activate(Problem):
    """`y = activation(x)`."""

    op = "activate"
    outputs = ("y",)

    x: Tensor
    y: Tensor
    activation: Activation

    def _check(self) -> None:
        self._expect("x", None, FLOATS)
        self._expect("y", self.x.shape, [self.x.dtype])


@dataclass(frozen=True, kw_only=True)
class ActivateBackward(Problem):
    """`dx = dy * activation'(x)`."""

    op = "activate_backward"
    outputs = ("dx",)

    dy: Tensor
    x: Tensor
    dx: Tensor
    activation: Activation

    def _check(self) -> None:
        self._expect("dy", None, FLOATS)
        self._expect("x dx", self.dy.shape, [self.dy.dtype])
