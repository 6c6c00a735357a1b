"""The order of waits, launches and releases, on a GPU that is host memory and a log."""

import ctypes
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import numdnn
from numdnn import backend
from numdnn._arrays import lifetime
from numdnn._arrays.export import lent
from numdnn._runtime import registry

from ..arrays.test_foreign import Producer

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6) - 9


class Card(backend.Device):
    name, model = "cuda:0", "pretend"

    def __init__(self):
        self.log, self.busy = [], False

    def allocate(self, nbytes, stream):
        block = np.empty(nbytes + 64, np.uint8)
        weakref.finalize(block, self.log.append, ("free", stream))
        return SimpleNamespace(address=block.ctypes.data + -block.ctypes.data % 64, block=block)

    def copy(self, target, source, nbytes, stream):
        self.log.append(("copy", nbytes))
        ctypes.memmove(target, source, nbytes)

    def run(self, steps, addresses, stream):
        self.log.append(("run", stream))
        super().run(steps, addresses, stream)

    def order(self, first, then):
        self.log.append((first, then))

    def mark(self, stream):
        return lambda: not self.busy


@pytest.fixture
def card(plugin, monkeypatch, reference):
    monkeypatch.setattr("numdnn._runtime.reference.Backend.kinds", ("cpu", "cuda"))
    numdnn.add_backend_path(plugin("unused"))  # It drops the plans, and the fixture restores the devices.
    return registry._devices.setdefault("cuda:0", Card())


def producer_on(stream, values):
    return SimpleNamespace(__cuda_array_interface__=values.__array_interface__ | {"stream": stream}, values=values)


def test_one_copy_crosses_devices_and_none_stays_on_one(card):
    x = numdnn.asarray(VALUES.T, "cuda")
    assert numdnn.asarray(x, "cuda:0") is x and x.strides == (1, 6)
    assert np.array_equal(x.to_numpy("cpu"), VALUES.T) and card.log == [("copy", 96)] * 2


def test_a_kernel_runs_between_the_work_on_the_stream_that_is_named(card):
    for stream in (7, 8, 7):
        x = producer_on(stream, VALUES.copy())
        card.log.clear()
        numdnn.activation(x, "relu", out=x)
        assert card.log[-3:] == [(stream, 0), ("run", 0), (0, stream)] and x.values.min() == 0


def test_stream_zero_is_refused(card):
    with pytest.raises(numdnn.ArgumentTypeError, match="stream 0"):
        numdnn.asarray(producer_on(0, VALUES))


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_a_producer_is_kept_while_its_kernel_is_queued(protocol, card):
    values = VALUES.copy()
    alive, card.busy = weakref.ref(values), True
    if protocol == "dlpack":
        x = Producer(numdnn.asarray(producer_on(None, values)), device_type=2)
    else:
        x = producer_on(None, values)
    numdnn.activation(x, "relu")
    del x, values
    numdnn.empty(1, device="cuda")
    assert alive() is not None
    card.busy = False
    numdnn.empty(1, device="cuda")
    assert alive() is None and not lifetime._waiting


def test_lent_memory_is_freed_after_the_borrowers_work(card):
    capsule = lent(numdnn.empty(4, device="cuda"), 7).__dlpack__(stream=7)
    assert card.log == [(0, 7)]
    del capsule
    assert card.log == [(0, 7), (7, 0), ("free", 0)]


def test_memory_is_freed_before_its_stream_is_destroyed(card):
    stream = np.empty(0)
    weakref.finalize(stream, card.log.append, "destroy")
    memory = lifetime.StreamMemory(4, card, 7, stream)
    del stream, memory
    assert card.log == [("free", 7), "destroy"]
