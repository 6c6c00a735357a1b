"""Draft: a graph while the passes work on it. It knows who uses each buffer, and refuses what would change a result."""

from __future__ import annotations

import itertools
import sys
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from .._ops.elementwise.problems import Map, Reduce
from .._runtime.choosing import Offers, Task
from .._runtime.options import Options
from ..backend import Problem, Tensor
from .graph import Graph
from .uses import Uses
from .views import coincide, is_own, meet, translated

Place = tuple[int, int | Fraction]  # The stage, and the turn in it.

_ALWAYS = (-1, 0), (sys.maxsize, 0)


class Node:
    """A task at its place. A write counts as a read too, since it may add to what is there, or keep a part."""

    def __init__(self, problem: Any, options: Options, place: Place) -> None:
        self.problem, self.options, self.place = problem, options, place
        self.tensors: dict[str, Tensor] = problem.tensors
        self.writes = [tensor for name, tensor in self.tensors.items() if problem.writes(name)]
        self.reads = {name: tensor for name, tensor in self.tensors.items() if not problem.writes(name)}

    @property
    def stage(self) -> int:
        return self.place[0]

    def has(self, problem: Problem) -> bool:
        return problem == self.problem and all(map(coincide, problem.tensors.values(), self.tensors.values()))


class Draft:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes: dict[Place, Node] = {}
        self._previous: dict[Place, Place] = {}  # Where that is not a whole turn earlier.
        self._users: dict[Hashable, Uses[Node]] = defaultdict(Uses)
        self._writers: dict[Hashable, Uses[Node]] = defaultdict(Uses)
        self._aliases: dict[Hashable, set[Hashable]] = defaultdict(set)
        self._named: list[set[Hashable]] = [set() for _ in graph.stages]  # The buffers of each, before any pass.
        for buffers in graph.aliases:
            for buffer in buffers:
                self._aliases[buffer].update(buffers)
        for number, stage in enumerate(graph.stages):
            for turn, (problem, options) in enumerate(stage.tasks):
                self.add(problem, options, (number, turn))
                self._named[number].update(tensor.buffer for tensor in problem.tensors.values())

    def finish(self) -> Graph:
        tasks: list[list[Task]] = [[] for _ in self._graph.stages]
        for node in self.nodes():
            tasks[node.stage].append(Task(node.problem, node.options))
        stages = [stage._replace(tasks=own) for stage, own in zip(self._graph.stages, tasks, strict=True)]
        return self._graph._replace(stages=stages)

    def nodes(self, kind: Any = Problem, backwards: bool = False) -> Iterator[Node]:
        """Those of a kind, in order. A place that changes before its turn gives its new node."""
        for place in sorted(self._nodes, reverse=backwards):
            if (node := self._nodes.get(place)) and isinstance(node.problem, kind):
                yield node

    def at(self, place: Place) -> Node | None:
        return self._nodes.get(place)

    def add(self, problem: Problem, options: Options, place: Place) -> Node:
        """At a place that is free. Nothing is checked."""
        self._nodes[place] = node = Node(problem, options, place)
        for tensor in node.tensors.values():
            self._users[tensor.buffer].add(node, tensor)
        for tensor in node.writes:
            self._writers[tensor.buffer].add(node, tensor)
        return node

    def add_before(self, problem: Problem, node: Node) -> Node:
        """Just before it, and so after any that were put there earlier. Nothing is checked."""
        stage, turn = node.place
        previous = self._previous.get(node.place, (stage, turn - 1))
        place = stage, Fraction(previous[1] + turn, 2)
        self._previous |= {node.place: place, place: previous}
        return self.add(problem, node.options, place)

    def remove(self, node: Node) -> None:
        del self._nodes[node.place]
        for tensor in node.tensors.values():
            self._users[tensor.buffer].remove(node)
            self._writers[tensor.buffer].remove(node)

    def users(self, buffer: Hashable) -> Collection[Node]:
        return self._users[buffer].views

    def writers(self, buffer: Hashable) -> Collection[Node]:
        return self._writers[buffer].views

    def producer(self, tensor: Tensor, reader: Node) -> Node | None:
        """The node before `reader` that writes `tensor`, if no other ever writes a part of it."""
        found = list(itertools.islice(self._meeting(tensor, writing=True), 2))
        is_sole = len(found) == 1 and any(view.buffer == tensor.buffer for view in found[0].writes)
        return found[0] if is_sole and found[0].place < reader.place else None

    def is_private(self, tensor: Tensor, *nodes: Node) -> bool:
        """Whether it is scratch that only these nodes use."""
        return is_own(tensor) and all(node in nodes for node in self._meeting(tensor, writing=False))

    def _meeting(self, tensor: Tensor, writing: bool, between: Sequence[Place] = _ALWAYS) -> Iterator[Node]:
        """The nodes that write a part of it, or that use one. `between` includes its ends."""
        first, last = min(between), max(between)
        for buffer in self._aliases.get(tensor.buffer) or (tensor.buffer,):
            uses = (self._writers if writing else self._users)[buffer]
            for node in uses.near(tensor) if buffer == tensor.buffer else uses.views:
                if first <= node.place <= last and any(self._clash(view, tensor) for view in uses.views[node]):
                    yield node

    def _clash(self, first: Tensor, second: Tensor) -> bool:
        if first.buffer == second.buffer:
            return meet(first, second)
        return first.buffer in self._aliases.get(second.buffer, ())

    def is_undisturbed(
        self, tensor: Tensor, between: Sequence[Place], but: Collection[Node], by_reads: bool = False
    ) -> bool:
        """Whether no other node between those places writes a part of it, nor `by_reads` reads one."""
        return all(node in but for node in self._meeting(tensor, not by_reads, between))

    def can_move(self, node: Node, place: Place, but: Collection[Node]) -> bool:
        """Whether it could run at `place`, as far as the nodes other than `but` are concerned."""
        between = node.place, place
        return (
            node.stage == place[0]
            and all(self.is_undisturbed(tensor, between, but) for tensor in node.reads.values())
            and all(self.is_undisturbed(tensor, between, but, by_reads=True) for tensor in node.writes)
        )

    def can_reread(self, tensor: Tensor, first: Node, then: Node, left: bool = False) -> bool:
        """Whether `then` would find in it what `first` did, or what that `left` there."""
        given = self._named[then.stage], self._graph.stages[then.stage].readable
        is_there = is_own(tensor) or any(tensor.buffer in buffers for buffers in given)
        return is_there and self.is_undisturbed(tensor, (first.place, then.place), (then, first) if left else (then,))

    def allows(self, problem: Problem, options: Options) -> bool:
        """Whether it is a valid problem, which spoils none of its own inputs, and which some backend takes."""
        if options.algorithm or options.pinned:  # The caller has asked for a kernel of the problem as it was.
            return False
        try:
            problem._check()
        except ValueError:
            return False
        return self._is_sound(problem) and bool(Offers(problem, self._graph.device, options.backend).candidates)

    def _is_sound(self, problem: Problem) -> bool:
        by_buffer = defaultdict(list)
        for name, tensor in problem.tensors.items():
            by_buffer[tensor.buffer].append((name, tensor))
        for name, written in (item for item in problem.tensors.items() if problem.writes(item[0])):
            for buffer in self._aliases.get(written.buffer) or (written.buffer,):
                for other, tensor in by_buffer[buffer]:
                    in_turn = isinstance(problem, Map | Reduce) or other.partition(".")[0] in ("residual", "inputs")
                    in_place = in_turn and not problem.writes(other) and coincide(tensor, written)
                    if other != name and not in_place and self._clash(tensor, written):
                        return False
        return True

    def fuse(self, nodes: Sequence[Node], problem: Problem) -> Node | None:
        """Put one problem where the last of the nodes is, or else the first, if that changes no result.

        A node's own problem is refused, so that a pass which repeats until nothing is fused comes to an end.
        """
        options = nodes[0].options
        if any(node.options != options for node in nodes) or (len(nodes) == 1 and nodes[0].has(problem)):
            return None
        for place in dict.fromkeys(pick(node.place for node in nodes) for pick in (max, min)):
            if all(node.place == place or self.can_move(node, place, nodes) for node in nodes):
                if not self.allows(problem, options):
                    return None
                for node in nodes:
                    self.remove(node)
                return self.add(problem, options, place)
        return None

    def moved(self, old: Tensor, new: Tensor, nodes: Collection[Node]) -> dict[Node, Problem] | None:
        """The nodes' problems, with what they have in the buffer of `old` in `new`. None if one cannot."""
        problems = {}
        for node in nodes:
            views = {name: translated(t, old, new) for name, t in node.tensors.items() if t.buffer == old.buffer}
            if None in views.values():
                return None
            problems[node] = node.problem.with_tensors(views)
        return problems if all(self.allows(problem, node.options) for node, problem in problems.items()) else None

    def rewrite(self, problems: dict[Node, Problem]) -> None:
        """Nothing is checked."""
        for node, problem in problems.items():
            self.remove(node)
            self.add(problem, node.options, node.place)
