"""What the framework integrations share. They name no op: each comes from the registry, and its traits from its Op."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._arrays.library import Facts
from ._errors import ArgumentTypeError, UnsupportedError
from ._ops import registry
from ._runtime import calling, description
from ._runtime.description import Description, Op, argument_of
from ._runtime.options import Options, current
from .backend import Tensor

Attributes = tuple[Any, ...]  # As `Op.describe` takes them.

_CORE_ONLY = ("out", "accumulate", "save")  # A framework owns the results, and decides what to save.


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


class Call(NamedTuple):
    """A call apart from its arrays, which are one flat tuple in the order of `op.inputs`."""

    op: Op
    attributes: Attributes
    options: Options


Run = Callable[[Call, tuple[Any, ...]], Any]


@functools.lru_cache(maxsize=1024)
def describe(
    op: Op, inputs: tuple[Layout | None, ...], attributes: Attributes, save: bool, row_major: bool = False
) -> Description:
    """What the core would do with a call, found without running it."""
    facts = [
        layout and Facts(Tensor(*layout, buffer=name), "", True) for name, layout in zip(op.inputs, inputs, strict=True)
    ]
    return description.describe(op, facts, attributes, False, save, Options(), row_major)


def execute_with(options: Options, op: Op, inputs: tuple[Any, ...], attributes: Attributes, save: bool = False) -> Any:
    """Run an op under `options`, whatever this thread's are: frameworks have threads of their own."""
    outer, current.options = current.options, options
    try:
        return calling.execute(op, inputs, attributes, None, False, save)
    finally:
        current.options = outer


@functools.lru_cache(maxsize=1024)
def differentiated(op: Op, tracked: tuple[bool | None, ...]) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The `needs` of the backward call, and the place among the inputs of each gradient that it then gives.

    `tracked` says of each input whether the framework wants its gradient, and is None for an absent one.
    """
    names = [name for name, wanted in zip(op.inputs, tracked, strict=True) if wanted and name not in op.state]
    if others := [name for name in names if name not in op.gradients]:
        raise UnsupportedError(f"{op.name}: there is no gradient for {others[0]}; stop its gradient")
    needs = tuple(dict.fromkeys(names if op.itemised else map(argument_of, names)))
    places = (op.inputs.index(name) for name in op.gradients if name in needs or argument_of(name) in needs)
    return needs, tuple(place for place in places if tracked[place] is not None)


def backward_inputs(op: Op, gradients: Sequence[Any], saved: Sequence[Any]) -> tuple[Any, ...]:
    """The inputs of a Pullback's `op`, from the gradients of the forward call's results, and its saved arrays."""
    given = (*gradients, None)[: len(op.inputs) - len(saved)]
    return (*given, *saved) if op.inputs[0] == "dy" else (*saved, *given)


class _Listener:
    """Stands in for a capture's recorder, to learn how a public function spells its call."""

    def record(self, op: Op, inputs: tuple[Any, ...], attributes: Attributes, *_: Any) -> Any:
        return Call(op, attributes, current.options), inputs

    def beside(self, x: Any, integers: tuple[int, ...]) -> Any:
        return np.array(integers, np.int64)  # The framework puts it on the device.


_LISTENER = _Listener()


def lift(function: Callable[..., Any], run: Run, module: str) -> Callable[..., Any]:
    """One of the core's functions, with its signature, as `module` offers it through `run(call, inputs)`."""

    def lifted(*arguments: Any, **keywords: Any) -> Any:
        for name in _CORE_ONLY:
            if name in keywords:
                raise ArgumentTypeError(f"{module}.{function.__name__} takes no {name}=; numdnn's own function does")
        if current.recorder is not None:
            raise UnsupportedError(f"{module}.{function.__name__} cannot be captured; numdnn's own function can")
        current.recorder = _LISTENER
        try:
            call, inputs = function(*arguments, **keywords)
        finally:
            current.recorder = None
        return run(call, inputs)

    signature = inspect.signature(function)
    kept = [parameter for name, parameter in signature.parameters.items() if name not in _CORE_ONLY]
    vars(lifted)["__signature__"] = signature.replace(parameters=kept)
    lifted.__module__, lifted.__name__, lifted.__qualname__ = module, function.__name__, function.__name__
    lifted.__doc__ = f"`numdnn.{function.__name__}`, for `{module}`.\n\n{inspect.getdoc(function)}"
    return lifted


def lift_all(run: Run, module: str) -> dict[str, Callable[..., Any]]:
    """Every op of the registry, by name."""
    return {name: lift(entry.function, run, module) for name, entry in registry.entries().items()}
