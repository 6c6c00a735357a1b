"""Program: all that a Region runs for one set of sizes and settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .lowering import Direction, Lowering
from .planning import planned
from .steps import Call, Launch, Slot, picker, restrided

Step = Call | Launch


class Pass:
    """Forward or backward. It lets go of each value after its last reader."""

    def __init__(self, steps: Sequence[Step], results: list[Any], kept: Sequence[Slot] = ()) -> None:
        alive = {*kept, *(result for result in results if type(result) is Slot)}
        self._steps: list[tuple[Step, list[Slot]]] = []
        for step in reversed(steps):
            self._steps.append((step, [slot for slot in (*step.reads, *step.makes) if slot not in alive]))
            alive = alive.union(step.reads).difference(step.makes)
        self._steps.reverse()
        self._results = [(type(result) is Slot, result) for result in results]
        self.needs = alive

    def run(self, values: list[Any]) -> list[Any]:
        for step, finished in self._steps:
            step(values)
            for slot in finished:
                values[slot] = None
        return [values[result] if is_slot else result for is_slot, result in self._results]


class Ticket(int):
    """What a backward pass needs apart from tensors. AOTAutograd keeps it for us, since it is an integer."""

    program: Program
    objects: Sequence[Any]


class Summary(NamedTuple):
    """Of one direction, for `explain`."""

    regions: int
    launches: int
    lowered: int
    left: list[tuple[str, str]]
    problems: list[str]

    @classmethod
    def of(cls, direction: Direction, steps: Sequence[Step]) -> Summary:
        own = [step for step in steps if isinstance(step, Launch)]
        regions, launches = sum(isinstance(part, list) for part in direction.parts), sum(step.launches for step in own)
        return cls(regions, launches, direction.lowered, direction.left, [p for step in own for p in step.problems])


class Program:
    def __init__(self, lowering: Lowering, guarded: bool) -> None:
        steps = planned(lowering)
        first, *others = lowering.directions
        self._joined, self._room = bool(others), [None] * (lowering.slot() - len(first.inputs))
        self._backward, last = Pass([], []), Direction([])
        if others:
            self._backward, last = Pass(steps[1], others[0].results), others[0]
        kept = sorted(self._backward.needs.difference(last.inputs))
        saved, objects = ([slot for slot in kept if (slot in lowering.objects) == apart] for apart in (False, True))
        self._forward = Pass(steps[0], first.results, kept)
        self._saved, self._objects = picker(saved), picker(objects)
        self._returning = [*objects, *saved, *last.inputs]
        self._check_inputs = _checker(lowering, [] if guarded else first.inputs)
        self._check_returning = _checker(lowering, self._returning)
        self.summaries = list(map(Summary.of, lowering.directions, steps))

    def forward(self, inputs: list[Any]) -> list[Any]:
        """The results, and then what is to be saved. It empties `inputs`, so that they can be freed."""
        values = inputs + self._room
        inputs.clear()
        self._check_inputs(values)
        results = self._forward.run(values)
        if self._joined:
            ticket = Ticket()
            ticket.program, ticket.objects = self, self._objects(values)
            results += self._saved(values)
            results.append(ticket)
        return results

    def backward(self, inputs: list[Any]) -> list[Any]:
        """From the ticket, the saved tensors and the results' gradients."""
        inputs[:1] = inputs[0].objects
        values: Any = dict(zip(self._returning, inputs, strict=True))
        inputs.clear()
        self._check_returning(values)
        return self._backward.run(values)


def _checker(lowering: Lowering, slots: Sequence[Slot]) -> Callable[[list[Any]], None]:
    expected = [(slot, lowering.strides[slot]) for slot in slots if slot in lowering.strides]

    def check(values: list[Any]) -> None:
        for slot, strides in expected:
            if values[slot].stride() != strides:
                values[slot] = restrided(values[slot], strides)

    return check
