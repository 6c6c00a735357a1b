"""A mistake in a kernel gives a short error, with the author's file and line."""

import runpy

import numpy as np
import pytest

import numdnn

from .running import emulate

SOURCE = """\
import math
import numpy as np
from numba import cuda
from numdnn.language.cuda import ACCUMULATOR, address, load, load_fragment, registers, zeros

TABLE, PAIR = np.ones(3), registers(ACCUMULATOR, 2)

@cuda.jit(device=True)
def helper(x, i):
    {}
    return i

@cuda.jit
def kernel(x):
    x[0, 0] = helper(x, cuda.grid(1))
"""
MISTAKES = {
    "x[i, i, i] = 1": "3 indices are too many for array(float32, 2d)",
    "x[i] = 1": "takes 2 indices",
    "x[0.5, 0] = 1": "an index must be an integer, not float64",
    "y = x + 1": "`+` does not take (array(float32, 2d), int64)",
    "y = x % 2": "`%` does not take (array(float32, 2d), int64)",
    "y = x ** 0.5": "`**` takes numbers",
    "y = x.T": "no T",
    "y = x[::2]": "no step",
    "y = x.shape[2]": "out of range",
    "y = undefined": "undefined is not defined",
    "y = math.nothing(i)": "no attribute 'nothing'",
    "y = math.asin(i)": "has no asin",
    "y = math.sqrt(x)": "is not a number",
    "y = np.ones(3)": "has no ones",
    "y = np.sqrt(i)": "no numpy.sqrt; a kernel uses the math module",
    "y = TABLE[i]": "cannot capture",
    "y = [i, i]": "cannot make a list",
    "y = cuda.threadIdx.w": "cuda.threadIdx.w",
    "cuda.atomic.inc(x, (0, 0), 1)": "has no cuda.atomic.inc",
    "cuda.atomic.add(x, 0, 1)": "takes 2 indices",
    "cuda.atomic.xor(x, (0, 0), 1)": "int32 or int64",
    "cuda.atomic.add(cuda.local.array(1, np.int32), 0, 1)": "global or shared",
    "y = cuda.grid(4)": "1, 2 or 3 axes",
    "y = cuda.shared.array(i, np.float32)": "must be constant integers",
    "y = cuda.syncthreads(i)": "too many",
    "y = helper(x)": "missing a required argument: 'i'",
    "y = helper(x, i)": "calls itself",
    "y, z, w = x.shape": "length",
    "assert i > 0": "cannot raise or assert",
    "print(i)": "has no print",
    "y = load(ACCUMULATOR, x)": "is not a pointer",
    "y = load_fragment(address(x))": "sm_80",
}


def message_of(source, path):
    path.write_text(source)
    with pytest.raises(numdnn.ArgumentError) as caught:
        emulate(runpy.run_path(str(path))["kernel"], 1, 1, np.zeros((2, 2), np.float32), capability=75)
    return str(caught.value)


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_in_a_helper(line, tmp_path):
    reason, source = message_of(SOURCE.format(line), path := tmp_path / "mine.py").split("\n")
    assert reason.startswith(f"{path}:10: ") and MISTAKES[line] in reason and len(reason) < len(str(path)) + 160
    assert source == f"    {line}"


def test_a_helper_cannot_return_its_own_register_array(tmp_path):
    source = SOURCE.format("i = i, zeros(PAIR)").replace("cuda.grid(1))", "cuda.grid(1))[0]")
    assert "returns a register array" in message_of(source, tmp_path / "mine.py")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [("kernel(x)", "kernel(x, y)", "takes 2 arguments, and is given 1"), ("x[0, 0] =", "return", "cannot return")],
)
def test_a_mistake_in_a_signature(old, new, reason, tmp_path):
    message = message_of(SOURCE.format("pass").replace(old, new), path := tmp_path / "mine.py")
    assert message.startswith(f"{path}:1") and reason in message
