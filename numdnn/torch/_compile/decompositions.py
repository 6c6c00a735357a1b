"""Which of ATen's ops the rules see: some are taken apart while they are traced, and some kept whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp import get_decompositions
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format

from . import attending

aten = torch.ops.aten

_TAKEN_APART = """
    cudnn_batch_norm cudnn_batch_norm_backward glu glu_backward mse_loss mse_loss_backward pixel_shuffle pixel_unshuffle
    _fused_rms_norm _fused_rms_norm_backward _prelu_kernel _prelu_kernel_backward stack nll_loss_forward
"""
UPSAMPLING = [
    *(f"upsample_{kind}d" for kind in ("nearest1", "nearest2", "nearest3", "linear1", "bilinear2", "trilinear3")),
    *("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
]
_COMPOSITE = DispatchKey.CompositeImplicitAutograd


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
    return aten.instance_norm.default._op_dk(_COMPOSITE, x, weight, bias, mean, variance, *others)


def _weight_norm(v: Tensor, g: Tensor, axis: int = 0) -> Tensor:
    """PyTorch's single op, whose gradient would cut the region at every layer, in parts."""
    if v.ndim < 2 or axis not in (0, v.ndim - 1) or not v.is_floating_point() or v.dtype != g.dtype:
        return aten._weight_norm.default._op_dk(_COMPOSITE, v, g, axis)
    wide = v.contiguous().to(torch.promote_types(v.dtype, torch.float32))
    norms = torch.linalg.vector_norm(wide, dim=[other for other in range(v.ndim) if other != axis], keepdim=True)
    return (wide * (g.reshape(norms.shape) / norms)).to(v.dtype)


def _upsample(op: Any, x: Tensor, size: Any, *others: Any) -> Tensor:
    """From one overload to the other. PyTorch's C++ would pin dynamic sizes down, here and for the gradient's shape."""
    *aligned, scales = others
    return op(x, upsample_compute_output_size(x.shape, size, scales), *aligned, *(scales or ()))


def _resampled(x: Tensor, size: Any, *_: Any, **__: Any) -> Tensor:
    """An empty result in eager PyTorch's memory order, which its decomposition does not keep on a GPU."""
    shape = *x.shape[:2], *size
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


def _resampled_gradient(dy: Tensor, _: Any, shape: Any, *__: Any, **___: Any) -> Tensor:
    return _resampled(dy, shape[2:])


@contextmanager
def composites(with_attention: bool) -> Iterator[None]:
    """Changes, for one trace, what Python's dispatcher makes of an op before autograd sees it.

    It would turn upsampling into indexing, whatever the backend's decompositions are.
    """
    kernels: dict[Any, Any] = {aten.instance_norm.default: {_COMPOSITE: _instance_norm}}
    kernels[aten._weight_norm.default] = {_COMPOSITE: _weight_norm}
    if with_attention:
        kernels[attending.PUBLIC] = {_COMPOSITE: attending.scaled_dot_product_attention}
    for name in UPSAMPLING:
        op, none = getattr(aten, name), {_COMPOSITE: None, DispatchKey.Autograd: None}
        kernels[op.default] = none | ({DispatchKey.Meta: _resampled} if "nearest" not in name else {})
        kernels[op.vec] = dict.fromkeys(none, partial(_upsample, op.default))
        kernels[getattr(aten, f"{name}_backward").default] = {DispatchKey.Meta: _resampled_gradient}
    before = {op: {key: op.py_kernels.get(key) for key in own} for op, own in kernels.items()}
    _install(kernels)
    try:
        yield
    finally:
        _install(before)


def _install(kernels: dict[Any, Any]) -> None:
    for op, own in kernels.items():
        op.py_kernels = {key: kernel for key, kernel in (op.py_kernels | own).items() if kernel is not None}
        op._dispatch_cache.clear()
