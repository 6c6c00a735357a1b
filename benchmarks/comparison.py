"""Checks and times one single-layer case against PyTorch."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch

import numdnn
from benchmarks.attention import Attention
from benchmarks.checking import check, device_works, reference_settings, widened
from benchmarks.operations import BatchNormRelu, Call
from benchmarks.record import Row, failure_of
from benchmarks.recurrent import Recurrent, eager_seconds
from benchmarks.sampling import CtcLoss, Warp
from benchmarks.sets import Case
from numdnn._bench import timing
from numdnn._bench.alternation import alternate
from numdnn._bench.limits import LAYER_TOLERANCES, Limits
from numdnn._bench.torch_timing import allow_tf32, graph_seconds, measure_limits
from numdnn._runtime.choosing import Task, algorithms_of, choose, make_plan, proposals
from numdnn._runtime.options import Options
from numdnn._runtime.registry import device_named
from numdnn.backend import Candidate, Problem

_FEWEST_COPIES, _MOST_COPIES = 4, 64
_MASKED_TOLERANCE = 3e-3  # A few inputs of a relu round to the other side of zero, and flip their gradients.
_CACHE_MULTIPLE = 3  # An input is read again only after this many times the L2 cache's size.


@functools.cache
def limits_of(device: str, dtype: str, tier: str | None = None) -> Limits:
    """cuBLAS is a GPU's peak, but `mma.sync` has its own. On some processors PyTorch's BLAS is far from theirs."""
    if dtype in ("int8", "float8_e4m3fn"):  # Tensor cores take twice as many bytes as halves.
        halves = limits_of(device, "float16", tier)
        return halves._replace(flops_per_second=2 * halves.flops_per_second)
    limits = measure_limits(device, dtype)
    if tier == "mma" and dtype != "float32":
        from benchmarks.peak import mma_flops_per_second  # It imports Numba.

        return limits._replace(flops_per_second=mma_flops_per_second(device, dtype))
    return limits.best_with(timing.measure_limits(device, dtype)) if device == "cpu" else limits


def _options(case: Case, algorithm: str | None = None) -> Any:
    return numdnn.options(algorithm=algorithm, precision="tf32" if case.dtype == "tf32" else None)


@functools.cache
def problems_of(case: Case, device: str) -> list[Problem]:
    """What our side of a case runs. The last problem is the one that is timed, or a recurrent layer's time loop."""
    with _options(case):
        tensors = case.tensors(device, torch.empty)
        problems = numdnn.capture(lambda *inputs: case.operation.ours(case.kind, *inputs)(), *tensors)._problems
    return sorted(problems, key=lambda problem: problem.family == "recurrent")


def workspace_of(problem: Problem, device: str) -> int:
    alone = Problem.parse(str(problem))
    return make_plan([Task(alone, Options())], device_named(device), list(alone.tensors)).workspace


def candidates_of(case: Case, device: str) -> list[str]:
    offers = proposals(problems_of(case, device)[-1], device_named(device))
    return [offer.name for offer in offers if isinstance(offer, Candidate)]


def peer_call(case: Case, device: str) -> Call:
    allow_tf32(case.dtype == "tf32")
    if isinstance(case.operation, Attention):  # Its rows name the peer's backend in place of a layout.
        return case.operation.rivals(case.kind, [case.tensors(device)])[case.layout][0]
    return case.operation.peer(case.kind, *case.tensors(device))


