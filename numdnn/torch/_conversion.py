"""`convert` and `revert`, and what keeps a copy of a converted module apart from the original."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.jit import ScriptModule

from .._errors import ArgumentTypeError
from ._forward import SEQUENTIAL, Bound, Forward
from ._rnn import RECURRENT
from ._stock import STOCK

M = TypeVar("M", bound=nn.Module)


def convert(model: M) -> M:
    """Make the stock layers of `model` run on numdnn, in place, and return it.

    Convolutions, linear layers, norms, pools, padding, upsampling, softmaxes and recurrent layers move. Inside an
    `nn.Sequential`, a layer takes in the activation that follows it. The model does what it did before: a call that
    numdnn cannot serve runs PyTorch's own code. `explain` says who ran what.
    """
    if not isinstance(model, nn.Module) or isinstance(model, ScriptModule):
        raise ArgumentTypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module, and not TorchScript")
    for module in model.modules():
        if is_convertible(module):
            attach(module)
    return model


def revert(model: M) -> M:
    """Undo `convert`, in place, and return `model`."""
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model is a {type(model).__name__}, and must be a torch.nn.Module")
    for module in model.modules():
        for name in vars(module).keys() - _without_ours(vars(module)).keys():
            del vars(module)[name]
    return model


def is_convertible(module: nn.Module) -> bool:
    forward = None if isinstance(module, ScriptModule) else type(module).forward
    return forward is SEQUENTIAL or forward in RECURRENT or (forward in STOCK and STOCK[forward].translate is not None)


def attach(module: M) -> M:
    """Give a module numdnn's methods, but for any that the user has given it."""
    for name, kind in _METHODS.items():
        if name not in vars(module) or type(vars(module)[name]) is kind:
            vars(module)[name] = kind(module)
    return module


def _without_ours(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if type(value) is not _METHODS.get(name)}


class _Reduce(Bound):
    """`copy` and `pickle` ask the instance for this. The new module gets methods of its own."""

    def __call__(self, protocol: int) -> Any:
        module = self.__self__
        kind: Any = type(module)
        make, arguments, state, *others = (*kind.__reduce_ex__(module, protocol), None)[:5]
        return converted, (make, arguments), _without_ours(state) if isinstance(state, dict) else state, *others


def converted(make: Callable[..., M], arguments: Any) -> M:
    """Pickles name this function, so it must stay where it is."""
    return attach(make(*arguments))


class _Replicate(Bound):
    """`nn.DataParallel` copies a module's attributes, and the replica's methods must use the replica's parameters."""

    def __call__(self) -> nn.Module:
        module = self.__self__
        return attach(type(module)._replicate_for_data_parallel(module))


_METHODS = {"forward": Forward, "__reduce_ex__": _Reduce, "_replicate_for_data_parallel": _Replicate}
