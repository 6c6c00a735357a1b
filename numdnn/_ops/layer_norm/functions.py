"""Layer and RMS normalisation."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..._errors import ArgumentError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op
from ...backend import Order, Tensor, accumulator_dtype
from ..arguments import axis_index, check_float, check_matches, integer, real
from ..dense import read_dense, write_dense
from ..gradients import Form, NormGradients, with_gradient
from ..registry import register
from ..statistics import new_statistics, norm_gradients, split
from .problems import LayerNorm, LayerNormBackward

_STATISTICS = ("rstd", "mean")  # RMS norm has only the first.


class RmsGradients(NamedTuple):
    """The gradients of `rms_norm`'s arguments: None for one that was absent or is not needed."""

    x: Any
    weight: Any


def layer_norm(
    x: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    axis: int | None = None,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, with statistics over some neighbouring axes.

    x: an array with any number of axes.
    normalized_shape: the sizes of the normalised axes, or of the one.
    weight, bias: None, or of `normalized_shape`.
    eps: at least 0.
    axis: the first normalised axis; by default they are the last ones.
    """
    return execute(_LAYER_NORM, (x, weight, bias), (normalized_shape, eps, axis), out, accumulate, save)


def rms_norm(
    x: Any,
    normalized_shape: Any,
    weight: Any = None,
    *,
    eps: float = 1e-6,
    axis: int | None = None,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, with the mean over some neighbouring axes.

    x: an array with any number of axes.
    normalized_shape: the sizes of the normalised axes, or of the one.
    weight: None, or of `normalized_shape`.
    eps: at least 0.
    axis: the first normalised axis; by default they are the last ones.
    """
    return execute(_RMS_NORM, (x, weight), (normalized_shape, eps, axis), out, accumulate, save)


class _Rows(NamedTuple):
    """Views arrays as `(height, length)`, through a copy unless the normalised axes are innermost in memory."""

    order: Order
    height: int
    length: int

    def read(self, call: Description, tensor: Tensor) -> Tensor:
        return read_dense(call, tensor, self.order).permute(*self.order).reshape(self.height, self.length)

    def write(self, call: Description, tensor: Tensor) -> Tensor:
        return write_dense(call, tensor, self.order).permute(*self.order).reshape(self.height, self.length)

    def vector(self, tensor: Tensor | None) -> Tensor | None:
        return tensor and tensor.reshape(self.length)


def _rows_of(x: Tensor, normalized_shape: Any, axis: Any, *parameters: Tensor | None) -> _Rows:
    sizes = normalized_shape if isinstance(normalized_shape, tuple) else (normalized_shape,)
    shape = tuple(integer("normalized_shape", size, 0, 2**62) for size in sizes)
    start = max(x.ndim - len(shape), 0) if axis is None else axis_index(axis, x.ndim)
    if not shape or x.shape[start : start + len(shape)] != shape:
        place = "last axes" if axis is None else f"axes from {axis} on"
        raise ArgumentError(f"normalized_shape={normalized_shape!r} must match the {place} of x's shape {x.shape}")
    for tensor in filter(None, parameters):
        check_matches(tensor, shape, tensor.dtype if tensor.dtype == accumulator_dtype(x.dtype) else x.dtype)
    inner = range(start, start + len(shape))
    outer = [other for other in x.order if other not in inner]
    return _Rows((*outer, *inner), math.prod(x.shape[other] for other in outer), math.prod(shape))


def _describe(
    call: Description, x: Tensor, weight: Tensor | None, bias: Tensor | None, *attributes: Any, centred: bool = True
) -> None:
    normalized_shape, eps, axis = attributes
    check_float(x)
    rows, eps = _rows_of(x, normalized_shape, axis, weight, bias), real("eps", eps, 0.0)
    form = Form(x.shape, x.dtype, x.order)
    y = call.result(*form)
    statistics = new_statistics(call, x, 1 + centred, rows.height)
    if x.size:
        call.run(
            LayerNorm(
                x=rows.read(call, x),
                weight=rows.vector(read_dense(call, weight)),
                bias=rows.vector(read_dense(call, bias)),
                y=rows.write(call, y),
                **split(statistics, _STATISTICS),
                eps=eps,
            )
        )
    call.stackable([x], normalized_shape, eps, None if axis is None else axis_index(axis, x.ndim) + 1)
    call.save((x, statistics, weight), rows, form, Form.of(bias))


def _describe_rms(call: Description, x: Tensor, weight: Tensor | None, *attributes: Any) -> None:
    _describe(call, x, weight, None, *attributes, centred=False)


def _describe_backward(call: Description, dy: Tensor, x: Tensor, statistics: Tensor, *arguments: Any) -> None:
    weight, needs, rows, form, bias = arguments
    forms = {"weight": Form.of(weight)} | ({"bias": bias} if "mean" in split(statistics, _STATISTICS) else {})
    dx, *parameters = norm_gradients(call, dy, needs, form, **forms)
    if not x.size:
        return
    vectors = [rows.vector(write_dense(call, tensor)) for tensor in parameters]
    call.run(
        LayerNormBackward(
            dy=rows.read(call, dy),
            x=rows.read(call, x),
            **split(statistics, _STATISTICS),
            weight=rows.vector(read_dense(call, weight)),
            dx=dx and rows.write(call, dx),
            **dict(zip(("dweight", "dbias"), vectors, strict=False)),
        )
    )


_LAYER_NORM = with_gradient(
    Op("layer_norm", _describe, ("x", "weight", "bias")), _describe_backward, "x statistics weight", NormGradients
)
_RMS_NORM = with_gradient(
    Op("rms_norm", _describe_rms, ("x", "weight")), _describe_backward, "x statistics weight", RmsGradients
)

register(layer_norm, _LAYER_NORM)
register(rms_norm, _RMS_NORM)
