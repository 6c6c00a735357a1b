"""Planner: what a candidate writes its launches into."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from .._ops.elementwise.problems import Transform
from ._occupancy import Occupancy
from .cache import Recipe, lacks
from .contract import Device
from .plan import Launch, Packing, Plan, Step
from .problem import Problem
from .tensor import ITEMSIZES, Order, Tensor, dense_strides

P = TypeVar("P", bound=Problem)

SCRATCH_ALIGNMENT = 256  # Bytes: whole cache lines on every device.


@dataclass(frozen=True, eq=False)
class Scratch:
    """A buffer in the workspace, which lives from the first launch that names it to the last."""

    nbytes: int


@dataclass(frozen=True)
class _Packed:
    """A buffer that is kept with a constant."""

    constant: Hashable
    key: str
    nbytes: int


class _Pending(NamedTuple):
    launch: Launch
    tensors: tuple[Tensor, ...]


def scratch(shape: Sequence[int], dtype: str, order: Order | None = None) -> Tensor:
    """A dense tensor in the workspace. It starts with arbitrary contents, aligned to 64 bytes or more."""
    tensor = Tensor(tuple(shape), dense_strides(shape, order), dtype)
    return replace(tensor, buffer=Scratch(tensor.size * ITEMSIZES[dtype]))


class Planner:
    """Collects launches, in order. The core makes it, and passes it to `Candidate.build`."""

    device: Device
    threads: int | None  # The caller's limit, if there is one.

    def __init__(self, device: Device, threads: int | None, solve: Callable[[Problem, Planner], None]) -> None:
        self.device, self.threads = device, threads
        self._solve = solve
        self._missing: list[Recipe] | None = None  # The core gives a list if it can build the plan again.
        self._pending: list[_Pending] = []
        self._packings: dict[_Packed, list[_Pending]] = {}

    scratch = staticmethod(scratch)

    def launch(self, launch: Launch, *tensors: Tensor) -> None:
        """At run time, call `launch(stream, *addresses)` with the address of each tensor's first element."""
        self._pending.append(_Pending(launch, tensors))

    def lacks(self, *recipes: Recipe) -> bool:
        """Whether to leave out a launch that needs this code, because some of it is not compiled yet.

        The core then compiles all that the plan lacks side by side, and builds it again.

        :meta private:
        """
        if self._missing is None:
            return False
        self._missing += (missing := [recipe for recipe in recipes if lacks(recipe)])
        return bool(missing)

    def run(self, problem: Problem) -> None:
        """Include another problem's plan, from whichever backend serves it best."""
        self._solve(problem, self)

    def pack(self, source: Tensor, key: Hashable, packed: Tensor, fill: Callable[[Tensor], None]) -> Tensor:
        """A form of `source`, shaped as the scratch tensor `packed`, that `fill(packed)` plans to write.

        For a constant it is made once and kept, under `repr(key)` and the two layouts; `fill` must then
        read nothing but `source`. Otherwise it is made on every run.
        """
        if not source.constant:
            fill(packed)
            return packed
        origin = source.buffer
        owner, derived = (origin.constant, origin.key) if isinstance(origin, _Packed) else (origin, "")
        buffer = _Packed(owner, f"{derived}/{source}+{source.offset} {key!r} {packed}", packed.span[1])
        packed = replace(packed, buffer=buffer)
        if buffer not in self._packings:
            outer, self._pending = self._pending, []
            fill(packed)
            self._packings[buffer], self._pending = self._pending, outer
        return replace(packed, constant=True)

    def copy(self, source: Tensor, order: Order | None = None, dtype: str | None = None) -> Tensor:
        """A dense, aligned copy of `source`, by a logged transform. That of a constant is kept."""
        target = scratch(source.shape, dtype or source.dtype, order)
        return self.pack(source, "copy", target, lambda copy: self.run(Transform(x=source, y=copy)))

    @contextmanager
    def staged(self, problem: P, **orders: Order | None) -> Iterator[P]:
        """The problem with each named tensor replaced by a dense, aligned one in the order given.

        Inputs are copied before the block and outputs after it. Where the output is staged, the
        copy does the accumulating. Names of absent tensors are ignored.
        """
        changes: dict[str, Any] = {}
        copies = []
        for name, order in orders.items():
            tensor = getattr(problem, name)
            if tensor is not None and name in problem.outputs:
                changes[name] = scratch(tensor.shape, tensor.dtype, order)
                accumulate = getattr(problem, "accumulate", False)
                copies.append(Transform(x=changes[name], y=tensor, accumulate=accumulate))
                changes.update({"accumulate": False} if accumulate else {})
            elif tensor is not None:
                changes[name] = self.copy(tensor, order)
        yield replace(problem, **changes)
        for copy in copies:
            self.run(copy)

    def dense(self, problem: P, alignment: int = 1, /, **orders: Order | None) -> AbstractContextManager[P]:
        """As `staged`, but only for the tensors that are not yet dense in their order and aligned to `alignment`."""
        tensors = problem.tensors
        fits = {name for name, t in tensors.items() if t.is_dense(orders.get(name)) and t.alignment >= alignment}
        return self.staged(problem, **{name: order for name, order in orders.items() if name not in fits})

    def finish(self, buffers: Sequence[Hashable]) -> Plan:
        """The plan, for a caller who will give the addresses of `buffers` in that order."""
        numbers = {buffer: number for number, buffer in enumerate([*buffers, *self._packings])}
        packings = tuple(
            Packing(numbers[packed.constant], packed.key, packed.nbytes, *_link(pending, numbers))
            for packed, pending in self._packings.items()
        )
        steps, workspace = _link(self._pending, numbers)
        return Plan(steps, packings, workspace)


def _link(pending: Sequence[_Pending], numbers: dict[Hashable, int]) -> tuple[tuple[Step, ...], int]:
    starts, workspace = _place_scratch(pending)

    def place(tensor: Tensor) -> tuple[int, int]:
        if isinstance(tensor.buffer, Scratch):
            return -1, starts[tensor.buffer] + tensor.offset
        return numbers[tensor.buffer], tensor.offset

    return tuple(Step(launch, tuple(map(place, tensors))) for launch, tensors in pending), workspace


def _place_scratch(pending: Sequence[_Pending]) -> tuple[dict[Scratch, int], int]:
    """Offsets in the workspace, and its size. Largest first, each goes in the lowest gap free in its lifetime."""
    lives: dict[Scratch, tuple[int, int]] = {}
    for index, (_, tensors) in enumerate(pending):
        for buffer in (tensor.buffer for tensor in tensors):
            if isinstance(buffer, Scratch):
                lives[buffer] = lives.get(buffer, (index, index))[0], index
    taken, starts = Occupancy(len(pending)), {}
    for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
        starts[buffer] = taken.claim(*lives[buffer], buffer.nbytes + -buffer.nbytes % SCRATCH_ALIGNMENT)
    return starts, max((start + buffer.nbytes for buffer, start in starts.items()), default=0)
