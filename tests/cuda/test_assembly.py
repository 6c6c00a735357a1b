"""Without a GPU: the kernels that real layers get assemble for each architecture, and use no local memory."""

import functools

import numpy as np
import pytest

import numdnn
from numdnn._runtime.choosing import make_plan
from numdnn_cuda.assembler import assemble_offline, is_left_to_the_loader, with_ptxas
from numdnn_cuda.compiler.codegen import to_ptx
from numdnn_cuda.offline import OfflineGpu
from numdnn_cuda.target import Target

from .checks import assert_no_local_memory

ARCHITECTURES = ("sm_75", "sm_80", "sm_90a")


@functools.cache
def assembled(kernel, signature, target):
    ptx = to_ptx(kernel, signature, target)
    cubin, report = (with_ptxas if is_left_to_the_loader(ptx) else assemble_offline)(ptx, target)
    assert cubin.startswith(b"\x7fELF")
    return ptx, report


class Inspector(OfflineGpu):
    """Keeps each kernel's PTX and the assembler's report."""

    def __init__(self, architecture):
        super().__init__(architecture)
        self.kernels = {}

    def recipes(self, kernel, signature):
        return []

    def bind(self, kernel, signature, blocks, arguments):
        assert kernel.shared_bytes <= self.target.shared_bytes
        if kernel not in self.kernels:
            self.kernels[kernel] = assembled(kernel, signature, self.target)


def images(channels, side, last=True, dtype="float16"):
    if last:
        return np.empty((32, side, side, channels), dtype).transpose(0, 3, 1, 2)
    return np.empty((32, channels, side, side), dtype)


def convolution(x, filters, size, groups=1, **options):
    weight = np.empty((filters, size, size, x.shape[1] // groups), x.dtype).transpose(0, 3, 1, 2)
    return "conv", x, (weight,), {"padding": size // 2, "groups": groups, **options}


ONES = np.ones(64, np.float32)
LAYERS = {
    "dense": convolution(images(256, 14), 256, 3),
    "stem": convolution(images(3, 224), 64, 7, stride=2),
    "pointwise, channels first": convolution(images(128, 28, False, "float32"), 128, 1),
    "depthwise": convolution(images(128, 56), 128, 3, 128),
    "depthwise, strided": convolution(images(64, 112, False, "float32"), 64, 3, 64, stride=2),
    "depthwise, large": convolution(images(64, 28), 64, 13, 64),
    "plain": convolution(images(16, 14, False, "float64"), 16, 3, stride=2),
    "max_pool": ("max_pool", images(64, 112), (3,), {"stride": 2, "padding": 1}),
    "avg_pool": ("avg_pool", images(64, 112, False), (3,), {"stride": 2, "padding": 1}),
    "batch_norm": ("batch_norm", images(64, 56), (None, None, ONES, ONES), {"training": True, "activation": "relu"}),
    "group_norm": ("group_norm", images(64, 56), (32, ONES, ONES), {"activation": "silu"}),
    "layer_norm": ("layer_norm", np.empty((4096, 64), "float16"), (64, ONES, ONES), {}),
    "interpolate": ("interpolate", images(64, 28), (56,), {"mode": "linear"}),
    "interpolate, far": ("interpolate", images(64, 2), (64,), {"mode": "linear"}),
    "pad": ("pad", images(64, 28), (1,), {"mode": "reflect"}),
    "grid_sample": ("grid_sample", images(64, 28), (np.empty((32, 28, 28, 2), "float16"),), {"mode": "cubic"}),
    "ctc_loss": ("ctc_loss", np.empty((200, 32, 29), "float32"), (np.ones((32, 50), int), *np.ones((2, 32), int)), {}),
    "softmax": ("softmax", np.empty((512, 1024), "float16"), (), {}),
}


def kernels_of(layer, architecture, precision="tf32"):
    op, x, arguments, options = LAYERS[layer]

    def both_passes(x):
        y, saved = getattr(numdnn, op)(x, *arguments, **options, save=True)
        return getattr(numdnn, f"{op}_backward")(y, saved)

    with numdnn.options(precision=precision):
        tasks = numdnn.capture(both_passes, x)._tasks
    buffers = {t.buffer for task in tasks for t in task.problem.tensors.values() if isinstance(t.buffer, str)}
    make_plan(tasks, device := Inspector(architecture), list(buffers))
    return device.kernels


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_assembles_without_local_memory(layer, architecture):
    kernels = kernels_of(layer, architecture)
    assert kernels
    assert_no_local_memory(kernels)
    for kernel, (_, report) in kernels.items():
        assert "serialized" not in report, f"{kernel}\n{report}"
    if layer == "dense":
        text = "".join(ptx for ptx, _ in kernels.values())
        tiers = {"sm_75": (False, False), "sm_80": (True, False), "sm_90a": (False, True)}
        assert ("mma.sync" in text, "wgmma.mma_async" in text) == tiers[architecture]


def test_split_products_assemble_without_local_memory():
    kernels = kernels_of("pointwise, channels first", "sm_90a", "default")
    assert_no_local_memory(kernels)
    assert {"conv.tf32.convolve_split", "conv.tf32.correlate"} <= {kernel.factory for kernel in kernels}
    assert not any("serialized" in report for _, report in kernels.values())


def test_the_mma_tier_assembles_for_blackwell():
    """Both of its families take the same PTX."""
    kernels = kernels_of("dense", "sm_120")
    assert_no_local_memory(kernels)
    assert any("mma.sync" in ptx for ptx, _ in kernels.values())
    assert_no_local_memory({k: (ptx, assemble_offline(ptx, Target.of(100))[1]) for k, (ptx, _) in kernels.items()})


def test_each_barrier_of_a_ring_is_declared():
    rings = {k: ptx for k, (ptx, _) in kernels_of("dense", "sm_90a").items() if "mbarrier.init" in ptx}
    assert rings
    for kernel, ptx in rings.items():
        shape = kernel.options[1]
        assert ptx.count("mbarrier.init") >= 2 * getattr(shape, "tile", shape).stages


def test_a_ceiling_lowers_the_tier(monkeypatch):
    monkeypatch.setenv("NUMDNN_CUDA_ARCH", "sm_80")
    assert OfflineGpu("sm_90a").target.tiers == ["portable", "mma"]
    monkeypatch.setenv("NUMDNN_CUDA_ARCH", "hopper")
    with pytest.raises(numdnn.ArgumentError, match="NUMDNN_CUDA_ARCH='hopper'"):
        OfflineGpu("sm_90a")
