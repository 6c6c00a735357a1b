"""The common problems, whose kernels a package ships: inference and training of the usual convolutional networks.

Sizes are run-time values, and only choose among a bounded set of kernels. So the layers here are a sample of
real networks', at sizes on both sides of each choice.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numdnn

from .._arrays.array import Array, wrap
from ..backend import Order, Problem, Tensor, accumulator_dtype
from ..backend.tensor import dense_strides
from . import networks, runner

Layer = tuple[str, tuple[Array, ...], dict[str, Any]]  # An op, its arrays and its other arguments.

_BATCHES = (1, 8, 64)
_SIZES = ((1, 224), (4, 512), (8, 96), (64, 224), (128, 32))  # A batch, and the side of its images.
_ORDERS = {"channels_first": (0, 1, 2, 3), "channels_last": (0, 2, 3, 1)}

# Inputs, outputs, the image's side over the layer's, filter size, stride and groups.
_CONVOLUTIONS = (
    (3, 64, 1, 7, 2, 1), (3, 32, 1, 3, 2, 1), (1, 32, 1, 3, 1, 1),  # Stems.
    (32, 32, 2, 3, 1, 1), (64, 64, 4, 3, 1, 1), (256, 256, 16, 3, 1, 1), (512, 512, 32, 3, 1, 1),
    (128, 32, 8, 3, 1, 1),  # A DenseNet's.
    (64, 128, 4, 3, 2, 1), (256, 512, 16, 3, 2, 1), (64, 128, 4, 1, 2, 1),  # Between stages.
    (64, 256, 4, 1, 1, 1), (2048, 512, 32, 1, 1, 1),  # Bottlenecks.
    (32, 16, 2, 1, 1, 1), (96, 24, 4, 1, 1, 1), (24, 144, 4, 1, 1, 1),  # Inverted ones.
    (32, 32, 2, 3, 1, 32), (96, 96, 2, 3, 2, 96), (960, 960, 32, 3, 1, 960),  # Depthwise.
    (240, 240, 8, 5, 1, 240), (672, 672, 16, 5, 2, 672),
)  # fmt: skip
# Channels, and the image's side over theirs.
_MAPS = ((64, 2), (24, 4), (512, 32))


def common_problems(dtype: str, minimal: bool = False) -> list[Problem]:
    """In both memory orders, with weights that are constants and weights that are not.

    `minimal` keeps only inference of the networks that `numdnn bench` has.
    """
    problems = []
    for network, batch, order, constant in itertools.product(
        networks.NETWORKS.values(), _BATCHES, _ORDERS, (True, False)
    ):
        problems += inference_problems(network(), batch, dtype, order, constant)
    for order, other in itertools.product(_ORDERS.values(), _ORDERS):
        problems += _problems_of("transform", (_stand_in((1, 3, 224, 224), dtype, order),), {"order": other})
    for (batch, side), order in itertools.product(() if minimal else _SIZES, _ORDERS.values()):
        for layer in _layers(batch, side, order, dtype):
            problems += _problems_of(*layer)
    for batch, _ in () if minimal else _SIZES:
        problems += _under_a_sum(batch, dtype)
    return list(dict.fromkeys(problems))


def with_tf32(problems: Iterable[Any]) -> list[Problem]:
    """The float32 products among them, with TF32 allowed."""
    convolutions = (problem for problem in problems if problem.family in ("conv", "matmul"))
    return [replace(one, precision="tf32") for one in convolutions if getattr(one, one.outputs[0]).dtype == "float32"]


def inference_problems(
    network: networks.Network, batch: int, dtype: str, order: str = "channels_last", constant: bool = True
) -> list[Problem]:
    """By default, as `numdnn bench` runs the network."""
    images = _stand_in((batch, 3, network[0].side, network[0].side), dtype, _ORDERS[order])
    parameters = networks.Parameters()
    for layer in network:
        shapes = (layer.weight_shape, (layer.outputs,)) if layer.weight_shape else ()
        parameters[layer.name] = tuple(
            _stand_in(shape, dtype, _ORDERS[order] if len(shape) == 4 else None, constant) for shape in shapes
        )

    def classify(x: Array, weights: tuple[tuple[Array, ...], ...]) -> None:
        numdnn.softmax(networks.forward(network, runner.apply, dict(zip(parameters, weights, strict=True)), x))

    return numdnn.capture(classify, images, tuple(parameters.values()))._problems


def _layers(batch: int, side: int, order: Order, dtype: str) -> Iterator[Layer]:
    def image(channels: int, shrunk: int) -> Array:
        return _stand_in((batch, channels, side // shrunk, side // shrunk), dtype, order)

    def plain(*shape: int) -> Array:
        return _stand_in(shape, dtype, None)

    for inputs, outputs, shrunk, size, stride, groups in _CONVOLUTIONS:
        x, shape = image(inputs, shrunk), (outputs, inputs // groups, size, size)
        window = {"stride": stride, "padding": size // 2, "groups": groups}
        # A model's weights are in its images' order, or have been left as they were made.
        yield "conv", (x, _stand_in(shape, dtype, order)), window
        yield "conv", (x, _stand_in(shape, dtype, order, constant=True)), window
        yield "conv", (x, plain(*shape), plain(outputs)), window | {"activation": "relu"}
    for channels, shrunk in ((3, 1), *_MAPS):
        yield from (("transform", (image(channels, shrunk),), {"order": other}) for other in _ORDERS)
    for channels, shrunk in _MAPS:
        x, vector = image(channels, shrunk), _stand_in((channels,), accumulator_dtype(dtype), None)
        norm = (x, vector, vector, vector, vector)
        yield from (("batch_norm", norm, {"activation": kind, "training": True}) for kind in (None, "relu", "silu"))
        yield "batch_norm", norm, {"activation": "relu", "training": True, "residual": x}
        yield "batch_norm", norm, {"activation": "relu"}
        yield "activation", (x,), {"kind": "relu"}
        yield "add", (x, x), {}
        yield "adaptive_avg_pool", (x,), {"output_size": 1}
        yield "max_pool", (x,), {"kernel_size": 3, "stride": 2, "padding": 1}
        if x.shape[-1] > 1:
            yield from ((pool, (x,), {"kernel_size": 2}) for pool in ("max_pool", "avg_pool"))
    for inputs, outputs in ((512, 10), (512, 100), (2048, 1000)):
        yield "linear", (plain(batch, inputs), plain(outputs, inputs), plain(outputs)), {}
        yield from ((op, (plain(batch, outputs),), {}) for op in ("softmax", "log_softmax"))
    tokens = plain(batch, (side // 16) ** 2, 768)  # Of a vision transformer.
    yield "layer_norm", (tokens,), {"normalized_shape": 768}
    yield "linear", (tokens, plain(3072, 768), plain(3072)), {}


def _problems_of(op: str, arrays: tuple[Array, ...], attributes: dict[str, Any]) -> list[Problem]:
    backward = None if arrays[-1]._tensor.constant else getattr(numdnn, f"{op}_backward", None)

    def calls(*inputs: Array) -> None:
        given = {name: inputs[0] if value is arrays[0] else value for name, value in attributes.items()}
        getattr(numdnn, op)(*inputs, **given)
        if backward is not None:
            y, saved = getattr(numdnn, op)(*inputs, **given, save=True)
            backward(y, saved)

    return numdnn.capture(calls, *arrays)._problems


def _under_a_sum(batch: int, dtype: str) -> list[Problem]:
    """A classifier's gradients under `y.sum().backward()`, whose `dy` is one value."""

    def calls(dy: Array, *arrays: Array) -> None:
        numdnn.linear_backward(dy, numdnn.linear(*arrays, save=True)[1])

    dy = wrap(Tensor((batch, 1000), (0, 0), dtype), 0, "cpu", None, False, None)
    arrays = (_stand_in(shape, dtype, None) for shape in ((batch, 512), (1000, 512), (1000,)))
    return numdnn.capture(calls, dy, *arrays)._problems


def _stand_in(shape: tuple[int, ...], dtype: str, order: Order | None, constant: bool = False) -> Array:
    """An Array with no memory. A capture looks only at its layout, so this needs no backend."""
    tensor = Tensor(shape, dense_strides(shape, order), dtype, constant=constant)
    return wrap(tensor, 0, "cpu", None, not constant, {} if constant else None)
