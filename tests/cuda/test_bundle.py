"""Narrow groups in bundles, emulated. A GPU runs the case table's rows with `wgmma` too."""

import pytest

import numdnn
from numdnn._runtime.choosing import proposals
from numdnn_cuda.offline import OfflineGpu

from .checks import assert_serves_every_pass
from .emulator import EmulatedGpu
from .test_assembly import convolution, images

CASES = ["grouped/2x128x7x7,*float16,last,*", "grouped/1x64x9x9,*float16,last,*"]


@pytest.mark.parametrize("pattern", CASES)
def test_emulated(pattern, as_cuda):
    as_cuda(EmulatedGpu(80))
    assert_serves_every_pass(pattern, "bundle/mma/64x64")


def offers_for(width):
    """For each pass of a ResNeXt layer on Hopper, the names of its candidates."""
    _, x, (weight,), options = convolution(images(32 * width, 14), 32 * width, 3, 32, stride=2)

    def both_passes(x):
        return numdnn.conv_backward(*numdnn.conv(x, weight, **options, save=True))

    problems = numdnn.capture(both_passes, x)._problems
    offers = {problem.op: proposals(problem, OfflineGpu("sm_90a"), "cuda") for problem in problems}
    return {op: [offer.name for offer in each if hasattr(offer, "build")] for op, each in offers.items()}


@pytest.mark.parametrize("width", [4, 8, 16, 32])
def test_bundles_are_the_first_guess_at_stride_2_but_for_the_input_gradient(width):
    guesses = {op: names[0].rpartition("/")[0] for op, names in offers_for(width).items()}
    assert guesses == {"conv": "bundle/wgmma", "conv_backward_input": "halo", "conv_backward_weight": "bundle/wgmma"}


@pytest.mark.parametrize(
    ("width", "first", "last"), [(24, "gemm/mma", "bundle/wgmma"), (64, "gemm/wgmma", "gemm/portable")]
)
def test_wider_groups_go_unbundled(width, first, last):
    offers = offers_for(width)
    if width == 24:  # Only its weight gradient gains by bundles of 192.
        assert offers.pop("conv_backward_weight")[0].startswith("bundle/wgmma")
    for names in offers.values():
        assert names[0].startswith(first) and names[-1].startswith(last)
