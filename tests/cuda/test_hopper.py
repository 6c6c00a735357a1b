"""Hopper's convolutions on the emulator, and the faults that it must find in a kernel."""

import numpy as np
import pytest
from numba import cuda

from numdnn.backend import Planner, Tensor
from numdnn_cuda.gpu import launch
from numdnn_cuda.kernel import Kernel
from numdnn_cuda.language import ACCUMULATOR, registers, store, zeros
from numdnn_cuda.language.hopper import WARPGROUP, Panels, await_total, load_rows, multiplier
from numdnn_cuda.skeletons.contraction.pipeline_geometry import Stages
from numdnn_cuda.skeletons.contraction.ring_kernels import Turn, open_rings, ring_of
from numdnn_cuda.tensor_map import TensorMap

from .emulator import EmulatedGpu
from .fused import check, check_moments, conv
from .hopper import Fault


def hopper(multiprocessors=2):
    device = EmulatedGpu(90)
    device.multiprocessors = multiprocessors
    return device


def test_a_strided_convolution_with_a_residual():
    problem = conv((2, 72, 17, 21), 72, 3, "bfloat16", stride=2, has="scales bias residual", activation="relu")
    check(hopper(), problem, "gemm/wgmma/128x64x3")


def test_a_convolution_with_moments():
    check_moments(hopper(1), conv((3, 16, 13, 15), 72, 1, "bfloat16", has="moments bias"), "gemm/wgmma/128x64x3")


STAGES, TOTALS = Stages(0, 1, 8192), registers(ACCUMULATOR, 1)
RING, MULTIPLY = ring_of("float16", STAGES, 1), multiplier(Panels(), Panels(), 128)
FAULTS = ("none", "no wait for the copy", "an early release", "no wait for the product", "no release")


@cuda.jit
def squares(x, y, fault):
    """Of two panels, through a ring of one stage."""
    thread, turn, totals = cuda.threadIdx.x, Turn(0, 0), zeros(TOTALS)
    if thread == 0:
        RING.prepare()
    open_rings()
    for step in range(2):
        if thread == WARPGROUP:
            panel, full = RING.claim(turn)
            load_rows(panel, x, full, 0, 64 * step)
        elif thread < WARPGROUP:
            panel = cuda.shared.array(0, "float16") if fault == 1 else RING.take(turn)
            MULTIPLY(totals, panel, panel)
            if fault == 2 and thread == 0:
                RING.release(0)
            if fault != 3:
                await_total(totals, 0)
            if fault != 2 and fault != 4 and thread == 0:
                RING.release(0)
        turn = RING.advance(turn)
    if thread < WARPGROUP:
        store(y + 8 * thread, totals[0])


def run_squares(fault):
    x, y, plan = np.ones((128, 64), np.float16), np.zeros(1024, np.float32), Planner(device := hopper(), None, None)
    kernel = Kernel.offered(squares, WARPGROUP + 32, STAGES.end)
    layout = TensorMap(Tensor(x.shape, (64, 1), "float16", buffer=0), 64)
    launch(plan, kernel, 1, layout, Tensor(y.shape, (1,), "float32", buffer=1), FAULTS.index(fault))
    device.run(plan.finish(range(2)).steps, [x.ctypes.data, y.ctypes.data], 0)
    return y


def test_a_missing_wait_shows():
    assert (run_squares("none") == 128).all()
    assert np.isnan(run_squares("an early release")).all()
    for fault, message in [("no wait for the product", "before its products"), ("no release", "deadlock")]:
        with pytest.raises(Fault, match=message):
            run_squares(fault)
    with pytest.raises(Fault):
        run_squares("no wait for the copy")
