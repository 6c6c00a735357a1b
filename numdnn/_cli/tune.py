"""Time the algorithms for each problem, and record the fastest for later programs.

With no problem it tunes the networks of `numdnn bench`. To tune a program, run it with NUMDNN_LOG=1,
and give this command what it printed. Problems that are already in a record are shown, and not timed.
Those in the record that a backend ships are shown without their times, which are another machine's.

The first guess is what runs with no record. It stays unless another is clearly faster. A ratio is its
time over the best one's. Each result is stored at once, so an interrupted run can be resumed.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from .._config import typed_path
from .._errors import ArgumentError, Error, OutOfMemoryError
from .._runtime import record
from .._runtime.choosing import Offers, choices_of
from .._runtime.options import Options
from ..backend import Device, Problem
from .output import Progress, table
from .workload import NETWORKS, add_workload, blaming, logged_problems, network_settings

Work = list[tuple[Problem, Device]]

_NOTES = {
    "shipped": "shipped: chosen on another machine of this model, and not timed here; --again times it here",
    "recorded": "recorded: timed by an earlier run, on the machine that wrote the record; --again times it now",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload(parser, default_network="all")
    add = parser.add_argument
    add("--again", action="store_true", help="time even what is recorded or forced, and replace it")
    add("--algorithm", metavar="PATTERN", help="time nothing, and record the first with this name, prefix or glob")
    add("--output", metavar="FILE", help="use and add to this record alone (default: the user's)")


def run(arguments: argparse.Namespace) -> int:
    work = logged_problems(arguments) if arguments.problem else _network_problems(arguments)
    target = record.own() if arguments.output is None else record.Record(typed_path(arguments.output))
    target.check_writable()
    if arguments.again:
        target = record.Record(target.path, afresh=True)
    with record.only(target) if arguments.again or arguments.output else contextlib.nullcontext():
        before = set(target.added)
        settled = _tune(work) if arguments.algorithm is None else _force(work, arguments.algorithm)
        found = {}
        for offers in settled:
            if target.failure is not None:
                raise Error(f"cannot add to {target.path}: {target.failure.strerror}")
            found[offers.key] = _row(offers, is_new=offers.key in target.added - before)
    ratios = _own_ratios(found.values())
    mean = statistics.geometric_mean(ratios) if ratios else None
    report = {"record": str(target.path), "problems": list(found.values()), "geometric_mean": mean}
    report["left_out"] = sum(Offers(*item).key not in found for item in work)
    print(json.dumps(report, indent=2) if arguments.json else _show(report, arguments.algorithm))
    return 0


def _network_problems(arguments: argparse.Namespace) -> Work:
    from .._bench import common, networks

    device, dtype, batch, side = network_settings(arguments)
    chosen = [networks.NETWORKS[name](side) for name in NETWORKS if arguments.network in (None, name)]
    problems = (problem for network in chosen for problem in common.inference_problems(network, batch, dtype))
    return [(problem, device) for problem in dict.fromkeys(problems)]


def _tune(work: Work) -> Iterator[Offers]:
    """Yields the problems that have a choice, among these and those that they include."""
    from .._runtime.tuning import choose_by_timing

    progress = Progress(len(work), "problems")
    try:
        for problem, device in work:
            with blaming(f"run `{problem}`"):
                choices = choices_of(problem, device, Options(tune=True), choose_by_timing)
            parts = [Offers(choice.problem, device) for choice in choices]
            yield from (offers for offers in parts if len(offers.candidates) > 1)
            progress.advance()
    finally:
        progress.clear()


def _force(work: Work, pattern: str) -> list[Offers]:
    """Records the algorithm for each problem that has it, once all of them are known to build."""
    forced = []
    for problem, device in work:
        with blaming(f"run `{problem}`"):
            offers = Offers(problem, device)
            if (len(work) == 1 or offers.names_matching(pattern)) and (candidate := offers.matching(pattern)):
                choices_of(problem, device, Options(algorithm=candidate.name))
                forced.append((offers, candidate.name))
    if not forced:
        names = sorted({name for problem, device in work for name in Offers(problem, device).candidates})
        raise ArgumentError(f"--algorithm {pattern} matches none of the candidates: {', '.join(names)}")
    for offers, name in forced:
        record.own().add(offers.key, record.Entry(name, {}, forced=True))
    return [offers for offers, _ in forced]


def _row(offers: Offers, is_new: bool) -> dict[str, Any]:
    if (entry := offers.recorded()) is None:
        raise OutOfMemoryError(f"{offers.device.name} has no room to time `{offers.problem}`")
    first, seconds = offers.first().name, entry.seconds
    source = "forced" if entry.forced else "timed" if is_new else "recorded"
    return {
        "problem": str(offers.problem),
        "summary": _summary(offers.problem),
        "device": offers.device.identity,
        "source": source if entry is record.own().entries.get(offers.key) else "shipped",
        "algorithm": entry.algorithm,
        "first_guess": first,
        "seconds": seconds,
        "ratio": seconds[first] / min(seconds.values()) if first in seconds else None,
    }


def _summary(problem: Problem) -> str:
    """Enough to know a row by: the shapes of the first input and output, and the window."""
    tensors = problem.tensors
    ends = next(iter(tensors.values())), next(tensor for name, tensor in tensors.items() if problem.writes(name))
    shapes = ("x".join(str(size) for axis, size in enumerate(t.shape) if size > 1 or axis < 2) for t in ends)
    window = getattr(problem, "window", None)
    taps = "x".join(str(size) for size in window.size if size > 1) if window else ""
    return " ".join(filter(None, [problem.op, taps, " > ".join(shapes)]))


def _own_ratios(rows: Iterable[dict[str, Any]]) -> list[float]:
    return [row["ratio"] for row in rows if row["ratio"] is not None and row["source"] != "shipped"]


def _show(report: dict[str, Any], pattern: str | None) -> str:
    problems = report["problems"]
    if not problems:
        return "There is nothing to tune: each problem has one algorithm."
    rows = [["problem", "first guess", f"{'µs':>9}", "chosen", f"{'µs':>9}", "ratio", ""]]
    for row in problems:
        first, chosen = row["first_guess"], row["algorithm"]
        seconds = {} if row["source"] == "shipped" else row["seconds"]
        times = [f"{seconds[name] * 1e6:9.1f}" if name in seconds else "" for name in (first, chosen)]
        choice = ["the same", ""] if chosen == first else [chosen, times[1]]
        ratio = f"{row['ratio']:5.2f}" if first in seconds else ""
        rows.append([row["summary"], first, times[0], *choice, ratio, row["source"]])
    lines = [f"on {'; '.join(dict.fromkeys(row['device'] for row in problems))}", "", table(rows), ""]
    lines += [note for source, note in _NOTES.items() if any(row["source"] == source for row in problems)]
    if report["left_out"]:
        cause = "only one algorithm" if pattern is None else f"no algorithm that matches {pattern}"
        lines.append(f"left out: {report['left_out']} of the problems, which have {cause}")
    if ratios := _own_ratios(problems):
        mean = f"{report['geometric_mean']:.3f} as a geometric mean of {len(ratios)}"
        lines.append(f"first guess over best: {mean}, and {max(ratios):.2f} at worst")
    return "\n".join([*lines, f"record: {report['record']}"])
