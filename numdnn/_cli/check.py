"""Check the kernels against the float64 reference.

Runs each case of the conformance suite, forward and backward, with every algorithm that is proposed
for it. The first run compiles several hundred kernels, which takes minutes; --jobs shares that out.
"""

from __future__ import annotations

import argparse
import functools
import json
import warnings
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, NamedTuple

from .._errors import ArgumentError
from .._runtime import discovery, registry
from .._runtime.choosing import matches
from ..backend import FLOATS
from .jobs import check_jobs, share
from .output import Progress, table
from .workload import blaming

if TYPE_CHECKING:
    from ..testing import Case, Outcome

_COMPLETE = (None, *discovery.FIRST_PARTY, registry.REFERENCE)  # These must leave no case unsupported.
_STATUSES = ("passed", "failed", "unsupported")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("patterns", nargs="*", metavar="CASE", help="a family, such as pool, or a glob on names (default: all)")
    add("--device", help="such as cpu or cuda:1 (default: every device that works)")
    add("--backend", help="check only this backend's algorithms")
    add("--algorithm", metavar="PATTERN", help="check only algorithms with this prefix or glob")
    add("--first", action="store_true", help="check only the first choice of algorithm")
    add("--dtype", choices=FLOATS, help="only cases of this type; with --shapes, the type to use (default: float32)")
    add("--tiny", action="store_true", help="only the small cases, for an emulator")
    add("--shapes", metavar="FILE", help="check the convolutions in a JSON file instead, with the first choice")
    add("--jobs", type=int, default=1, metavar="N", help="processes to use (default: 1)")
    add("--list", action="store_true", help="print the names of the cases, and run nothing")
    add("--json", action="store_true", help="print JSON instead of tables")


class _Request(NamedTuple):
    """All that a worker process needs in order to find the cases again."""

    patterns: tuple[str, ...]
    dtype: str | None
    tiny: bool
    shapes: str | None
    backend: str | None
    algorithm: str | None
    first: bool


def run(arguments: argparse.Namespace) -> int:
    request = _Request(tuple(arguments.patterns), *(getattr(arguments, name) for name in _Request._fields[1:]))
    check_jobs(arguments.jobs)
    names = [case.name for case in _cases(request)]
    if not names:
        raise ArgumentError("no case matches; `numdnn check --list` prints their names")
    if arguments.list:
        print(json.dumps(names, indent=2) if arguments.json else "\n".join(names))
        return 0

    fatal = {"failed", "unsupported"} if request.backend in _COMPLETE else {"failed"}
    work = [(device, index) for device in _devices(arguments.device, request.backend) for index in range(len(names))]
    progress, results, faults = Progress(len(work), "cases"), [], 0
    for device, outcomes in share(functools.partial(_check, request), work, arguments.jobs):
        for outcome in outcomes:
            results.append((device, outcome))
            faults += outcome.status in fatal
            if outcome.status in fatal and not arguments.json:
                progress.clear()
                print(f"{device} {outcome}", flush=True)
        progress.advance(f", {faults} faults" if faults else "")
    progress.clear()

    counts = Counter(outcome.status for _, outcome in results)
    succeeded = not faults and any(outcome.status == "passed" and outcome.choices for _, outcome in results)
    if arguments.json:
        rows = [{"device": device, **outcome._asdict()} for device, outcome in results]
        print(json.dumps({"succeeded": succeeded, **{name: counts[name] for name in _STATUSES}, "checks": rows}))
    else:
        totals = ", ".join(f"{counts[name]} {name}" for name in _STATUSES)
        verdict = "OK" if succeeded else "FAILED" if faults else "FAILED, because nothing ran"
        print(f"{_summary(results)}\n\n{verdict}: {totals}")
    return 0 if succeeded else 1


@functools.cache
def _cases(request: _Request) -> list[Case]:
    from .. import testing

    found = testing.shape_cases(request.shapes, request.dtype or "float32") if request.shapes else testing.cases()
    kept = [case for case in found if request.dtype in (None, case.dtype) and (case.tiny or not request.tiny)]
    patterns = request.patterns or ("*",)
    for pattern in patterns:
        if not any(matches(case.name, pattern) for case in found):
            families = ", ".join(sorted({case.name.partition("/")[0] for case in found}))
            choices = f"the families are {families}, and `numdnn check --list` prints the cases"
            raise ArgumentError(f"no case matches {pattern!r}; {choices}")
        if not any(matches(case.name, pattern) for case in kept):
            flags = " ".join([*["--dtype", str(request.dtype)] * bool(request.dtype), *["--tiny"] * request.tiny])
            warnings.warn(f"{flags} leaves no case of {pattern!r}", stacklevel=2)
    return [case for case in kept if any(matches(case.name, pattern) for pattern in patterns)]


def _devices(device: str | None, backend: str | None) -> list[str]:
    kinds = None if backend is None else registry.backend_named(backend).kinds
    if device is not None:
        return [registry.device_named(registry.device_name(device)).name]
    working = [name for name in registry.devices() if kinds is None or name.partition(":")[0] in kinds]
    return working or [registry.device_named(registry.device_name(kind)).name for kind in kinds or ("cpu",)]


def _check(request: _Request, device: str, index: int) -> tuple[str, list[Outcome]]:
    from .. import testing

    first = request.first or (request.shapes is not None and request.algorithm is None)
    case = _cases(request)[index]
    with blaming(f"check {case.name}"):
        return device, testing.run(case, device, backend=request.backend, candidates=request.algorithm, first=first)


def _summary(results: list[tuple[str, Outcome]]) -> str:
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for device, outcome in results:
        counts[device, outcome.case.partition("/")[0]][outcome.status] += 1
    rows = [(*key, *(count[name] for name in _STATUSES)) for key, count in sorted(counts.items())]
    return table([("device", "family", *_STATUSES), *rows])
