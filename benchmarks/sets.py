"""The sets of single layers. The CPU runs the GPU's shapes in float32, at a smaller batch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from typing import Any, NamedTuple

import torch

from benchmarks import attention, convolutions
from benchmarks.convolutions import Layer, Used, padded
from benchmarks.operations import BatchNormRelu, GroupNormSilu, Linear, Operation, Pool, RowNorm, Softmax
from benchmarks.quantized import QuantizedConvolution, random_bytes
from benchmarks.recurrent import Recurrent
from benchmarks.sampling import CtcLoss, CubicResize, Padding, Sampling, Warp
from numdnn._bench import networks
from numdnn._bench.torch_timing import torch_dtype

CPU_BATCH = 8
_ATTENTION_ON_CPU = 32  # Its batch is so many times smaller there.
BOTH_LAYOUTS = ("nhwc", "nchw")


class LayerSet(NamedTuple):
    operations: Sequence[Operation | Recurrent | Sampling | attention.Attention | Layer | Used]
    dtypes: Sequence[str] = ("bfloat16",)  # "tf32" is float32 with TF32 allowed on both sides.
    layouts: Sequence[str] = ("nhwc",)
    batch: int = 128
    on_cpu: bool = True
    peer_picks_layout: bool = False  # The peer's time is that of its faster layout, whichever ours is.


class Case(NamedTuple):
    """One row."""

    set: str
    operation: Operation | Recurrent | Sampling | attention.Attention | Layer
    kind: str  # The pass.
    dtype: str
    layout: str
    batch: int
    tier: str | None = None  # The newest that our side may use.

    @property
    def layers(self) -> LayerSet:
        """Its set's settings. A set that another suite makes up has the defaults."""
        return SETS.get(self.set, LayerSet(()))

    @property
    def name(self) -> str:
        return f"{self.operation} {self.layout}" if len(self.layers.layouts) > 1 else str(self.operation)

    @property
    def identity(self) -> dict[str, Any]:
        label = {"set": f"{self.set}/{self.tier}" if self.tier else self.set, "name": self.name, "pass": self.kind}
        return label | {"dtype": self.dtype, "layout": self.layout, "batch": self.batch}

    def tensors(self, device: str, make: Callable[..., torch.Tensor] = torch.randn) -> list[torch.Tensor]:
        """Weights have the activations' layout, as in a channels-last model. Vectors are float32 if they can be."""
        made, one_dtype = [], isinstance(self.operation, GroupNormSilu | RowNorm)
        make = random_bytes if isinstance(self.operation, QuantizedConvolution) and make is torch.randn else make
        for shape in self.operation.shapes(self.batch):
            dtype = torch_dtype(self.dtype) if len(shape) > 1 or one_dtype else torch.float32
            if self.layout == "nhwc" and len(shape) > 2:
                made.append(make((shape[0], *shape[2:], shape[1]), dtype=dtype, device=device).movedim(-1, 1))
            else:
                made.append(make(shape, dtype=dtype, device=device))
        return self.operation.scaled(*made) if isinstance(self.operation, Recurrent | Warp | CtcLoss) else made


def _convolutions(network: networks.Network, grouped: bool) -> list[Layer]:
    """The distinct ones, in the order in which they run."""
    layers = [layer for layer in network if layer.kind == "conv" and (layer.groups > 1) == grouped]
    found = (padded(c.inputs, c.outputs, (c.side, c.side), c.size, c.stride, c.groups) for c in layers)
    return list(dict.fromkeys(found))


def _depthwise(size: int, channels: int, *extent: int) -> Layer:
    return padded(channels, channels, extent, size, groups=channels)


