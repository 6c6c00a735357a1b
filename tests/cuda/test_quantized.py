"""The 8-bit kernels without a GPU: emulated where they can be, and assembled for each architecture."""

import re

import numpy as np
import pytest

import numdnn
from numdnn._runtime.choosing import make_plan

from .emulator import EmulatedGpu
from .test_assembly import Inspector, images
from .test_emulated import check


@pytest.mark.parametrize(
    ("capability", "pattern", "algorithm"),
    [
        (60, "quantized/2x136x9x11,*stride=2*", "depthwise/"),  # No dp4a, and no saturating pack.
        (75, "quantized/1x24x9x10,*", "depthwise/"),
        (75, "quantized/1x15x6x5,*", "strip/"),
        (75, "quantized/2x9x20,*", "gemm/portable/"),
        (75, "quantized/quantize,4x68,*int8*", "map/"),
        (80, "quantized/1x3x17x15,*", "gemm/mma/"),
        (80, "quantized/1x64x4x4,*", "gemm/mma/"),
        (75, "quantized/quantize,4x68,*float8*", "map/"),
        (75, "quantized/dequantize,*float8*", "map/"),
        (90, "quantized/1x80x7x6,*float8*", "gemm/wgmma/"),
    ],
)
def test_emulated(capability, pattern, algorithm, as_cuda):
    as_cuda(EmulatedGpu(capability))
    (outcome,) = check(pattern, first=True)
    assert outcome.choices[0][1].startswith(algorithm)


def test_zero_over_a_scale_of_zero_gives_the_zero_point(as_cuda):
    as_cuda(EmulatedGpu(75))
    dead = numdnn.asarray(np.zeros(2, np.float32), "cuda")
    assert numdnn.quantize(dead, dead, 7, axis=0).to_numpy(device="cpu").tolist() == [7, 7]


@pytest.mark.parametrize(
    ("capability", "zero_point", "activation"), [(60, 0, None), (75, 0, None), (75, 7, None), (80, 7, "relu")]
)
def test_a_nan_bias_gives_the_zero_point(capability, zero_point, activation, as_cuda):
    as_cuda(EmulatedGpu(capability))
    arrays = np.zeros((1, 2, 1, 1), np.int8), np.ones((2, 1, 1, 1), np.int8), np.array([np.nan, 1], np.float32)
    options = {"x_scale": 1.0, "weight_scale": 1.0, "y_scale": 1.0, "y_zero_point": zero_point, "groups": 2}
    y = numdnn.quantized_conv(*(numdnn.asarray(array, "cuda") for array in arrays), **options, activation=activation)
    assert y.to_numpy("cpu").ravel().tolist() == [zero_point, zero_point + 1]


@pytest.mark.parametrize(
    ("architecture", "dtype", "channels", "groups", "instruction"),
    [
        ("sm_75", "int8", 128, 1, "cvt.pack.sat.s8"),
        ("sm_75", "uint8", 128, 128, "dp4a.u32.s32"),
        ("sm_80", "uint8", 128, 1, "m16n8k32.row.col.s32.u8.s8"),
        ("sm_80", "int8", 128, 128, "dp4a.s32.s32"),
        ("sm_90a", "int8", 64, 1, "k32.s32.s8.s8"),
        ("sm_90a", "uint8", 256, 1, "k32.s32.u8.s8"),
    ],
)
def test_a_layer_assembles_without_local_memory(architecture, dtype, channels, groups, instruction):
    def layer(x, weight):
        scales = {"x_scale": 0.1, "weight_scale": 0.1, "y_scale": 1.0}
        return numdnn.quantized_conv(x, weight, **scales, padding=1, groups=groups, activation="relu")

    weight = np.empty((channels, 3, 3, channels // groups), np.int8).transpose(0, 3, 1, 2)
    (task,) = numdnn.capture(layer, images(channels, 28, dtype=dtype), weight)._tasks
    make_plan([task], device := Inspector(architecture), [tensor.buffer for tensor in task.problem.tensors.values()])
    ((ptx, report),) = device.kernels.values()
    assert instruction in ptx
    assert re.search(r"(\d+) bytes stack frame", report)[1] == "0" and "serialized" not in report, report
