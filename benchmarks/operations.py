"""Single layers, as numdnn and PyTorch each run them.

`ours` and `peer` take a pass and the tensors that `shapes` describes. They do what must come before
that pass, and return the call to be timed, which gives a tuple of results.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

import numdnn

aten = torch.ops.aten

Call = Callable[[], tuple[Any, ...]]
Shape = tuple[int, ...]

_MOMENTUM, _EPS = 0.1, 1e-5
_SOFTMAX_ELEMENTS = 1 << 18  # For each item of the batch, whatever the length of a row.


@dataclass(frozen=True)
class Pool:
    """3×3 with stride 2, as in training: both sides keep the positions of the maxima."""

    reduction: str  # "max" or "avg".
    channels: int
    side: int

    passes = ("forward", "backward")

    def __str__(self) -> str:
        return f"{self.reduction} 3x3/2 {self.channels} at {self.side}"

    def shapes(self, batch: int) -> list[Shape]:
        return [(batch, self.channels, side, side) for side in (self.side, (self.side + 1) // 2)]

    def ours(self, kind: str, x: Any, dy: Any) -> Call:
        pool, gradient = (getattr(numdnn, f"{self.reduction}_pool{suffix}") for suffix in ("", "_backward"))
        if kind == "forward":
            return lambda: pool(x, 3, stride=2, padding=1, save=True)[:1]
        _, saved = pool(x, 3, stride=2, padding=1, save=True)
        return lambda: (gradient(dy, saved).x,)

    def peer(self, kind: str, x: Any, dy: Any) -> Call:
        window = ([3, 3], [2, 2], [1, 1])
        if kind == "forward":
            pool = getattr(functional, f"{self.reduction}_pool2d")
            return lambda: (pool(x, *window),)
        if self.reduction == "avg":
            return lambda: (aten.avg_pool2d_backward(dy, x, *window, False, True, None),)
        _, indices = functional.max_pool2d(x, *window, return_indices=True)
        return lambda: (aten.max_pool2d_with_indices_backward(dy, x, *window, [1, 1], False, indices),)


@dataclass(frozen=True)
class BatchNormRelu:
    """In training. Its parameters and running statistics are float32."""

    channels: int
    side: int

    passes = ("forward", "backward")

    def __str__(self) -> str:
        return f"batch norm, relu {self.channels} at {self.side}"

    def shapes(self, batch: int) -> list[Shape]:
        return [(batch, self.channels, self.side, self.side)] * 2 + [(self.channels,)] * 4

    def ours(self, kind: str, x: Any, dy: Any, *vectors: Any) -> Call:
        def forward() -> tuple[Any, ...]:
            return numdnn.batch_norm(x, *vectors, training=True, activation="relu", save=True)

        if kind == "forward":
            return lambda: forward()[:1]
        _, saved = forward()
        return lambda: numdnn.batch_norm_backward(dy, saved)[:3]

    def peer(self, kind: str, x: Any, dy: Any, *vectors: Any) -> Call:
        mean, variance, weight, bias = (vector.to(torch.promote_types(x.dtype, torch.float32)) for vector in vectors)
        if kind == "forward":
            return lambda: (functional.batch_norm(x, mean, variance, weight, bias, True, _MOMENTUM, _EPS).relu_(),)
        # These two choose between cuDNN and PyTorch's own kernels as `functional.batch_norm` and autograd do.
        y, *statistics, reserve, choice = aten._batch_norm_impl_index(
            x, weight, bias, mean, variance, True, _MOMENTUM, _EPS, torch.backends.cudnn.enabled
        )
        y.relu_()
        saved = (weight, mean, variance, *statistics, True, _EPS, [True] * 3, reserve)
        return lambda: aten._batch_norm_impl_index_backward(choice, x, aten.threshold_backward(dy, y, 0), *saved)


@dataclass(frozen=True)
class GroupNormSilu:
    """Its parameters have the data's dtype, as PyTorch needs."""

    channels: int
    side: int
    groups: int = 32

    passes = ("forward", "backward")

    def __str__(self) -> str:
        return f"group norm, silu {self.channels} at {self.side}"

    def shapes(self, batch: int) -> list[Shape]:
        return [(batch, self.channels, self.side, self.side)] * 2 + [(self.channels,)] * 2

    def ours(self, kind: str, x: Any, dy: Any, weight: Any, bias: Any) -> Call:
        def forward() -> tuple[Any, ...]:
            return numdnn.group_norm(x, self.groups, weight, bias, activation="silu", save=True)

        if kind == "forward":
            return lambda: forward()[:1]
        _, saved = forward()
        return lambda: tuple(numdnn.group_norm_backward(dy, saved))

    def peer(self, kind: str, x: Any, dy: Any, weight: Any, bias: Any) -> Call:
        if kind == "forward":
            return lambda: (functional.silu(functional.group_norm(x, self.groups, weight, bias, _EPS)),)
        # On a GPU PyTorch has only a channels-first kernel, and saves the copy that it made for it.
        x, sizes = x.contiguous() if x.is_cuda else x, (len(x), self.channels, self.side**2, self.groups)
        z, *statistics = aten.native_group_norm(x, weight, bias, *sizes, _EPS)

        def backward() -> tuple[Any, ...]:
            dz = aten.silu_backward(dy, z)
            dz = dz.contiguous() if x.is_cuda else dz
            return aten.native_group_norm_backward(dz, x, *statistics, weight, *sizes, [True] * 3)

        return backward


