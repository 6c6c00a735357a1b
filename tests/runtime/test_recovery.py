"""After Ctrl-C or a lack of memory, the process goes on working, and so does the next."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

import numdnn
from numdnn.backend import machine_code

PRELUDE = """
import os, signal, sys, time
import numpy as np
import numdnn

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.

def interrupted(work):
    try:
        work()
    except KeyboardInterrupt:
        return True
    return False

def interrupt_after(seconds):
    "Of processor time, so that a busy machine changes nothing."
    signal.signal(signal.SIGVTALRM, lambda *details: signal.raise_signal(signal.SIGINT))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)

def is_idle():
    for attempt in range(20):
        start = time.process_time()
        time.sleep(0.25)
        if time.process_time() - start < 0.005:
            return True
    return False
"""


@pytest.fixture
def program(python):
    return lambda source, **variables: python(PRELUDE + textwrap.dedent(source), NUMDNN_NUM_THREADS=2, **variables)


@pytest.fixture
def handled():
    """Python's own handler of Ctrl-C, which a background job lacks."""
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, outer)


def test_ctrl_c_while_the_compiler_is_imported(program, tmp_path):
    source = """
        def hook(event, details):
            if event == "import" and details[0] == "numba.core.typing" and not sent:
                sent.append(signal.raise_signal(signal.SIGINT))
        sent, x = [], np.zeros(2, "float32")
        sys.addaudithook(hook)
        print(interrupted(lambda: numdnn.softmax(x)), numdnn.softmax(x), "numba" in sys.modules)
    """
    assert program(source, NUMDNN_CACHE_DIR=tmp_path) == "True [0.5 0.5] True"
    assert program(source, NUMDNN_CACHE_DIR=tmp_path) == "False [0.5 0.5] False"
    assert {file.suffix for file in (tmp_path / "code").iterdir()} == {".bin"}


@pytest.mark.usefixtures("handled")
@pytest.mark.parametrize(("presses", "kept"), [(1, b"finished"), (2, b"again")])
def test_one_ctrl_c_lets_a_kernel_finish_and_a_second_does_not(presses, kept, tmp_path, monkeypatch):
    def build():
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        return b"finished"

    monkeypatch.setenv("NUMDNN_CACHE_DIR", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        machine_code("kernel", "key", build)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert machine_code("kernel", "key", lambda: b"again") == kept


def test_ctrl_c_in_a_long_loop(program):
    source = """
        x = np.full(1 << 18, -1, "float32")
        replay = numdnn.capture(lambda x: numdnn.activation(numdnn.activation(x, "relu"), "relu6"), x)
        replay(x)
        def loop():
            interrupt_after(0.002 * (attempt + 1))
            while True:
                for size in range(1, 3000):  # More kinds than are kept, so that some are being planned.
                    numdnn.activation(x[:size], "relu"), replay(x)
        for attempt in range(20):
            assert interrupted(loop) and (replay(-x * attempt) == min(attempt, 6)).all()
        print(is_idle())
    """
    assert program(source) == "True"


def test_ctrl_c_while_tuning(program, tmp_path):
    (tmp_path / "code").symlink_to(Path(os.environ["NUMDNN_CACHE_DIR"], "code").resolve())
    source = """
        from numdnn._runtime import tuning
        x, weight = np.ones((1, 24, 24, 32), "float32"), np.ones((32, 32, 1, 1), "float32")
        def conv():
            with numdnn.options(tune=True):
                return numdnn.conv(x, weight, channel_axis=-1)
        def race_for_ever(*arguments):
            interrupt_after(0.02)
            while True:
                race(*arguments)
        race, tuning.race = tuning.race, race_for_ever
        print(interrupted(conv), is_idle(), os.path.exists("tuning.jsonl"))
        tuning.race = race
        print((conv() == 32).all(), os.path.exists("tuning.jsonl"))
    """
    assert program(source, NUMDNN_CACHE_DIR=tmp_path).split() == ["True", "True", "False", "True", "True"]


@pytest.mark.usefixtures("handled")
def test_ctrl_c_ends_a_command(plugin, tmp_path):
    """While it plans. tests/backend/test_workers.py interrupts the jobs that compile."""
    body = """
        understands = {"transform": "x y scale"}

        def offline_device(self, target):
            return SimpleNamespace(name="cpu")

        def propose(self, problem, device):
            open(f"started-{problem.x.size}", "w").close()
            time.sleep(600)
    """
    (tmp_path / "log").write_text(
        "".join(f"transform x=float32[{n}]:[1] y=float32[{n}]:[1] scale=2.0\n" for n in (2, 3, 4))
    )
    settings = {"PYTHONPATH": str(Path(numdnn.__file__).parents[1]), "NUMDNN_BACKEND_PATH": str(plugin("toy", body))}
    command = [sys.executable, "-m", "numdnn", "compile", "log", "--target", "toy", "--output", "out", "--jobs", "2"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | settings, stderr=subprocess.PIPE, process_group=0
    ) as job:
        while not list(tmp_path.glob("started-*")) and job.poll() is None:
            time.sleep(0.05)
        os.killpg(job.pid, signal.SIGINT)  # As a terminal does.
        errors = job.communicate(timeout=200)[1]
    assert (job.returncode, errors) == (130, b"")


def test_running_out_of_memory(program):
    source = """
        import resource
        small, large = np.ones(3, "float32"), np.broadcast_to(np.float32(1), 1 << 28)
        def twice(x):
            return numdnn.activation(numdnn.softmax(x)[:3], "relu")  # No pass can do without the large result.
        replay = numdnn.capture(twice, large)
        attempts = [(twice, large), (replay, large), (numdnn.zeros, large.shape), (numdnn.constant, large)]
        twice(small), twice(large[:9])  # The compiler needs room too.

        limits = resource.getrlimit(resource.RLIMIT_AS)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (900 << 20), limits[1]))
        for attempt, argument in attempts * 2:
            try:
                attempt(argument)
            except numdnn.OutOfMemoryError:
                print(twice(small).sum())
    """
    assert program(source).split() == ["1.0"] * 8
