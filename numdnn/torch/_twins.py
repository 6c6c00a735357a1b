"""How PyTorch would compute the ops that stand for its layers. Gradients that numdnn cannot give come from these."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from ._attention import written_out


class Twin(NamedTuple):
    function: Callable[..., Any]  # It takes the op's inputs and attributes.
    tf32: str = ""  # Whose flag PyTorch follows.
    saves_inputs: bool = False  # Its gradient depends on inputs that the core does not save.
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
    stride, padding, dilation, groups, channel_axis, activation, *mode = attributes
    if mode:
        x, padding = _pad(x, padding, mode[0], 0.0, channel_axis), 0
    return activate(_convolved("conv", x, weight, bias, channel_axis, stride, padding, dilation, groups), activation)


def _pad(x: Tensor, padding: Any, mode: str, value: float, channel_axis: int) -> Tensor:
    sides = [side for pair in reversed(padding) for side in pair]
    return F.pad(x.movedim(channel_axis, 1), sides, mode, value).movedim(1, channel_axis)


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


def _interpolate(x: Tensor, size: Any, scales: Any, mode: str, aligned: bool, antialias: bool, _: int) -> Tensor:
    if mode == "nearest":
        return F.interpolate(x, size, scales)
    return F.interpolate(x, size, scales, ("", "bi", "tri")[x.ndim - 3] + mode, aligned, antialias=antialias)


def _grid_sample(x: Tensor, grid: Tensor, mode: str, padding_mode: str, aligned: bool, _: int) -> Tensor:
    return F.grid_sample(x, grid, mode if mode == "nearest" else f"bi{mode}", padding_mode, aligned)


def _ctc_loss(log_probs: Tensor, targets: Tensor, steps: Tensor, counts: Tensor, blank: int, zeros: bool) -> Tensor:
    return F.ctc_loss(log_probs, targets, steps, counts, blank, "none", zeros)


def _avg_pool(x: Tensor, count_pad: bool, _: int, size: Any, stride: Any, padding: Any, __: Any, ceil: bool) -> Tensor:
    return _spatial("avg_pool", x)(x, size, stride, padding, ceil, count_pad)


def _softmax_slope(dy: Tensor, y: Tensor, dim: int, log: bool) -> Tensor:
    return dy - y.exp() * dy.sum(dim, keepdim=True) if log else y * (dy - (dy * y).sum(dim, keepdim=True))


def _activation_slope(dy: Tensor, gate: Tensor, kind: Any) -> Tensor:
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        gate = gate.view_as(gate)
        return torch.autograd.grad(activate(gate, kind), gate, dy, create_graph=differentiable)[0]


def _recurrent(x: Tensor, lengths: Tensor | None, h: Any, c: Any, *arguments: Any) -> tuple[Tensor, ...]:
    """Without cuDNN, which has no second derivative."""
    *parameters, name, cell, sizes, bidirectional, batch_first = arguments
    weights = [parameter.to(x.dtype) for parameter in parameters if parameter is not None]
    pairs = (h, weights[1].shape[1]), (c, len(weights[1]) // 4)
    h, c = (x.new_zeros(len(sizes), x.shape[not batch_first], n) if part is None else part for part, n in pairs)
    function, layers = getattr(torch, f"rnn_{cell}" if name == "rnn" else name), len(sizes) // (1 + bidirectional)
    others = (h, c) if name == "lstm" else h, weights, sizes[0] >= 4, layers, 0.0, True, bidirectional
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        if lengths is None:
            return function(x, *others, batch_first)
        packed = pack_padded_sequence(x, lengths.cpu())
        y, *state = function(packed.data, packed.batch_sizes, *others)
        return pad_packed_sequence(PackedSequence(y, packed.batch_sizes))[0], *state
    finally:
        torch.backends.cudnn.enabled = enabled


TWINS = {
    "conv": Twin(_conv, "conv"),
    "conv_transpose": Twin(_conv_transpose, "conv"),
    "linear": Twin(_linear, "matmul"),
    "matmul": Twin(lambda a, b, *_: a @ b, "matmul"),
    "take": Twin(lambda weight, indices, _, __, frozen: F.embedding(indices, weight, None if frozen < 0 else frozen)),
    "batch_norm": Twin(_batch_norm),
    "group_norm": Twin(_group_norm),
    "layer_norm": Twin(lambda x, weight, bias, shape, eps, _: F.layer_norm(x, shape, weight, bias, eps)),
    "rms_norm": Twin(lambda x, weight, shape, eps, _: F.rms_norm(x, shape, weight, eps)),
    "pad": Twin(_pad),
    "grid_sample": Twin(_grid_sample),
    "ctc_loss": Twin(_ctc_loss),
    "interpolate": Twin(_interpolate),
    "max_pool": Twin(lambda x, indices, _, *window: _spatial("max_pool", x)(x, *window, indices), saves_inputs=True),
    "adaptive_max_pool": Twin(lambda x, both, _, n: _spatial("adaptive_max_pool", x)(x, n, both), saves_inputs=True),
    "avg_pool": Twin(_avg_pool),
    "adaptive_avg_pool": Twin(lambda x, _, size: _spatial("adaptive_avg_pool", x)(x, size)),
    "attention": Twin(written_out, "matmul"),
    "softmax": Twin(lambda x, dim, _: torch.softmax(x, dim), slope=_softmax_slope),
    "log_softmax": Twin(lambda x, dim, _: torch.log_softmax(x, dim), slope=_softmax_slope),
    "activation": Twin(activate, slope=_activation_slope),
    **dict.fromkeys(("lstm", "gru", "rnn"), Twin(_recurrent, "rnn", saves_inputs=True)),
}
