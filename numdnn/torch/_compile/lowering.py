"""Lowering: a walk over traced graphs that gives stages of the core's problems, with PyTorch's calls between them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from ..._errors import Error, UnsupportedError
from ..._integration import Layout
from ..._runtime.choosing import Offers, Task
from ..._runtime.registry import device_named
from ...backend import Problem, Tensor
from ...backend.planner import Scratch
from . import rules  # noqa: F401
from .settings import Settings
from .site import RULES, Context, Site, require
from .sizes import SYMBOLIC, Sizes
from .steps import Call, Slot, view
from .traced import Traced, outputs_of, value_of

_REFUSALS = (Error, TypeError, ValueError, ArithmeticError)  # The last three are those of Exprs and problems.
_PURE = ("aten", "prims")


class Direction:
    """What forward or backward does. A list of tasks is a stage."""

    def __init__(self, inputs: list[Slot]) -> None:
        self.inputs = inputs
        self.parts: list[Call | list[Task]] = []
        self.results: list[Slot] = []
        self.left: list[tuple[str, str]] = []  # Each op that PyTorch runs, and why.
        self.lowered = 0  # How many others have work to do.


class Lowering:
    """A value is a Tensor. Its buffer is a Slot if PyTorch made it, and else scratch, which `homes` may give a Slot."""

    def __init__(self, traced: Traced, sizes: Sizes, settings: Settings) -> None:
        self._traced, self._sizes, self._context = traced, sizes, Context(traced, sizes, settings, {})
        self.device, self._numbers = traced.device, itertools.count()
        self._values: dict[Node, Any] = {}
        self._slots: dict[Node, Any] = {}  # What PyTorch is given for a node.
        self._owners: dict[Hashable, Layout] = {}  # The tensor that each scratch buffer was made for.
        self._stage: list[Task] = []
        self._written: set[Hashable] = set()  # By that stage.
        self._offered: set[Problem] = set()
        self.constants: dict[Slot, Any] = {}  # Among the results.
        self.homes: dict[Hashable, tuple[Slot, Layout]] = {}
        self.strides: dict[Slot, tuple[int, ...]] = {}  # Those that a view or a kernel relies on.
        self.gradients: set[Slot] = set()  # Those of parameters.
        self.objects: set[Slot] = set()  # Which autograd cannot save, or must not watch.
        self.lent: set[Hashable] = set()  # PyTorch may have changed these, or made views of them.
        self.directions = [self._direction(traced.forward, traced.inputs, traced.results)]
        if traced.backward is not None:
            self.directions.append(self._direction(traced.backward, traced.tangents, outputs_of(traced.backward)))

    def slot(self) -> Slot:
        return Slot(next(self._numbers))

    def _direction(self, module: GraphModule, inputs: list[Node], results: list[Any]) -> Direction:
        self._now = Direction([self._admit(node) for node in inputs])
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self._now.parts.append(Call(operator.attrgetter(str(node.target)), (module,), {}, self._admit(node)))
            elif node.op == "call_function":
                self._lower(node)
        if module is self._traced.backward:
            for gradient, primal in zip(results, self._traced.inputs, strict=False):
                self._as_gradient(gradient, primal)
        self._close()
        for result in map_arg(results, self._given):
            self._now.results.append(result if type(result) is Slot else self._constant(result))
        return self._now

    def _constant(self, value: Any) -> Slot:
        self.constants[slot := self.slot()] = value
        return slot

    def _admit(self, node: Node) -> Slot:
        self._slots[node] = slot = self.slot()
        if not isinstance(value_of(node), torch.Tensor) or node.meta.get("saved_tensor_with_no_vc_check"):
            self.objects.add(slot)
        return slot

    def _lower(self, node: Node) -> None:
        source = node.args[0] if node.target is operator.getitem else None
        if isinstance(source, Node) and source not in self._slots and source in self._values:
            self._values[node] = self._values[source][node.args[1]]
            return
        try:
            if type(value_of(node)) in SYMBOLIC:
                self._slots[node] = self._sizes.number(value_of(node))
            else:
                self._apply_rule(node)
        except _REFUSALS as error:
            self._leave(node, str(error))

    def _apply_rule(self, node: Any) -> None:
        rule = RULES.get(node.target) or RULES.get(getattr(node.target, "overloadpacket", None))
        if rule is None:
            raise UnsupportedError(node.meta.get("numdnn_reason", "numdnn has no rule for it"))
        require(not node.kwargs.get("pin_memory"), "its result is pinned")
        fakes = value_of(node) if isinstance(value_of(node), (tuple, list)) else [value_of(node)]
        results = [None if x is None else self._sizes.tensor(x) for x in fakes]
        site = Site(node, results, self._context)
        given = dict(enumerate(node.args)) | node.kwargs
        schema = enumerate(node.target._schema.arguments)
        arguments = [self._argument(given.get(at, given.get(entry.name, entry.default_value))) for at, entry in schema]
        require(all(x.size for x in (*results[:1], *arguments[:1]) if isinstance(x, Tensor)), "a tensor is empty")
        rule(site, *arguments)
        written = {buffer for task in site.tasks for buffer in self._writes(task.problem)}
        if is_alone := written & self.lent:  # No pass knows what else it changes.
            self._close()
        self._stage += site.tasks
        self._written |= written
        if is_alone:
            self._close()
        self._now.lowered += bool(site.tasks)
        for x, fake in zip(site.results, fakes, strict=True):
            if x is not None and isinstance(x.buffer, Scratch) and x.buffer not in self._owners:
                self._owners[x.buffer] = Layout(x.shape, self._sizes.strides(fake), x.dtype)
        self._values[node] = site.results if fakes is value_of(node) else site.result

    def _writes(self, problem: Problem) -> list[Hashable]:
        """The buffers that a problem writes. Raises if it cannot be solved."""
        tensors = problem.tensors
        if problem not in self._offered:
            require(all(x.size for x in tensors.values()), "a tensor is empty")
            Offers(problem, device_named(str(self._traced.device)), self._context.settings.options.backend).first()
            self._offered.add(problem)
        return [x.buffer for name, x in tensors.items() if problem.writes(name)]

    def _argument(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return tuple(map(self._argument, value))
        if not isinstance(value, Node):
            return value
        node = self._traced.saved.get(value, value)
        if node not in self._values:
            if type(fake := value_of(node)) in (*SYMBOLIC, *SYMBOLIC.values()):
                return self._sizes.number(fake)
            self._values[node] = replace(self._sizes.tensor(fake), buffer=self._slots[node])
            self.strides[self._slots[node]] = self._sizes.strides(fake)
        return self._values[node]

    def _leave(self, node: Any, reason: str) -> None:
        """A call that has no effects, and needs nothing of the open stage, goes before it."""
        args, kwargs = map_arg((node.args, node.kwargs), self._given)
        schema = getattr(node.target, "_schema", None)
        is_plumbing = node.target is operator.getitem or type(value_of(node)) in SYMBOLIC
        if not is_plumbing:
            self._now.left.append((str(getattr(node.target, "overloadpacket", node.target.__name__)), reason))
            if schema is None or schema.is_mutable or node.target.namespace not in _PURE:
                self._close()
            if schema is None or any(entry.alias_info for entry in schema.arguments):
                self.lent.update(slot for slot in tree_leaves((args, kwargs)) if type(slot) is Slot)
                self.lent.update(x.buffer for x in map(self._values.get, node.all_input_nodes) if isinstance(x, Tensor))
        self._now.parts.append(Call(node.target, args, kwargs, self._admit(node)))

    def _close(self) -> None:
        if self._stage:
            self._now.parts.append(self._stage)
            self._stage, self._written = [], set()

    def _given(self, node: Node) -> Any:
        """The Slot in which PyTorch finds a value, or the value itself if it is a constant."""
        node = self._traced.saved.get(node, node)
        x = self._values.get(node)
        if isinstance(x, Tensor) and x.buffer in self._written:
            self._close()
        if node not in self._slots:
            self._slots[node] = x and self._expose(node, x)
        return self._slots[node]

    def _expose(self, node: Node, x: Tensor) -> Slot:
        layout, home = Layout(x.shape, self._sizes.strides(value_of(node)), x.dtype), x.buffer
        if not x.size:
            keywords = {"dtype": value_of(node).dtype, "device": self._traced.device}
            self._now.parts.append(Call(torch.empty_strided, layout[:2], keywords, slot := self.slot()))
            return slot
        if isinstance(home, Scratch):
            is_first = home not in self.homes
            home = self._house(home, self._owners[home])
            if is_first and layout == self._owners[x.buffer] and not x.offset:
                return home
        self._now.parts.append(Call(view, (home, *layout[:2], x.offset // x.itemsize), {}, slot := self.slot()))
        return slot

    def _house(self, buffer: Hashable, layout: Layout) -> Slot:
        if buffer not in self.homes:
            self.homes[buffer] = self.slot(), layout
            self.strides[self.homes[buffer][0]] = layout.strides
        return self.homes[buffer][0]

    def _as_gradient(self, node: Node | None, primal: Node) -> None:
        """Autograd takes a gradient without a copy if it has its parameter's strides."""
        x = self._values.get(node) if node not in self._slots else None  # type: ignore[arg-type]
        if node is None or x is None or not isinstance(x.buffer, Scratch) or not x.size:
            return
        try:
            like = self._sizes.tensor(value_of(primal))
        except UnsupportedError:
            return
        if (like.shape, like.dtype) != (x.shape, x.dtype) or not like.is_dense(like.order):
            return
        if x.strides != like.strides or x.nbytes != x.buffer.nbytes or x.buffer in self.homes:
            site = Site(node, [like], self._context)
            x = site.copy(x, like)
            self._stage += site.tasks
        self._slots[node] = self._house(x.buffer, Layout(x.shape, self._sizes.strides(value_of(primal)), x.dtype))
        if primal in self._traced.parameters:
            self.gradients.add(self._slots[node])
