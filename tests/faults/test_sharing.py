"""What calls share: plans and threads, across callers and forks, and kernels, across sizes."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numdnn
from numdnn._runtime import registry, state
from numdnn_cpu import variants
from numdnn_cpu.device import ForeignDevice

from ..cuda.emulator import EmulatedGpu
from .catalogue import FLOAT_OPS, OPS, backward, images, step

SHARED = (16, 24, 300)  # Enough for several threads.


@pytest.fixture
def install(monkeypatch):
    """`install(device)` puts it in the place of the device of its name, until the test ends."""

    def install(device):
        state.calls.clear()
        monkeypatch.setitem(registry._devices, device.name, device)

    registry.device_named("cpu")
    yield install
    state.calls.clear()


def bits(name, x, threads=None):
    with numdnn.options(threads=threads):
        return b"".join(array.tobytes() for array in step(name, x))


@pytest.mark.parametrize("name", OPS)
def test_any_thread_count_and_many_callers_give_the_same_bits(name, each_device):
    inputs = [numdnn.asarray(images(name, SHARED, seed=seed), each_device) for seed in range(4)]
    expected = [bits(name, x, 1) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(bits, [name] * 12, inputs * 3, [2, 3, None] * 4)) == expected * 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_calls_after_fork(python):
    program = """
        import os, signal, numdnn
        from tests.faults.test_sharing import OPS, SHARED, bits, images
        def answers():
            return [bits(name, numdnn.asarray(images(name, SHARED))) for name in OPS]
        expected = answers()
        if not os.fork():
            signal.alarm(250)
            os._exit(answers() != expected)
        print(os.wait()[1], answers() == expected)
    """
    assert python(program, NUMDNN_NUM_THREADS=3) == "0 True"


def test_new_widths_stop_compiling_and_plans_level_off(monkeypatch, capsys):
    monkeypatch.setenv("NUMDNN_LOG", "1")
    weight = np.ones((8, 8, 3), np.float32)
    for width in range(3, state.CAPACITY + 100):
        assert numdnn.conv(np.ones((1, width, 8), np.float32), weight, channel_axis=-1)[0, -1, -1] == 24
        if width == 1000:
            capsys.readouterr()
    assert "compiled" not in capsys.readouterr().err and len(state.calls) <= state.CAPACITY


class ListingGpu(EmulatedGpu):
    """It compiles and runs nothing, and only tells `need` of each kernel."""

    def __init__(self, need):
        super().__init__(80)
        self.need = need

    def bind(self, kernel, signature, blocks, arguments):
        self.need((kernel, signature))
        return lambda stream, *addresses: None


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(
    "listing", [lambda need: ForeignDevice(variants.VARIANTS["skylakex"], need), ListingGpu], ids=["cpu", "cuda"]
)
def test_no_width_is_compiled_into_a_kernel(name, listing, install, planning_only):
    def kernels(widths):
        needed = set()
        install(device := listing(needed.add))
        for width in widths:
            x = numdnn.asarray(images(name, (1, 8, width)), device.name)
            backward(name, *OPS[name](x, save=True)) if name in FLOAT_OPS else OPS[name](x)
        return needed

    # Widths with the same factors of 2, between those that have been seen.
    assert set() < kernels(range(1032, 1048)) <= kernels([*range(1000, 1016), *range(1064, 1080)])
