"""Compile kernels ahead of time, for any processor or GPU, on any host.

Without a file it compiles the common kernels: those of inference and training of the usual
convolutional networks, at any size. A FILE holds what a program printed under NUMDNN_LOG=1, and its
other lines are skipped.

The kernels go to the cache, or to DIR/code. Programs find them there with NUMDNN_CACHE_DIR=DIR, or
with no setting if DIR is the folder of the backend's package.
"""

from __future__ import annotations

import argparse
import functools
import json
from collections.abc import Iterator

from .._config import typed_path
from .._errors import ArgumentError
from .._runtime import registry
from .._runtime.choosing import Offers, Task, choose, missing_for
from .._runtime.compiling import jobs
from .._runtime.options import Options
from ..backend import FLOATS, Device, Problem, Recipe, cache
from ..backend._workers import compile_together
from .jobs import check_jobs
from .logs import read_file
from .output import Progress, table
from .workload import blaming

Wanted = tuple[Problem, str | None]  # A problem, and the algorithm that it was logged with.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="a log of problems, or - for standard input")
    add("--target", action="append", metavar="NAME", help="such as haswell or sm_80; may be repeated")
    add("--output", metavar="DIR", help="default: the cache")
    add("--dtype", action="append", choices=FLOATS, help="of the common kernels; may be repeated (default: float32)")
    add("--minimal", action="store_true", help="of the common kernels, only those that `numdnn bench` runs")
    add("--every", action="store_true", help="compile every algorithm that fits, and not only the one chosen")
    add("--jobs", type=int, metavar="N", help="processes to use (default: one for each core, up to 8)")
    add("--list", action="store_true", help="print the targets, and compile nothing")
    add("--json", action="store_true", help="print JSON instead of tables")


def run(arguments: argparse.Namespace) -> int:
    if arguments.list:
        columns, rows = ("target", "architecture", "backend"), _targets()
        listed = [dict(zip(columns, row, strict=True)) for row in rows]
        print(json.dumps(listed, indent=2) if arguments.json else table([columns, *rows]))
        return 0
    if arguments.jobs is not None:
        check_jobs(arguments.jobs)
    if not arguments.target:
        raise ArgumentError(f"--target is required; the targets are {', '.join(row[0] for row in _targets())}")
    targets = list(dict.fromkeys(arguments.target))
    on_gpu = [_device(target).name != "cpu" for target in targets]
    wanted = _wanted(arguments.file, arguments.dtype, arguments.minimal, any(on_gpu))
    output = cache.cache_directory() if arguments.output is None else typed_path(arguments.output)
    if arguments.output is None:
        cache.make_private(output)
    before = len(cache.stored(output))

    cache.export_to(output)
    try:
        missing = {recipe.key: recipe for target in targets for recipe in _missing(target, wanted, arguments.every)}
        progress = Progress(len(missing), "kernels")
        try:
            with blaming("compile a kernel"):
                compile_together(missing.values(), arguments.jobs or jobs(), progress.advance)
        finally:
            progress.clear()
    finally:
        cache.export_to(None)
    added = len(cache.stored(output)) - before
    if arguments.json:
        print(json.dumps({"targets": targets, "problems": len(wanted), "compiled": added, "output": str(output)}))
    else:
        print(f"{added} new kernels in {output / 'code'}, for {len(wanted)} problems on {', '.join(targets)}")
    return 0


def _targets() -> list[tuple[str, str, str]]:
    return [(*target, name) for name, backend in registry.backends().items() for target in backend.targets().items()]


@functools.cache
def _device(target: str) -> Device:
    for backend in registry.backends().values():
        if (device := backend.offline_device(target)) is not None:
            return device
    known = ", ".join(row[0] for row in _targets()) or "none"
    raise ArgumentError(f"--target {target}: no installed backend has it; their targets are {known}")


def _wanted(file: str | None, dtypes: list[str] | None, minimal: bool, on_gpu: bool) -> list[Wanted]:
    if file is None:
        from .._bench.common import common_problems, with_tf32

        problems = [problem for dtype in dtypes or ["float32"] for problem in common_problems(dtype, minimal)]
        if on_gpu:  # PyTorch's convolutions allow TF32 there by default.
            problems += with_tf32(problems)
        return [(problem, None) for problem in problems]
    if dtypes or minimal:
        flag = "--dtype" if dtypes else "--minimal"
        raise ArgumentError(f"{flag} is for the common kernels; a file says itself what its problems are")
    # An included problem is compiled as a part of the one above it.
    return list(dict.fromkeys((line.problem, line.algorithm) for line in read_file(file) if not line.included))


def _missing(target: str, wanted: list[Wanted], every: bool) -> Iterator[Recipe]:
    """The target's own choice, and the logged algorithm if the target has it, as it may have been forced or tuned."""
    device = _device(target)
    for problem, logged in wanted:
        with blaming(f"compile `{problem}` for {target}"):
            candidates = [choose(problem, device, Options())]
            if every or logged:
                offered = Offers(problem, device).candidates
                candidates += (offer for name, offer in offered.items() if every or name == logged)
            for candidate in {one.name: one for one in candidates}.values():
                yield from missing_for(Task(problem, Options()), candidate, device)
