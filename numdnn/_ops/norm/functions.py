"""Batch normalisation."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._errors import ArgumentError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op, flag
from ...backend import IDENTITY, Activation, Tensor
from ...backend.planner import scratch
from ..arguments import activation_named, check_float, check_matches, check_per_channel, real, traced_activation
from ..dense import read_dense, write_dense
from ..elementwise.mapping import sloping
from ..gradients import Form, LayerGradients, activate_saving, can_fuse, with_gradient
from ..registry import register
from ..spatial import Axes
from ..statistics import new_statistics, norm_gradients, split
from .problems import BatchNorm, BatchNormBackward


def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    residual: Any = None,
    activation: Any = None,
    channel_axis: int = 1,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """`activation((x - mean) / sqrt(var + eps) * weight + bias + residual)`, with statistics for each channel.

    x: `(N, C, *spatial)`, with 0 to 3 spatial axes.
    running_mean, running_var: `(C,)`. In training they are updated in place, and may both be None.
    weight, bias: None, or `(C,)`.
    training: use the batch's statistics, and not the running ones.
    momentum: the batch's share in the updated running statistics.
    eps: at least 0.
    residual: None, or an array like `x`. `out` may be exactly it.
    activation: None, or a `kind` of `activation`, which may be a function.
    """
    arrays = (x, running_mean, running_var, weight, bias, residual)
    op = _TRAINING if (training if type(training) is bool else flag("batch_norm: training", training)) else _INFERENCE
    activation = traced_activation(activation, "batch_norm: activation")
    return execute(op, arrays, (training, momentum, eps, activation, channel_axis), out, accumulate, save)


class _Norm(NamedTuple):
    axes: Axes
    form: Form
    training: bool
    activation: Activation
    has_residual: bool
    fused: bool  # If not, the activation ran on its own, and its input was saved.


def _running(call: Description, statistic: Tensor | None, training: bool) -> Tensor | None:
    if training and statistic is not None and not statistic.is_dense():
        return call.staged(statistic, read=True)
    return read_dense(call, statistic)


def _describe(call: Description, x: Tensor, *arguments: Any) -> None:
    running_mean, running_var, weight, bias, residual, training, momentum, eps, activation, channel_axis = arguments
    check_float(x)
    axes, training = Axes.of(x, channel_axis, 0), flag("training", training)
    activation = activation_named(activation, x.dtype)
    momentum, eps = real("momentum", momentum), real("eps", eps, 0.0)
    channels, form = axes.canonical(x).shape[1], Form(x.shape, x.dtype, axes.order(x))
    for tensor in (running_mean, running_var, weight, bias):
        check_per_channel(tensor, channels, x.dtype)
    check_matches(residual, x.shape, x.dtype)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ArgumentError("running_mean and running_var must both be arrays, or in training both None")
    if training and x.size == channels > 0:
        raise ArgumentError(f"x has shape {x.shape}; training needs more than one value per channel")
    if not training:
        call.batched(x, residual)
    elif running_mean is not None:
        call.updates(running_mean)
        call.updates(running_var)

    y = call.result(*form, may_be=("residual",))
    # Without a residual, the gradient computes the activation's input again from x.
    fused = not activation.function and (residual is None or can_fuse(call, activation, y))
    if not fused:
        y = activate_saving(call, form, y, activation, False)
    statistics = new_statistics(call, x, 2, channels)
    if x.size:
        call.run(
            BatchNorm(
                x=axes.canonical(x),
                weight=read_dense(call, weight),
                bias=read_dense(call, bias),
                residual=axes.canonical(residual),
                running_mean=_running(call, running_mean, training),
                running_var=_running(call, running_var, training),
                y=axes.canonical(y),
                **split(statistics),
                training=training,
                momentum=momentum,
                eps=eps,
                activation=activation if fused else IDENTITY,
            )
        )
    gate = None if fused and (residual is None or activation == IDENTITY) else y
    norm = _Norm(axes, form, training, activation, residual is not None, fused)
    call.save((x, gate, statistics, weight, bias), norm)


def _describe_backward(call: Description, dy: Tensor, x: Tensor, *arguments: Any) -> None:
    gate, statistics, weight, bias, needs, (axes, form, training, activation, has_residual, fused) = arguments
    forms = {"weight": Form.of(weight), "bias": Form.of(bias), "residual": form if has_residual else None}
    dx, dweight, dbias, dresidual = norm_gradients(call, dy, needs, form, **forms)
    if not x.size:
        return
    if not fused:
        dz = dresidual or scratch(*form)
        call.run(sloping(activation, dy, gate, dz))
        dy, gate, dresidual, activation = dz, None, None, IDENTITY
    call.run(
        BatchNormBackward(
            dy=axes.canonical(dy),
            x=axes.canonical(x),
            y=axes.canonical(gate),
            **split(statistics),
            weight=read_dense(call, weight),
            bias=read_dense(call, bias),
            dx=axes.canonical(dx),
            dweight=write_dense(call, dweight),
            dbias=write_dense(call, dbias),
            dresidual=axes.canonical(dresidual),
            training=training,
            activation=activation,
        )
    )


_INFERENCE = with_gradient(
    Op("batch_norm", _describe, ("x", "running_mean", "running_var", "weight", "bias", "residual")),
    _describe_backward,
    "x result statistics weight bias",
    LayerGradients,
)
_TRAINING = _INFERENCE._replace(state=("running_mean", "running_var"))

register(batch_norm, _TRAINING)
