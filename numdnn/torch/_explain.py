"""`explain`: what ran on numdnn, what was fused, and what stayed with PyTorch."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from .._errors import ArgumentTypeError
from ..backend.activations import KINDS
from . import functional
from ._conversion import is_convertible
from ._forward import Forward, has_hooks
from ._serving import witness
from ._stock import activation_of

Seen = dict[Any, list[tuple[str, str]]]

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity)


def explain(model: Any, /, *args: Any, **kwargs: Any) -> str:
    """What numdnn runs of a compiled or a converted model, what is fused, and what is left to PyTorch and why.

    That is decided on each call, so pass example inputs to see it. The model is then called once, on copies of its
    buffers, after which the random state is put back.
    """
    if _is_compiled(model) and (args or kwargs):
        from ._compile.report import observed, report

        with _undisturbed(model if isinstance(model, nn.Module) else nn.Module(), *args, *kwargs.values()):
            if programs := observed(lambda: model(*args, **kwargs)):
                return report(programs, _table)
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(
            f"model is a {type(model).__name__}, and must be a torch.nn.Module, or compiled by numdnn and given inputs"
        )
    seen = _observe(model, args, kwargs) if args or kwargs else None
    rows = [("module", "class", "runs on", "notes")]
    for name, module in model.named_modules():
        rows += [(name or "(model)", type(module).__name__, *verdict) for verdict in _verdicts(module, seen)]
    for subject, calls in (seen or {}).items():
        if not isinstance(subject, int):
            place, function = subject if isinstance(subject, tuple) else ("(functional)", subject)
            rows += [(place, function, *verdict) for verdict in _merged(calls)]
    lines = _table(rows)
    if seen is None:
        lines.append("Pass example inputs, as in explain(model, x), to see who runs each call and what is fused.")
    return "\n".join(lines)


def _is_compiled(model: Any) -> bool:
    """Whether it or a module of its has been through `torch.compile`."""
    if not isinstance(model, nn.Module):
        return hasattr(model, "_torchdynamo_orig_callable")
    return any("dynamo_ctx" in vars(module) or module._compiled_call_impl for module in model.modules())


def _table(rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _merged(calls: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    for library in dict(calls):
        yield library, "; ".join(dict.fromkeys(text for who, text in calls if who == library and text))


def _verdicts(module: nn.Module, seen: Seen | None) -> Iterator[tuple[str, str]]:
    """A row for each library that ran a module. One that only holds others has none."""
    hooked = "its hooks keep it from fusing with its neighbours" if has_hooks(module) else ""
    forward = vars(module).get("forward")
    if seen and id(module) in seen:
        yield from _merged([*seen[id(module)], (seen[id(module)][0][0], hooked)])
    elif isinstance(module, _CONTAINERS):
        return
    elif isinstance(forward, Forward):
        unseen = "PyTorch", "it was not called; if its parameters were used, another module's code did that"
        yield ("numdnn", hooked) if seen is None else unseen
    elif is_convertible(module):
        yield "PyTorch", "it has not been converted" if forward is None else "its forward has been replaced"
    elif activation_of(module) is not None:
        alone = "it was not fused into a layer, and gains nothing alone"
        yield "PyTorch", hooked or ("unless it is fused into the layer before it" if seen is None else alone)
    elif next(module.children(), None) is None or next(module.parameters(recurse=False), None) is not None:
        yield "PyTorch", "numdnn has no layer for this forward"


@contextmanager
def _undisturbed(model: nn.Module, *inputs: Any) -> Iterator[ExitStack]:
    """A call inside this changes neither the model's buffers nor the random state."""
    tensors = [*model.parameters(), *model.buffers()]
    devices = {x.device for x in (*tensors, *inputs) if isinstance(x, torch.Tensor) and x.is_cuda}
    with ExitStack() as stack:
        if any(not nn.parameter.is_lazy(x) and x.is_inference() for x in tensors):
            stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.random.fork_rng(devices))
        copies = {id(x): x.clone() for x in model.buffers() if not nn.parameter.is_lazy(x)}
        for module in model.modules():
            stack.callback(module._buffers.update, dict(module._buffers))
            module._buffers.update({name: copies.get(id(x), x) for name, x in module._buffers.items()})
        yield stack


def _observe(model: nn.Module, args: Any, kwargs: Any) -> Seen:
    """Hooks and modes would change which of PyTorch's paths run, so this uses neither."""
    seen: Seen = {}
    with _undisturbed(model) as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(setattr, witness, "seen", witness.seen)
        witness.seen = seen
        if sys.getprofile() is None:
            stack.callback(sys.setprofile, None)
            sys.setprofile(_functional_calls(seen))
        model(*args, **kwargs)
    return seen


def _functional_calls(seen: Seen) -> Any:
    """A profiler that finds the model's own calls of those of PyTorch's functions that numdnn has."""
    functions = {
        name: getattr(F if hasattr(F, name) else torch, name) for name in functional.__all__ if name not in KINDS
    }
    names = {id(function): name for name, function in functions.items()}
    names |= {id(getattr(getattr(F, f"_{name}", f), "__code__", f)): name for name, f in functions.items()}

    def profile(frame: Any, event: str, argument: Any) -> None:
        name = names.get(id(frame.f_code if event == "call" else argument)) if event.endswith("call") else None
        caller = frame.f_back if event == "call" else frame
        if name and caller.f_code.co_name == "fn":  # PyTorch's choice between a pool's two forms.
            caller = caller.f_back
        if name and not caller.f_code.co_filename.startswith(_LIBRARIES):
            place = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
            seen[place, name] = [("PyTorch", f"the model calls it itself; numdnn.torch.functional.{name} is the same")]

    return profile
