"""The core's ops that PyTorch can reach. An op's gradient is the core's own Pullback, so a new op is one row here."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._ops.conv import functions as conv
from .._ops.elementwise import functions as elementwise
from .._ops.group_norm import functions as group_norm
from .._ops.interpolate import functions as interpolate
from .._ops.layer_norm import functions as layer_norm
from .._ops.linear import functions as linear
from .._ops.norm import functions as norm
from .._ops.pool import functions as pool
from .._ops.softmax import functions as softmax
from .._runtime.description import Op
from .._runtime.options import Options

Inputs = Sequence[Any]  # A tensor or None for each of `Op.inputs`.
Attributes = tuple[Any, ...]  # As `Op.describe` takes them, with one entry for each spatial axis.

_cudnn_benchmark = torch._C._get_cudnn_benchmark


class Operator(NamedTuple):
    name: str
    op: Op
    shape: Callable[[Inputs, Attributes], tuple[Any, ...]]  # Of the result. Unlike the core, it takes symbolic sizes.
    results: int = 1
    kept: int = 0  # The most arrays that it makes only for its gradient.
    statistics: bool = False  # The last of those has a shape of its own. The others have the result's.
    saves_inputs: bool = False  # In place of what the core saves, so that the result may be overwritten.
    updates: tuple[str, ...] = ()  # The inputs that it changes.
    bilinear: str = ""  # If it is linear in `x` and in `weight`: whose TF32 flag it follows, "conv" or "matmul".
    activation_at: int | None = None  # Which attribute is a fused activation.
    statistics_shape: Callable[[Inputs, Attributes], tuple[Any, ...]] | None = None  # If it follows the batch.

    @property
    def takes_residual(self) -> bool:
        return self.op.inputs[-1] == "residual"

    def activated(self, attributes: Attributes, activation: Any) -> Attributes:
        at = self.activation_at
        return attributes if at is None else (*attributes[:at], activation, *attributes[at + 1 :])


def _same_shape(inputs: Inputs, attributes: Attributes) -> tuple[Any, ...]:
    return tuple(inputs[0].shape)


def _linear_shape(inputs: Inputs, attributes: Attributes) -> tuple[Any, ...]:
    return (*inputs[0].shape[:-1], inputs[1].shape[0])


def _windows(n: Any, size: Any, stride: int, padding: int, dilation: int, ceil_mode: bool = False) -> Any:
    room = n + 2 * padding - (size - 1) * dilation - 1
    if not ceil_mode:
        return room // stride + 1
    return torch.sym_min((room + stride - 1) // stride, (n + padding - 1) // stride) + 1


def _conv_shape(inputs: Inputs, attributes: Attributes) -> tuple[Any, ...]:
    (batch, _, *extent), (outputs, _, *size) = inputs[0].shape, inputs[1].shape
    if attributes[1] == "same":
        return (batch, outputs, *extent)
    return (batch, outputs, *[_windows(*axis) for axis in zip(extent, size, *attributes[:3], strict=True)])


def _transpose_shape(inputs: Inputs, attributes: Attributes) -> tuple[Any, ...]:
    (batch, _, *extent), (_, outputs, *size) = inputs[0].shape, inputs[1].shape
    axes = zip(extent, size, *attributes[:4], strict=True)
    sizes = [(n - 1) * step + (taps - 1) * gap + 1 - 2 * pad + extra for n, taps, step, pad, extra, gap in axes]
    return (batch, outputs * attributes[4], *sizes)


def _pool_shape(inputs: Inputs, attributes: Attributes) -> tuple[Any, ...]:
    batch, channels, *extent = inputs[0].shape
    size, stride, padding, dilation, ceil_mode = attributes[2:]
    axes = zip(extent, size, stride, padding, dilation, strict=True)
    return (batch, channels, *[_windows(n, taps, step, pad, gap, ceil_mode) for n, taps, step, pad, gap in axes])


def _adaptive_shape(inputs: Inputs, attributes: Attributes) -> tuple[Any, ...]:
    batch, channels, *extent = inputs[0].shape
    return (batch, channels, *[n if size is None else size for n, size in zip(extent, attributes[-1], strict=True)])


def _resized_shape(inputs: Inputs, attributes: Attributes) -> tuple[Any, ...]:
    return (*inputs[0].shape[:2], *attributes[0])


def _row_norm(op: Op, statistics: int) -> Operator:
    def shape(inputs: Inputs, attributes: Attributes) -> tuple[Any, ...]:
        return statistics, math.prod(inputs[0].shape[: -len(attributes[0])])

    return Operator(op.name, op, _same_shape, kept=1, statistics=True, statistics_shape=shape)


CONV = Operator("conv", conv._CONV, _conv_shape, kept=1, bilinear="conv", activation_at=5)
CONV_TRANSPOSE = Operator("conv_transpose", conv._TRANSPOSE, _transpose_shape, bilinear="conv")
LINEAR = Operator("linear", linear._LINEAR, _linear_shape, kept=1, bilinear="matmul", activation_at=0)
BATCH_NORM = Operator("batch_norm", norm._INFERENCE, _same_shape, kept=2, statistics=True, activation_at=3)
BATCH_NORM_UPDATE = BATCH_NORM._replace(name="batch_norm_update", updates=("running_mean", "running_var"))
GROUP_NORM = Operator(
    "group_norm",
    group_norm._GROUP_NORM,
    _same_shape,
    kept=1,
    statistics=True,
    activation_at=2,
    statistics_shape=lambda inputs, attributes: (2, inputs[0].shape[0], attributes[0]),
)
LAYER_NORM = _row_norm(layer_norm._LAYER_NORM, 2)
RMS_NORM = _row_norm(layer_norm._RMS_NORM, 1)
INTERPOLATE = Operator("interpolate", interpolate._INTERPOLATE, _resized_shape)
MAX_POOL = Operator("max_pool", pool._MAX, _pool_shape, kept=1)
MAX_POOL_INDICES = Operator("max_pool_indices", pool._MAX_WITH_INDICES, _pool_shape, results=2)
AVG_POOL = Operator("avg_pool", pool._AVG, _pool_shape)
ADAPTIVE_MAX_POOL = Operator("adaptive_max_pool", pool._ADAPTIVE_MAX, _adaptive_shape, kept=1)
ADAPTIVE_MAX_POOL_INDICES = Operator(
    "adaptive_max_pool_indices", pool._ADAPTIVE_MAX_WITH_INDICES, _adaptive_shape, results=2
)
ADAPTIVE_AVG_POOL = Operator("adaptive_avg_pool", pool._ADAPTIVE_AVG, _adaptive_shape)
RELU = Operator("relu", elementwise._ACTIVATION, _same_shape)
ACTIVATION = Operator("activation", elementwise._ACTIVATION, _same_shape, saves_inputs=True)
SOFTMAX = Operator("softmax", softmax._SOFTMAX, _same_shape)
LOG_SOFTMAX = Operator("log_softmax", softmax._LOG_SOFTMAX, _same_shape)

OPERATORS = [value for value in globals().values() if isinstance(value, Operator)]


def allows_tf32(flag: str) -> bool:
    """PyTorch's setting for "conv", "rnn" or "matmul". The newer interface reflects the older, but not the reverse."""
    if hasattr(torch._C, "_get_fp32_precision_getter"):
        return bool(torch._C._get_fp32_precision_getter("cuda", flag) == "tf32")
    return bool((torch.backends.cuda.matmul if flag == "matmul" else torch.backends.cudnn).allow_tf32)


def options_for(flag: str, x: torch.Tensor, options: Options) -> Options:
    """`options`, with PyTorch's settings for what they leave open. `flag` is as above, or empty if TF32 is no use."""
    if flag and x.dtype is torch.float32 and x.is_cuda and options.precision == "default" and allows_tf32(flag):
        options = _with_tf32(options)
    return _with_tuning(options) if options.tune is None and _cudnn_benchmark() else options


_with_tf32 = functools.lru_cache(functools.partial(Options._replace, precision="tf32"))
_with_tuning = functools.lru_cache(functools.partial(Options._replace, tune=True))


def needs_gradient(inputs: Inputs) -> bool:
    if torch.is_grad_enabled():
        for tensor in inputs:  # This is on the path of every call, and `any` is slower.
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def wanted(operator: Operator, attributes: Attributes, needed: Sequence[bool]) -> tuple[tuple[str, ...], bool]:
    """The gradients to ask the core for, and whether the residual's is simply `dy`."""
    names = tuple(itertools.compress(operator.op.inputs, needed))
    passes = (
        operator.activation_at is not None
        and operator.takes_residual
        and needed[-1]
        and attributes[operator.activation_at] is None
    )
    return (names[:-1], True) if passes else (names, False)
