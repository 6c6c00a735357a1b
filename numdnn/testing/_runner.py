"""Run a case with each candidate that the backends propose, and say what was wrong."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._errors import UnsupportedError
from .._numbers import decode
from .._runtime import registry
from .._runtime.choosing import Offers, algorithms_of, matches
from .._runtime.options import changed, current, options
from ..backend import Device, Problem
from ._calls import Call, calls_of
from ._case import Case
from ._memory import Placed, download
from ._oracle import Oracle, error_factor
from ._trials import INTEGERS, ORDINARY, Trial, further_trials

Filter = str | Callable[[str], bool] | None


class Outcome(NamedTuple):
    """The result of one call of a case, with one choice of candidates."""

    case: str
    call: str  # Such as "conv" or "conv_backward".
    choices: tuple[tuple[str, str], ...]  # Each problem's line, and the candidate that it was given.
    status: str  # "passed", "failed" or "unsupported".
    detail: str = ""

    def __str__(self) -> str:
        lines = [f"{self.status}: {self.call} in {self.case}", *(f"  {line} -> {name}" for line, name in self.choices)]
        return "\n".join([*lines, *(f"  {line}" for line in self.detail.splitlines())])


def run(
    case: Case, device: str = "cpu", *, backend: str | None = None, candidates: Filter = None, first: bool = False
) -> list[Outcome]:
    """Check a case's forward call and gradients, with every candidate for each of their problems.

    backend: check only this backend's candidates. Problems that it leaves go to the others.
    candidates: a glob or a predicate on candidates' names. A call that has none of them is left out.
    first: check only the first candidate that remains for each problem.
    """
    place, wanted = registry.device_named(registry.device_name(device)), _predicate(candidates)
    if backend is not None:
        registry.backend_named(backend)  # A wrong name is the caller's mistake, and is raised.
    outcomes = []
    with options(precision=case.precision):
        ordinary = list(calls_of(case))
        trials = further_trials(case, (problem for call in ordinary for problem in call.problems))
        for call, *others in zip(ordinary, *(calls_of(case, trial) for trial in trials), strict=True):
            calls = {ORDINARY: call} | dict(zip(trials, others, strict=True))
            try:
                offered = [_names(problem, place, backend) for problem in call.problems]
                spare = [names or _names(p, place, None) for p, names in zip(call.problems, offered, strict=True)]
            except Exception as error:  # A backend's fault, to report with the others.
                lines = tuple((str(problem), "nothing") for problem in call.problems)
                outcomes.append(Outcome(case.name, call.title, lines, "failed", _explained(error)))
                continue
            if not all(spare) or (offered and not any(offered)):
                outcomes.append(_unsupported(case, call, offered, place, backend))
                continue
            allowed = [[name for name in names if wanted(name)][: 1 if first else None] for names in offered]
            if any(allowed) or not call.problems:
                for names in _combinations([mine or names[:1] for mine, names in zip(allowed, spare, strict=True)]):
                    outcomes.append(_attempt(case, calls, names, place, backend if all(offered) else None))
    return outcomes


def verify(
    case: Case, device: str = "cpu", *, backend: str | None = None, candidates: Filter = None, first: bool = False
) -> list[Outcome]:
    """As `run`, but raise AssertionError if anything failed or is unsupported, or if nothing ran."""
    outcomes = run(case, device, backend=backend, candidates=candidates, first=first)
    if faults := [outcome for outcome in outcomes if outcome.status != "passed"]:
        raise AssertionError(f"{len(faults)} of {len(outcomes)} checks did not pass\n" + "\n".join(map(str, faults)))
    if not outcomes:
        raise AssertionError(f"nothing ran: no candidate for {case.name} matches {candidates!r}")
    return outcomes


def _predicate(pattern: Filter) -> Callable[[str], bool]:
    if callable(pattern):
        return pattern
    return lambda name: pattern is None or matches(name, pattern)


def _names(problem: Problem, device: Device, backend: str | None) -> list[str]:
    return list(Offers(problem, device, backend).candidates)


def _combinations(names: Sequence[Sequence[str]]) -> Iterator[list[str]]:
    """Every problem's first candidate, then every one's second, and so on. One that has no more keeps its first."""
    for rank in range(max(map(len, names), default=1)):
        yield [own[rank if rank < len(own) else 0] for own in names]


def _unsupported(case: Case, call: Call, offered: list[list[str]], device: Device, backend: str | None) -> Outcome:
    unclaimed = [problem for problem, names in zip(call.problems, offered, strict=True) if not names]
    refusals = (offer for problem in unclaimed for offer in Offers(problem, device, backend).refusals)
    detail = "\n".join(dict.fromkeys(f"{name}: {reason}" for name, reason in refusals))
    return Outcome(case.name, call.title, tuple((str(p), "nothing") for p in unclaimed), "unsupported", detail)


def _attempt(
    case: Case, calls: Mapping[Trial, Call], names: Sequence[str], device: Device, backend: str | None
) -> Outcome:
    """`calls` are one call, with the values of each of the case's trials."""
    pinned = tuple(zip(calls[ORDINARY].problems, names, strict=True))
    choices = tuple((str(problem), name) for problem, name in pinned)
    outcome = Outcome(case.name, calls[ORDINARY].title, choices, "passed")
    try:
        with changed(backend=backend, pinned=pinned, algorithm=None, tune=False):
            used = [(problem, _algorithms(problem, name, device)) for problem, name in pinned]
            for trial, call in calls.items():
                oracle = call.oracle(tuple(error_factor(*step, trial is INTEGERS) for step in used))
                if complaints := _check(call, oracle, device, case.fenced, trial in (ORDINARY, INTEGERS)):
                    lead = [f"{trial.title}:"] if trial.title else []
                    return outcome._replace(status="failed", detail="\n".join(lead + complaints))
    except UnsupportedError as error:
        return outcome._replace(status="unsupported", detail=str(error))
    except Exception as error:  # One kernel that does not compile must not hide the results of the others.
        return outcome._replace(status="failed", detail=_explained(error))
    return outcome