_DENSE = _convolutions(networks.resnet50(), grouped=False)
_DEPTHWISE = [
    *_convolutions(networks.mobilenet_v1(), grouped=True),
    _depthwise(5, 240, 28, 28),
    _depthwise(7, 96, 56, 56),
    _depthwise(7, 384, 14, 14),
]
_UNUSUAL_DEPTHWISE = [
    _depthwise(13, 128, 56, 56),
    _depthwise(31, 128, 56, 56),
    _depthwise(31, 512, 4096),
    _depthwise(3, 128, 16, 28, 28),
]
# Deep, and with many tiles for each multiprocessor, so that tensor cores alone bound them.
_LARGE = [
    padded(128, 128, (112, 112), 3),
    padded(256, 256, (56, 56), 3),
    padded(512, 512, (28, 28), 3),
    padded(1024, 2048, (28, 28), 1),
]
# A vision transformer's MLP, a large square, a few new tokens, and a vocabulary of no multiple of 8.
_PRODUCTS = [Linear(12608, 768, 3072), Linear(8192, 8192, 8192), Linear(8, 4096, 11008), Linear(4096, 768, 50257)]
_LENGTHS = (128, 512, 2048, 8192, 32768)
_ROWS: list[Operation] = [*map(Softmax, _LENGTHS), *(RowNorm(kind, n) for kind in ("layer", "rms") for n in _LENGTHS)]
_RECURRENT = [
    Recurrent("lstm", 1, 256, 200),
    Recurrent("lstm", 32, 512, 100),
    Recurrent("lstm", 64, 1024, 50),
    Recurrent("gru", 32, 512, 100),
]
_QUANTIZED = [
    QuantizedConvolution.like(layer)
    for layer in (*_DENSE, *_convolutions(networks.mobilenet_v1(), grouped=True))
    if layer.size == 3
]
_FLOAT8_LAYERS = [  # Large convolutions, and the linear layers of large transformers.
    *(padded(n, n, (side, side), 3) for n, side in ((256, 14), (512, 7), (512, 16))),
    *(padded(m, n, (8, 8), 1) for m, n in ((1024, 4096), (4096, 1024), (4096, 4096))),
]
_FLOAT8 = [QuantizedConvolution.like(layer, float8=True) for layer in _FLOAT8_LAYERS]
_DETERMINISTIC = [replace(layer, deterministic=True) for layer in attention.LAYERS]

SETS = {
    "depthwise-nhwc": LayerSet(_DEPTHWISE),
    "depthwise-nchw": LayerSet(_DEPTHWISE, ("float32", "bfloat16"), ("nchw",)),
    "depthwise-large": LayerSet(_UNUSUAL_DEPTHWISE, layouts=BOTH_LAYOUTS, batch=16, peer_picks_layout=True),
    "grouped": LayerSet(_convolutions(networks.resnext50(), grouped=True)),
    "dense-nhwc": LayerSet(_DENSE, ("bfloat16", "float16")),
    "dense-nchw": LayerSet(_DENSE, layouts=("nchw",)),
    "dense-float": LayerSet(_DENSE, ("tf32", "float32"), on_cpu=False),
    "dense-large": LayerSet(_LARGE, batch=64, on_cpu=False),
    "convolutions": LayerSet(convolutions.LAYERS, on_cpu=False),
    "products": LayerSet(_PRODUCTS, layouts=("rows",)),
    "products-float": LayerSet([Linear(4096, 1024, 4096)], ("float32",), ("rows",)),
    "int8": LayerSet(_QUANTIZED, ("int8",), on_cpu=False),
    "float8": LayerSet(_FLOAT8, ("float8_e4m3fn",), on_cpu=False),
    "pooling": LayerSet([Pool("max", 64, 112), Pool("avg", 64, 112)], layouts=BOTH_LAYOUTS),
    "norms": LayerSet([BatchNormRelu(64, 112), GroupNormSilu(64, 112)], layouts=BOTH_LAYOUTS),
    "rows": LayerSet(_ROWS, ("bfloat16", "float32"), ("rows",)),
    "attention": LayerSet(attention.LAYERS, layouts=("heads",)),
    "attention-deterministic": LayerSet(_DETERMINISTIC, layouts=("heads",), on_cpu=False),
    "padding": LayerSet([Padding("reflect", 256, 64), Padding("replicate", 64, 128)], layouts=BOTH_LAYOUTS, batch=16),
    "resizing": LayerSet([CubicResize(64, 64, 128), CubicResize(3, 512, 224)], ("float32",), BOTH_LAYOUTS, 16),
    "warping": LayerSet(
        [Warp(3, (256, 256)), Warp(64, (64, 64)), Warp(2, (48, 48, 48))], ("float32",), BOTH_LAYOUTS, 16
    ),
    "ctc": LayerSet([CtcLoss(400, 29, 100), CtcLoss(200, 1024, 40)], ("float32",), ("steps",), 32),
    "recurrent": LayerSet(_RECURRENT, ("float16", "float32"), ("steps",)),
}


def cases(device: str, batch: int | None = None) -> list[Case]:
    found = []
    for name, layers in SETS.items():
        dtypes, size = (("float32",), CPU_BATCH) if device == "cpu" else (layers.dtypes, layers.batch)
        if layers.on_cpu or device != "cpu":
            for dtype, layout, operation in itertools.product(dtypes, layers.layouts, layers.operations):
                own = min(operation.batch, size) if isinstance(operation, Recurrent) else size
                if isinstance(operation, Used):
                    operation, own, dtype, layout = operation
                if isinstance(operation, attention.Attention):
                    own = ceil(operation.batch / _ATTENTION_ON_CPU) if device == "cpu" else operation.batch
                found += [Case(name, operation, kind, dtype, layout, batch or own) for kind in operation.passes]
    return found
