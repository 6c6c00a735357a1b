"""Launches as a table that compiled code walks, so that no Python runs between a plan's kernels.

A program is int64 words. Each launch is a header, a buffer number and an offset for each of the
kernel's pointers, and the kernel's constants.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from numdnn.backend import Step

from . import system

if TYPE_CHECKING:
    from .openmp import Team
    from .workers import ThreadPool

HEADER = 6
ENTRY, ITEMS, ROUNDS, THREADS, POINTERS, LENGTH = range(HEADER)
MOST_POINTERS = 32
NULL = -2  # The number of the buffer at address 0. The workspace's is -1.

Run = Callable[[Sequence[int], int], None]  # Of the buffers' addresses, and a stream.


@dataclass(frozen=True)
class Job:
    """A launch of one kernel."""

    pool: ThreadPool
    team: Team | None  # Whose threads serve in place of the pool's, when they can.
    entry: int
    items: int
    rounds: int
    workers: int
    given: tuple[bool, ...]  # For each pointer, whether the launch takes an address for it.
    constants: bytes

    def __call__(self, stream: int, *addresses: int) -> None:
        _program([Step(self, tuple((number, 0) for number in range(len(addresses))))])(addresses, stream)

    def encode(self, places: Sequence[tuple[int, int]]) -> bytes:
        assert len(self.given) <= MOST_POINTERS
        remaining = iter(places)
        pairs = [word for given in self.given for word in (next(remaining) if given else (NULL, 0))]
        length = HEADER + len(pairs) + len(self.constants) // 8
        header = (self.entry, self.items, self.rounds, self.workers, len(self.given), length)
        return struct.pack(f"{HEADER + len(pairs)}q", *header, *pairs) + self.constants


@dataclass(frozen=True)
class Advice:
    """A step that asks for huge pages under a tensor."""

    nbytes: int

    def __call__(self, stream: int, address: int) -> None:
        system.prefer_huge_pages(address, self.nbytes)


def _with_advice_first(steps: Sequence[Step]) -> list[Step]:
    """Once for each buffer. It is Python, so among the jobs it would end a program."""
    spans: dict[int, tuple[int, int]] = {}
    for launch, places in steps:
        if isinstance(launch, Advice):
            ((buffer, offset),) = places
            low, high = spans.get(buffer, (offset, offset))
            spans[buffer] = min(low, offset), max(high, offset + launch.nbytes)
    advice = [Step(Advice(high - low), ((buffer, low),)) for buffer, (low, high) in spans.items()]
    return [*advice, *(step for step in steps if not isinstance(step.launch, Advice))]


def prepare(steps: Sequence[Step], run_others: Callable[..., None]) -> Run:
    """Each run of jobs becomes a program. `run_others(steps, addresses, stream)` launches what lies between."""
    groups = itertools.groupby(_with_advice_first(steps), lambda step: isinstance(step.launch, Job))
    parts = [_program(list(group)) if jobs else partial(run_others, list(group)) for jobs, group in groups]

    def run(addresses: Sequence[int], stream: int) -> None:
        for part in parts:
            part(addresses, stream)

    return parts[0] if len(parts) == 1 else run


def _program(steps: Sequence[Step]) -> Run:
    jobs = [(launch, places) for launch, places in steps if isinstance(launch, Job)]
    words = b"".join(job.encode(places) for job, places in jobs)
    pool, workers, length = jobs[0][0].pool, max(job.workers for job, _ in jobs), len(words) // 8
    execute, address = pool.run, pool.address
    team = max(jobs, key=lambda pair: pair[0].workers)[0].team
    header = team.header(words) if team else b""

    def run(addresses: Sequence[int], stream: int) -> None:
        buffers = struct.pack(f"8xQ{len(addresses)}Q", addresses[-1], *addresses)
        if team and team.is_available():
            team.run(header, buffers)
            return
        if pool.started < workers:
            pool.start(workers)
        execute(address, words, length, buffers)

    return run
