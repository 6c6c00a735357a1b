"""Norms, and those that exporters spell out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numdnn

from ...backend import FLOATS, Tensor, accumulator_dtype
from ...backend.expr import apply, where
from .._lowering import Origin, lowering
from .._patterns import pattern
from .._table import operator
from .._values import (
    axis_of,
    broadcast,
    common_shape,
    computed,
    converted,
    is_constant,
    origin_of,
    reshaped,
    scalar,
    summed,
    values,
    with_size,
)
from .reductions import mean


def _parameters(x: Tensor, *given: Tensor | None) -> list[Any]:
    """ONNX lets them have any float type."""
    return [
        each if not each or each.dtype == x.dtype else converted(each, accumulator_dtype(x.dtype)) for each in given
    ]


@operator(training_mode=[0])
def BatchNormalization(
    x: Tensor, *arrays: Tensor, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> Tensor:
    weight, bias, running_mean, running_var = _parameters(x, *arrays)
    batch = reshaped(x, (x.size, 1)) if x.ndim == 1 else x
    return reshaped(numdnn.batch_norm(batch, running_mean, running_var, weight, bias, eps=epsilon), x.shape)


@operator()
def InstanceNormalization(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return numdnn.group_norm(x, x.shape[1], weight, bias, eps=epsilon)


@operator("GroupNormalization")
def GroupNormalization18(x: Tensor, *arrays: Tensor, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    """Its parameters are for each group."""
    shape = (num_groups, x.shape[1] // num_groups)
    weight, bias = (reshaped(reshaped(each, (num_groups, 1)).broadcast(shape), x.shape[1:2]) for each in arrays)
    return numdnn.group_norm(x, num_groups, weight, bias, eps=epsilon)


@operator(since=21)
def GroupNormalization(
    x: Tensor, *arrays: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return numdnn.group_norm(x, num_groups, *arrays, eps=epsilon)


def _over(x: Tensor, axes: range, parameter: Tensor) -> Tensor | None:
    """The parameter with the shape of those axes, unless it varies along others."""
    if common_shape(x.shape, parameter.shape) != x.shape:
        return None
    whole = parameter.broadcast(x.shape)
    if any(step for axis, step in enumerate(whole.strides) if axis not in axes):
        return None
    return whole.view(x.shape[axes.start : axes.stop], whole.strides[axes.start : axes.stop])


def _normalised(norm: Any, x: Tensor, axes: range, eps: float, *given: Tensor) -> Tensor | None:
    parameters = [_over(x, axes, each) for each in given]
    shape = x.shape[axes.start : axes.stop]
    return norm(x, shape, *_parameters(x, *parameters), eps=eps, axis=axes.start) if all(parameters) else None


def _affine(norm: Any, x: Tensor, axis: int, eps: float, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    axes = range(axis_of(axis, x.ndim), x.ndim)
    if y := _normalised(norm, x, axes, eps, *filter(None, (weight, bias))):
        return y
    y = computed(lambda y, weight: y * weight, norm(x, x.shape[axes.start :], eps=eps), broadcast(weight, x.shape))
    return computed(lambda y, bias: y + bias, y, broadcast(bias, x.shape)) if bias else y


@operator(stash_type=[1])
def LayerNormalization(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Sequence[Tensor]:
    y = _affine(numdnn.layer_norm, x, axis, epsilon, weight, bias)
    if not any(lowering().outputs[1:]):
        return [y]
    x, shape = converted(x, "float32"), (*x.shape[:axis], *[1] * len(x.shape[axis:]))
    variance = mean(computed(lambda x, centre: (x - centre) * (x - centre), x, centre := mean(x, shape)), shape)
    return y, centre, computed(lambda variance: 1.0 / apply("sqrt", variance + epsilon), variance)


@operator()
def RMSNormalization(x: Tensor, weight: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return converted(_affine(numdnn.rms_norm, x, axis, epsilon, weight), weight.dtype)


@operator(p=[1, 2])
def LpNormalization(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    totals = summed(abs if p == 1 else lambda x: x * x, with_size(x.shape, axis_of(axis, x.ndim), 1), x)
    lengths = totals if p == 1 else computed(lambda total: apply("sqrt", total), totals)
    return computed(lambda x, length: where(apply("equal", length, 0), 0.0, x / length), x, lengths)


def _spellings(centred: str, squares: Sequence[str], tails: Sequence[str]) -> list[str]:
    roots = [f"Sqrt((moment := ReduceMean({square})) + eps)" for square in squares]
    quotients = (f"{centred} / {{}}", f"{centred} * Reciprocal({{}})", f"{centred} * (1 / {{}})")
    return [quotient.format(root) + tail for tail in tails for quotient in quotients for root in roots]


_CENTRED = "(x - (centre := ReduceMean(x)))"


# The first that matches wins, and a layer norm is also an RMS norm of the centred values.
@pattern(*_spellings("x", ["x ** 2", "x * x"], ["", " * weight"]))
@pattern(
    *_spellings(_CENTRED, ["(x - centre) ** 2", "(x - centre) * (x - centre)"], ["", " * weight", " * weight + bias"])
)
def _norm(node: Origin, x: Tensor, moment: Tensor, eps: Tensor, centre: Any = None, **parameters: Tensor) -> Any:
    if x.dtype not in FLOATS or moment.ndim != x.ndim or (centre or moment).shape != moment.shape:
        return None
    gone = [axis for axis, size in enumerate(moment.shape) if size != x.shape[axis]]
    if not gone or set(moment.shape[gone[0] : gone[-1]]) - {1} or not isinstance(small := scalar(eps), float):
        return None
    norm, axes = numdnn.layer_norm if centre else numdnn.rms_norm, range(gone[0], gone[-1] + 1)
    given = [parameters[name] for name in ("weight", "bias") if name in parameters]
    return _normalised(norm, x, axes, small, *given) if 0 <= small <= 1 else None


@pattern("Reshape(groups := InstanceNormalization(Reshape(x), ones, zeros)) * weight + bias")
def _group_norm(node: Origin, x: Tensor, groups: Tensor, ones: Tensor, zeros: Tensor, **given: Tensor) -> Any:
    """As PyTorch exports one."""
    source, count = origin_of(groups, "InstanceNormalization"), groups.shape[1]
    if not (source and 3 <= x.ndim <= 5 and x.shape[0] == groups.shape[0] and x.shape[1] % count == 0):
        return None
    if not (is_constant(ones) and is_constant(zeros)) or (values(ones) != 1).any() or values(zeros).any():
        return None
    weight, bias = (node.value.shape == x.shape and _over(x, range(1, 2), given[name]) for name in ("weight", "bias"))
    return weight and bias and numdnn.group_norm(x, count, weight, bias, eps=source.attributes.get("epsilon", 1e-5))
