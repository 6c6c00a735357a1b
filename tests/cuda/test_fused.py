"""The kernels of fused problems: the first candidate on the emulator, and every one on a GPU."""

from functools import partial

import pytest

from .emulator import EmulatedGpu
from .fused import candidates, check, conv

scaled = partial(conv, has="scales bias residual", activation="relu")

SCALED = {
    "gemm/portable": scaled((2, 5, 8, 9), 7, 3, "float32"),
    "gemm/portable, by row": scaled((2, 5, 8, 9), 7, 3, "float32", "first"),
    "depthwise/nhwc": scaled((2, 40, 13, 11), 40, 3, "float32", groups=40),
    "strip": scaled((2, 6, 9, 8), 12, 3, "float32", groups=6),
    "plain": scaled((2, 5, 8, 9), 7, 3, "float64"),
}
SCALED_ON_A_GPU = {
    "gemm": scaled((3, 136, 13, 15), 264, 3, "bfloat16"),
    "gemm, alone": conv((3, 64, 13, 15), 72, 1, "float16", has="scales"),
    "gemm, tf32": scaled((3, 96, 14, 13), 160, 3, "float32", precision="tf32"),
    "fold": scaled((2, 3, 23, 22), 64, 7, "float16", stride=2),
    "halo": scaled((2, 128, 14, 14), 128, 3, "float16", groups=16),
    "depthwise/nchw": scaled((2, 8, 14, 14), 8, 3, "float16", "first", groups=8),
    "toeplitz": scaled((2, 8, 20, 20), 8, 13, "float16", "first", groups=8),
}


@pytest.mark.parametrize("name", SCALED)
def test_scales_emulated(name):
    device, problem = EmulatedGpu(75), SCALED[name]
    check(device, problem, candidates(device, problem, name.partition(",")[0])[0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", SCALED | SCALED_ON_A_GPU)
def test_scales(name, gpu):
    problem = (SCALED | SCALED_ON_A_GPU)[name]
    for algorithm in candidates(gpu, problem, name.partition(",")[0]):
        check(gpu, problem, algorithm)
