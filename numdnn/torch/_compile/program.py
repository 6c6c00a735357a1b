"""Program: all that a Region runs for one set of sizes and settings."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .lowering import Direction, Lowering
from .planning import planned
from .steps import Launch, Slot, Step, picker, restrided

_numbers = itertools.count()
_programs: weakref.WeakValueDictionary[int, Program] = weakref.WeakValueDictionary()


class Pass:
    """Forward or backward. It lets go of each value after its last reader."""

    def __init__(self, steps: Sequence[Step], results: Sequence[Slot]) -> None:
        self.needs = set(results)
        self._steps: list[tuple[Step, list[Slot]]] = []
        for step in reversed(steps):
            finished = [slot for slot in (*step.reads, *step.makes) if slot not in self.needs]
            self._steps.append((step, finished if self._steps else []))
            self.needs.update(step.reads)
            self.needs.difference_update(step.makes)
        self._steps.reverse()
        self._results = picker(results)

    def run(self, values: Any) -> list[Any]:
        for step, finished in self._steps:
            step(values)
            for slot in finished:
                values[slot] = None
        return list(self._results(values))


class Ticket(int):
    """What a backward pass needs apart from tensors. AOTAutograd keeps it for us, since it is an integer."""

    program: Program  # To keep it alive.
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
        steps, (first, *others) = planned(lowering), lowering.directions
        last = others[0] if others else Direction([])
        self._backward = Pass(steps[1] if others else [], last.results)
        kept = sorted(self._backward.needs.difference(last.inputs, lowering.constants))
        saved, objects = ([slot for slot in kept if (slot in lowering.objects) == apart] for apart in (False, True))
        self._forward = Pass(steps[0], [*first.results, *saved, *objects])
        self._first_saved, self._first_object = len(first.results), len(first.results) + len(saved)
        self._room = [lowering.constants.get(Slot(slot)) for slot in range(len(first.inputs), lowering.slot())]
        self._constants = {slot: lowering.constants[slot] for slot in last.results if slot in lowering.constants}
        self._returning = [*objects, *saved, *last.inputs]
        self._check_inputs = _checker(lowering, [] if guarded else first.inputs)
        self._check_returning = _checker(lowering, self._returning)
        self.summaries = list(map(Summary.of, lowering.directions, steps))
        _programs[number := next(_numbers)] = self
        self._stamp = torch.tensor(number, device="cpu") if others else None

    def forward(self, inputs: list[Any]) -> list[Any]:
        """The results, and then what is to be saved. It empties `inputs`, so that they can be freed."""
        values = inputs + self._room
        inputs.clear()
        self._check_inputs(values)
        results = self._forward.run(values)
        if self._stamp is not None:
            ticket = Ticket()
            ticket.program, ticket.objects = self, results[self._first_object :]
            results[self._first_object :] = (ticket,)
            results.insert(self._first_saved, self._stamp)
        return results

    @staticmethod
    def backward(inputs: list[Any]) -> list[Any]:
        """From the ticket, the stamp, the saved tensors and the results' gradients.

        The stamp names the program that wrote those. A checkpoint may have computed them again under other settings.
        """
        self = _programs[inputs[1].item()]
        inputs[:2] = inputs[0].objects
        values = self._constants | dict(zip(self._returning, inputs, strict=True))
        inputs.clear()
        self._check_returning(values)
        return self._backward.run(values)


def _checker(lowering: Lowering, slots: Sequence[Slot]) -> Callable[[Any], None]:
    expected = [(slot, lowering.strides[slot]) for slot in slots if slot in lowering.strides]

    def check(values: Any) -> None:
        for slot, strides in expected:
            if values[slot].stride() != strides:
                values[slot] = restrided(values[slot], strides)

    return check
