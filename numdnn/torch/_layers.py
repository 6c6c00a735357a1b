"""From PyTorch's conventions to the core's: unbatched inputs, dtypes and the memory order of results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from . import _operators as operators
from ._autocast import narrowed, narrowed_weight, widened
from ._autograd import run
from ._chain import Chain, is_link, may_begin
from ._operators import Attributes, Operator

_CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


class Deferred:
    """A layer that is ready to run, and can still take a residual and an activation."""

    __slots__ = ("attributes", "chain", "inputs", "module", "operator")

    def __init__(self, operator: Operator, inputs: tuple[Any, ...], attributes: Attributes) -> None:
        self.operator, self.inputs, self.attributes = operator, inputs, attributes
        self.module: Any = None  # Whose work this is, in a converted model.
        self.chain: Chain | None = None  # Whose result its `x` is.

    def run(self) -> Tensor:
        if self.chain is None:
            return run(self.operator, self.inputs, self.attributes)
        return finish(self.advance())

    def advance(self, activation: Any = None) -> Tensor | Chain:
        """Run, as a link of a chain if it can be one."""
        operator, inputs, chain = self.operator, self.inputs, self.chain
        attributes = self.attributes if activation is None else operator.activated(self.attributes, activation)
        if is_link(operator, inputs, attributes) and (chain is not None or may_begin(inputs)):
            return (chain or Chain(inputs[0])).extend(operator, inputs, attributes)
        return run(operator, inputs if chain is None else (chain.finish(), *inputs[1:]), attributes)


def finish(value: Any) -> Any:
    kind = type(value)
    return value.run() if kind is Deferred else value.finish() if kind is Chain else value


def _is_unbatched(x: Tensor, spatial: int) -> bool:
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"input is a {type(x).__name__}, and must be a tensor")
    if x.ndim - spatial not in (1, 2):
        raise ArgumentError(f"input has shape {tuple(x.shape)}; it must have {spatial + 2} axes, or {spatial + 1}")
    return x.ndim == spatial + 1


def _per_axis(value: Any, spatial: int) -> tuple[Any, ...]:
    if not isinstance(value, (tuple, list)):
        return (value,) * spatial
    return tuple(value) * spatial if len(value) == 1 else tuple(value)


def is_channels_last(x: Tensor) -> bool:
    """PyTorch's reading of the strides, in which those of axes of size 1 count."""
    strides = x.stride()
    if len(strides) < 4 or not 0 < strides[1] < strides[2]:
        return False
    shape, least = x.shape, 0
    for axis in (1, 3, 2, 0) if len(strides) == 4 else (1, 4, 3, 2, 0):
        if strides[axis] < least:
            return False
        least = strides[axis] * shape[axis]
    return True


