"""Reading the nodes of Dynamo's graph, in which one op has many spellings."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.nn import functional as F


def example(node: Any) -> Any:
    """The example of a plain tensor, or None."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if type(value) is FakeTensor and value.layout is torch.strided else None


def memory(node: Node) -> int:
    """A number that tensors share if they are views of one another."""
    return example(node).untyped_storage()._cdata


def is_written(node: Node) -> bool:
    """Whether its memory may ever be changed in place."""
    return example(node).is_inference() or example(node)._version > 0


def named(node: Node, parameters: Iterable[str]) -> dict[str, Any]:
    """The arguments that it was given."""
    return dict(zip(parameters, node.args, strict=False)) | node.kwargs


def bound(node: Node, function: Callable[..., Any]) -> dict[str, Any]:
    """All the function's arguments, in order."""
    call = inspect.signature(function).bind(*node.args, **node.kwargs)
    call.apply_defaults()
    return call.arguments


class Words:
    """Gives a node's word, if it is a method or function of one of these names and makes a plain tensor, or else ""."""

    def __init__(self, names: Mapping[str, str]) -> None:
        owners = operator, torch, F
        functions = {getattr(o, name): word for name, word in names.items() for o in owners if hasattr(o, name)}
        self._tables: dict[str, Mapping[Any, str]] = {"call_method": names, "call_function": functions}

    def __call__(self, node: Any) -> str:
        is_plain = example(node) is not None and "out" not in node.kwargs
        return self._tables.get(node.op, {}).get(node.target, "") if is_plain else ""
