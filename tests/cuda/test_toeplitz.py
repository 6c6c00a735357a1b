"""Large depthwise filters as Toeplitz products: emulated, assembled, and ranked."""

import numpy as np
import pytest

import numdnn
from numdnn._runtime.choosing import proposals
from numdnn_cuda.offline import OfflineGpu
from numdnn_cuda.ops.conv import toeplitz
from numdnn_cuda.ops.conv.toeplitz_geometry import STRIPES, Forward, Gradient, steps_for
from numdnn_cuda.skeletons.contraction.fragments import BLOCK, RUN
from numdnn_cuda.target import Target

from . import test_assembly
from .checks import assert_no_local_memory, assert_serves_every_pass
from .emulator import EmulatedGpu
from .test_assembly import convolution, images

CASES = {
    "depthwise/3x3x20x24,*": "toeplitz/16x16",
    "depthwise/1x2x53x56,*": "toeplitz/56x64",
    "depthwise/2x2x13x19,*": "toeplitz/32x32",
    "depthwise/1x2x60x68,*": "toeplitz/32x32",
    "depthwise/9x2x488,*": "toeplitz/16x256",
}
LINES = "conv", np.empty((16, 64, 4096), "float16"), (np.empty((64, 1, 31), "float16"),), {"padding": 15, "groups": 64}
LAYERS = {
    "31x31": convolution(images(64, 56), 64, 31, 64),
    "13x13": convolution(images(64, 56, False), 64, 13, 64),
    "half vectors": convolution(images(64, 28), 64, 29, 64),
    "no vectors": convolution(images(64, 14), 64, 27, 64),
    "lines": LINES,
}


@pytest.mark.parametrize("pattern", CASES)
def test_emulated(pattern, as_cuda):
    as_cuda(EmulatedGpu(80))
    assert_serves_every_pass(pattern, CASES[pattern])


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_takes_it_and_uses_no_local_memory(layer, monkeypatch):
    monkeypatch.setattr(test_assembly, "LAYERS", LAYERS)
    kernels = test_assembly.kernels_of(layer, "sm_90a")
    assert {"conv.toeplitz.convolve", "conv.toeplitz.correlate"} <= {kernel.factory for kernel in kernels}
    assert_no_local_memory(kernels)


@pytest.mark.parametrize("tile", toeplitz._TILES)
def test_the_largest_filter_fits_and_the_stripes_share_no_bank(tile):
    size, shape = toeplitz._LARGEST, (tile.rows // STRIPES, tile.columns)
    forward = Forward(*shape, size, steps_for(BLOCK, size, RUN - 1), RUN)
    gradient = Gradient(*shape, toeplitz._MOST_ROWS, steps_for(RUN, size, RUN - 1), RUN)
    assert max(forward.shared_bytes, gradient.shared_bytes) <= Target(86, 80).shared_bytes
    for layout in (forward.inputs, gradient.inputs, gradient.slopes):
        assert (layout.tall * layout.pitch + layout.skew) % (2 * RUN) == RUN


def offers_for(layer, architecture="sm_90a", precision="default"):
    """For each pass, the families of its candidates."""
    _, x, (weight,), options = layer

    def both_passes(x):
        return numdnn.conv_backward(*numdnn.conv(x, weight, **options, save=True))

    with numdnn.options(precision=precision):
        problems = numdnn.capture(both_passes, x)._problems
    offers = [proposals(problem, OfflineGpu(architecture), "cuda") for problem in problems]
    assert len(offers) == 3
    return [[offer.name.split("/")[0] for offer in each if hasattr(offer, "build")] for each in offers]


def test_tiles_that_are_mostly_empty_come_second():
    for families in offers_for(convolution(images(64, 3), 64, 9, 64)):
        assert families[0] == "strip" and "toeplitz" in families


@pytest.mark.parametrize(
    ("layer", "conditions"),
    [
        (LAYERS["31x31"], {"architecture": "sm_75"}),
        (convolution(images(64, 56, dtype="float32"), 64, 31, 64), {"precision": "tf32"}),
        (convolution(images(64, 56), 64, 13, 64, dilation=2), {}),
        (convolution(images(64, 56), 128, 13, 64), {}),
    ],
    ids=["sm_75", "float32", "dilated", "multiplier"],
)
def test_what_it_does_not_serve(layer, conditions):
    assert not any("toeplitz" in families for families in offers_for(layer, **conditions))
