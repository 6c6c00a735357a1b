"""An 8-bit layer. Its peer is not PyTorch but numdnn's own float16 or bfloat16, or float32 on the CPU."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

import numdnn
from benchmarks.convolutions import Layer
from benchmarks.operations import Call, Shape

_DEVIATION = 74  # Of a random byte.
_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_Y_SCALE = 1 / 32


def random_bytes(shape: Shape, dtype: torch.dtype, device: str) -> torch.Tensor:
    """Wider floats are drawn as usual."""
    if not dtype.is_floating_point:
        return torch.randint(-128, 128, shape, dtype=dtype, device=device)
    values = torch.randn(shape, device=device)
    return (values.mul_(_DEVIATION).clamp_(-_LARGEST, _LARGEST) if dtype.itemsize == 1 else values).to(dtype)


@dataclass(frozen=True)
class QuantizedConvolution(Layer):
    """int8 or float8 in and out, with a scale for each channel. Both sides add a bias and apply a relu."""

    float8: bool = False

    @classmethod
    def like(cls, layer: Layer, float8: bool = False) -> QuantizedConvolution:
        return cls(**vars(layer) | {"passes": ("forward",), "float8": float8})

    def shapes(self, batch: int) -> list[Shape]:
        return [*super().shapes(batch)[:2], (self.outputs,)]

    def _scales(self, weight: Any) -> tuple[float, Any]:
        """Scales that give the input, and the sums, a deviation of about 1."""
        spread = torch.linspace(0.5, 1.5, self.outputs, device=str(weight.device))
        return 1 / _DEVIATION, spread / (_DEVIATION * math.sqrt(math.prod(weight.shape[1:])))

    def ours(self, kind: str, x: Any, weight: Any, bias: Any) -> Call:
        x_scale, weight_scale = self._scales(weight)
        settings = {"x_scale": x_scale, "weight_scale": weight_scale, "y_scale": _Y_SCALE, **self.keywords}
        return lambda: (numdnn.quantized_conv(x, weight, bias, **settings, activation="relu"),)

    def _real(self, x: Any, weight: Any, dtype: torch.dtype) -> tuple[Any, Any]:
        x_scale, weight_scale = self._scales(weight)
        return x.to(dtype) * x_scale, weight.to(dtype).mul_(weight_scale.view(-1, 1, 1, 1))

    def peer(self, kind: str, x: Any, weight: Any, bias: Any) -> Call:
        half = torch.bfloat16 if self.float8 else torch.float16
        x, weight = self._real(x, weight, half if x.is_cuda else torch.float32)
        return lambda: (numdnn.conv(x, weight, bias, **self.keywords, activation="relu"),)

    def expected(self, kind: str, x: Any, weight: Any, bias: Any) -> Call:
        """What our result is checked against, from PyTorch."""
        y = torch.conv2d(*self._real(x, weight, torch.float32), bias.float(), **self.keywords)
        if self.float8:
            return lambda: ((y / _Y_SCALE).clamp(0, _LARGEST).to(torch.float8_e4m3fn).float(),)
        return lambda: ((y / _Y_SCALE).round().clamp(0, 127),)
