"""As `_layers`, for the norms."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._arguments import MIXED, Sizes, dense, flag, integer
from ._autocast import widened_for
from ._context import stranger_among
from ._steps import Step, step_of


def _unfit(x: Tensor, parameters: Any, eps: float, may_widen: bool) -> str | None:
    """What is wrong with a norm's arguments. With `may_widen` its parameters may all be float32 beside half inputs."""
    dtype = None
    for parameter in parameters:
        if parameter is not None:
            if parameter.dtype is not (dtype or parameter.dtype):
                return MIXED
            dtype = parameter.dtype
    if dtype is not None and dtype is not x.dtype and not may_widen:
        return MIXED
    return None if eps > 0 else f"eps={eps!r} is not positive"


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Step | str:
    """Normalise each channel. Training updates the running statistics in place."""
    mean, variance = running_mean, running_var
    parameters = mean, variance, weight, bias
    if reason := stranger_among(parameters) or _unfit(input, parameters, eps, True):
        return reason
    if mean is not None and variance is not None:
        if mean.requires_grad or variance.requires_grad:
            return "its running statistics require a gradient"
        if training and not is_dynamo_compiling():  # PyTorch does not count their update as a change.
            mean, variance = mean.data, variance.data
    inputs = dense(input), mean, variance, weight, bias, None
    return step_of("batch_norm", inputs, (flag(training), momentum, eps, None, 1))


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Step | str:
    """Normalise each group of channels of each item."""
    if reason := stranger_among((weight, bias)):
        return reason
    x, weight, bias = widened_for("group_norm", input, weight, bias)
    x = x.contiguous() if x.is_cuda else dense(x)
    if x.numel() == num_groups:
        return "each group has only one value"
    step = step_of("group_norm", (x, weight, bias), (integer(num_groups), eps, None, 1))
    return _unfit(x, (weight, bias), eps, x.is_cpu) or step


def instance_norm(
    input: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, own_statistics: bool, momentum: float, eps: float
) -> Step | str:
    if mean is not None or variance is not None or not own_statistics:
        return "numdnn has no instance norm with running statistics"
    if input.numel() == input.shape[0] * input.shape[1]:
        return "each channel has only one value"
    step = step_of("group_norm", (input.contiguous(), weight, bias), (input.shape[1], eps, None, 1))
    return stranger_among((weight, bias)) or _unfit(input, (weight, bias), eps, True) or step


def _row_norm(name: str, x: Tensor, shape: Any, parameters: Any, eps: Any) -> Step | str:
    if reason := stranger_among(parameters):
        return reason
    x, *parameters = widened_for(name, x, *parameters)
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None and name == "rms_norm" else eps
    step = step_of(name, (x.contiguous(), *parameters), (tuple([integer(n) for n in shape]), eps, None))
    return _unfit(x, parameters, eps, x.is_cpu or name == "rms_norm") or step


def layer_norm(
    input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Step | str:
    """Normalise over the last axes."""
    return _row_norm("layer_norm", input, normalized_shape, (weight, bias), eps)


def rms_norm(
    input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None
) -> Step | str:
    """Divide by the root mean square over the last axes."""
    return _row_norm("rms_norm", input, normalized_shape, (weight,), eps)
