"""Which of ATen's ops the rules see: some are taken apart while they are traced, and some kept whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp import get_decompositions
from torch._prims_common import suggest_memory_format

aten = torch.ops.aten

_TAKEN_APART = """
    cudnn_batch_norm cudnn_batch_norm_backward glu glu_backward mse_loss mse_loss_backward pixel_shuffle pixel_unshuffle
    _prelu_kernel _prelu_kernel_backward stack
"""
_UPSAMPLING = "nearest1d nearest2d nearest3d linear1d bilinear2d trilinear3d"
_COMPOSITE_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


def _draws(x: Tensor) -> Tensor:
    return torch.rand(x.shape, dtype=torch.float32, device=x.device)


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not 0 < p < 1 or not x.is_floating_point():
        return NotImplemented
    kept = _draws(x) >= p
    return aten.native_dropout_backward(x, kept, 1 / (1 - p)), kept


def _bernoulli(x: Tensor, p: Any = None, *, generator: Any = None) -> Any:
    if generator is not None or not isinstance(p, float) or not 0 <= p <= 1:
        return NotImplemented
    return aten.copy(x, _draws(x) < p)


def _channel_shuffle(x: Tensor, groups: int) -> Tensor:
    """PyTorch's own decomposition loses the memory order."""
    shuffled = x.unflatten(1, (groups, x.shape[1] // groups)).transpose(1, 2).flatten(1, 2)
    return shuffled.clone(memory_format=suggest_memory_format(x))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **get_decompositions([getattr(aten, name) for name in _TAKEN_APART.split()]),
    aten.native_dropout.default: _dropout,
    aten.bernoulli.p: _bernoulli,
    aten.channel_shuffle.default: _channel_shuffle,
}


def _instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *others: Any) -> Tensor:
    """A group norm, where PyTorch would fold the batch into the channels, which fixes the memory order."""
    (own_statistics, _, eps, _), parameters = others, [t for t in (weight, bias) if t is not None]
    alike = len({t.dtype for t in parameters}) < 2 and all(t.dtype in (x.dtype, torch.float32) for t in parameters)
    if own_statistics and mean is None and variance is None and alike and x.dtype != torch.float64 and x.numel():
        batch, channels = x.shape[:2]
        sizes = batch, channels, x.numel() // (batch * channels), channels
        return aten.native_group_norm(x.contiguous(), weight, bias, *sizes, eps)[0]
    return aten.instance_norm.default._op_dk(_COMPOSITE_KEYS[1], x, weight, bias, mean, variance, *others)


@contextmanager
def composites() -> Iterator[None]:
    """Changes, for one trace, what Python's dispatcher makes of an op before autograd sees it.

    It would turn upsampling into indexing, whatever the backend's decompositions are.
    """
    packets = [getattr(aten, f"upsample_{name}") for name in _UPSAMPLING.split()]
    kernels: dict[Any, Any] = {op: {} for packet in packets for op in (packet.default, packet.vec)}
    kernels[aten.instance_norm.default] = {DispatchKey.CompositeImplicitAutograd: _instance_norm}
    before = {op: {key: op.py_kernels[key] for key in _COMPOSITE_KEYS if key in op.py_kernels} for op in kernels}
    _install(kernels)
    try:
        yield
    finally:
        _install(before)


def _install(kernels: dict[Any, Any]) -> None:
    for op, own in kernels.items():
        for key in _COMPOSITE_KEYS:
            op.py_kernels.pop(key, None)
        op.py_kernels.update(own)
        op._dispatch_cache.clear()
