import importlib
import json
import os

import pytest

import numdnn


@pytest.fixture
def require():
    """Imports a module that needs the `benchmarks` extra. Without it the test is skipped, except in CI."""
    return importlib.import_module if os.environ.get("CI") else pytest.importorskip


@pytest.fixture
def run_benchmark(require, monkeypatch, tmp_path):
    """Runs a benchmark on the CPU, and returns its exit status and its result file's contents."""
    torch = require("torch")
    threads = torch.get_num_threads()
    # A benchmark changes these for its whole process, so they are set here in order to be undone.
    numdnn.synchronize("cpu")  # Opens the device with the test run's own threads.
    monkeypatch.setenv("NUMDNN_NUM_THREADS", str(threads))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)

    def run(name, *arguments):
        out = tmp_path / f"{name}.json"
        status = require("benchmarks.__main__").main([name, "--device=cpu", "--out", str(out), *map(str, arguments)])
        assert str(tmp_path) not in out.read_text()
        return status, json.loads(out.read_text())

    yield run
    torch.set_num_threads(threads)