def conv(
    spatial: int, x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor | Deferred:
    if _is_unbatched(x, spatial):
        return finish(conv(spatial, x.unsqueeze(0), weight, bias, stride, padding, dilation, groups)).squeeze(0)
    stride = _per_axis(stride, spatial)
    if padding == "valid" or not isinstance(padding, str):
        padding = _per_axis(0 if padding == "valid" else padding, spatial)
    elif padding == "same" and stride != (1,) * spatial:
        raise ArgumentError(f'padding="same" needs stride 1, and stride={stride!r}')
    return _convolve(operators.CONV, x, weight, bias, (stride, padding, _per_axis(dilation, spatial), groups))


def conv_transpose(spatial: int, x: Tensor, weight: Tensor, bias: Any, groups: int, *window: Any) -> Tensor:
    """`window` is the stride, padding, output padding and dilation."""
    if _is_unbatched(x, spatial):
        return conv_transpose(spatial, x.unsqueeze(0), weight, bias, groups, *window).squeeze(0)
    geometry = (*[_per_axis(value, spatial) for value in window], groups)
    return finish(_convolve(operators.CONV_TRANSPOSE, x, weight, bias, geometry))


def _convolve(operator: Operator, x: Tensor, weight: Tensor, bias: Any, geometry: Attributes) -> Tensor | Deferred:
    """The result is channels-last if the input or the weight is, and in one dimension never."""
    x, weight, bias = narrowed(x, weight, bias)
    spatial, no_epilogue = x.ndim - 2, () if operator.activation_at is None else (None,)
    if is_channels_last(x) or (spatial > 1 and is_channels_last(weight)):
        x = x.contiguous(memory_format=_CHANNELS_LAST[spatial])
        if x.is_contiguous() and (
            x.shape[1] == 1 or operator is operators.CONV_TRANSPOSE or geometry[1] != (0,) * spatial
        ):
            # Both orders fit this input, and the core then follows the order of the axes.
            inputs = (x.movedim(1, -1), weight, bias, *no_epilogue)
            return run(operator, inputs, (*geometry, -1, *no_epilogue)).movedim(-1, 1)
    else:
        x = x.contiguous()
    return Deferred(operator, (x, weight, bias, *no_epilogue), (*geometry, 1, *no_epilogue))


def conv_as_it_is(spatial: int, x: Tensor, weight: Tensor, window: Attributes, groups: int) -> Deferred | None:
    """What `conv` gives for a dense `x` and no bias, or None if it would first copy or view `x`."""
    if x.ndim != spatial + 2 or (x.is_contiguous() and (is_channels_last(x) or is_channels_last(weight))):
        return None
    for value in window:
        if type(value) is not tuple or len(value) != spatial:
            return None
    cast = narrowed_weight(x, weight)
    return None if cast is None else Deferred(operators.CONV, (x, cast, None, None), (*window, groups, 1, None))


def linear(x: Tensor, weight: Tensor, bias: Any) -> Tensor | Deferred:
    if bias is not None and bias.ndim != 1:  # PyTorch broadcasts it.
        y = finish(linear(x, weight, None))
        if bias.ndim > y.ndim or any(n not in (1, m) for n, m in zip(bias.shape[::-1], y.shape[::-1], strict=False)):
            raise ArgumentError(f"linear: bias has shape {tuple(bias.shape)}, and must broadcast to {tuple(y.shape)}")
        return y + bias.to(y.dtype).expand_as(y)
    if weight.ndim == 1:
        return finish(linear(x, weight.unsqueeze(0), None if bias is None else bias.reshape(1))).squeeze(-1)
    x, weight, bias = narrowed(x, weight, bias)
    return Deferred(operators.LINEAR, (x.contiguous(), weight, bias, None), (None,))


def batch_norm(
    x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> Deferred:
    operator = operators.BATCH_NORM_UPDATE if training and mean is not None else operators.BATCH_NORM
    x = x if is_channels_last(x) else x.contiguous()
    return Deferred(operator, (x, mean, variance, weight, bias, None), (training, momentum, eps, None, 1))


def _pool(operator: Operator, spatial: int, x: Tensor, attributes: Attributes) -> Any:
    unbatched = _is_unbatched(x, spatial)
    x = widened(x, "cpu") if spatial == 3 and operator is not operators.MAX_POOL_INDICES else x
    if not unbatched:
        return run(operator, (x if is_channels_last(x) else x.contiguous(),), attributes)
    result = run(operator, (x.contiguous().unsqueeze(0),), attributes)
    return result.squeeze(0) if operator.results == 1 else (result[0].squeeze(0), result[1].squeeze(0))


def _window(spatial: int, size: Any, stride: Any, padding: Any, dilation: Any) -> list[tuple[Any, ...]]:
    stride = size if stride is None or (isinstance(stride, (tuple, list)) and not stride) else stride
    return [_per_axis(value, spatial) for value in (size, stride, padding, dilation)]


def max_pool(
    spatial: int, x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, indices: bool
) -> Any:
    attributes = (indices, 1, *_window(spatial, size, stride, padding, dilation), ceil_mode)
    return _pool(operators.MAX_POOL_INDICES if indices else operators.MAX_POOL, spatial, x, attributes)


def avg_pool(
    spatial: int, x: Tensor, size: Any, stride: Any, padding: Any, ceil_mode: bool, count_pad: bool, divisor: Any = None
) -> Tensor:
    window = _window(spatial, size, stride, padding, 1)
    if divisor is None:
        return _pool(operators.AVG_POOL, spatial, x, (count_pad, 1, *window, ceil_mode))
    if divisor == 0:
        raise ArgumentError("divisor_override must not be 0")
    if ceil_mode:
        raise UnsupportedError("avg_pool: divisor_override cannot be combined with ceil_mode")
    scale = 1 / divisor
    for taps in window[0]:
        scale *= taps
    return _pool(operators.AVG_POOL, spatial, x, (True, 1, *window, False)) * scale


def adaptive_max_pool(spatial: int, x: Tensor, output_size: Any, indices: bool) -> Any:
    operator = operators.ADAPTIVE_MAX_POOL_INDICES if indices else operators.ADAPTIVE_MAX_POOL
    return _pool(operator, spatial, x, (indices, 1, _per_axis(output_size, spatial)))


def adaptive_avg_pool(spatial: int, x: Tensor, output_size: Any) -> Tensor:
    return _pool(operators.ADAPTIVE_AVG_POOL, spatial, x, (1, _per_axis(output_size, spatial)))


def softmax(x: Tensor, dim: int | None, dtype: torch.dtype | None, log: bool) -> Tensor:
    if dim is None:  # PyTorch's deprecated choice.
        dim = 0 if x.ndim in (0, 1, 3) else 1
    x = widened(x, "cuda") if dtype is None else x.to(dtype)
    return run(operators.LOG_SOFTMAX if log else operators.SOFTMAX, (x.contiguous(),), (dim, log))


def activation(x: Tensor, kind: Any, inplace: bool = False) -> Tensor:
    if kind == "relu":
        y = run(operators.RELU, (x,), (kind,))
    else:
        overwrites_saved = inplace and x.requires_grad and torch.is_grad_enabled()
        y = run(operators.ACTIVATION, (x.clone() if overwrites_saved else x,), (kind,))
    return x.copy_(y) if inplace else y
