"""100,000 calls leave no memory behind."""

import ctypes
import gc
import mmap
import sys
from pathlib import Path

import numpy as np
import pytest

import numdnn

from .kits import EVERYWHERE, Jax, Paddle, load, on

CALLS = 100_000
VALUES = np.ones(256)  # A result that leaked would come to 100 MB.


def usage():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # A leak could otherwise hide in freed memory.
    return np.array([sys.getallocatedblocks(), int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE])


def assert_no_leak(work, device):
    """`work(count)` makes that many calls."""
    with numdnn.options(backend=device.partition(":")[0]):
        work(CALLS // 50)
        before = usage()
        work(CALLS)
        numdnn.synchronize(device)
        objects, resident = usage() - before
    assert objects < CALLS / 20 and resident < 100 * CALLS


@pytest.mark.parametrize("kit", EVERYWHERE, indirect=True)
def test_the_cores_functions(kit):
    x, addresses = kit.make(VALUES), set()

    def work(count):
        for number in range(count):
            y = numdnn.activation(x, "relu")
            if number % 100 == 0:
                addresses.add(kit.address(y))

    assert_no_leak(work, kit.device)
    assert kit.device == "cpu" or len(addresses) < CALLS / 200  # A GPU's memory is not resident, but it is reused.


@pytest.mark.parametrize("kit", on("cpu", Paddle), indirect=True)
def test_paddles_autograd(kit):
    x, ops = kit.make(VALUES), load("numdnn.paddle")
    x.stop_gradient, dy = False, kit.make(VALUES)

    def work(count):
        for _ in range(count // 3):
            ops.activation(x, "relu")  # It saves its own result, and its gradient is never taken.
            ops.activation(x, "relu").backward(dy)

    assert_no_leak(work, "cpu")


@pytest.mark.parametrize("kit", on("cpu", Jax), indirect=True)
def test_jaxs_callbacks(kit):
    jax, ops = kit.lib, load("numdnn.jax")
    gradient = jax.grad(lambda x: ops.activation(x, "relu").sum())
    loop = jax.jit(lambda count, x: jax.lax.fori_loop(0, count // 2, lambda _, x: gradient(x), x))
    assert_no_leak(lambda count: loop(count, kit.make(VALUES)).block_until_ready(), "cpu")
