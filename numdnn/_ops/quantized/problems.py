"""Inference on 8-bit numbers, where `q` stands for the real number `(q - zero_point) * scale`.

To quantise is to divide by the scale, round to nearest even, add the zero point and saturate.
Arithmetic on reals is float32. Where a scale is both a number and a tensor, it is their product,
and where a zero point is both, their sum. Float8 has no zero point, and keeps NaN.
"""

import math
from dataclasses import dataclass, replace

from ...backend._rules import REALS, SCALES, check_geometry, require
from ...backend.expr import number, operand
from ...backend.planner import Planner
from ...backend.problem import Problem
from ...backend.tensor import FLOAT8, Tensor, Tensors
from ..conv.problems import Conv
from ..elementwise.problems import Map

RANGES = {"int8": (-128, 127), "uint8": (0, 255)}
ZERO_POINTS = {**RANGES, FLOAT8: (0, 0)}  # By each dtype that is quantised to.
LARGEST_FLOAT8 = 448.0
MAX_TERMS = 2**16  # In one filter of integers. So many products of 255 and -128 still fit 32 bits.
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
        self._expect(stored, shape, ZERO_POINTS)
        self._expect("scales", shape, ["float32"])
        self._expect("zero_points", shape, (dtype, "int32", "int64"))
        require(self.scales or not self.zero_points, "zero_points needs scales")
        require(dtype in RANGES or not self.zero_points, "float8 has no zero_points")
        moving = {axis for t in (self.scales, self.zero_points) if t for axis, step in enumerate(t.strides) if step}
        require(len(moving) < 2, "scales and zero_points must be broadcast along all axes but one")
        _check_numbers(dtype, self.scale, self.zero_point)


@dataclass(frozen=True, kw_only=True)
class Quantize(Rescale):
    """From a float type other than float64 to int8, uint8 or float8. For integers, NaN becomes the zero point."""

    op = "quantize"

    def _check(self) -> None:
        self._check_sides(real="x", stored="y")


@dataclass(frozen=True, kw_only=True)
class Dequantize(Rescale):
    """From int8, uint8 or float8 to a float type other than float64."""

    op = "dequantize"

    def _check(self) -> None:
        self._check_sides(real="y", stored="x")


@dataclass(frozen=True, kw_only=True)
class QuantizedConv(Conv):
    """`y = activation(conv(x - x_zero_point, weight) * scale * scales + bias)`, with exact sums of integers.

    `x` is int8 or uint8 and `weight` is int8, or both are float8. `y` is float32, or is quantised to the dtype of `x`.
    There is no residual and no accumulating.
    """

    op = "quantized_conv"

    scales: Tensor | None = None  # float32, one for each output channel, as `bias` is.
    scale: float = 1.0
    x_zero_point: int = 0
    y_scale: float = 1.0
    y_zero_point: int = 0

    def plan_in_floats(self, plan: Planner, precision: str) -> None:
        """For float8, on a device without it: a convolution of float32 copies, which TF32 too would hold exactly."""
        x, weight = (plan.copy(tensor, tensor.order, "float32") for tensor in (self.x, self.weight))
        gains, scale = plan.scratch(self.y.shape[1:2], "float32"), number(self.scale, "float32")
        inputs, term = ([self.scales], operand(0, "float32") * scale) if self.scales else ([], scale)
        plan.run(Map(inputs=Tensors(inputs), results=Tensors([gains]), expr=term))
        y = plan.scratch(self.y.shape, "float32", self.y.order) if self.y.dtype == FLOAT8 else self.y
        conv = Conv(x=x, weight=weight, bias=self.bias, y=y, window=self.window, activation=self.activation)
        plan.run(replace(conv, scales=gains, precision=precision))
        if y is not self.y:
            plan.run(Quantize(x=y, y=self.y, scale=self.y_scale))

    def _check(self) -> None:
        check_geometry(self, self.window, "x", "weight", "y")
        self._expect("x", None, ZERO_POINTS)
        self._expect("weight", None, [weight_dtype(self.x.dtype)])
        self._expect("y", None, ("float32", self.x.dtype))
        self._expect("bias scales", self.y.shape[1:2], ["float32"])
        require(
            not (self.residual or self.accumulate or self.moments),
            "it has no residual or moments, and does not accumulate",
        )
        terms = math.prod(self.weight.shape[2:])
        require(self.x.dtype == FLOAT8 or terms <= MAX_TERMS, f"a filter has at most {MAX_TERMS} weights")
        _check_numbers(self.x.dtype, self.y_scale, self.x_zero_point, self.y_zero_point)


def weight_dtype(dtype: str) -> str:
    """That goes with an `x` of this one."""
    return FLOAT8 if dtype == FLOAT8 else "int8"


def _check_numbers(dtype: str, scale: float, *zero_points: int) -> None:
    low, high = ZERO_POINTS[dtype]
    require(SCALES[0] <= scale <= SCALES[1], f"the scale {scale} must be positive, from 2**-126 to 2**126")
    require(low <= min(zero_points) <= max(zero_points) <= high, f"a zero point must be from {low} to {high}")