@dataclass(frozen=True)
class RowNorm:
    """Its parameters have the data's dtype, as PyTorch needs."""

    statistic: str  # "layer" or "rms".
    length: int

    passes = ("forward", "backward")

    def __str__(self) -> str:
        return f"{self.statistic} norm {self.length}"

    def shapes(self, batch: int) -> list[Shape]:
        return Softmax(self.length).shapes(batch) + [(self.length,)] * (2 if self.statistic == "layer" else 1)

    def ours(self, kind: str, x: Any, dy: Any, *parameters: Any) -> Call:
        norm, gradient = (getattr(numdnn, f"{self.statistic}_norm{suffix}") for suffix in ("", "_backward"))
        if kind == "forward":
            return lambda: norm(x, self.length, *parameters, eps=_EPS, save=True)[:1]
        _, saved = norm(x, self.length, *parameters, eps=_EPS, save=True)
        return lambda: tuple(gradient(dy, saved))

    def peer(self, kind: str, x: Any, dy: Any, *parameters: Any) -> Call:
        shape = [self.length]
        if kind == "forward":
            norm = getattr(functional, f"{self.statistic}_norm")
            return lambda: (norm(x, shape, *parameters, eps=_EPS),)
        if self.statistic == "layer":
            _, *statistics = aten.native_layer_norm(x, shape, *parameters, _EPS)
            return lambda: aten.native_layer_norm_backward(dy, x, shape, *statistics, *parameters, [True] * 3)
        if x.is_cuda and hasattr(aten, "_fused_rms_norm_backward"):
            _, rstd = aten._fused_rms_norm(x, shape, *parameters, _EPS)
            return lambda: aten._fused_rms_norm_backward(dy, x, shape, rstd, *parameters, [True] * 2)
        with torch.enable_grad():  # Otherwise PyTorch composes it of other ops.
            leaves = [tensor.detach().requires_grad_() for tensor in (x, *parameters)]
            y = functional.rms_norm(leaves[0], shape, leaves[1], _EPS)
        return lambda: torch.autograd.grad(y, leaves, dy, retain_graph=True)


@dataclass(frozen=True)
class Softmax:
    length: int

    passes = ("forward", "backward")

    def __str__(self) -> str:
        return f"softmax {self.length}"

    def shapes(self, batch: int) -> list[Shape]:
        return [(batch * _SOFTMAX_ELEMENTS // self.length, self.length)] * 2

    def ours(self, kind: str, x: Any, dy: Any) -> Call:
        if kind == "forward":
            return lambda: (numdnn.softmax(x),)
        _, saved = numdnn.softmax(x, save=True)
        return lambda: (numdnn.softmax_backward(dy, saved).x,)

    def peer(self, kind: str, x: Any, dy: Any) -> Call:
        if kind == "forward":
            return lambda: (x.softmax(-1),)
        y = x.softmax(-1)
        return lambda: (aten._softmax_backward_data(dy, y, -1, x.dtype),)


@dataclass(frozen=True)
class Linear:
    """Without a bias. "both" is the forward pass with both gradients."""

    rows: int  # At a batch of 128.
    inputs: int
    outputs: int

    passes = ("forward", "both")

    def __str__(self) -> str:
        return f"linear {self.inputs}>{self.outputs} at {self.rows}"

    def shapes(self, batch: int) -> list[Shape]:
        rows = max(self.rows * batch // 128, 1)
        return [(rows, self.inputs), (self.outputs, self.inputs), (rows, self.outputs)]

    def ours(self, kind: str, x: Any, weight: Any, dy: Any) -> Call:
        def both() -> tuple[Any, ...]:
            y, saved = numdnn.linear(x, weight, save=True)
            return y, *numdnn.linear_backward(dy, saved)[:2]

        return both if kind == "both" else lambda: (numdnn.linear(x, weight),)

    def peer(self, kind: str, x: Any, weight: Any, dy: Any) -> Call:
        return lambda: (functional.linear(x, weight), *((dy @ weight, dy.T @ x) if kind == "both" else ()))


Operation = Linear | Pool | BatchNormRelu | GroupNormSilu | RowNorm | Softmax
