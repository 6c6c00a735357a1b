"""On the fake driver: scratch memory, finalisers beside a capture, and streams that have a part of the card."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import numdnn
from numdnn._arrays import lifetime
from numdnn._arrays.adapters import LIBRARIES, adapter
from numdnn._arrays.array import Own, wrap
from numdnn._arrays.export import lent
from numdnn._runtime import registry, spares

from .fake_streams import GLOBAL, PER_THREAD, RELAXED, THREAD_LOCAL


@pytest.fixture
def driver(machine):
    library = machine(90)
    numdnn.synchronize("cuda")
    yield library
    numdnn.synchronize("cuda")
    assert not lifetime._waiting and not lifetime._put_off


def on_a_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


class Streamed(Own):
    """A library whose arrays are Arrays in a box, with a current stream."""

    current = 0

    def borrow(self, box):
        return box.array._address, (Streamed, box.array._signature), box.array

    def stream(self, device):
        return lambda: self.current

    def allocator(self, shape, strides, dtype, device):
        tensor = numdnn.backend.Tensor(shape, strides, dtype)

        def allocate():
            memory = lifetime.StreamMemory(tensor.nbytes, device, self.current)
            return Box(wrap(tensor, memory.address, device.name, memory)), memory.address

        return allocate


class Box:
    def __init__(self, array):
        self.array = array


@pytest.fixture
def library(driver, monkeypatch):
    monkeypatch.setitem(LIBRARIES, Box, Streamed())
    return LIBRARIES[Box]


@pytest.fixture
def scratch(driver, library):
    """A function that runs a replay, and returns the address of its scratch memory."""
    x, out = (Box(numdnn.empty(64, device="cuda")) for _ in "xy")
    replay = numdnn.capture(lambda x: numdnn.softmax(numdnn.activation(x, "relu")), x)

    def run():
        driver.parameters = 1
        replay(x, out=out)
        (address,) = driver.launches[-1].parameters  # What the softmax reads.
        assert address in driver.blocks and address not in (x.array._address, out.array._address)
        return address

    return run


def test_each_threads_own_stream_has_its_own_scratch(scratch, library):
    library.current = PER_THREAD
    first = scratch()
    assert len({first, on_a_thread(scratch), on_a_thread(scratch)}) == 3 and scratch() == first


def test_a_reused_handle_has_new_scratch_and_old_streams_keep_none_for_ever(scratch, library, driver):
    handles, addresses, before = set(), [], len(driver.blocks)
    for _ in range(2 * spares.STREAMS):
        handles.add(stream := driver.new_stream())
        library.current = stream
        addresses.append(scratch())
        assert not driver.cuStreamDestroy_v2(stream)
    assert len(set(addresses[: spares.STREAMS])) == spares.STREAMS > 2 * len(handles)
    assert len(driver.blocks) == before + spares.STREAMS


def test_pytorchs_allocator_is_not_trusted_with_the_per_thread_stream(driver, torch, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: PER_THREAD, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    _, address = adapter("torch").workspace(64, registry.device_named("cuda:0"))()
    assert address in driver.blocks


def used(x):
    numdnn.activation(x, "relu", out=x)
    return x


def viewed(stream):
    memory = numdnn.empty(8, device="cuda")
    producer = SimpleNamespace(__cuda_array_interface__=memory.__cuda_array_interface__, memory=memory)
    return used(numdnn.asarray(producer)), memory._address


def own(size):
    return lambda stream: ((x := used(numdnn.empty(size, "float32", "cuda"))), x._address)


def constant(stream):
    x = numdnn.constant(np.ones(8, "float32"), "cuda")
    numdnn.activation(x, "relu")
    return x, x._address


def launch_on(stream, x):
    LIBRARIES[Box].current = stream
    view = Box(wrap(x._tensor, x._address, x.device, None))
    return view, numdnn.activation(view, "relu")


def loan(stream):
    x = numdnn.empty(8, device="cuda")
    launch_on(stream, x)
    return lent(x, stream), x._address


def result(stream):
    _, y = launch_on(stream, numdnn.empty(8, device="cuda"))
    return y, y.array._address


# Each launches a kernel on some memory, and returns what holds the memory, and its address.
HOLDERS = {"small": own(8), "large": own(1 << 11), "constant": constant, "view": viewed, "loan": loan, "result": result}


@pytest.mark.parametrize("where", ["this thread", "another thread", "a cycle"])
@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
@pytest.mark.parametrize("kind", ["blocking", "non-blocking", "per-thread"])
def test_a_finaliser_spoils_no_capture_and_frees_after_the_kernels(kind, mode, where, driver, library, monkeypatch):
    monkeypatch.setattr("numdnn_cuda.pool._DROPPED_WAIT", 1 << 12)
    stream = PER_THREAD if kind == "per-thread" else driver.new_stream(kind == "blocking")
    for name, make in HOLDERS.items():
        driver.busy = True
        held = [*make(stream)]
        address, kernel, uses = held.pop(), len(driver.launches) - 1, driver.legacy_uses
        end = driver.capture(stream, mode)
        if where == "a cycle":
            held.append(held)
            del held
            gc.collect()
        else:
            on_a_thread(held.clear) if where == "another thread" else held.clear()
        assert end() and driver.legacy_uses == uses, name
        numdnn.empty(1, device="cuda")
        assert address in driver.blocks or kernel in driver.freed[address], name
        for _ in range(2):
            numdnn.synchronize("cuda")
        assert address not in driver.blocks, name


def test_an_owner_is_kept_until_its_kernel_has_run(driver):
    memory = numdnn.empty(8, device="cuda")
    producer = threading.Event()  # Any object with attributes and weak references.
    producer.__cuda_array_interface__, alive, driver.busy = memory.__cuda_array_interface__, weakref.ref(producer), True
    used(producer)
    end = driver.capture(driver.new_stream(blocking=True), GLOBAL)
    del producer
    assert end() and alive()
    driver.running.clear()
    numdnn.empty(1, device="cuda")
    assert not alive()


def test_a_large_array_is_freed_at_once(driver, monkeypatch):
    monkeypatch.setattr("numdnn_cuda.pool._DROPPED_WAIT", 1 << 12)
    numdnn.empty(1 << 13, "uint8", "cuda")
    assert not driver.blocks


def layer(units, sequences=48):
    shapes = (2, sequences, 8), (units, 8), (units, units)
    x, *weights = (numdnn.empty(shape, device="cuda") for shape in shapes)
    return x, [(*weights, None, None)]


def cooperative(driver):
    return [launch.blocks for launch in driver.launches if 2 in launch.attributes]


@pytest.mark.parametrize(("units", "grids"), [(48, [18, 12, 4, 18]), (256, [20, 16, 4, 20]), (8, [3, 3, 3, 3])])
def test_a_cooperative_grid_fits_its_streams_green_context(units, grids, driver, library):
    x, weights = layer(units)
    for share in (0, 16, 4, 0):
        library.current = driver.new_stream(green=share and driver.new_green(share))
        numdnn.rnn(Box(x), weights)
    assert cooperative(driver) == grids


def test_the_default_stream_is_that_of_the_threads_green_context(driver):
    x, weights = layer(48)
    driver.cuCtxSetCurrent(green := driver.new_green(4))
    y, saved = numdnn.rnn(x, weights, save=True)
    numdnn.rnn_backward(y[0], saved)
    assert cooperative(driver) == [4, 4] and driver.thread_context == green
    driver.cuCtxSetCurrent(driver.context(0))


def test_a_limit_from_mps_and_a_card_without_cooperative_launches(machine):
    limited = machine(90, version=12000)
    limited.affinity = 7
    numdnn.rnn(*layer(48))
    assert cooperative(limited) == [6]
    without = machine(90)
    without.cooperates = False
    numdnn.rnn(*layer(48))
    assert not cooperative(without) and without.launches[-1].blocks == 3
