"""What stands in for the methods of PyTorch's layers. Each reads its module anew on every call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ArgumentError
from . import _layers as layers
from . import _norms as norms
from ._interpolate import MODES, upsample
from ._layers import Deferred
from ._pass import count_batch
from ._recurrent import recurrent

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)  # A subclass may compute its weight.


def conv(module: Any, input: Tensor) -> Tensor | Deferred:
    return conv_forward(module, input, module.weight, module.bias)


def conv_forward(module: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | Deferred:
    padding = module.padding
    if module.padding_mode != "zeros":
        input, padding = nn.functional.pad(input, module._reversed_padding_repeated_twice, module.padding_mode), 0
    spatial = len(module.kernel_size)
    return layers.conv(spatial, input, weight, bias, module.stride, padding, module.dilation, module.groups)


def conv_transpose(module: Any, input: Tensor, output_size: Any = None) -> Tensor:
    if module.padding_mode != "zeros":
        raise ArgumentError(f'padding_mode={module.padding_mode!r} must be "zeros" in a transposed convolution')
    spatial, stride, padding, dilation = len(module.kernel_size), module.stride, module.padding, module.dilation
    extra = module._output_padding(input, output_size, stride, padding, module.kernel_size, spatial, dilation)
    weight, bias = module.weight, module.bias
    return layers.conv_transpose(spatial, input, weight, bias, module.groups, stride, padding, extra, dilation)


def linear(module: Any, input: Tensor) -> Tensor | Deferred:
    return layers.linear(input, module.weight, module.bias)


def batch_norm(module: Any, input: Tensor) -> Tensor | Deferred:
    module._check_input_dim(input)
    training, momentum = module.training, module.momentum
    mean, variance = (
        (None, None) if training and not module.track_running_stats else (module.running_mean, module.running_var)
    )
    counter = module.num_batches_tracked if training and module.track_running_stats else None
    if counter is not None and momentum is None:
        return _averaging_batch_norm(module, input, counter.add_(1))
    if counter is not None:
        count_batch(counter)
    batch_statistics = training or (mean is None and variance is None)
    return layers.batch_norm(
        input, mean, variance, module.weight, module.bias, batch_statistics, momentum or 0.0, module.eps
    )


def _averaging_batch_norm(module: Any, x: Tensor, count: Tensor) -> Tensor:
    """A cumulative average. Its momentum changes on every call, so it stays on the device and out of the plan."""
    running = (module.running_mean, module.running_var)
    latest = [statistic.clone() for statistic in running]
    y = layers.batch_norm(x, latest[0], latest[1], module.weight, module.bias, True, 1.0, module.eps).run()
    for statistic, value in zip(running, latest, strict=True):
        statistic.lerp_(value, count.double().reciprocal().to(statistic.dtype))
    return y


def group_norm(module: Any, input: Tensor) -> Tensor | Deferred:
    return norms.group_norm(input, module.num_groups, module.weight, module.bias, module.eps)


def layer_norm(module: Any, input: Tensor) -> Tensor:
    return norms.layer_norm(input, module.normalized_shape, module.weight, module.bias, module.eps)


def rms_norm(module: Any, x: Tensor) -> Tensor:
    return norms.rms_norm(x, module.normalized_shape, module.weight, module.eps)


def max_pool(module: Any, input: Tensor) -> Any:
    window = module.kernel_size, module.stride, module.padding, module.dilation
    return layers.max_pool(_spatial(module), input, *window, module.ceil_mode, module.return_indices)


def avg_pool(module: Any, input: Tensor) -> Tensor:
    window = module.kernel_size, module.stride, module.padding
    divisor = getattr(module, "divisor_override", None)
    return layers.avg_pool(_spatial(module), input, *window, module.ceil_mode, module.count_include_pad, divisor)


def adaptive_max_pool(module: Any, input: Tensor) -> Any:
    return layers.adaptive_max_pool(_spatial(module), input, module.output_size, module.return_indices)


def adaptive_avg_pool(module: Any, input: Tensor) -> Tensor:
    return layers.adaptive_avg_pool(_spatial(module), input, module.output_size)


def softmax(module: Any, input: Tensor) -> Tensor:
    return layers.softmax(input, module.dim, None, log=isinstance(module, nn.LogSoftmax))


def _spatial(pool: nn.Module) -> int:
    if isinstance(pool, (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d)):
        return 2
    return 1 if isinstance(pool, (nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveMaxPool1d, nn.AdaptiveAvgPool1d)) else 3


def _family(name: str, stand_in: Any, method: str = "forward") -> dict[Any, Callable[..., Any]]:
    return {getattr(getattr(nn, f"{name}{spatial}d"), method): stand_in for spatial in (1, 2, 3)}


# By PyTorch's function, so that a subclass is covered exactly if it inherits that function.
STAND_INS: dict[Any, Callable[..., Any]] = {
    **_family("Conv", conv),
    **_family("Conv", conv_forward, "_conv_forward"),
    **_family("ConvTranspose", conv_transpose),
    **_family("BatchNorm", batch_norm),
    **_family("MaxPool", max_pool),
    **_family("AvgPool", avg_pool),
    **_family("AdaptiveMaxPool", adaptive_max_pool),
    **_family("AdaptiveAvgPool", adaptive_avg_pool),
    **_family("InstanceNorm", norms.instance_norm),
    nn.GroupNorm.forward: group_norm,
    nn.LayerNorm.forward: layer_norm,
    nn.RMSNorm.forward: rms_norm,
    nn.Upsample.forward: upsample,
    nn.Linear.forward: linear,
    nn.Softmax.forward: softmax,
    nn.LogSoftmax.forward: softmax,
    **{kind.forward: recurrent for kind in (nn.LSTM, nn.GRU, nn.RNN)},
}


def _conv_on(module: Any, x: Tensor) -> Deferred | None:
    if type(module) not in _CONVOLUTIONS or module.padding_mode != "zeros" or module.bias is not None:
        return None
    window = module.stride, module.padding, module.dilation
    return layers.conv_as_it_is(len(module.kernel_size), x, module.weight, window, module.groups)


def _batch_norm_on(module: Any, x: Tensor) -> Any:
    return None if module.momentum is None else batch_norm(module, x)


# For the stand-ins that can continue a chain: the layer on its dense result `x`, which no op of PyTorch's may read.
# They give None, and change nothing, where that cannot be.
FOLLOWERS: dict[Any, Callable[[Any, Tensor], Deferred | None]] = {conv: _conv_on, batch_norm: _batch_norm_on}


def obstacle(module: nn.Module) -> str | None:
    """Why a layer that has a stand-in cannot use it."""
    if getattr(module, "divisor_override", None) is not None and module.ceil_mode:
        return "numdnn cannot combine divisor_override with ceil_mode"
    if getattr(module, "proj_size", 0):
        return "numdnn has no LSTM with a proj_size"
    if isinstance(module, nn.modules.instancenorm._InstanceNorm) and module.track_running_stats:
        return "numdnn has no instance norm with running statistics"
    if isinstance(module, nn.Upsample) and module.mode not in MODES:
        return f"numdnn has no mode {module.mode!r}"
    for parameter in module.parameters(recurse=False):
        if parameter.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
            return f"its parameters are {parameter.dtype}"
        if type(parameter) not in (nn.Parameter, nn.UninitializedParameter):
            return f"its parameters are of class {type(parameter).__name__}"
    return None
