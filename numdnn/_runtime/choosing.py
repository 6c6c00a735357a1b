"""From problems to a plan: ask the backends for candidates, choose one, and build it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from .._errors import ArgumentError, UnsupportedError
from .._log import log
from ..backend import FLOAT8, Backend, Candidate, Device, Memory, Planner, Problem, Recipe, Refusal
from ..backend.plan import Packing, Plan
from ..backend.planner import Scratch, _Pending
from . import record, registry
from .compiling import compile_missing
from .limits import Limit
from .options import Options


class Task(NamedTuple):
    """A problem, with the options that were in force when it was asked for."""

    problem: Problem
    options: Options


class Choice(NamedTuple):
    """What a plan runs for one of its problems."""

    problem: Problem
    device: Device
    algorithm: str
    included: bool  # In the plan of another problem's candidate.


class Offers:
    """What the device's backends, or the one named, say to a problem. The best guess comes first."""

    def __init__(self, problem: Problem, device: Device, backend: str | None = None) -> None:
        self.problem, self.device = problem, device
        self.all: list[Candidate | Refusal] = []
        self.candidates: dict[str, Candidate] = {}
        self._versions: dict[str, int] = {}
        asked = registry.backends() if backend is None else {backend: registry.backend_named(backend)}
        for name, provider in asked.items():
            if device.name.partition(":")[0] in provider.kinds:
                self._ask(name, provider)
            elif backend is not None:
                self.all.append(Refusal(name, f"does not serve {device.name}"))

    def _ask(self, name: str, provider: Backend) -> None:
        problem, understands = self.problem, provider.understands
        if problem.op not in understands:
            problem = next((other for other in problem.restatements() if other.op in understands), problem)
        known = understands.get(problem.op, "").split()
        float8 = ["float8"] * any(tensor.dtype == FLOAT8 for tensor in problem.tensors.values())
        if unknown := [field for field in (*dict(problem.used_fields()), *float8) if field not in known]:
            reason = f"does not understand {', '.join(unknown)}" if known else f"has no {problem.op}"
            self.all.append(Refusal(name, reason))
            return
        problem, finish = ("function" not in known and problem.without_function()) or (problem, None)
        for offer in provider.propose(problem, self.device):
            if finish and isinstance(offer, Candidate):
                offer = offer._replace(build=partial(_and_then, offer, finish))
            self.all.append(offer)
            if isinstance(offer, Candidate):
                self.candidates.setdefault(offer.name, offer)
                self._versions[name] = provider.kernel_version

    @property
    def refusals(self) -> list[Refusal]:
        return [offer for offer in self.all if isinstance(offer, Refusal)]

    @property
    def key(self) -> record.Key:
        kernels = tuple(sorted(self._versions.items()))
        return record.Key(self.device.identity, kernels, record.problem_text(self.problem))

    def first(self) -> Candidate:
        if not self.candidates:
            raise self._unsupported(f"no kernel on {self.device.name} fits", self.refusals)
        return next(iter(self.candidates.values()))

    def names_matching(self, pattern: str) -> list[str]:
        return [name for name in self.candidates if matches(name, pattern)]

    def matching(self, pattern: str) -> Candidate | None:
        """The candidate of this name, or the first with this prefix or glob. Raises if it names only refusals."""
        if pattern in self.candidates:
            return self.candidates[pattern]
        if names := self.names_matching(pattern):
            return self.candidates[names[0]]
        if refusals := [r for r in self.refusals if matches(r.name, pattern) or matches(pattern, r.name)]:
            raise self._unsupported(f"algorithm={pattern!r} does not fit", refusals)
        return None

    def recorded(self) -> record.Entry | None:
        """The first record's entry whose algorithm is still on offer, for the problem or else for a restatement."""
        for entry in record.entries_for(self.key):
            if entry.algorithm in self.candidates:
                return entry
            if entry.forced:
                message = f"the tuning record forces {entry.algorithm!r}, which is no candidate for `{self.problem}`"
                warnings.warn(message, stacklevel=2)
        keys = (self.key._replace(problem=record.problem_text(other)) for other in self.problem.restatements())
        return next((e for key in keys for e in record.entries_for(key) if e.algorithm in self.candidates), None)

    def _unsupported(self, subject: str, refusals: list[Refusal]) -> UnsupportedError:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in refusals)
        return UnsupportedError(f"{subject} `{self.problem}` ({reasons or 'no backend proposed one'})")


def _and_then(candidate: Candidate, problem: Problem, planner: Planner) -> None:
    candidate.build(planner)
    planner.run(problem)


def proposals(problem: Problem, device: Device, backend: str | None = None) -> Iterator[Candidate | Refusal]:
    return iter(Offers(problem, device, backend).all)


def choose(
    problem: Problem,
    device: Device,
    options: Options,
    tune: Callable[[Offers, Options], record.Entry | None] | None = None,
) -> Candidate:
    """The forced candidate, else the recorded one, else the one that `tune` finds if tuning is on, else the first."""
    offers = Offers(problem, device, options.backend)
    if (pinned := dict(options.pinned).get(problem)) in offers.candidates:
        return offers.candidates[pinned]
    if options.algorithm and (forced := offers.matching(options.algorithm)):
        return forced
    if len(offers.candidates) < 2:
        return offers.first()
    entry = offers.recorded() or (tune(offers, options) if tune and options.tune else None)
    return offers.candidates[entry.algorithm] if entry else offers.first()


