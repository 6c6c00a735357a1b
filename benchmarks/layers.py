"""Single layers against PyTorch (cuDNN on a GPU, oneDNN on the CPU), forward and backward.

Each row is checked, then timed through the public interface with ordinary weights.
A ratio is PyTorch's time over ours. For example:

    python -m benchmarks layers --set 'depthwise-*' pooling --pass forward --match '3x3/2'
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import re
import sys
from fnmatch import fnmatchcase

from benchmarks import tracing
from benchmarks.comparison import compare, peer_call, problems_of
from benchmarks.harness import Job, positive
from benchmarks.record import Row, failure_of
from benchmarks.sets import SETS, Case, cases
from benchmarks.tables import set_table
from numdnn._bench.limits import LAYER_TOLERANCES
from numdnn._runtime.choosing import Offers, Task, choose, missing_for
from numdnn._runtime.compiling import compile_missing
from numdnn._runtime.options import Options
from numdnn._runtime.registry import device_named

_PASSES = ("forward", "input", "weight", "backward", "both")
_TIERS = {"sm_80": "mma", "sm_75": "portable"}  # The newest that each ceiling leaves.

table = set_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--set", nargs="+", default=["*"], metavar="GLOB", help=f"of {', '.join(SETS)}")
    add("--pass", nargs="+", default=_PASSES, choices=_PASSES, dest="passes", help="input and weight are gradients")
    add("--dtype", nargs="+", default=LAYER_TOLERANCES, choices=LAYER_TOLERANCES)
    add("--match", type=re.compile, default="", metavar="REGEX", help="only the rows with this in their name")
    add("--batch", type=positive, help="in place of each set's own")
    add("--ceiling", choices=_TIERS, help="on a GPU, keep our side and the limit to this architecture's instructions")
    add("--candidates", action="store_true", help="also check and time every algorithm that we propose")
    add("--no-kernel-names", action="store_true", help="do not profile the peer at the end")


def select(arguments: argparse.Namespace) -> list[Job]:
    if arguments.ceiling and arguments.device == "cpu":
        sys.exit("--ceiling is for a GPU; NUMDNN_CPU_VARIANT chooses the CPU's instructions")
    for pattern in arguments.set:
        if not any(fnmatchcase(name, pattern) for name in SETS):
            sys.exit(f"--set {pattern} matches none of {', '.join(SETS)}")

    def measure(case: Case, row: Row) -> None:
        faulted = {earlier["faulted"] for earlier in arguments.faulted if earlier["pass"] == case.kind}
        compare(case, arguments.device, arguments.candidates, faulted, row)

    selected = [
        case._replace(tier=_TIERS.get(arguments.ceiling))
        for case in cases(arguments.device, arguments.batch)
        if any(fnmatchcase(case.set, pattern) for pattern in arguments.set)
        and case.kind in arguments.passes
        and case.dtype in arguments.dtype
        and arguments.match.search(case.name)
    ]
    return [Job(case.identity, functools.partial(measure, case), case) for case in selected]


def prepare(jobs: list[Job], arguments: argparse.Namespace) -> None:
    """Compile the kernels of all the rows side by side. What fails here fails again, and is reported, in its row."""
    device, missing = device_named(arguments.device), []
    for job in jobs:
        with contextlib.suppress(Exception):
            for problem in problems_of(job.subject, arguments.device):
                others = Offers(problem, device).candidates.values() if arguments.candidates else ()
                for candidate in (choose(problem, device, Options()), *others):
                    missing += missing_for(Task(problem, Options()), candidate, device)
    with contextlib.suppress(Exception):
        compile_missing(missing)


def finish(jobs: list[Job], arguments: argparse.Namespace) -> None:
    """Name the peer's kernels."""
    if arguments.no_kernel_names or not jobs:
        return
    device = arguments.device
    calls = [functools.partial(peer_call, case._replace(layout=row["peer_layout"]), device) for row, _, case in jobs]
    try:
        for job, name in zip(jobs, tracing.main_kernels(calls, device), strict=True):
            job.row["peer_kernel"] = name
    except Exception as error:
        print(f"warning: the peer's kernels have no names: {failure_of(error)}", file=sys.stderr)