class Comparison:
    """Its methods fill `row` as they go, so that a failure keeps what was learnt before it."""

    def __init__(self, case: Case, device: str, row: Row) -> None:
        self.case, self.device, self.row = case, device, row
        self.problem = problems_of(case, device)[-1]
        self.is_recurrent = isinstance(case.operation, Recurrent)
        is_several = isinstance(case.operation, Recurrent | Warp) or case.kind == "both"
        timed = problems_of(case, device) if is_several else [self.problem]
        self.limit = sum(map(limits_of(device, case.dtype, case.tier).seconds, timed))
        allow_tf32(case.dtype == "tf32")
        self.inputs = [case.tensors(device) for _ in range(self._copies())]
        with reference_settings():
            reference = getattr(case.operation, "expected", case.operation.peer)
            self.expected = reference(case.kind, *map(widened, self.inputs[0]))()

    def _copies(self) -> int:
        if self.device == "cpu":
            return 1
        read = sum(t.nbytes for name, t in self.problem.tensors.items() if not self.problem.writes(name))
        cache = torch.cuda.get_device_properties(self.device).L2_cache_size
        return min(max(math.ceil(_CACHE_MULTIPLE * cache / read), _FEWEST_COPIES), _MOST_COPIES)

    def measure(self) -> None:
        row, calls = self.row, self._our_calls()
        with _options(self.case):
            row["error"] = self._checked(calls[0])
            times = self._seconds({"ours": calls} | self._peer_calls())
        row["ours"] = times.pop("ours")
        row["peer"], row["peer_layout"] = min((seconds, layout) for layout, seconds in times.items())
        _, *included = algorithms_of(self.problem, device_named(self.device), Options())
        row["includes"] = list(dict.fromkeys(included))
        row["workspace"] = workspace_of(self.problem, self.device)
        row["ratio"], row["share"] = row["peer"] / row["ours"], self.limit / row["ours"]

    def measure_candidates(self, faulted: Collection[str]) -> None:
        """Each one's seconds, or why it has none."""
        calls, outcomes = self._our_calls(), self.row.setdefault("candidates", {})
        for name in [name for name in candidates_of(self.case, self.device) if name not in faulted]:
            try:
                with _options(self.case, name):
                    self._checked(calls[0])
                    outcomes |= self._seconds({name: calls})
            except Exception as error:
                outcomes[name] = failure_of(error)
                if not device_works(self.device):
                    self.row["faulted"] = name
                    return

    def _checked(self, call: Call) -> float:
        """The second call is checked too: it probably gets the memory of the first, which is then full of NaN."""
        tolerance, results = LAYER_TOLERANCES[self.case.dtype], call()
        if isinstance(self.case.operation, BatchNormRelu) and self.case.kind == "backward":
            tolerance = max(tolerance, _MASKED_TOLERANCE)
        check(results, self.expected, tolerance)
        for result in results:
            result.fill_(math.nan if result.is_floating_point() else -1)
        del results, result
        return check(call(), self.expected, tolerance)

    def _our_calls(self) -> list[Call]:
        ours = self.case.operation.converted if self.is_recurrent else self.case.operation.ours
        with _options(self.case):
            return [ours(self.case.kind, *inputs) for inputs in self.inputs]

    def _peer_calls(self) -> dict[str, list[Call]]:
        case, layers = self.case, self.case.layers
        if isinstance(case.operation, Attention):
            return case.operation.rivals(case.kind, self.inputs)
        calls = {case.layout: [case.operation.peer(case.kind, *inputs) for inputs in self.inputs]}
        for layout in layers.layouts if layers.peer_picks_layout else ():
            if layout != case.layout:
                calls[layout] = [peer_call(case._replace(layout=layout), self.device) for _ in self.inputs]
        return calls

    def _seconds(self, rivals: dict[str, Sequence[Call]]) -> dict[str, float]:
        if self.device == "cpu":
            return alternate({name: calls[0] for name, calls in rivals.items()})
        # PyTorch's CTC loss copies its lengths from the host, which a CUDA graph cannot hold.
        seconds = eager_seconds if isinstance(self.case.operation, Recurrent | CtcLoss) else graph_seconds
        return {name: seconds(calls) for name, calls in rivals.items()}


def compare(case: Case, device: str, candidates: bool, faulted: Collection[str], row: Row) -> None:
    """`faulted` names the algorithms that have ruined the device in earlier rows."""
    row["algorithm"] = choose(problems_of(case, device)[-1], device_named(device), Options()).name
    row["run"].setdefault("limits", {})[case.dtype] = limits_of(device, case.dtype, case.tier)._asdict()
    comparison = Comparison(case, device, row)
    try:
        if row["algorithm"] in faulted:
            raise RuntimeError("not run, since this algorithm faulted in an earlier row")
        comparison.measure()
    finally:
        if candidates and device_works(device):
            comparison.measure_candidates(faulted)
