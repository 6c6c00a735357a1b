"""`torch.nn.functional`'s signatures, running on numdnn with autograd. What numdnn lacks is left to PyTorch.

Any other op of numdnn's is here too, with numdnn's signature.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from .._errors import ArgumentError, ArgumentTypeError, Error
from .._integration import Call, lift
from .._ops import registry
from . import _autograd, _library, _normalising, _pools, _sampling
from . import _layers as layers
from ._context import PLAIN, oddity, watcher
from ._serving import attempt, in_pytorch, note, translated
from ._steps import Step

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "ctc_loss", "elu", "embedding", "gelu", "grid_sample",
    "group_norm", "hardsigmoid", "hardswish", "interpolate", "layer_norm", "leaky_relu", "linear", "log_softmax",
    "matmul", "max_pool1d", "max_pool2d", "max_pool3d", "mish", "pad", "relu", "relu6", "rms_norm",
    "scaled_dot_product_attention", "sigmoid", "silu", "softmax", "softplus", "tanh",
]  # fmt: skip


def _offer(name: str, translate: Callable[..., Any], *leading: Any) -> Callable[..., Any]:
    """The function whose calls `translate(*leading, ...)` turns into steps."""
    parameters = list(inspect.signature(translate).parameters.values())[len(leading) :]
    signature = inspect.Signature(parameters[:-1] if name == "avg_pool1d" else parameters)

    at, subject = (1, "weight") if name == "embedding" else (0, parameters[0].name)  # The argument that is of floats.
    library = torch if name == "matmul" else torch.nn.functional

    def function(*arguments: Any, **keywords: Any) -> Any:
        x = arguments[at] if len(arguments) > at else keywords.get(subject)
        step = watcher() or oddity(x) or translated(translate, *leading, *arguments, **keywords)
        result = step if isinstance(step, str) else attempt(step)
        if not isinstance(result, str):
            return result
        if name == "gelu" and len(arguments) == 2:  # PyTorch takes it only by keyword.
            keywords["approximate"], arguments = arguments[1], arguments[:1]
        note(name, "PyTorch", result)
        theirs = getattr(library, name)
        return (
            theirs(*arguments, **keywords)
            if is_dynamo_compiling()
            else _leave(theirs, name, result, arguments, keywords)
        )

    # `torch.compile` allows each code object only a few compilations, so the functions must not share one.
    function.__code__ = function.__code__.replace(co_name=name)
    function.__name__, function.__qualname__, function.__doc__ = name, name, translate.__doc__
    vars(function)["__signature__"] = signature
    return function


def _leave(theirs: Callable[..., Any], name: str, reason: str, arguments: Any, keywords: Any) -> Any:
    """PyTorch's result. If it refuses too, the error is numdnn's, and has both reasons."""
    try:
        return in_pytorch(theirs, *arguments, **keywords)
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError) as error:
        if isinstance(error, Error) or watcher():
            raise
        is_type = isinstance(error, TypeError | AttributeError | NotImplementedError) or "type" in str(error).lower()
        message = f"{name}: {reason.removeprefix(name + ': ')}. PyTorch refuses it too: {error}"
        raise (ArgumentTypeError if is_type else ArgumentError)(message) from None


def _family(translate: Callable[..., Any]) -> list[Callable[..., Any]]:
    return [_offer(f"{translate.__name__}{spatial}d", translate, spatial) for spatial in (1, 2, 3)]


conv1d, conv2d, conv3d = _family(layers.conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = _family(layers.conv_transpose)
max_pool1d, max_pool2d, max_pool3d = _family(_pools.max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = _family(_pools.avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _family(_pools.adaptive_max_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _family(_pools.adaptive_avg_pool)
linear, matmul, embedding, pad = (
    _offer(name, getattr(layers, name)) for name in ("linear", "matmul", "embedding", "pad")
)
interpolate, grid_sample, ctc_loss = (
    _offer(name, getattr(_sampling, name)) for name in ("interpolate", "grid_sample", "ctc_loss")
)
batch_norm, group_norm, layer_norm, rms_norm = (
    _offer(name, getattr(_normalising, name)) for name in ("batch_norm", "group_norm", "layer_norm", "rms_norm")
)
scaled_dot_product_attention = _offer("scaled_dot_product_attention", layers.scaled_dot_product_attention)
softmax, log_softmax = _offer("softmax", layers.softmax, False), _offer("log_softmax", layers.softmax, True)
relu, relu6, silu, mish, hardswish, hardsigmoid = (
    _offer(name, layers.in_place, name) for name in ("relu", "relu6", "silu", "mish", "hardswish", "hardsigmoid")
)
sigmoid, tanh = (_offer(name, layers.activation, name) for name in ("sigmoid", "tanh"))
leaky_relu, elu, gelu, softplus = (
    _offer(name, getattr(layers, name)) for name in ("leaky_relu", "elu", "gelu", "softplus")
)


def _registered(name: str) -> Callable[..., Any]:
    entry = registry.entry(name)

    def run(call: Call, inputs: tuple[Any, ...]) -> Any:
        op, x = call.op, inputs[0]
        for argument, value in zip(op.inputs, inputs, strict=True):
            if not isinstance(value, torch.Tensor) and (value is x or type(value) not in (np.ndarray, type(None))):
                raise ArgumentTypeError(f"{name}: {argument} is a {type(value).__name__}, and must be a tensor")
        tensors = [torch.as_tensor(v, device=x.device) if isinstance(v, np.ndarray) else v for v in inputs]
        step = Step(op, tuple(tensors), call.attributes)
        if op.inputs != entry.op.inputs:  # It was made for this call, so a custom op cannot name it.
            eager = torch.compiler.disable(_autograd.run) if is_dynamo_compiling() else _autograd.run
            return eager(step, call.options)
        is_traced = is_dynamo_compiling() or type(x) not in PLAIN or x.is_meta or watcher()
        return _library.run(step) if is_traced else _autograd.run(step, call.options)

    @functools.wraps(lifted := lift(entry.function, run, __name__))
    def function(*arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling() and any(callable(value) for value in (*arguments, *keywords.values())):
            return torch.compiler.disable(lifted)(*arguments, **keywords)  # A function is traced on each call.
        return lifted(*arguments, **keywords)

    return function


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in registry.entries():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, _registered(name))


# `torch.compile` looks only at a module's own attributes, so `__getattr__` is left with ops that are registered later.
globals().update({name: _registered(name) for name in registry.entries().keys() - globals().keys()})
