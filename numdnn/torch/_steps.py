"""A Step is one call of a core op. Each op's Traits say how PyTorch would compute it, for its higher derivatives."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import numdnn

from .._integration import lift
from .._runtime.description import Op

Inputs = tuple[Any, ...]  # A tensor or None for each of `Op.inputs`.
Attributes = tuple[Any, ...]  # As `Op.describe` takes them, with one entry for each spatial axis.


class Step(NamedTuple):
    op: Op
    inputs: Inputs
    attributes: Attributes
    after: Callable[[Any], Any] | None = None  # Gives the result the form that PyTorch's has.

    def activated(self, activation: Any) -> Step:
        at = TRAITS[self.op.name].activation_at
        assert at is not None
        return Step(self.op, self.inputs, (*self.attributes[:at], activation, *self.attributes[at + 1 :]))


class Traits(NamedTuple):
    """An op needs none of these for its results and first derivatives."""

    twin: Callable[..., Any] | None = None  # `twin(*inputs, *attributes)` in PyTorch's ops.
    activation_at: int | None = None  # Which attribute is a fused activation.
    tf32: str = ""  # Whose flag it follows.
    saves_x: bool = False  # The twin's gradient depends on `x`, although the core does not save it.
    slope: Callable[..., Tensor] | None = None  # `slope(dy, *saved, *attributes)`, if only the result may be saved.


def activate(x: Tensor, kind: Any) -> Tensor:
    if kind is None:
        return x
    if kind == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    return getattr(F, kind)(x) if isinstance(kind, str) else getattr(F, kind[0])(x, kind[1])


def _spatial(name: str, x: Tensor) -> Any:
    return getattr(F, f"{name}{x.ndim - 2}d")


def _convolved(name: str, x: Tensor, weight: Tensor, bias: Any, channel_axis: int, *geometry: Any) -> Tensor:
    bias = bias if bias is None else bias.to(x.dtype)
    return _spatial(name, x)(x.movedim(channel_axis, 1), weight, bias, *geometry).movedim(1, channel_axis)


def _conv(x: Tensor, weight: Tensor, bias: Any, _: None, *attributes: Any) -> Tensor:
    *geometry, channel_axis, activation = attributes
    return activate(_convolved("conv", x, weight, bias, channel_axis, *geometry), activation)


def _conv_transpose(x: Tensor, weight: Tensor, bias: Any, *attributes: Any) -> Tensor:
    *window, dilation, groups, channel_axis = attributes
    return _convolved("conv_transpose", x, weight, bias, channel_axis, *window, groups, dilation)


def _linear(x: Tensor, weight: Tensor, bias: Any, _: None, activation: Any) -> Tensor:
    return activate(F.linear(x, weight, bias if bias is None else bias.to(x.dtype)), activation)


def _batch_norm(x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, _: None, *attributes: Any) -> Tensor:
    training, momentum, eps, activation, _ = attributes
    return activate(F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps), activation)


def _group_norm(x: Tensor, weight: Any, bias: Any, groups: int, eps: float, activation: Any, _: int) -> Tensor:
    return activate(F.group_norm(x.contiguous(), groups, weight, bias, eps), activation)


def _interpolate(x: Tensor, size: Any, mode: str, aligned: bool, _: int) -> Tensor:
    if mode == "nearest":
        return F.interpolate(x, size)
    return F.interpolate(x, size, mode=("linear", "bilinear", "trilinear")[x.ndim - 3], align_corners=aligned)


def _avg_pool(x: Tensor, count_pad: bool, _: int, size: Any, stride: Any, padding: Any, __: Any, ceil: bool) -> Tensor:
    return _spatial("avg_pool", x)(x, size, stride, padding, ceil, count_pad)


def _softmax_slope(dy: Tensor, y: Tensor, dim: int, log: bool) -> Tensor:
    return dy - y.exp() * dy.sum(dim, keepdim=True) if log else y * (dy - (dy * y).sum(dim, keepdim=True))


def _activation_slope(dy: Tensor, gate: Tensor, kind: Any) -> Tensor:
    gate = gate.view_as(gate)
    return torch.autograd.grad(activate(gate, kind), gate, dy, create_graph=True)[0]


NO_TRAITS = Traits()
TRAITS = {
    "conv": Traits(_conv, 5, "conv"),
    "conv_transpose": Traits(_conv_transpose, tf32="conv"),
    "linear": Traits(_linear, 0, "matmul"),
    "batch_norm": Traits(_batch_norm, 3),
    "group_norm": Traits(_group_norm, 2),
    "layer_norm": Traits(lambda x, weight, bias, shape, eps, _: F.layer_norm(x, shape, weight, bias, eps)),
    "rms_norm": Traits(lambda x, weight, shape, eps, _: F.rms_norm(x, shape, weight, eps)),
    "interpolate": Traits(_interpolate),
    "max_pool": Traits(lambda x, indices, _, *window: _spatial("max_pool", x)(x, *window, indices), saves_x=True),
    "avg_pool": Traits(_avg_pool),
    "adaptive_max_pool": Traits(lambda x, indices, _, n: _spatial("adaptive_max_pool", x)(x, n, indices), saves_x=True),
    "adaptive_avg_pool": Traits(lambda x, _, size: _spatial("adaptive_avg_pool", x)(x, size)),
    "softmax": Traits(lambda x, dim, _: torch.softmax(x, dim), slope=_softmax_slope),
    "log_softmax": Traits(lambda x, dim, _: torch.log_softmax(x, dim), slope=_softmax_slope),
    "activation": Traits(activate, slope=_activation_slope),
}


def _op(name: str) -> Op:
    function = getattr(numdnn, name)
    required = [None for p in inspect.signature(function).parameters.values() if p.default is p.empty]
    return lift(function, lambda call, inputs: call.op, __name__)(*required)


OPS = {name: _op(name) for name in TRAITS}
WITH_INDICES = {name: OPS[name]._replace(gather=lambda *both: both) for name in ("max_pool", "adaptive_max_pool")}
