"""Inference on 8-bit integers, where `q` stands for the real number `(q - zero_point) * scale`.

To quantise is to divide by the scale, round to nearest even, add the zero point and saturate.
Arithmetic on reals is float32. Where a scale is both a number and a tensor, it is their product,
and where a zero point is both, their sum.
"""

import math
from dataclasses import dataclass

from ...backend._rules import REALS, SCALES, check_geometry, require
from ...backend.problem import Problem
from ...backend.tensor import Tensor
from ..conv.problems import Conv

RANGES = {"int8": (-128, 127), "uint8": (0, 255)}
MAX_TERMS = 2**16  # In one filter. So many products of 255 and -128 still fit 32 bits.
ROUNDER = 1.5 * 2**23  # In float32, adding this to a number below 2**22 rounds it to an integer, ties to even.


@dataclass(frozen=True, kw_only=True)
class Rescale(Problem):
    """The tensors share one shape, along all but one axis of which `scales` and `zero_points` are broadcast."""

    outputs = ("y",)

    x: Tensor
    scales: Tensor | None = None  # float32.
    zero_points: Tensor | None = None  # Of an integer dtype, and only beside `scales`.
    y: Tensor
    scale: float = 1.0
    zero_point: int = 0

    def _check_sides(self, real: str, stored: str) -> None:
        shape, dtype = self.x.shape, self.tensors[stored].dtype
        self._expect(real, shape, REALS)
        self._expect(stored, shape, RANGES)
        self._expect("scales", shape, ["float32"])
        self._expect("zero_points", shape, (dtype, "int32", "int64"))
        require(self.scales or not self.zero_points, "zero_points needs scales")
        moving = {axis for t in (self.scales, self.zero_points) if t for axis, step in enumerate(t.strides) if step}
        require(len(moving) < 2, "scales and zero_points must be broadcast along all axes but one")
        _check_numbers(dtype, self.scale, self.zero_point)


@dataclass(frozen=True, kw_only=True)
class Quantize(Rescale):
    """From a float type other than float64 to int8 or uint8. NaN becomes the zero point."""

    op = "quantize"

    def _check(self) -> None:
        self._check_sides(real="x", stored="y")


@dataclass(frozen=True, kw_only=True)
class Dequantize(Rescale):
    """From int8 or uint8 to a float type other than float64."""

    op = "dequantize"

    def _check(self) -> None:
        self._check_sides(real="y", stored="x")


@dataclass(frozen=True, kw_only=True)
class QuantizedConv(Conv):
    """`y = activation(conv(x - x_zero_point, weight) * scale * scales + bias)`, with exact sums.

    `x` is int8 or uint8 and `weight` is int8. `y` is float32, or is quantised to the dtype of `x`.
    There is no residual and no accumulating.
    """

    op = "quantized_conv"

    scales: Tensor | None = None  # float32, one for each output channel, as `bias` is.
    scale: float = 1.0
    x_zero_point: int = 0
    y_scale: float = 1.0
    y_zero_point: int = 0

    def _check(self) -> None:
        check_geometry(self, self.window, "x", "weight", "y")
        self._expect("x", None, RANGES)
        self._expect("weight", None, ["int8"])
        self._expect("y", None, ("float32", self.x.dtype))
        self._expect("bias scales", self.y.shape[1:2], ["float32"])
        require(
            not (self.residual or self.accumulate or self.moments),
            "it has no residual or moments, and does not accumulate",
        )
        require(math.prod(self.weight.shape[2:]) <= MAX_TERMS, f"a filter has at most {MAX_TERMS} weights")
        _check_numbers(self.x.dtype, self.y_scale, self.x_zero_point, self.y_zero_point)


def _check_numbers(dtype: str, scale: float, *zero_points: int) -> None:
    low, high = RANGES[dtype]
    require(SCALES[0] <= scale <= SCALES[1], f"the scale {scale} must be positive, from 2**-126 to 2**126")
    require(low <= min(zero_points) <= max(zero_points) <= high, f"a zero point must be from {low} to {high}")
