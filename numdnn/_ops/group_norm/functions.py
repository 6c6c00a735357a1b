"""Group normalisation."""

from __future__ import annotations

from typing import Any

from ..._errors import ArgumentError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op
from ...backend import IDENTITY, Tensor
from ...backend.planner import scratch
from ..arguments import activation_named, check_float, check_per_channel, integer, real, traced_activation
from ..dense import read_dense, write_dense
from ..elementwise.mapping import sloping
from ..gradients import Form, NormGradients, activate_saving, with_gradient
from ..registry import register
from ..spatial import Axes
from ..statistics import new_statistics, norm_gradients, split
from .problems import GroupNorm, GroupNormBackward


def group_norm(
    x: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    activation: Any = None,
    channel_axis: int = 1,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """`activation((x - mean) / sqrt(var + eps) * weight + bias)`, with statistics for each group of each item.

    x: `(N, C, *spatial)`, with 0 to 3 spatial axes.
    num_groups: a divisor of `C`. With `C` groups, this is instance normalisation.
    weight, bias: None, or `(C,)`.
    eps: at least 0.
    activation: None, or a `kind` of `activation`, which may be a function.
    """
    activation = traced_activation(activation, "group_norm: activation")
    return execute(_GROUP_NORM, (x, weight, bias), (num_groups, eps, activation, channel_axis), out, accumulate, save)


def _describe(call: Description, x: Tensor, weight: Tensor | None, bias: Tensor | None, *attributes: Any) -> None:
    groups, eps, activation, channel_axis = attributes
    check_float(x)
    axes, activation = Axes.of(x, channel_axis, 0), activation_named(activation, x.dtype)
    groups, eps = integer("num_groups", groups), real("eps", eps, 0.0)
    (batch, channels), form = axes.canonical(x).shape[:2], Form(x.shape, x.dtype, axes.order(x))
    if channels % groups:
        raise ArgumentError(f"num_groups={groups} must divide the {channels} channels of x")
    for tensor in (weight, bias):
        check_per_channel(tensor, channels, x.dtype)
    y, gate = call.result(*form), None
    if activation.function:
        y = gate = activate_saving(call, form, y, activation, False)
    statistics = new_statistics(call, x, 2, batch, groups)
    if x.size:
        call.run(
            GroupNorm(
                x=axes.canonical(x),
                weight=read_dense(call, weight),
                bias=read_dense(call, bias),
                y=axes.canonical(y),
                **split(statistics),
                eps=eps,
                activation=IDENTITY if gate else activation,
            )
        )
    call.batched(x)
    call.save((x, statistics, weight, bias, gate), axes, form, activation)


def _describe_backward(call: Description, dy: Tensor, x: Tensor, statistics: Tensor, *arguments: Any) -> None:
    weight, bias, gate, needs, axes, form, activation = arguments
    dx, dweight, dbias = norm_gradients(call, dy, needs, form, weight=Form.of(weight), bias=Form.of(bias))
    if not x.size:
        return
    if gate is not None:
        call.run(sloping(activation, dy, gate, dz := scratch(*form)))
        dy, activation = dz, IDENTITY
    call.run(
        GroupNormBackward(
            dy=axes.canonical(dy),
            x=axes.canonical(x),
            **split(statistics),
            weight=read_dense(call, weight),
            bias=read_dense(call, bias),
            dx=axes.canonical(dx),
            dweight=write_dense(call, dweight),
            dbias=write_dense(call, dbias),
            activation=activation,
        )
    )


_GROUP_NORM = with_gradient(
    Op("group_norm", _describe, ("x", "weight", "bias")),
    _describe_backward,
    "x statistics weight bias result",
    NormGradients,
)

register(group_norm, _GROUP_NORM)
