"""A mock accelerator whose clock is a sum of costs, so that no test depends on how fast anything runs."""

import json

import pytest

import numdnn
from numdnn._runtime import record, state

TOY = '''
import ctypes
from pathlib import Path
import numpy as np
from numdnn import backend
from numdnn._runtime.reference import Backend as Reference

class Block:
    def __init__(self, nbytes):
        self.bytes = np.full(nbytes + 64, 0xFF, np.uint8)  # NaN in every float type.
        self.address = self.bytes.ctypes.data + -self.bytes.ctypes.data % 64

class Device(backend.Device):
    name, model = "cpu", "Toy 1"
    clock, measured, capturing = 0.0, 0, False

    def allocate(self, nbytes, stream):
        return Block(nbytes)

    def copy(self, target, source, nbytes, stream):
        ctypes.memmove(target, source, nbytes)

    def is_capturing(self, stream):
        return self.capturing

    def measure(self, work, repeats):
        self.measured += 1
        start = self.clock
        work(0)
        return [self.clock - start] * repeats

class Backend(backend.Backend):
    kinds = ("cpu",)
    priority = 1
    understands = Reference.understands
    kernel_version = 1
    tuning_record = Path(__file__).with_name("tuning.jsonl")
    device = Device()
    seconds = {"toy/first": 4e-3, "toy/fast": 2e-3, "toy/slow": 16e-3}
    ran = []

    def devices(self):
        return [self.device]

    def before(self, name, problem, planner):
        """For a test to add to a candidate."""

    def spend(self, seconds):
        self.device.clock += seconds

    def propose(self, problem, device):
        def candidate(name):
            def build(planner):
                self.before(name, problem, planner)
                planner.launch(lambda stream: (self.ran.append(name), self.spend(self.seconds[name])))
                Reference().propose(problem, device)[0].build(planner)

            return backend.Candidate(name, build)

        return [*map(candidate, self.seconds), backend.Refusal("wide", "the moon is not full")]
'''


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Of the user's record, which does not exist yet."""
    monkeypatch.setenv("NUMDNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tuning.jsonl"


@pytest.fixture
def toy_folder(plugin, path, monkeypatch):
    """New processes find the toy backend, and no other."""
    folder = plugin("toy", source=TOY)
    monkeypatch.setenv("NUMDNN_BACKEND_PATH", str(folder))
    monkeypatch.setenv("NUMDNN_BACKENDS", "toy")
    return folder


@pytest.fixture
def toy(toy_folder):
    numdnn.add_backend_path(toy_folder)
    return numdnn.backends()["toy"]


@pytest.fixture
def restart(toy):
    """`restart()` forgets what a new process would not know."""

    def forget():
        record._record_at.cache_clear()
        state.calls.clear()
        toy.device.measured = 0

    return forget


@pytest.fixture
def lines(path):
    """`lines()` gives the user's record as dictionaries."""
    return lambda: [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
