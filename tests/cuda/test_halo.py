"""3×3 convolution with narrow groups: emulated, assembled, and ranked."""

import re

import pytest

from numdnn import testing

from . import test_assembly
from .emulator import EmulatedGpu
from .test_assembly import convolution, images
from .test_bundle import offers_for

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
    (case,) = testing.cases(pattern)
    outcomes = testing.verify(case, "cuda", backend="cuda", candidates=CASES[pattern])
    served = {line.split()[0] for outcome in outcomes for line, name in outcome.choices if name == CASES[pattern]}
    assert served == {"conv", "conv_backward_input", "conv_backward_weight"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_takes_it_and_uses_no_local_memory(layer, monkeypatch):
    monkeypatch.setattr(test_assembly, "LAYERS", LAYERS)
    kernels = test_assembly.kernels_of(layer, "sm_90a")
    assert {"halo.convolve", "halo.correlate"} <= {kernel.factory for kernel in kernels}
    for kernel, (_, report) in kernels.items():
        assert re.search(r"(\d+) bytes stack frame", report)[1] == "0", f"{kernel}\n{report}"


def test_strict_precision_leaves_it_only_the_weight_gradient():
    offers = offers_for(4, "strict")
    assert [op for op, names in offers.items() if any("halo" in name for name in names)] == ["conv_backward_weight"]
