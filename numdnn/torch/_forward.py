"""The `forward` that `convert` gives a module. On each call it looks at the module as it then is."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as _hooks

from ._context import oddity, stranger_among, watcher
from ._rnn import RECURRENT, recurrent
from ._serving import attempt, in_pytorch, note, translated
from ._stock import CLASSES, STOCK, Stock, counter_of, genuine
from ._stretch import run_stretch

SEQUENTIAL = genuine(nn.Sequential, "forward")

_TRACED = {SEQUENTIAL, *STOCK} - {genuine(nn.CTCLoss, "forward")}  # Dynamo would break its graph at that one.
_MODULES_GLOBALS = vars(_hooks)
_ITERATE = nn.Sequential.__iter__
_CALL, _CALL_INNER = genuine(nn.Module, "_wrapped_call_impl"), genuine(nn.Module, "_call_impl")


def _is_for_our_backend() -> bool:
    """It wants PyTorch's own ops, and each look at a layer would be a guard to check on every call."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    compiler: Any = InstructionTranslator.current_tx().output.compiler_fn
    compiler = getattr(getattr(compiler, "__self__", None), "backend_compile_fn", compiler)  # Under DDP's splitter.
    return getattr(compiler, "_compiler_name", None) == "numdnn"


# As `torch.compiler.assume_constant_result`, which would import Dynamo. That keeps each backend's code apart.
vars(_is_for_our_backend)["_dynamo_marked_constant"] = True


class Bound:
    """A method among a module's own attributes. The reference is weak, so that `del` frees the module."""

    def __init__(self, module: nn.Module) -> None:
        self.reference = weakref.ref(module)

    @property
    def __self__(self) -> Any:
        module = self.reference()
        if module is None:
            raise ReferenceError("this method has outlived its converted module; keep a reference to the module")
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__self__,)


class Forward(Bound):
    __name__ = "forward"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.__self__ if is_dynamo_compiling() else self._called(sys._getframe(1))
        theirs = type(module).forward
        if is_dynamo_compiling() and _is_for_our_backend() and theirs in _TRACED:
            return theirs(module, *args, **kwargs)
        if theirs is SEQUENTIAL and len(args) == 1 and not kwargs and not watcher():
            return _sequential(module, args[0])
        if type(theirs) is not FunctionType:
            theirs = inspect.getattr_static(type(module), "forward")
            note(module, "PyTorch", "its forward has been replaced")
            return (theirs.__get__(module, type(module)) if hasattr(theirs, "__get__") else theirs)(*args, **kwargs)
        if theirs in RECURRENT:
            result = recurrent(module, RECURRENT[theirs], args, kwargs)
        elif theirs in STOCK and STOCK[theirs].translate is not None:
            result = _layer(module, STOCK[theirs], args, kwargs)
        else:
            result = "its forward has been replaced"
        if not isinstance(result, str):
            return result
        if theirs is not SEQUENTIAL:
            note(module, "PyTorch", result)
        return in_pytorch(theirs, module, *args, **kwargs)

    def _called(self, caller: FrameType) -> Any:
        """The module that is being called. It is another if this one's `__dict__` was copied to it by hand."""
        module = caller.f_locals.get("self") if caller.f_globals is _MODULES_GLOBALS else None
        if isinstance(module, nn.Module) and module is not self.reference():
            own = vars(module)
            inherited = {n: m for n, m in own.items() if isinstance(m, Bound) and m.reference is self.reference}
            if "__reduce_ex__" in inherited:  # One that was given only `forward` is meant to call the original.
                own.update({name: type(method)(module) for name, method in inherited.items()})
                return module
        return self.__self__

    # Exporters, and libraries that choose which arguments to pass, read these.
    @property
    def __code__(self) -> Any:
        return type(self.__self__).forward.__code__

    @property
    def __func__(self) -> Any:
        return type(self.__self__).forward

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__func__.__get__(self.__self__))


def _layer(module: nn.Module, stock: Stock, args: Any, kwargs: Any) -> Any:
    """A layer's result, or why its own `forward` must run. Parameters are read once, as reading may compute them."""
    if reason := watcher() or oddity(args[0] if args else kwargs.get("input")):
        return reason
    if name := stock.patch(module):
        return f"{name} has been replaced"
    arguments = stock.arguments(module, *args, **kwargs)
    if isinstance(arguments, str):
        return arguments
    if (counter := counter_of(module, stock)) is not None:
        counter.add_(1)
    step = translated(stock.translate, *arguments)
    result = step if isinstance(step, str) else attempt(step)
    if isinstance(result, str):
        note(module, "PyTorch", result)
        return in_pytorch(stock.theirs, *arguments)
    note(module, "numdnn")
    return result


def _sequential(module: Any, x: Any) -> Any:
    stretch: list[tuple[Any, Stock]] = []
    for child in _leaves(module):
        if (stock := _untouched(child)) is not None:
            stretch.append((child, stock))
        else:
            x, stretch = child(run_stretch(stretch, x)), []
    return run_stretch(stretch, x)


def _leaves(module: Any) -> Iterator[Any]:
    """The children in turn, with those of a plain nested `nn.Sequential` in its place."""
    for child in module:
        if (
            isinstance(child, nn.Sequential)
            and type(child).forward is SEQUENTIAL
            and type(child).__iter__ is _ITERATE
            and _is_only_forward(child, converted=True)
        ):
            yield from _leaves(child)
        else:
            yield child


def _untouched(module: Any) -> Stock | None:
    """A module's entry, if calling it would run nothing but PyTorch's code for that."""
    stock = STOCK.get(type(module).forward) if type(module) in CLASSES else None
    if stock is None or not _is_only_forward(module, stock.translate is not None) or stock.patch(module):
        return None
    return None if stranger_among(module._parameters.values()) or stranger_among(module._buffers.values()) else stock


def _is_only_forward(module: nn.Module, converted: bool) -> bool:
    """Whether calling a module just calls its `forward`, which is numdnn's or else its class's."""
    own, kind = module.__dict__, type(module)
    forward = own.get("forward")
    is_expected = type(forward) is Forward and forward.reference() is module if converted else forward is None
    is_stock = kind.__call__ is _CALL and kind._call_impl is _CALL_INNER and "_call_impl" not in own
    return is_expected and is_stock and not has_hooks(module)


def has_hooks(module: nn.Module) -> bool:
    own = module.__dict__  # A class with `__getattr__` is slow to give any attribute.
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or _hooks._global_forward_hooks
        or _hooks._global_forward_pre_hooks
        or _hooks._global_backward_hooks
        or _hooks._global_backward_pre_hooks
        or own.get("_compiled_call_impl") is not None
    )
