"""3×3 convolution with narrow groups: emulated and assembled."""

import pytest

from . import test_assembly
from .checks import assert_no_local_memory, assert_serves_every_pass
from .emulator import EmulatedGpu
from .test_assembly import convolution, images

CASES = {
    "grouped/2x128x7x7,*float16,last,*": "halo/32",
    "grouped/1x64x9x9,*float16,last,*": "halo/64",
    "grouped/5x80x6x11,*": "halo/32",
    "grouped/3x96x8x37,*": "halo/16",
}
LAYERS = {f"groups of {width}": convolution(images(32 * width, 14), 32 * width, 3, 32) for width in (4, 32)}


@pytest.mark.parametrize("pattern", CASES)
def test_emulated(pattern, as_cuda):
    as_cuda(EmulatedGpu(80))
    assert_serves_every_pass(pattern, CASES[pattern])


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_takes_it_and_uses_no_local_memory(layer, monkeypatch):
    monkeypatch.setattr(test_assembly, "LAYERS", LAYERS)
    kernels = test_assembly.kernels_of(layer, "sm_90a")
    assert {"conv.halo.convolve", "conv.halo.correlate"} <= {kernel.factory for kernel in kernels}
    assert_no_local_memory(kernels)