Chooser = Callable[[Problem, Device, Options], Candidate]


def _log_choice(choice: Choice) -> None:
    log(f"{'  ' * choice.included}{choice.problem} -> {choice.device.name} {choice.algorithm}")


class Builder:
    """Adds candidates to one planner, and tells `watch` of each and of those that it includes."""

    def __init__(self, device: Device, watch: Callable[[Choice], None] = _log_choice, choose: Chooser = choose) -> None:
        self.planner = Planner(device, None, self._include)
        self._watch, self._choose, self._inherited = watch, choose, Options()
        self.checks: list[Limit] = []  # Of values that are as the caller gave them.
        self._has_written = False  # To a buffer of the caller's, which may be any other too.

    def add(self, task: Task, candidate: Candidate) -> None:
        # A forced backend or algorithm is for the task's own problem, and may well not fit the included ones.
        self._inherited = Options(tune=task.options.tune, threads=task.options.threads)
        self.planner.threads = task.options.threads
        self._build(task.problem, candidate, included=False)

    def _include(self, problem: Problem, planner: Planner) -> None:
        self._build(problem, self._choose(problem, planner.device, self._inherited), included=True)

    def _build(self, problem: Problem, candidate: Candidate, included: bool) -> None:
        self._watch(Choice(problem, self.planner.device, candidate.name, included))
        for name, (low, high) in problem.ranges().items() if self.planner.device.name == "cpu" else ():
            limit = Limit(f"{problem.op}: {name}", problem.tensors[name], low, high, f"from {low} to {high}")
            is_given = not (self._has_written or isinstance(limit.tensor.buffer, Scratch))
            self.checks.append(limit) if is_given else self.planner.launch(limit.check, limit.tensor)
        written = (tensor for name, tensor in problem.tensors.items() if problem.writes(name))
        self._has_written = self._has_written or not all(isinstance(tensor.buffer, Scratch) for tensor in written)
        candidate.build(self.planner)


def _built(
    device: Device, fill: Callable[[Builder], None], watch: Callable[[Choice], None], choose: Chooser
) -> Planner:
    """If the first attempt lacks kernels, they are compiled together for a second."""
    builder, missing = Builder(device, watch, choose), list[Recipe]()
    builder.planner._missing = missing
    fill(builder)
    if missing:
        compile_missing(missing, builder.planner.threads)
        fill(builder := Builder(device, lambda choice: None, choose))
    # They are Python, so among the kernels each would end a native call.
    builder.planner._pending[:0] = [_Pending(limit.check, (limit.tensor,)) for limit in builder.checks]
    return builder.planner


def missing_for(task: Task, candidate: Candidate, device: Device) -> list[Recipe]:
    """The kernels that a candidate lacks, so that those of many plans can be compiled together."""
    builder, missing = Builder(device, watch=lambda choice: None), list[Recipe]()
    builder.planner._missing = missing
    builder.add(task, candidate)
    return missing


def make_plan(
    tasks: Sequence[Task],
    device: Device,
    buffers: Sequence[Hashable],
    choose: Chooser = choose,
    limits: Sequence[Limit] = (),
) -> Plan:
    """Plan the tasks in order, over `buffers`. `limits` become steps among them."""
    unmatched = {options.algorithm: problem for problem, options in tasks if options.algorithm is not None}
    chosen = []
    for problem, options in tasks:
        chosen.append(choose(problem, device, options))
        if options.algorithm is not None and matches(chosen[-1].name, options.algorithm):
            unmatched.pop(options.algorithm, None)
    for pattern, problem in unmatched.items():
        names = list(Offers(problem, device).candidates)
        raise ArgumentError(f"algorithm={pattern!r} matches no candidate; {problem.op} has {names}")

    def fill(builder: Builder) -> None:
        for count, (task, candidate) in enumerate(zip(tasks, chosen, strict=True), 1):
            builder.add(task, candidate)
            for limit in (limit for limit in limits if limit.after == count):
                builder.planner.launch(limit.check, limit.tensor)

    return _built(device, fill, _log_choice, choose).finish(buffers)


def choices_of(problem: Problem, device: Device, options: Options, choose: Chooser = choose) -> list[Choice]:
    """The choice for a problem, and those for the problems that it includes. This builds them."""
    choices: list[Choice] = []
    candidate = choose(problem, device, options)
    _built(device, lambda builder: builder.add(Task(problem, options), candidate), choices.append, choose)
    return choices


def algorithms_of(problem: Problem, device: Device, options: Options) -> list[str]:
    return [choice.algorithm for choice in choices_of(problem, device, options)]


def pack(packing: Packing, addresses: Sequence[int], device: Device, stream: int) -> Memory:
    """Make a packed form that any stream may read. `addresses` are those of the buffers before it."""
    packed, workspace = device.allocate(packing.nbytes, None), device.allocate(max(packing.workspace, 1), stream)
    device.run(packing.steps, [*addresses, packed.address, workspace.address], stream)
    device.synchronize(stream)
    return packed


def matches(name: str, pattern: str) -> bool:
    """Whether `pattern` is the name, a glob of it, or its first parts."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, pattern.rstrip("/") + "/*")
