"""Traced: AOTAutograd's forward graph, with its backward graph if they are planned as one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

_SAME = (aten.alias.default, aten.detach.default)


def outputs_of(module: GraphModule) -> list[Any]:
    outputs: Any = module.graph.output_node().args[0]
    return list(outputs)


def value_of(node: Node) -> Any:
    """The fake tensor or symbol that it was traced with."""
    return node.meta.get("val")


class Traced:
    def __init__(
        self,
        forward: GraphModule,
        backward: GraphModule | None = None,
        results: int | None = None,
        parameters: Collection[int] = (),
        guarded: bool = True,
    ) -> None:
        self.forward, self.backward = forward, backward
        self.guarded = guarded  # Dynamo vouches for the inputs' strides.
        self.inputs: list[Node] = forward.graph.find_nodes(op="placeholder")
        self.parameters = {node for place, node in enumerate(self.inputs) if place in parameters}
        targets = {node.args[0] for node in forward.graph.find_nodes(op="call_function", target=aten.copy_.default)}
        self.updated = [place for place, node in enumerate(self.inputs) if node in targets]
        self.results = outputs_of(forward)[:results]
        self.saved: dict[Node, Node] = {}  # For an input of the backward graph, the forward graph's node.
        self.tangents: list[Node] = []  # Its other inputs.
        if backward is not None:
            saved = sorted(outputs_of(forward)[results:], key=lambda node: not is_sym_node(node))
            inputs = backward.graph.find_nodes(op="placeholder")
            self.saved, self.tangents = dict(zip(inputs, saved, strict=False)), inputs[len(saved) :]
        self._later = {node: later for later, node in self.saved.items()}
        tensors = [x for x in tree_leaves(list(map(value_of, forward.graph.nodes))) if isinstance(x, Tensor)]
        self.device = next((x.device for x in tensors if x.device.type != "cpu"), torch.device("cpu"))
        self.symbols = self._symbols(tensors)

    def _symbols(self, tensors: list[Tensor]) -> dict[sympy.Symbol, Callable[[Sequence[Any]], int]]:
        """How to read from the inputs each symbol that a layout depends on. Other integers need no new plan."""
        sizes = [n for x in tensors if x.layout is torch.strided for n in (*x.shape, *x.stride())]
        wanted = {symbol for n in sizes if isinstance(n, SymInt) for symbol in n.node.expr.free_symbols}
        found: dict[sympy.Symbol, Any] = {}
        for place, value in enumerate(map(value_of, self.inputs)):
            for n, read in _integers(place, value):
                if isinstance(n, SymInt) and n.node.expr in wanted:
                    found.setdefault(n.node.expr, read)
        return found

    def users(self, node: Node) -> Iterator[Node]:
        """The ops that read a value, in either graph. If it is returned, the output node is among them."""
        for user in node.users:
            if user.target in _SAME:
                yield from self.users(user)
            elif user.op != "output" or node not in self._later or node in self.results:
                yield user
        if node in self._later:
            yield from self.users(self._later[node])


def _integers(place: int, value: Any) -> Iterator[tuple[Any, Callable[[Sequence[Any]], int]]]:
    yield value, operator.itemgetter(place)
    if isinstance(value, Tensor) and value.layout is torch.strided:
        for axis in range(value.ndim):
            yield value.size(axis), lambda inputs, axis=axis: inputs[place].size(axis)  # type: ignore[misc]
            yield value.stride(axis), lambda inputs, axis=axis: inputs[place].stride(axis)  # type: ignore[misc]
