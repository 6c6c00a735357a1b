"""Fusion, decided on every call from the modules and tensors as they then are.

A converted layer does not run at once, but gives a Deferred. `call`, `add` and `activate` fold the
next step into it if that is safe, and otherwise run the two apart. Their callers, `sequential` and
the rewritten methods, see to it that a Deferred is used exactly once. The same goes for
a Chain, which a Deferred may become when it runs.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules import module as _hooks

from ._autocast import cast_ahead, may_cast_ahead
from ._chain import Chain
from ._diagnosis import blame
from ._interpolate import interpolate_where_possible
from ._layers import Deferred, finish, is_channels_last
from ._modules import FOLLOWERS
from ._pass import advance_counters, note, this_pass

__all__ = [
    "Method", "activate", "add", "add_in_place", "call", "finish", "has_hooks", "hold", "interpolate_where_possible",
    "sequential",
]  # fmt: skip

_PLAIN_ACTIVATIONS = {
    nn.ReLU: "relu", nn.ReLU6: "relu6", nn.SiLU: "silu", nn.Mish: "mish", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh",
    nn.Hardswish: "hardswish", nn.Hardsigmoid: "hardsigmoid",
}  # fmt: skip
_WEIGHTLESS = (nn.Identity, nn.Flatten, nn.Dropout)
_OPAQUE = "opaque"


class Method:
    """A method of one module, kept among its attributes. Unlike a bound function, it can be pickled."""

    def __init__(self, module: nn.Module, name: str, body: Callable[..., Any], is_layer: bool = False) -> None:
        self.module, self.name, self.body, self.is_layer = module, name, body, is_layer

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return finish(self.body(self.module, *args, **kwargs))
        outermost = this_pass.counters is None
        if outermost:
            this_pass.counters = {}
        try:
            return finish(self.body(self.module, *args, **kwargs))
        except Exception as error:
            if self.is_layer:
                blame(error, type(self.module).__name__, self.body, (self.module, *args), kwargs)
            raise
        finally:
            try:
                if outermost or has_hooks(self.module):
                    advance_counters()
            finally:
                if outermost:
                    this_pass.counters = None

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads the original's."""
        return getattr(type(self.module), self.name).__code__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(type(self.module), self.name).__get__(self.module))


def has_hooks(module: nn.Module) -> bool:
    """Whether calling a module does more than its `forward`."""
    own = module.__dict__  # A class with `__getattr__` is slow to give any attribute.
    return bool(
        own.get("_forward_hooks")
        or own.get("_forward_pre_hooks")
        or own.get("_backward_hooks")
        or own.get("_backward_pre_hooks")
        or _hooks._global_forward_hooks
        or _hooks._global_forward_pre_hooks
        or _hooks._global_backward_hooks
        or _hooks._global_backward_pre_hooks
        or own.get("_compiled_call_impl") is not None
    )


def _method_of(module: Any) -> Any:
    """All that calling a module runs: a Method, or None for its class's `forward`. Anything else is opaque."""
    if isinstance(module, nn.Module) and type(module).__call__ is nn.Module.__call__ and not has_hooks(module):
        return module.__dict__.get("forward")
    return _OPAQUE


def activation_of(module: Any) -> Any:
    """The core's name for an activation module that can be fused, or None."""
    kind = type(module)
    if kind is nn.ReLU6 and (module.min_val, module.max_val) != (0, 6):
        return None
    if kind is nn.LeakyReLU:
        return "leaky_relu", module.negative_slope
    if kind is nn.ELU:
        return "elu", module.alpha
    if kind is nn.GELU:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(module.approximate)
    return _PLAIN_ACTIVATIONS.get(kind)


def sequential(module: nn.Sequential, input: Any) -> Any:
    casts_ahead = may_cast_ahead()
    if casts_ahead:
        cast_ahead(_coming_weights(module))
    try:
        for child in module:
            input = call(child, input)
        return input
    finally:
        if casts_ahead:
            this_pass.casts.clear()


def _coming_weights(module: Any) -> Generator[Tensor, None, bool]:
    """The weights that are sure to be used before any code that might change one. Returns whether that is all."""
    for child in module:
        method = _method_of(child)
        if type(method) is not Method:
            if method is not None or (type(child) not in _WEIGHTLESS and activation_of(child) is None):
                return False
        elif method.body is sequential:
            if not (yield from _coming_weights(child)):
                return False
        elif not method.is_layer or "parametrizations" in child._modules:
            return False
        elif type(weight := child._parameters.get("weight")) is nn.Parameter and weight.ndim > 1:
            yield weight
    return True


