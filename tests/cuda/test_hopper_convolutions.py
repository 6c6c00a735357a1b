"""Hopper's convolutions of volumes, over patches, in parts and by phases."""

import numpy as np
import pytest

import numdnn
from numdnn.backend import CHANNELS_LAST, Activation, Window
from numdnn.backend.planner import scratch
from numdnn.backend.problems.conv import Conv, ConvBackwardInput, ConvBackwardWeight
from numdnn_cuda.offline import OfflineGpu

from .fused import candidates, check, check_moments
from .test_hopper import hopper

ENDING = {"has": "scales bias residual", "activation": "relu"}


def volume(shape, filters, size=(3, 3, 3), stride=(1, 1, 1), dilation=(1, 1, 1), has="", activation="identity"):
    """Padded by half a filter."""
    (batch, channels, *extent), half = shape, tuple(taps // 2 * step for taps, step in zip(size, dilation, strict=True))
    outputs = batch, filters, *((length - 1) // step + 1 for length, step in zip(extent, stride, strict=True))
    optional = {
        "scales": scratch((filters,), "float32"),
        "bias": scratch((filters,), "float32"),
        "residual": scratch(outputs, "bfloat16", CHANNELS_LAST),
        "moments": scratch((2, filters), "float32"),
    }
    return Conv(
        x=scratch(shape, "bfloat16", CHANNELS_LAST),
        weight=scratch((1, filters, channels, *size), "bfloat16", (0, 1, 3, 4, 5, 2)),
        y=scratch(outputs, "bfloat16", CHANNELS_LAST),
        window=Window(size, stride, dilation, half, half),
        activation=Activation(activation),
        **{name: optional[name] for name in has.split()},
    )


def of_input(p, **fields):
    return ConvBackwardInput(dy=p.y, weight=p.weight, dx=p.x, window=p.window, **fields)


def of_weight(p):
    return ConvBackwardWeight(dy=p.y, x=p.x, dweight=p.weight, window=p.window)


# Each has the kind of candidate that it is for.
EMULATED = {
    "ragged patches": ("patch/256x32x3", volume((1, 40, 3, 7, 15), 24, **ENDING)),
    "filters that stay in their stages": ("patch/256x32x3", volume((1, 24, 1, 40, 104), 24, (1, 3, 3), **ENDING)),
    "two planes of a narrow gradient": ("patch/32x288x8", of_weight(volume((2, 24, 4, 8, 16), 24))),
    "eight phases that accumulate": (
        "phases",
        of_input(volume((2, 24, 5, 6, 7), 24, stride=(2, 2, 2)), accumulate=True),
    ),
    "a last part that is short": ("parts", volume((1, 392, 1, 5, 7), 72, (1, 3, 3), **ENDING)),
}
ON_A_GPU = {
    "patches, transposed": ("patch", of_input(volume((2, 56, 5, 16, 24), 40, dilation=(2, 1, 1)))),
    "patches with moments": ("patch/256x32x3", volume((3, 32, 5, 8, 24), 32, stride=(2, 1, 1), has="bias moments")),
    "a gradient over patches": ("patch", of_weight(volume((2, 72, 3, 16, 24), 104))),
    "parts with moments": ("parts", volume((1, 520, 2, 5, 7), 72, has="bias moments")),
    "two phases": ("phases", of_input(volume((3, 72, 1, 1, 301), 136, (1, 1, 5), (1, 1, 2)))),
    "shallow, with filters that stay": ("128x128x5", volume((3, 40, 1, 120, 121), 136, (1, 1, 1), **ENDING)),
    "shallow phases": ("phases", of_input(volume((2, 24, 16, 96, 98), 40, (1, 3, 3), (1, 2, 2)))),
    "narrow stages": ("narrow", volume((3, 24, 9, 30, 31), 152, stride=(2, 1, 2), **ENDING)),
    "narrow panels": ("narrow/128x160x6", of_weight(volume((4, 24, 9, 16, 17), 152, stride=(2, 1, 2)))),
    "a volume's windows": ("128x128x5", volume((2, 72, 5, 6, 7), 136, dilation=(2, 1, 3), **ENDING)),
}


@pytest.fixture(autouse=True)
def every_tiling(monkeypatch):
    """Small problems would not be offered the tiles of large ones."""
    for module in ("wgmma", "wgmma_weight"):
        monkeypatch.setattr(f"numdnn_cuda.ops.conv.{module}.shortlist", list)


def check_first(device, kind, problem):
    algorithm = candidates(device, problem, f"gemm/wgmma/{kind}")[0]
    if getattr(problem, "moments", None):
        check_moments(device, problem, algorithm)
    else:
        check(device, problem, algorithm, **({"dx": np.ones(problem.dx.shape)} if problem.accumulate else {}))


@pytest.mark.parametrize("name", EMULATED)
def test_emulated(name):
    kind, problem = EMULATED[name]
    check_first(hopper(8 if kind == "parts" else 3), kind, problem)


@pytest.mark.gpu
@pytest.mark.parametrize("name", EMULATED | ON_A_GPU)
def test_on_a_gpu(name, gpu):
    check_first(gpu, *(EMULATED | ON_A_GPU)[name])


@pytest.mark.gpu
def test_a_volume_of_bytes(gpu):
    random, results = np.random.default_rng(0), []
    x, weight = (random.integers(-9, 9, shape, np.int8) for shape in ((2, 64, 5, 6, 7), (32, 64, 3, 3, 3)))
    arrays = [numdnn.asarray(array, "cuda") for array in (x, weight)]
    for tier in ("portable", "wgmma"):
        with numdnn.options(algorithm=f"gemm/{tier}"):
            y = numdnn.quantized_conv(
                *arrays, x_scale=0.125, weight_scale=0.125, y_scale=1.0, padding=1, stride=(2, 1, 1)
            )
        results.append(y.to_numpy("cpu"))
    np.testing.assert_array_equal(*results)
    assert results[0].std() > 4


def test_a_nan_in_the_first_plane_misses_the_last_plane_of_taps():
    kind, problem = EMULATED["two planes of a narrow gradient"]
    x, device = np.ones(problem.x.shape), hopper(3)
    x[0, 0, 0, 0, 0] = np.nan
    dweight = check(device, problem, candidates(device, problem, f"gemm/wgmma/{kind}")[0], x=x)["dweight"]
    assert np.isnan(dweight).sum() == 24 * 2 * 2 * 2 == np.isnan(dweight[0, :, 0, :2, :2, :2]).sum()


GUESSES = {
    "patch/": volume((2, 32, 40, 64, 64), 32),
    "parts/": volume((1, 1024, 1, 12, 12), 1024, (1, 3, 3)),
    "phases/": of_input(volume((16, 128, 1, 40, 40), 256, (1, 3, 3), (1, 2, 2))),
    "": of_weight(volume((4, 256, 6, 14, 14), 256)),
}


@pytest.mark.parametrize("kind", GUESSES)
def test_the_first_guess(kind):
    assert candidates(OfflineGpu("sm_90a"), GUESSES[kind])[0].startswith(f"gemm/wgmma/{kind}")


def test_a_volume_whose_filter_reaches_too_far_is_left_to_the_older_tier():
    problem = volume((1, 64, 20, 20, 20), 64, dilation=(9, 1, 1))
    assert candidates(OfflineGpu("sm_90a"), problem)[0].startswith("gemm/mma/")
