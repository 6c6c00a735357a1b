"""Kernels are compiled side by side, each of them once, and safely from any program."""

import os
import pty
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import numdnn
from numdnn.backend import machine_code

# Its activation takes a kernel for each element. Each build notes who made it, and then does `BUILD`.
BACKEND = """
import functools, os, time
from pathlib import Path
from numdnn import backend
from numdnn._runtime.reference import Backend as Reference

BUILT = Path(__file__).with_name("built")

def builders():
    return {line.split()[1] for line in BUILT.read_text().splitlines()}

def meet():
    deadline = time.monotonic() + 30
    while len(builders()) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)

def build(number):
    with BUILT.open("a") as file:
        file.write(f"{number} {os.getpid()}\\n")
    is_host = str(os.getpid()) == os.environ["HOST"]
    exec(os.environ["BUILD"])
    return bytes([number + 1])

class Backend(backend.Backend):
    kinds, priority, understands = ("cpu",), 1, {"map": "inputs results expr"}

    def propose(self, problem, device):
        def plan(planner):
            for number in range(problem.inputs[0].size):
                recipe = backend.Recipe("toy", str(number), functools.partial(build, number))
                if not planner.lacks(recipe):
                    assert recipe.code() == bytes([number + 1])
            Reference().propose(problem, device)[0].build(planner)

        return [backend.Candidate("toy", plan)]
"""
HOST = """
import os, signal, sys, threading, numpy, numdnn
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["HOST"] = str(os.getpid())
print("started", flush=True)
{}
try:
    print(numdnn.activation(-numpy.ones(int(sys.argv[1])), "relu").tolist())
except (KeyboardInterrupt, LookupError) as error:
    print(repr(error))
children = open(f"/proc/self/task/{{os.getpid()}}/children").read()
assert not children and threading.active_count() == 1
"""


@pytest.fixture
def start(plugin, tmp_path):
    """`start(kernels, build)` starts a script with no main guard. `start.built()` is who built what."""
    folder = plugin("toy", source=BACKEND)
    settings = {"NUMDNN_BACKEND_PATH": folder, "NUMDNN_CACHE_DIR": tmp_path / "cache", "NUMDNN_COMPILE_JOBS": 2}

    def start(kernels, build="meet()", first="", stderr=subprocess.PIPE, **variables):
        (tmp_path / "host.py").write_text(HOST.format(textwrap.dedent(first)))
        variables = settings | {"PYTHONPATH": Path(numdnn.__file__).parents[1], "BUILD": build} | variables
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        command = [sys.executable, tmp_path / "host.py", str(kernels)]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True)

    def built():
        text = (folder / "built").read_text() if (folder / "built").exists() else ""
        return [tuple(map(int, line.split())) for line in text.splitlines()]

    start.built = built
    return start


def finish(host):
    out, errors = host.communicate(timeout=60)
    assert host.returncode == 0 and not errors, errors
    return out.splitlines()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("variables", [{}, {"NUMDNN_CACHE_DIR": os.devnull}], ids=["cached", "uncached"])
def test_two_processes_share_a_plans_kernels_and_the_script_runs_once(start, variables):
    assert finish(start(4, **variables)) == ["started", str([0.0] * 4)]
    numbers, builders = zip(*start.built(), strict=True)
    assert sorted(numbers) == [0, 1, 2, 3] and len(set(builders)) == 2


@pytest.mark.parametrize(("kernels", "first"), [(1, ""), (3, "sys.frozen = True"), (3, "sys.executable = '/bin/host'")])
def test_no_process_starts_for_one_kernel_or_where_python_is_embedded(start, kernels, first):
    watch = "sys.addaudithook(lambda event, _: event in ('subprocess.Popen', 'os.fork') and print(event))"
    assert finish(start(kernels, "pass", f"{first}\n{watch}")) == ["started", str([0.0] * kernels)]


def test_a_terminal_shows_progress(start):
    terminal, other_side = pty.openpty()
    finish(start(3, "pass", stderr=other_side, NUMDNN_COMPILE_JOBS=1))
    shown = os.read(terminal, 4096)
    os.close(terminal), os.close(other_side)
    assert b"compiled 2 of 3 kernels" in shown and shown.endswith(b"\r\x1b[K")


def test_the_kernel_of_a_worker_that_dies_is_compiled_by_the_caller(start):
    assert finish(start(2, "meet(); is_host or os.kill(os.getpid(), 9)"))[-1] == "[0.0, 0.0]"


def test_a_compilers_error_reaches_the_caller_as_it_is(start):
    assert finish(start(2, "meet(); ()[number]"))[-1] == "IndexError('tuple index out of range')"


def test_ctrl_c_ends_the_workers(start):
    host = start(6, "meet(); time.sleep(0.3 if is_host else 600)")
    wait_until(lambda: len({builder for _, builder in start.built()}) == 2)
    host.send_signal(signal.SIGINT)
    assert finish(host)[-1] == "KeyboardInterrupt()"


def test_a_killed_program_leaves_no_worker_and_nobody_waiting(start):
    doomed = start(2, "time.sleep(600)")
    wait_until(lambda: len(start.built()) == 2)
    (worker,) = {builder for _, builder in start.built()} - {doomed.pid}
    rival = start(2, "pass", NUMDNN_COMPILE_JOBS=1)
    assert rival.stdout.readline() == "started\n"
    time.sleep(0.3)
    assert len(start.built()) == 2
    doomed.kill()
    doomed.communicate()
    began = time.monotonic()
    assert finish(rival) == ["[0.0, 0.0]"] and time.monotonic() - began < 30
    status = Path(f"/proc/{worker}/stat")
    wait_until(lambda: not status.exists() or ") Z " in status.read_text())


def test_threads_compile_a_kernel_once(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMDNN_CACHE_DIR", str(tmp_path))
    builds = []

    def build():
        builds.append(time.sleep(0.2))
        return b"code"

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: machine_code("kernel", "key", build), range(4))) == [b"code"] * 4
    assert len(builds) == 1 and [file.suffix for file in (tmp_path / "code").iterdir()] == [".bin"]