def _algorithms(problem: Problem, name: str, device: Device) -> list[str]:
    """Those that decide the tolerance. Only a problem with a precision may include Winograd, and looking takes long."""
    return algorithms_of(problem, device, current.options) if hasattr(problem, "precision") else [name]


def _explained(error: Exception) -> str:
    return "".join(traceback.format_exception(error, limit=-4))


def _check(call: Call, oracle: Oracle, device: Device, fenced: bool, twice: bool) -> list[str]:
    """The call must be right, and a second one, in other memory, must give the same bits."""
    fences = ("after", "before") if fenced and device.name == "cpu" else (None, None)
    placed = call.place(device.name, {}, fences[0])
    first, complaints = _observe(call, oracle, placed, device)
    for name, stored in first.items():
        tensor = call.arguments.get(name) or call.results[name]
        if complaint := oracle[tensor].complaint(decode(stored, tensor.dtype)):
            complaints.append(f"{name}: {complaint}")
    if complaints or not twice:
        return complaints
    return _repeat(call, oracle, call.place(device.name, placed, fences[1]), device, first)


def _repeat(
    call: Call, oracle: Oracle, placed: Mapping[str, Placed], device: Device, first: Mapping[str, np.ndarray]
) -> list[str]:
    second, complaints = _observe(call, oracle, placed, device)
    for name, stored in second.items():
        bits = f"u{stored.itemsize}"
        if len(places := np.argwhere(np.atleast_1d(stored.view(bits) != first[name].view(bits)))):
            complaints.append(f"{name}: {len(places)} elements differ from the first call's, from {places[0].tolist()}")
    return [f"second call, {complaint}" for complaint in complaints]


def _observe(
    call: Call, oracle: Oracle, placed: Mapping[str, Placed], device: Device
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The stored elements of all that one call writes, and complaints about what else it changed."""
    results: Mapping[str, Any] = call.function({name: entry.array for name, entry in placed.items()})
    device.synchronize()
    given = [entry.array for entry in placed.values()]
    written = {name: download(array) for name, array in results.items() if array.size and array not in given}
    complaints = []
    for name, entry in placed.items():
        is_output = call.arguments[name].buffer in oracle.written
        stored, complaint = entry.inspect(is_output)
        written |= {name: stored} if is_output else {}
        complaints += [f"{name}: {complaint}"] if complaint else []
    return written, complaints
