"""What runs every suite: it sets both sides up alike, measures each row, and records it.

A suite is a module with `add_arguments(parser)`, `select(arguments)`, which gives its jobs, and `table(rows)`.
It may have `prepare(jobs, arguments)`, and `finish(jobs, arguments)` for what would disturb later timings.
"""

from __future__ import annotations

import argparse
import datetime
import os
import platform
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

import numdnn
from benchmarks.checking import device_works
from benchmarks.record import RESULTS, Record, Row, failure_of, file_of, identity, without_folders
from benchmarks.tables import print_table, progress_line
from numdnn._bench import torch_timing
from numdnn._config import typed_path
from numdnn._runtime.registry import device_name, device_named

_SETTINGS = ("NUMDNN_CUDA_ARCH", "NUMDNN_CPU_VARIANT")  # They change what is measured, so they are recorded.


class Job(NamedTuple):
    row: Row  # At first, what identifies it.
    measure: Callable[[Row], None]  # Fills the row as it goes, so that a failure keeps what was learnt before it.
    subject: Any = None  # For the suite's own use.


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def run(name: str, suite: ModuleType, words: Sequence[str]) -> int:
    arguments = _parser(name, suite).parse_args(words)
    deadline = time.monotonic() + arguments.seconds
    try:
        hardware = _start(arguments)
        record = Record(typed_path(arguments.out) if arguments.out else RESULTS / file_of(hardware), hardware)
    except (numdnn.Error, ValueError) as error:
        sys.exit(str(error))
    this_run = _describe(["python", "-m", "benchmarks", name, *words], arguments)
    selected = suite.select(arguments)
    if not selected:
        sys.exit("no row matches; --list with fewer options names them")
    if arguments.list:
        print_table([[str(value) for value in job.row.values()] for job in selected])
        return 0

    earlier = [row for row in record.rows(name) if arguments.resume and row["run"]["commit"] == this_run["commit"]]
    kept, arguments.faulted = set(map(identity, earlier)), [row for row in earlier if "faulted" in row]
    jobs = [job for job in selected if identity(job.row | {"suite": name}) not in kept]
    getattr(suite, "prepare", lambda *_: None)(jobs, arguments)
    for count, (row, measure, _) in enumerate(jobs):
        if time.monotonic() > deadline:
            print(f"out of time with {len(jobs) - count} rows left; --resume runs them")
            del jobs[count:]
            break
        row |= {"suite": name, "run": this_run}
        try:
            measure(row)
        except Exception as error:
            row["failure"] = failure_of(error)
        if not (works := device_works(arguments.device)):
            row.setdefault("faulted", row.get("algorithm"))
        record.add([row])
        print(progress_line(row), flush=True)
        if not works:  # A kernel's fault ruins the CUDA context.
            print("the device faulted; going on in a new process", flush=True)
            left = f"--seconds={deadline - time.monotonic():.0f}"
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], "--resume", left])
    getattr(suite, "finish", lambda *_: None)([job for job in jobs if "failure" not in job.row], arguments)
    record.add()

    wanted = {identity(job.row | {"suite": name}) for job in selected} & (kept | {identity(job.row) for job in jobs})
    rows = [row for row in record.rows(name) if identity(row) in wanted]
    print(f"\n{hardware['model']}, in {record.path}")
    print_table(suite.table(rows))
    return int(any("failure" in row for row in rows))


def _parser(name: str, suite: ModuleType) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m benchmarks {name}", description=suite.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--device", help="cpu or cuda (default: the GPU if PyTorch has one)")
    add("--out", metavar="FILE", help="the result file to add to (default: this machine's, in benchmarks/results)")
    add("--threads", type=positive, default=2, help="CPU threads on each side (default: 2)")
    add("--commit", help="the commit to record, where git cannot tell")
    add("--seconds", type=float, default=float("inf"), help="start no row after this long")
    add("--resume", action="store_true", help="skip the rows that the file has from this commit")
    add("--list", action="store_true", help="name the selected rows, and stop")
    suite.add_arguments(parser)
    return parser


def _start(arguments: argparse.Namespace) -> Row:
    """Configure PyTorch and numdnn, and describe the hardware."""
    os.environ["NUMDNN_NUM_THREADS"] = str(arguments.threads)
    if getattr(arguments, "ceiling", None):
        os.environ["NUMDNN_CUDA_ARCH"] = arguments.ceiling
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    arguments.device = device = device_name(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    hardware = {"device": device.partition(":")[0], "model": device_named(device).model}
    torch_timing.give_best_settings(device)
    if device == "cpu":
        return hardware | {"variant": numdnn.backends()["cpu"].describe()["variant"], "threads": arguments.threads}
    os.environ.setdefault("NUMDNN_COMPILE_JOBS", str(min(len(os.sched_getaffinity(0)), 8)))
    return hardware


def _describe(command: list[str], arguments: argparse.Namespace) -> Row:
    settings = [f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ]
    versions = {"numdnn": numdnn.__version__, "Python": platform.python_version(), "PyTorch": str(torch.__version__)}
    for name, package in (
        ("Numba", "numba"),
        ("NumPy", "numpy"),
        ("ONNX Runtime", "onnxruntime"),
        ("OpenVINO", "openvino"),
    ):
        if found := next(iter(metadata.distributions(name=package)), None):
            versions[name] = found.version
    if arguments.device != "cpu":
        cudnn = torch.backends.cudnn.version()
        versions |= {"CUDA": str(torch.version.cuda), "cuDNN": f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}"}
    return {
        "date": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M"),
        "command": without_folders(shlex.join([*settings, *command])),
        "commit": arguments.commit or _commit(),
        "versions": versions,
    }


def _commit() -> str | None:
    try:
        command = ["git", "rev-parse", "--short", "HEAD"]
        found = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    except OSError:
        return None
    return found.stdout.strip() if found.returncode == 0 else None
