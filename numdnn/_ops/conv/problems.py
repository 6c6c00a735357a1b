"""Convolution and its two gradients. `conv_transpose` is a case of these.

Weights are `(groups, out per group, in per group, depth, height, width)`, so that flipping and
transposing them is a view. A bias is `(channels,)`, of the data's dtype or its accumulator's.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ...backend._rules import check_function, check_geometry, check_moments, or_wider, require
from ...backend.activations import IDENTITY, Activation
from ...backend.expr import operand
from ...backend.planner import scratch
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, Tensor, Tensors, accumulator_dtype
from ...backend.window import Window
from ..elementwise.problems import Map, Transform, Zero

_MOST_FILLS = 64  # With more phases that no tap reaches, all of `dx` is filled at once.


@dataclass(frozen=True, kw_only=True)
class Conv(Problem):
    """`y = activation(conv(x, weight) * scales + bias + residual)`, or `y +=` that. `y` may be exactly `residual`.

    `moments` receives those of `y` as it is stored, as from the problem Moments. It rules out accumulating.
    """

    op = "conv"
    outputs = ("y", "moments")

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    y: Tensor
    window: Window
    activation: Activation = IDENTITY
    accumulate: bool = False
    precision: str = "default"  # Or "tf32", or "strict", which forbids Winograd and split products.
    scales: Tensor | None = field(default=None, metadata={"since": 2})  # Dense, and of the accumulator's dtype.
    moments: Tensor | None = field(default=None, metadata={"since": 2})

    @property
    def flops(self) -> int:
        return 2 * self.y.size * math.prod(self.weight.shape[2:])

    def without_function(self) -> tuple[Problem, Problem] | None:
        if not self.activation.function:
            return None
        y = self.y
        z = scratch(y.shape, y.dtype, y.order) if self.accumulate else y
        term = self.activation.function + operand(1, y.dtype) if self.accumulate else self.activation.function
        finish = Map(inputs=Tensors([z, y] if self.accumulate else [z]), results=Tensors([y]), expr=term)
        return replace(self, y=z, activation=IDENTITY, accumulate=False), finish

    def _check(self) -> None:
        check_function(self.activation, self.x.dtype)
        check_geometry(self, self.window, "x", "weight", "y")
        self._expect("x", None, FLOATS)
        self._expect("weight", None, [self.x.dtype])
        self._expect("y residual", self.y.shape, [self.x.dtype])
        self._expect("bias", self.y.shape[1:2], or_wider(self.x.dtype))
        self._expect("scales", self.y.shape[1:2], [accumulator_dtype(self.x.dtype)], dense=True)
        check_moments(self, self.y)
        require(not (self.moments and self.accumulate), "it cannot both accumulate and give moments")


@dataclass(frozen=True, kw_only=True)
class ConvBackwardInput(Problem):
    """`dx` of the convolution with this weight and window, plus `bias` in a transposed convolution."""

    op = "conv_backward_input"
    outputs = ("dx",)

    dy: Tensor
    weight: Tensor
    bias: Tensor | None = None
    dx: Tensor
    window: Window
    accumulate: bool = False
    precision: str = "default"

    @property
    def flops(self) -> int:
        return 2 * self.dy.size * math.prod(self.weight.shape[2:])

    def phases(self) -> Iterator[Problem]:
        """The same work as one forward problem per stride phase, with no inserted zeros.

        Inputs whose index agrees modulo the stride are reached by the same taps, and together
        they are a convolution of `dy` with stride 1. A phase that no tap reaches is only filled.
        """
        every: list[Sequence[int]] = [range(count) for count in map(min, self.window.stride, self.dx.shape[2:])]
        reached = [
            sorted(first for first in {(tap * dilation - before) % stride for tap in range(size)} if first in firsts)
            for firsts, (size, stride, dilation, before, _) in zip(every, zip(*self.window, strict=True), strict=True)
        ]
        rest = self
        if math.prod(map(len, every)) - math.prod(map(len, reached)) > _MOST_FILLS:
            yield from self._fill(self.dx)
            rest, every = replace(self, bias=None) if self.accumulate else self, [*reached]
        for phase in itertools.product(*every):
            yield from rest._phase(phase)

    def _phase(self, phase: tuple[int, ...]) -> Iterator[Problem]:
        dx, weight, window = self.dx, self.weight.permute(0, 2, 1, 3, 4, 5), self.window
        axes = []
        for axis, first in enumerate(phase):
            stride, dilation, shifted = window.stride[axis], window.dilation[axis], first + window.before[axis]
            count = len(range(first, dx.shape[2 + axis], stride))
            dx = dx.slice(2 + axis, first, count, stride)
            taps = [tap for tap in range(window.size[axis]) if (shifted - tap * dilation) % stride == 0]
            last, common = max(taps, default=0), math.gcd(stride, dilation)
            weight = weight.slice(3 + axis, last, len(taps), -stride // common)
            step = dilation // common if len(taps) > 1 else 1
            before = (last * dilation - shifted) // stride
            after = count + (len(taps) - 1) * step - before - self.dy.shape[2 + axis]
            axes.append((len(taps), 1, step, before, after))
        if weight.size:
            yield Conv(
                x=self.dy,
                weight=weight,
                bias=self.bias,
                y=dx,
                window=Window(*zip(*axes, strict=True)),
                accumulate=self.accumulate,
                precision=self.precision,
            )
        else:
            yield from self._fill(dx)

    def _fill(self, dx: Tensor) -> Iterator[Problem]:
        if self.bias is not None:
            bias = self.bias.reshape(self.bias.size, 1, 1, 1).broadcast(dx.shape)
            yield Transform(x=bias, y=dx, accumulate=self.accumulate)
        elif not self.accumulate:
            yield Zero(y=dx)

    def _check(self) -> None:
        check_geometry(self, self.window, "dx", "weight", "dy")
        self._expect("dy", None, FLOATS)
        self._expect("weight dx", None, [self.dy.dtype])
        self._expect("bias", self.dx.shape[1:2], or_wider(self.dy.dtype))


@dataclass(frozen=True, kw_only=True)
class ConvBackwardWeight(Problem):
    """`dweight` of the convolution of `x` with this window. It has `x`'s dtype."""

    op = "conv_backward_weight"
    outputs = ("dweight",)

    dy: Tensor
    x: Tensor
    dweight: Tensor
    window: Window
    accumulate: bool = False
    precision: str = "default"

    @property
    def flops(self) -> int:
        return 2 * self.dy.size * math.prod(self.dweight.shape[2:])

    def _check(self) -> None:
        check_geometry(self, self.window, "x", "dweight", "dy")
        self._expect("x", None, FLOATS)
        self._expect("dy dweight", None, [self.x.dtype])
