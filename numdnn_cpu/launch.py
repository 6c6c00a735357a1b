"""Adding a kernel to a plan: its code, its arguments and how many threads share its items."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from numdnn.backend import ITEMSIZES, Candidate, Planner, Problem, Tensor

from . import loader, openmp, system
from .device import ForeignDevice, as_cpu
from .encoding import STACK_BYTES, encode
from .program import Advice, Job
from .variants import Variant
from .workers import codes as pool_codes

_CYCLES_PER_WORKER = 12_000  # With less to do, a worker costs more to call on than it saves.
_BYTES_PER_CYCLE = 16  # Between a core and the outer caches.
_PRIVATE_ALIGNMENT = 128  # Bytes. Cache lines are fetched in pairs.


class Absent(NamedTuple):
    """An optional tensor that is not there. The kernel gets a null pointer, and is the same kernel."""

    dtype: str


class Private(NamedTuple):
    """Scratch memory of which each worker has its own."""

    size: int
    dtype: str

    @property
    def pitch(self) -> int:
        nbytes = self.size * ITEMSIZES[self.dtype]
        return nbytes + -nbytes % _PRIVATE_ALIGNMENT


Operand = Tensor | Absent | Private


class Work(NamedTuple):
    """A kernel's items, and roughly what they cost together."""

    items: int
    bytes_moved: int
    flops: int = 0
    rounds: int = 1  # Of all that, each done before the next begins. Items are numbered on through them.


def variant_of(plan: Planner) -> Variant:
    return as_cpu(plan.device).variant


def threads_of(plan: Planner) -> int:
    threads = as_cpu(plan.device).threads
    return min(threads, plan.threads or threads)


def launch(
    plan: Planner,
    factory: str,
    options: tuple[Hashable, ...],
    work: Work,
    geometry: Any,
    operands: Sequence[Operand | list[Tensor | Absent]],
) -> None:
    """Plan to run the kernel `factory(*options)` on each item, with `geometry` and a pointer to each operand.

    A list of operands arrives as a tuple of pointers.
    """
    device = as_cpu(plan.device)
    target = device.variant.target
    dtypes = tuple(tuple(each.dtype for each in one) if isinstance(one, list) else one.dtype for one in operands)
    code = loader.Code(factory, options, target, type(geometry), dtypes)
    caller, worker, member = pool_codes(target)
    if plan.lacks(*map(loader.recipe, (code, caller, worker, *[member] * isinstance(device, ForeignDevice)))):
        return
    if isinstance(device, ForeignDevice):
        device.need(code)
    if isinstance(device, ForeignDevice) or not work.items:
        return

    cycles = work.bytes_moved // _BYTES_PER_CYCLE + work.flops // device.variant.vector_bytes
    workers = max(min(threads_of(plan), work.items, cycles // _CYCLES_PER_WORKER), 1)
    flat = [each for one in operands for each in (one if isinstance(one, list) else [one])]
    tensors, pitches = zip(*_place(plan, flat, workers), strict=True)
    constants = struct.pack(f"{len(pitches)}q", *pitches) + encode(geometry)
    given = tuple(tensor is not None for tensor in tensors)
    job = job_of(plan, loader.entry_point(code), work.items, work.rounds, workers, given, constants)
    plan.launch(job, *filter(None, tensors))


def job_of(
    plan: Planner, entry: int, items: int, rounds: int, workers: int, given: tuple[bool, ...], constants: bytes
) -> Job:
    device = as_cpu(plan.device)
    team = openmp.team(threads_of(plan), device.variant.target) if workers > 1 else None
    return Job(device.pool, team, entry, items, rounds, workers, given, constants)


def _place(plan: Planner, operands: Sequence[Operand], workers: int) -> Iterator[tuple[Tensor | None, int]]:
    """The tensor that gives each pointer its address, if one does, and the pointer's pitch."""
    stack = 0
    for operand in operands:
        if not isinstance(operand, Private):
            yield operand if isinstance(operand, Tensor) else None, 0
        elif stack + operand.pitch <= STACK_BYTES:
            stack += operand.pitch
            yield None, -stack
        else:
            yield plan.scratch((workers, operand.pitch), "uint8"), operand.pitch


def prefer_huge_pages(plan: Planner, tensor: Tensor) -> None:
    """Large results are mostly fresh memory, and faulting that in by small pages takes longer than most kernels do."""
    nbytes = tensor.nbytes
    if tensor.span == (0, nbytes) and nbytes >= 2 * system.HUGE_PAGE:
        plan.launch(Advice(nbytes), tensor)


def with_huge_pages(problem: Problem, candidate: Candidate) -> Candidate:
    def build(plan: Planner) -> None:
        for name, tensor in problem.tensors.items():
            if problem.writes(name):
                prefer_huge_pages(plan, tensor)
        candidate.build(plan)

    return Candidate(candidate.name, build)
