"""Lowering: a walk over a model's nodes, for inputs of known shapes, that gives the core's problems."""

from __future__ import annotations

import inspect
import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from .._arrays.library import Facts
from .._errors import ArgumentError, ArgumentTypeError, Error, UnsupportedError
from .._graph.builder import Builder
from .._runtime.description import Op, argument_names, describe, relocate
from .._runtime.options import current
from ..backend import FLOAT8, Problem, Tensor
from ..backend.planner import Scratch
from ..backend.tensor import is_addressable
from ._folding import Folder
from ._table import Body, Node

# What an operator's arithmetic raises on attributes and shapes that disagree.
_MISTAKES = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


class Origin(NamedTuple):
    """The node that made a value."""

    op: str
    inputs: Sequence[Any]
    attributes: Mapping[str, Any]
    value: Tensor
    function: Callable[..., Any]

    def attribute(self, name: str) -> Any:
        """Or else its default in the node's opset."""
        return self.attributes.get(name, inspect.signature(self.function).parameters[name].default)


class Lowering(Builder):
    """A value is a Tensor. While this records, numdnn's public functions take and give those.

    `recognise(origin)` may give a quicker way to a value. What is then left unread is never run.
    """

    def __init__(self, peek: Callable[[Any], Tensor], recognise: Callable[[Origin], Tensor | None]) -> None:
        super().__init__(current.options)
        self.folder, self._recognise = Folder(peek), recognise
        self.origins: dict[int, Origin] = {}  # By the value's id, since Tensors in different buffers may be equal.
        self._done: dict[Hashable, list[Tensor]] = {}
        self.scope: ChainMap[str, Any] = ChainMap()
        self.outputs: Sequence[str] = ()  # Those of the node in hand.

    @contextmanager
    def recording(self) -> Iterator[None]:
        outer, current.recorder = current.recorder, self
        try:
            yield
        finally:
            current.recorder = outer

    def run(self, problem: Problem) -> None:
        if any(tensor.size for name, tensor in problem.tensors.items() if problem.writes(name)):
            super().run(problem)
            self.folder.note(problem)

    def record(self, op: Op, arguments: tuple[Any, ...], attributes: Any, accumulate: bool, save: bool) -> Any:
        names = argument_names(op, len(arguments))
        homes: dict[Hashable, Tensor] = {name: x for name, x in zip(names, arguments, strict=True) if x}
        facts = [
            x and Facts(replace(x, buffer=name, offset=0), "", True) for name, x in zip(names, arguments, strict=True)
        ]
        try:
            call = describe(op, facts, attributes, accumulate, save, self._options)
        except ArgumentTypeError as error:  # ONNX allows the dtypes, or the node would not have come so far.
            raise UnsupportedError(str(error)) from None
        for fresh in call.fresh:
            tensor = Tensor(fresh.shape, fresh.strides, fresh.dtype)
            homes[fresh.buffer] = replace(tensor, buffer=Scratch(tensor.nbytes))
        for problem, _ in call.tasks:
            self.run(relocate(problem, homes))
        results = [homes.get(buffer) for buffer in call.results]
        return results[0] if op.gather is None else op.gather(*results)

    def walk(self, body: Body, inputs: Mapping[str, Tensor | None]) -> list[Tensor]:
        """Its outputs. It sees the names of the graphs round it."""
        outer = self.scope
        self.scope = scope = outer.new_child({"": None, **body.constants, **inputs})
        for node in body.nodes:
            try:
                results = self._once(node, [scope[name] for name in node.inputs])
            except Error as error:
                raise type(error)(f"{_title(node)}: {error}") from None
            except _MISTAKES as error:
                raise ArgumentError(f"{_title(node)}: its attributes and inputs disagree ({error})") from error
            scope.update((name, x) for name, x in zip(node.outputs, results, strict=False) if name)
        self.scope = outer
        return [scope[name] for name in body.outputs]

    def _once(self, node: Node, inputs: list[Any]) -> list[Tensor]:
        """Exporters repeat work, such as the making of a mask in every layer."""
        if node.op == "If":  # It reads more than its inputs.
            return self._apply(node, inputs)
        arguments = map(_identity, (*inputs, *node.attributes.values()))
        key = (node.function, *map(bool, node.outputs), *node.attributes, *arguments)
        if key not in self._done:
            self._done[key] = self._apply(node, inputs)
        return self._done[key]

    def _apply(self, node: Node, inputs: list[Any]) -> list[Tensor]:
        _check_types(node, inputs)
        self.outputs = node.outputs
        result = node.function(*inputs, **node.attributes)
        results = [result] if isinstance(result, Tensor) else list(result)
        if any(node.outputs[len(results) :]):
            raise UnsupportedError(f"numdnn gives {len(results)} of its {len(node.outputs)} outputs")
        if not all(is_addressable(x) and min(x.shape, default=0) >= 0 for x in results if x):
            raise ArgumentError(f"a result's shape is negative or too large: {[x.shape for x in results if x]}")
        if (first := results[0]) and id(first) not in self.origins and not any(first is x for x in inputs):
            origin = Origin(node.op, inputs, node.attributes, first, node.function)
            if (better := self._recognise(origin)) and (better.shape, better.dtype) == (first.shape, first.dtype):
                results[0] = better
            self.origins[id(results[0])] = origin._replace(value=results[0])
        return results


def lowering() -> Lowering:
    """The one that is recording."""
    return current.recorder


def _identity(value: Any) -> Hashable:
    """Equality ignores where a Tensor lies, and the sign of a zero."""
    return (value, value.buffer, value.offset) if isinstance(value, Tensor) else repr(value)


def _title(node: Node) -> str:
    return f"{node.op} {node.name or next(filter(None, node.outputs), '')!r}"


def _check_types(node: Node, inputs: list[Any]) -> None:
    bound: dict[str, str] = {}
    formals = itertools.chain(node.types, itertools.cycle(node.types[-1:]))
    for name, x, (variable, allowed) in zip(node.inputs, inputs, formals, strict=False):
        if x and x.dtype == FLOAT8 and FLOAT8 not in allowed:
            raise UnsupportedError(f"its input {name!r} is {FLOAT8}, which only goes to DequantizeLinear")
        if x and (x.dtype not in allowed or bound.setdefault(variable, x.dtype) != x.dtype):
            wanted = bound.get(variable) or " or ".join(sorted(allowed))
            raise ArgumentTypeError(f"its input {name!r} is {x.dtype}, and must be {wanted or 'no tensor'}")
