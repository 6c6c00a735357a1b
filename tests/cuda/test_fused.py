"""The kernels of fused problems: the first candidate on the emulator, and every one on a GPU."""

from functools import partial

import numpy as np
import pytest

from numdnn._runtime.choosing import Offers, Task, choices_of, make_plan
from numdnn._runtime.options import Options
from numdnn.backend.planner import scratch
from numdnn.backend.problems.norm import Moments

from .checks import assert_no_local_memory
from .emulator import EmulatedGpu
from .fused import candidates, check, check_moments, conv, images, norm, norm_gradient
from .test_assembly import Inspector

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
    "gemm/wgmma/128x128x5, gelu": scaled((3, 64, 13, 15), 72, 1, "float16", activation="gelu"),
    "gemm/wgmma/64x64x6, sigmoid": scaled((3, 64, 13, 15), 72, 1, "float32", activation="sigmoid", precision="tf32"),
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


gathering = partial(conv, has="bias moments")

GATHERING = {
    "patches that overhang": gathering((3, 40, 13, 11), 40, 3, "bfloat16", groups=40),
    "a block of many rows, strided": gathering((2, 4, 30, 33), 4, 3, "float32", groups=4, stride=2),
}
GATHERING_ON_A_GPU = {
    "a tail of pixels and of filters": gathering((3, 136, 13, 15), 264, 3, "bfloat16"),
    "a warpgroup with no pixel": gathering((1, 64, 5, 7), 64, 1, "float16"),
    "blocks that keep their columns": gathering((23, 16, 61, 59), 24, 1, "bfloat16"),
    "blocks that change them": gathering((128, 16, 7, 7), 1024 + 896, 1, "bfloat16"),
    "a stem": gathering((2, 3, 63, 62), 64, 7, "bfloat16", stride=2),
    "depthwise, in several rounds": gathering((16, 144, 56, 56), 144, 3, "bfloat16", groups=144),
    "depthwise, 5 by 5": gathering((4, 240, 14, 14), 240, 5, "float16", groups=240, stride=2),
}


@pytest.mark.parametrize("name", GATHERING)
def test_moments_emulated(name):
    device, problem = EmulatedGpu(75), GATHERING[name]
    check_moments(device, problem, candidates(device, problem)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", GATHERING | GATHERING_ON_A_GPU)
def test_moments(name, gpu):
    problem = (GATHERING | GATHERING_ON_A_GPU)[name]
    for algorithm in candidates(gpu, problem):
        check_moments(gpu, problem, algorithm)


def test_moments_are_not_worth_a_slower_convolution():
    problem = gathering((32, 64, 28, 28), 64, 3, "bfloat16")
    assert Offers(problem, Inspector("sm_90a")).candidates and not Offers(problem, Inspector("sm_80")).candidates


@pytest.mark.parametrize(
    "fields", [{"has": "moments"}, {"has": "scales", "activation": "gelu"}], ids=["moments", "gelu"]
)
def test_the_largest_tile_neither_spills_nor_serialises(fields):
    task = Task(conv((32, 256, 28, 28), 256, 3, "bfloat16", **fields), Options(algorithm="gemm/wgmma/128x256x3"))
    make_plan([task], device := Inspector("sm_90a"), [])
    assert_no_local_memory(device.kernels)
    assert not any("serialized" in report for _, report in device.kernels.values())


SLICES = {
    "forward": norm((5, 16, 13, 17), "bfloat16", margin=8),
    "backward": norm_gradient((5, 16, 13, 17), "bfloat16", margin=8),
    "forward, first": norm((3, 5, 7, 7), "float32", "first", margin=1),
    "backward, first": norm_gradient((3, 5, 7, 7), "float32", "first", margin=1),
    "moments": Moments(
        x=images((5, 16, 13, 17), "bfloat16", "last", 8), moments=scratch((2, 19), "float32").slice(1, 1, 16)
    ),
}


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "real":
        return request.getfixturevalue("gpu")
    emulated = EmulatedGpu(75)
    emulated.multiprocessors = 2  # So that parts interleave.
    return emulated


@pytest.mark.parametrize("name", SLICES)
def test_a_norm_takes_slices_of_channels_where_they_lie(name, device):
    problem = SLICES[name]
    algorithm = candidates(device, problem, "moments" if name == "moments" else "*/split")[0]
    check(device, problem, algorithm)
    assert len(choices_of(problem, device, Options(algorithm=algorithm))) == 1


def test_a_norm_works_out_again_a_variance_that_overflowed(device):
    problem = norm((5, 16, 13, 17), "bfloat16", margin=8, has="moments")
    x = np.random.default_rng(0).choice([-(2.0**80), 2.0**80], problem.x.shape)
    moments = np.stack([x.mean((0, 2, 3, 4)), np.full(16, np.inf)])
    check(device, problem, candidates(device, problem)[0], x=x, moments=moments)