def call(function: Any, x: Any) -> Any:
    """`function(x)`. Both `x` and the result may be Deferred."""
    method = _method_of(function)
    if type(method) is Method:
        if method.body is sequential:
            return sequential(function, x)
        if method.is_layer and isinstance(x, (Deferred, Chain, Tensor)):
            return _call_layer(function, method.body, x)
    elif method is None and type(x) is Deferred:
        if type(function) is nn.Identity:
            return x
        activation = activation_of(function)
        if activation is not None and _takes(x, activation, function.__dict__.get("inplace", False)):
            note(function, "fused")
            return x.advance(activation)
    return function(finish(x))


def _call_layer(module: nn.Module, body: Callable[..., Any], x: Any) -> Any:
    follower = None if is_compiling() else FOLLOWERS.get(body)
    if follower is not None and type(x) is Deferred:
        x = x.advance()
    if follower is not None and type(x) is Chain and x.has_room and (link := follower(module, x.result)):
        link.module, link.chain = module, x
        return link
    y = body(module, finish(x))
    if type(y) is Deferred:
        y.module = module
    return y


def activate(function: Any, activation: Any, inplace: bool, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function(x, *args, **kwargs)`, which is `activation`."""
    if type(x) is Deferred and _takes(x, activation, inplace):
        return x.advance(activation)
    return function(finish(x), *args, **kwargs)


def _takes(layer: Deferred, activation: Any, inplace: bool) -> bool:
    """Whether an activation can be fused, with a gradient that holds on to no more than PyTorch's would."""
    kind = activation if isinstance(activation, str) else activation[0]
    recomputes = layer.operator.statistics and (not layer.operator.takes_residual or layer.inputs[-1] is None)
    if not recomputes and torch.is_grad_enabled():
        if kind == "relu6" or (kind == "leaky_relu" and not inplace):
            note(layer.module, f"not fused with {kind}, whose result the model may overwrite before the gradient")
            return False
        if kind in ("sigmoid", "tanh") or (kind == "elu" and inplace):
            note(layer.module, f"not fused with {kind}, whose gradient would take more memory")
            return False
    note(layer.module, f"fused with {kind}")
    return True


def add(a: Any, b: Any) -> Any:
    """`a + b`, of which one may be Deferred."""
    if type(a) is Deferred and _absorbs(a, b):
        return a
    if type(b) is Deferred and _absorbs(b, a):
        return b
    return finish(a) + finish(b)


def add_in_place(a: Any, b: Any) -> Any:
    """`a += b`. Nothing else can refer to a Deferred, so its sum need not be in place."""
    if type(a) is Deferred and _absorbs(a, b):
        return a
    a = finish(a)
    a += b
    return a


def _absorbs(layer: Deferred, residual: Any) -> bool:
    """Make `residual` a part of the layer, unless the sum would broadcast, or change its dtype or memory order."""
    x = layer.inputs[0]
    if not layer.operator.takes_residual or layer.inputs[-1] is not None or not isinstance(residual, Tensor):
        return False
    fits = (
        type(residual) in (Tensor, nn.Parameter)
        and residual.layout is torch.strided
        and residual.dtype is x.dtype
        and residual.device == x.device
        and tuple(residual.shape) == layer.operator.shape(layer.inputs, layer.attributes)
        and (residual.is_contiguous() if x.is_contiguous() else is_channels_last(x) and is_channels_last(residual))
    )
    if fits:
        layer.inputs = (*layer.inputs[:-1], residual)
    note(
        layer.module, "fused with a residual" if fits else "not fused with a residual of another shape, dtype or order"
    )
    return fits


def hold(x: Any, owner: nn.Module, *names: str) -> Any:
    """`x`, which stays Deferred only if the submodules `names` of `owner` may safely run before it."""
    if type(x) is Chain:
        return x.finish()
    if type(x) is Deferred:
        for name in names:
            if not _leaves_alone(getattr(owner, name, None), x):
                note(x.module, f"not fused with what follows, since {name} runs in between")
                return x.run()
    return x


def _leaves_alone(module: Any, layer: Deferred) -> bool:
    """Whether a module is known to change nothing that `layer` reads or writes."""
    if module is None:
        return True
    method = _method_of(module)
    if type(method) is not Method:
        return method is None and type(module) is nn.Identity
    if method.body is sequential:
        return all(_leaves_alone(child, layer) for child in module)
    return method.is_layer and module._buffers.get("running_mean", module) is not layer.inputs[1]
