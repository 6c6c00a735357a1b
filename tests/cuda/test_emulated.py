"""The portable and mma.sync kernels, compiled by Numba for the host and run on small cases.

Compiling for the host is slow, so these are the rows that reach every kernel with few variants.
A GPU runs the whole table.
"""

from dataclasses import replace

import numpy as np
import pytest

import numdnn
from numdnn import testing

from .emulator import EmulatedGpu

PORTABLE = [
    "conv/2x5x8x9,to7,k3,float32,*",
    "conv/2x5x8x9,to7,k3,bfloat16,last,*",
    "conv/1x6x4x5x6,*",
    "grouped/2x12x5x5,to4,k3,float32,last,*",
    "depthwise/2x40x13x11,to40,k3,float32,*",
    "transform/2x70x9x15,float32,first,*",
    "transform/5x41,float32,to-bfloat16",
    "batch_norm/3x13x7x7,float32,*",
    "pool/*,2x24x13x12,float32,first,*",
    "pool/adaptive_*,2x8x10x13,float32,first,*",
    "pool/adaptive_*,1x8x2x1,float32,last,*",
    "interpolate/*,first,*mode=cubic*",
    "interpolate/*,3x8x2x1,float16,*",
    "pad/pad,2x4x3x*",
    "pad/pad,*,first,*mode=re*",
    "grid_sample/1x*,float32,first,padding_mode=border,values=crowded",
    "grid_sample/2x3x5x4,*align_corners*",
    "ctc_loss/[23],*",
    "recurrent/lstm,2x3x5,*projected*",
    "recurrent/gru,6x5x7,to13,float32,*",
    "softmax/softmax,37x33,float32",
    "conv/*values=function*groups=16*",
    "softmax/log_softmax,5x19,float64",
]
TENSOR_CORES = [
    "conv/2x24x9x7,to40,k3,bfloat16,last,*",
    "conv/1x64x10x13,to72,k1,float32,last,precision=tf32*",
    "conv/2x3x4x9x8,*",
]


def check(pattern, **choice):
    cases = testing.cases(pattern)
    assert cases and all(case.tiny for case in cases)
    return [outcome for case in cases for outcome in testing.verify(case, "cuda", backend="cuda", **choice)]


@pytest.mark.parametrize("pattern", PORTABLE)
def test_portable_tier(pattern, as_cuda):
    as_cuda(EmulatedGpu(75))
    check(pattern, first=True)


@pytest.mark.parametrize("pattern", TENSOR_CORES)
def test_mma_tier(pattern, as_cuda):
    as_cuda(EmulatedGpu(80))
    outcomes = check(pattern, first=True, candidates=lambda name: not name.startswith("gather"))
    assert any("/mma/" in name for outcome in outcomes for _, name in outcome.choices)


def test_a_recurrent_layer_that_polls(as_cuda):
    as_cuda(EmulatedGpu(80))
    (case,) = testing.cases("recurrent/lstm,27x*")
    (outcome,) = testing.verify(replace(case, gradients=False), "cuda", backend="cuda", first=True)
    assert "recur/mma/resident" in [name for _, name in outcome.choices]


def test_the_lowest_float_masks_a_softmax(as_cuda):
    """Its product with log2(e) overflows."""
    as_cuda(EmulatedGpu(75))
    x = np.zeros((37, 33), np.float32)
    x[:, 2:] = np.finfo(np.float32).min
    np.testing.assert_array_equal(numdnn.softmax(numdnn.asarray(x, "cuda")).to_numpy("cpu"), np.where(x, 0, 0.5))
