"""Convolutions that whole runs of channels do not fit: which kernels they get, and those kernels in the emulator."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import numdnn
from numdnn._runtime.choosing import Task, choose, make_plan
from numdnn._runtime.options import Options
from numdnn.backend import Problem
from numdnn.backend.planner import scratch
from numdnn_cuda.skeletons.contraction.geometry import Tile
from numdnn_cuda.skeletons.contraction.tiers import mma_tiles, ranked

from .emulator import EmulatedGpu
from .fused import candidates, check, conv
from .test_hopper_convolutions import ENDING, of_input, of_weight
from .test_limits import huge
from .test_products import Unbuilt


def passes(shape, filters, size, architecture="sm_90a", last=True, **options):
    """The family and the launches of the forward pass, the input gradient and the weight gradient."""

    def array(*shape):
        return (
            np.moveaxis(np.empty((shape[0], *shape[2:], shape[1]), "float16"), -1, 1)
            if last
            else np.empty(shape, "float16")
        )

    def both_passes(x):
        weight = array(filters, shape[1], *[size] * (len(shape) - 2))
        return numdnn.conv_backward(*numdnn.conv(x, weight, **options, save=True))

    gpu, found = Unbuilt(architecture), []
    for task in numdnn.capture(both_passes, array(*shape))._tasks:
        plan = make_plan([task], gpu, [tensor.buffer for tensor in task.problem.tensors.values()])
        found.append((choose(task.problem, gpu, task.options).name.partition("/")[0], len(plan.steps)))
    return found


@pytest.mark.parametrize("architecture", ["sm_86", "sm_90a"])
@pytest.mark.parametrize("channels", [27, 58])
def test_odd_channels_stay_on_tensor_cores_with_no_copy(channels, architecture):
    assert passes((32, channels, 28, 28), 116, 1, architecture) == [("gather", 1), ("gather", 1), ("gather", 2)]


@pytest.mark.parametrize("architecture", ["sm_86", "sm_90a"])
def test_a_large_layer_with_odd_channels_is_padded(architecture):
    assert passes((8, 64, 512, 512), 3, 3, architecture, padding=1)[2][0] == "padded"
    assert passes((128, 256, 56, 56), 18, 3, architecture, padding=1)[1][0] == "padded"


def test_huge_images_of_few_channels_are_not_padded():
    names = candidates(Unbuilt("sm_90a"), conv((1, 9, 15000, 15000), 1, 9, "float16"))
    assert not any(name.startswith("padded") for name in names)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_stem_in_three_dimensions_is_folded(channels):
    families = [family for family, _ in passes((2, channels, 16, 64, 64), 64, 3, padding=1)]
    assert families == ["fold", "scatter", "fold"]


def test_the_input_gradient_of_patches_is_one_launch():
    assert passes((8, 3, 224, 224), 768, 16, stride=16)[1] == ("scatter", 1)


def test_a_small_channels_first_layer_is_not_transposed():
    assert passes((2, 192, 7, 7), 384, 1, last=False) == [("gather", 1)] * 3


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_large_image_under_a_large_filter_keeps_no_term_for_each_tap(dtype):
    head, stem = conv((1, 64, 2160, 3840), 3, 9, dtype), of_input(conv((1, 3, 1024, 1024), 32, 31, dtype))
    for problem in (head, stem):
        assert not any(name.startswith("scatter") for name in candidates(Unbuilt("sm_90a"), problem))


@pytest.mark.parametrize("architecture", ["sm_86", "sm_90a"])
@pytest.mark.parametrize(
    ("shape", "filters", "size", "stride"),
    [
        ((1, 1, 512, 512, 512), 1, 7, 1),  # A blur, whose folded copy would be 28 times its tensors.
        ((4, 2, 256, 256, 256), 8, 5, 1),
        ((70_000, 1, 352, 352), 16, 7, 4),  # The copy's pixels would not fit 32 bits, though the result's do.
    ],
)
def test_huge_images_are_not_folded_into_a_larger_copy(shape, filters, size, stride, architecture):
    weight, gpu = np.empty((filters, shape[1], *[size] * (len(shape) - 2)), "float16"), Unbuilt(architecture)
    (line,) = numdnn.capture(lambda x: numdnn.conv(x, weight, stride=stride, padding=size // 2), huge(*shape))._problems
    forward = Problem.parse(str(line))
    for problem in (forward, of_weight(forward)):
        plan = make_plan([Task(problem, Options())], gpu, [tensor.buffer for tensor in problem.tensors.values()])
        assert plan.workspace <= 2 * problem.bytes_moved


def test_a_short_weight_gradient_fills_the_gpu_with_small_tiles():
    problem = of_weight(conv((8, 512, 16, 16), 128, 1, "float16", "first"))
    assert candidates(Unbuilt("sm_80"), problem)[0] == "gemm/mma/64x64"


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_90a"])
def test_a_multiprocessor_has_room_for_eight_warps_of_a_large_layer(architecture):
    gpu = Unbuilt(architecture)
    tile = mma_tiles(partial(ranked, 1, 200_704, 256, 0, gpu), gpu)[0]
    assert tile.threads * tile.resident >= 8 * 32


def with_dense_weight(problem):
    return replace(problem, weight=scratch(problem.weight.shape, problem.weight.dtype))


EMULATED = {
    # The pixels of `x` are single halves and the weight has words. The depth is long enough to be split.
    "halves and words, in parts": ("gather", conv((2, 58, 4, 5), 7, 3, "float16", "first", **ENDING)),
    "padded": ("padded", conv((2, 21, 4, 5), 7, 3, "float16", "first", **ENDING)),
    "a tile that leaves in two halves": ("gemm/mma", conv((1, 8, 9, 9), 200, 3, "float16", **ENDING)),
}
ON_A_GPU = {
    "double words": ("gather", conv((2, 12, 9, 7), 20, 3, "float16", **ENDING)),
    "a gradient of halves": ("gather", of_weight(conv((2, 5, 9, 8), 7, 3, "float16"))),
    "a wide gradient": ("gemm/mma", of_weight(conv((3, 40, 13, 15), 136, 3, "float16"))),
    "padded phases": ("padded", of_input(conv((4, 42, 120, 96), 26, 3, "float16", stride=2))),
    "a padded head": ("padded", of_weight(conv((2, 64, 16, 16), 3, 3, "float16"))),
    "a stem's terms": ("scatter", of_input(conv((2, 3, 23, 22), 32, 7, "float16", stride=2))),
    "terms in vectors": ("scatter", of_input(conv((2, 20, 9, 8), 12, 3, "float16", stride=2))),
    "planes": ("planes", conv((3, 40, 8, 9), 72, 1, "float16", "first", has="residual", activation="relu")),
    "a channels-first weight": ("gemm", with_dense_weight(conv((2, 72, 9, 8), 136, 3, "float16", "first"))),
    "odd depthwise": ("depthwise", conv((2, 37, 9, 8), 37, 3, "float16", groups=37, **ENDING)),
    "short depthwise": ("depthwise", of_weight(conv((2, 37, 7, 7), 37, 3, "float16", "first", groups=37))),
}


def check_first(device, name, monkeypatch):
    """Small layers would never get the widest tile."""
    pattern, problem = (EMULATED | ON_A_GPU)[name]
    monkeypatch.setattr("numdnn_cuda.ops.conv.gemm.mma_tiles", lambda *_: [Tile(128, 256, 256, 2)])
    check(device, problem, candidates(device, problem, pattern)[0])


@pytest.mark.parametrize("name", EMULATED)
def test_emulated(name, monkeypatch):
    gpu = EmulatedGpu(80)
    gpu.multiprocessors = 4
    check_first(gpu, name, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("name", EMULATED | ON_A_GPU)
def test_on_a_gpu(name, gpu, monkeypatch):
    if name == "planes" and not gpu.target.has_wgmma:
        pytest.skip("needs sm_90a")
    if not gpu.target.has_mma:
        pytest.skip("needs sm_80")
    check_first(gpu, name, monkeypatch)
