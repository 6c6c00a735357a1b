"""Convolutions of any geometry, and a set of them with the dtype, layout and batch that each one's model has."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import numdnn
from benchmarks.operations import Call, Shape, aten

_ALONE = ("forward", "input", "weight")


@dataclass(frozen=True)
class Layer:
    """Without a bias. "both" is the forward pass with both gradients. A number stands for every axis."""

    name: str
    inputs: int
    outputs: int
    extent: Shape
    size: int | Shape
    stride: int | Shape = 1
    padding: int | Shape = 0
    dilation: int | Shape = 1
    groups: int = 1
    transposed: bool = False
    passes: tuple[str, ...] = (*_ALONE, "both")

    def __str__(self) -> str:
        return self.name

    def _axes(self, value: int | Shape) -> Shape:
        return (value,) * len(self.extent) if isinstance(value, int) else value

    @property
    def _geometry(self) -> tuple[Any, ...]:
        """As `torch.convolution` takes it."""
        steps = map(self._axes, (self.stride, self.padding, self.dilation))
        return *steps, self.transposed, self._axes(0), self.groups

    @property
    def keywords(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("stride", "padding", "dilation", "groups")}

    def shapes(self, batch: int) -> list[Shape]:
        wide, narrow = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        x, weight = (batch, self.inputs, *self.extent), (wide, narrow // self.groups, *self._axes(self.size))
        y = torch.convolution(torch.empty(x, device="meta"), torch.empty(weight, device="meta"), None, *self._geometry)
        return [x, weight, tuple(y.shape)]

    def ours(self, kind: str, x: Any, weight: Any, dy: Any) -> Call:
        geometry, x_shape, weight_shape = self.keywords, tuple(x.shape), tuple(weight.shape)
        calls = {
            "forward": lambda: numdnn.conv(x, weight, **geometry),
            "input": lambda: numdnn.conv_backward_input(dy, weight, x_shape, **geometry),
            "weight": lambda: numdnn.conv_backward_weight(dy, x, weight_shape, **geometry),
        }
        if self.transposed:
            calls = {
                "forward": lambda: numdnn.conv_transpose(x, weight, **geometry),
                "input": lambda: numdnn.conv(dy, weight, **geometry),
                "weight": lambda: numdnn.conv_backward_weight(x, dy, weight_shape, **geometry),
            }
        return lambda: tuple(call() for name, call in calls.items() if kind in (name, "both"))

    def peer(self, kind: str, x: Any, weight: Any, dy: Any) -> Call:
        geometry, wanted = self._geometry, [kind in ("input", "both"), kind in ("weight", "both"), False]

        def call() -> tuple[Any, ...]:
            y = [torch.convolution(x, weight, None, *geometry)] if kind in ("forward", "both") else []
            gradients = aten.convolution_backward(dy, x, weight, None, *geometry, wanted) if any(wanted) else ()
            return *y, *(gradient for gradient, is_wanted in zip(gradients, wanted, strict=False) if is_wanted)

        return call


def padded(inputs: int, outputs: int, extent: Shape, size: int, stride: int = 1, groups: int = 1) -> Layer:
    """A layer that is padded by half its filter and named for its sizes. Each of its passes is timed alone."""
    window = "x".join([str(size)] * len(extent)) if len(extent) > 1 else f"{size}-tap"
    channels = inputs if groups > 1 else f"{inputs}>{outputs}"
    sides = "x".join(map(str, extent if len(set(extent)) > 1 else extent[:1]))
    name = f"{window}{f'/{stride}' * (stride > 1)} {channels} at {sides}"
    return Layer(name, inputs, outputs, extent, size, stride, size // 2, groups=groups, passes=_ALONE)


class Used(NamedTuple):
    """A layer as its model runs it."""

    layer: Layer
    batch: int
    dtype: str = "bfloat16"
    layout: str = "nhwc"


# From video, diffusion, audio and detection models.
LAYERS = [
    Used(Layer("3-D U-Net, 32 at 96", 32, 32, (96, 96, 96), 3, padding=1), 2),
    Used(Layer("3-D U-Net, 128 at 24", 128, 128, (24, 24, 24), 3, padding=1), 2),
    Used(Layer("video stem", 3, 64, (16, 112, 112), (3, 7, 7), (1, 2, 2), (1, 3, 3)), 8),
    Used(Layer("video autoencoder, 256", 256, 256, (9, 64, 64), 3, padding=1), 1, layout="nchw"),
    Used(Layer("diffusion, 320 at 64", 320, 320, (64, 64), 3, padding=1), 8, "float16"),
    Used(Layer("diffusion, 1280 at 16", 1280, 1280, (16, 16), 3, padding=1), 2, "float16", "nchw"),
    Used(Layer("autoencoder, 128 at 512", 128, 128, (512, 512), 3, padding=1), 1),
    Used(Layer("dilated by 12", 2048, 256, (33, 33), 3, padding=12, dilation=12), 8),
    Used(Layer("YOLO, 80>160 /2", 80, 160, (80, 80), 3, 2, 1), 32, "float16"),
    Used(Layer("ShuffleNet, 58>116", 58, 116, (28, 28), 1), 64),
    Used(Layer("RegNet, groups of 24", 336, 336, (14, 14), 3, padding=1, groups=14), 64),
    Used(Layer("patches of 16", 3, 768, (224, 224), 16, 16), 64, layout="nchw"),
    Used(Layer("Inception, 1x7", 160, 160, (17, 17), (1, 7), padding=(0, 3)), 64),
    Used(Layer("transposed 4x4/2", 256, 128, (32, 32), 4, 2, 1, transposed=True), 32),
    Used(Layer("Whisper, 1-D /2", 512, 512, (3000,), 3, 2, 1), 16, "float16", "nchw"),
    Used(Layer("HiFi-GAN, 1-D", 128, 128, (8192,), 7, padding=9, dilation=3), 8, "tf32", "nchw"),
    Used(Layer("Mamba, causal 1-D", 2048, 2048, (2048,), 4, padding=3, groups=2048), 8, layout="nchw"),
    Used(Layer("channels-first TF32, 128 at 28", 128, 128, (28, 28), 3, padding=1), 64, "tf32", "nchw"),
]
