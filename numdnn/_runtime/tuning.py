"""Timing a problem's candidates against each other, and recording the winner."""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Mapping

from .._log import log
from ..backend import Candidate, Device, Problem
from . import record, state
from .choosing import Offers, choose
from .options import Options
from .record import Entry
from .rehearsal import Rehearsal, Run

Times = dict[str, list[float]]  # Each candidate's seconds in each round that it took part in. The first guess is first.

_ROUNDS = 7
_TURN_SECONDS, _MOST_SAMPLES = 2e-3, 25  # Of one candidate in one round.
_SAMPLE_SECONDS, _MOST_RUNS = 50e-6, 32  # A shorter sample would mostly time the clock.
_RESOLUTION = 1e-9  # Seconds. No time is less, so that there is always a ratio.
_HOPELESS, _FEWEST_ROUNDS = 2.0, 3  # A candidate that is so many times the best one's time, after so many, retires.
_ABSURD = 4.0  # And one that is so many times, at once. The slowest take most of a race.
_CLEARLY = 0.95  # To displace the first guess, a rival takes at most this part of its time, in all rounds but one.


def choose_by_timing(problem: Problem, device: Device, options: Options) -> Candidate:
    """As `choose`, but under `options.tune` a problem that the records lack is timed first."""
    return choose(problem, device, options, tune)


def tune(offers: Offers, options: Options) -> Entry | None:
    """Settle a problem that the records lack. None if the device has no room for that."""
    own = record.own()
    own.refresh()
    if (entry := offers.recorded()) is None:
        try:
            times = time_candidates(offers.problem, offers.device, options)
        except MemoryError:
            warnings.warn(f"{offers.device.name} has no room to tune in, so a first guess is used", stacklevel=2)
            return None
        own.add(offers.key, Entry(winner(times), best_rounds(times)))
        entry = offers.recorded()
    if entry is not None and entry.algorithm != offers.first().name:
        state.calls.clear()  # Some may have been planned with the first guess.
    return entry


def time_candidates(problem: Problem, device: Device, options: Options) -> Times:
    """Time each candidate that can be built, on scratch buffers."""
    rehearsal = Rehearsal(problem, device, options, choose_by_timing)
    start = time.perf_counter()
    times = race(rehearsal.runs, device)
    log(f"timed {len(times)} algorithms for {problem.op} in {time.perf_counter() - start:.2f} s")
    return times


def race(runs: Mapping[str, Run], device: Device) -> Times:
    """The candidates take turns, in alternate directions, so that the machine's drift falls on all of them.

    A rival retires when it can no longer win, and the race ends when the first guess has none left.
    """
    first = next(iter(runs))
    warm_up = {name: _turn(run, device, _TURN_SECONDS) for name, run in runs.items()}
    times: Times = {name: [] for name in runs}
    running = list(runs)
    for number in range(1, _ROUNDS + 1):
        for name in running:
            times[name].append(_turn(runs[name], device, min([warm_up[name], *times[name]])))
        best = min(map(min, times.values()))
        hopeful = {name for name in running if min(warm_up[name], *times[name]) <= _ABSURD * best}
        if number >= _FEWEST_ROUNDS:
            close = (name for name in hopeful if min(times[name]) <= _HOPELESS * best)
            if not (hopeful := {name for name in close if _beats(times[name], times[first])}):
                break
        running = [name for name in reversed(running) if name == first or name in hopeful]
    return times


def _turn(run: Run, device: Device, expected: float) -> float:
    """The median seconds of a run that is expected to take about so long."""
    count = min(int(_SAMPLE_SECONDS / expected) + 1, _MOST_RUNS)
    samples = min(max(int(_TURN_SECONDS / (count * expected)), 1), _MOST_SAMPLES)

    def work(stream: int) -> None:
        for _ in range(count):
            run(stream)

    return max(statistics.median(device.measure(work, samples)) / count, _RESOLUTION)


def _beats(rival: list[float], first: list[float]) -> bool:
    """Whether it was clearly faster in all their rounds but one."""
    return sum(own > _CLEARLY * other for own, other in zip(rival, first, strict=False)) <= 1


def best_rounds(times: Times) -> dict[str, float]:
    """Each candidate's least time, to four digits. Other work on the machine can only add to a time."""
    return {name: float(f"{min(rounds):.4g}") for name, rounds in times.items()}


def winner(times: Times) -> str:
    """The fastest of those that clearly beat the first guess, or else the first guess."""
    first, seconds = next(iter(times)), best_rounds(times)
    faster = (name for name in times if seconds[name] <= _CLEARLY * seconds[first])
    return min((name for name in faster if _beats(times[name], times[first])), key=seconds.__getitem__, default=first)
