"""The driver is opened only when a GPU is asked for, and is called as its manual says."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import numdnn
from numdnn._runtime import registry
from numdnn.backend import Recipe, Step, Tensor
from numdnn_cuda.kernel import Kernel
from numdnn_cuda.tensor_map import TensorMap

from .fake_driver import MEMORY

VALUES = np.arange(6, dtype=np.float32)


def relu_on(device):
    return numdnn.activation(numdnn.asarray(VALUES, device), "relu")


def test_importing_and_a_cpu_op_leave_the_driver_alone(python):
    program = """
        import sys, numpy, numdnn
        numdnn.activation(numpy.ones(4, "float32"), "relu")
        print("libcuda" in open("/proc/self/maps").read(), any(name.endswith("cuda.driver") for name in sys.modules))
    """
    assert python(program) == "False False"


def test_without_a_gpu_the_error_says_why(python):
    program = """
        import os, numdnn
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        try:
            numdnn.zeros(3, device="cuda")
        except numdnn.DeviceError as error:
            print(numdnn.devices(), error)
    """
    printed = python(program)
    assert printed.startswith("['cpu']") and "NVIDIA driver" in printed


def test_listing_the_devices_makes_no_context(machine):
    library = machine(90, 90)
    assert numdnn.devices() == ["cpu", "cuda:0", "cuda:1"] and not library.calls["cuDevicePrimaryCtxRetain"]


def test_a_gpu_that_is_too_old_hides_no_other(machine):
    library = machine(52, 86)
    assert numdnn.devices() == ["cpu", "cuda:1"]
    x = relu_on("cuda")
    producer = SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)
    made = numdnn.activation(producer, "relu"), numdnn.zeros(2, device="cuda"), numdnn.constant(VALUES, "cuda")
    numdnn.synchronize("cuda")
    assert {array.device for array in (x, *made)} == {"cuda:1"}
    assert library.calls["cuDevicePrimaryCtxRetain"] == 1 and not library.thread_context
    machine(52)
    with pytest.raises(numdnn.DeviceError, match="sm_52, and numdnn needs sm_60"):
        relu_on("cuda")


def test_a_ceiling_gives_a_card_another_identity(machine, monkeypatch):
    machine(90)
    whole = registry.device_named("cuda:0").identity
    monkeypatch.setenv("NUMDNN_CUDA_ARCH", "sm_80")
    machine(90)
    assert (whole, registry.device_named("cuda:0").identity) == ("Pretend, 20 SMs, sm_90a", "Pretend, 20 SMs, sm_80")


@pytest.mark.parametrize(("own", "used", "left"), [(None, 0, 0), (None, 1, None), (0, 1, 0), (1, 0, 1), (1, 1, 1)])
def test_a_thread_stays_on_its_own_device(machine, own, used, left):
    """A framework takes the device of the thread's context for its own, or the first if there is none."""
    library = machine(80, 90)
    contexts = {None: 0, 0: library.context(0), 1: library.context(1)}

    def work():
        library.cuCtxSetCurrent(contexts[own])
        relu_on(f"cuda:{used}")
        return library.thread_context

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == contexts[left]
    numdnn.synchronize(f"cuda:{used}")
    assert [launch.ordinal for launch in library.launches] == [used] and not library.blocks


def two_steps(machine, monkeypatch):
    """A driver, its device, and steps whose parameters are a number, a map, and two pointers."""
    library = machine(90)
    library.parameters, device = 4, registry.device_named("cuda:0")
    monkeypatch.setattr(Kernel, "recipe", lambda *arguments: Recipe("any", "any", lambda: b"13000"))
    x = Tensor((64, 64), (64, 1), "float16")
    first, second = (device.bind(Kernel("any.any", (), 32), (), 1, [n, TensorMap(x, 8), x, x]) for n in (7, 8))
    return library, device, [Step(first, ((0, 0), (1, 16), (0, 32))), Step(second, ((1, 16), (-1, 64), (1, 0)))]


@pytest.mark.parametrize("prepared", [True, False])
def test_each_run_has_its_own_addresses_and_stream(machine, monkeypatch, prepared):
    """There are more addresses than a launch keeps maps for, and each comes twice."""
    library, device, steps = two_steps(machine, monkeypatch)
    run = device.prepare(steps) if prepared else lambda addresses, stream: device.run(steps, addresses, stream)

    def work(number):
        a, b, workspace, stream = (number // 2 + 1) << 36, (number // 2 + 1) << 20, 1 << 45, number % 3 << 33
        run([a, b, workspace], stream)
        return [(stream, (7, a + 32, a, b + 16)), (stream, (8, b, b + 16, workspace + 64))]

    with ThreadPoolExecutor(4) as pool:
        expected = [launch for launches in pool.map(work, range(300)) for launch in launches]
    assert sorted((launch.stream, launch.parameters) for launch in library.launches) == sorted(expected)
    assert library.calls["cuTensorMapEncodeTiled"] < len(expected)


def test_a_plan_may_have_another_backends_launches(machine, monkeypatch):
    library, device, steps = two_steps(machine, monkeypatch)
    seen = []
    foreign = Step(lambda stream, address: seen.append((len(library.launches), library.thread_context)), ((0, 0),))
    device.prepare([steps[0], foreign, steps[1]])([256, 512, 1024], 0)
    assert seen == [(1, library.context(0))] and len(library.launches) == 2


def test_a_copy_between_two_gpus_names_both_contexts(machine):
    library = machine(90, 90)
    moved = numdnn.asarray(numdnn.asarray(VALUES, "cuda:0"), "cuda:1")
    assert np.array_equal(moved.to_numpy("cpu"), VALUES)
    assert (library.calls["cuMemcpyPeerAsync"], library.calls["cuMemcpyAsync"]) == (1, 2)


def test_running_out_of_memory_leaks_nothing_and_leaves_the_device_usable(machine):
    library = machine(90)
    x = numdnn.zeros((1, 1, 1), device="cuda")
    with pytest.raises(numdnn.OutOfMemoryError):
        numdnn.interpolate(x, MEMORY)
    numdnn.synchronize("cuda")
    assert len(library.blocks) == 1
    assert numdnn.interpolate(x, 4).shape == (1, 1, 4)


def test_code_from_a_later_cuda_is_assembled_again_once(machine):
    machine(80, version=13000)
    relu_on("cuda")
    for links in (1, 0):
        library = machine(80, version=12040)
        relu_on("cuda")
        assert len(library.launches) == 1
        assert library.calls["cuLinkComplete"] == links


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_why_and_never_calls_the_driver(machine):
    library = machine(90)
    x = relu_on("cuda")
    numdnn.activation(x, "relu", out=x)
    if not (child := os.fork()):
        status = 1
        try:
            library.calls.clear()
            numdnn.activation(x, "relu", out=x)
        except numdnn.DeviceError as error:
            status = int("spawn" not in str(error) or bool(library.calls))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert relu_on("cuda").shape == VALUES.shape


def test_a_fork_of_another_librarys_driver_is_explained(machine):
    machine(90).init_status = 3
    with pytest.raises(numdnn.DeviceError, match="spawn"):
        relu_on("cuda")
