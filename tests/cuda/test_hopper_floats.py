"""float32 on Hopper's tensor cores, emulated and on a card."""

import numpy as np
import pytest

from numdnn.backend.problems.conv import ConvBackwardInput, ConvBackwardWeight

from .fused import candidates, check, conv, drawn
from .test_hopper import hopper


def weight_gradient(p):
    return ConvBackwardWeight(dy=p.y, x=p.x, dweight=p.weight, window=p.window, precision=p.precision)


def input_gradient(p):
    return ConvBackwardInput(dy=p.y, weight=p.weight, dx=p.x, window=p.window, precision=p.precision)


def check_range(device, problem, algorithm):
    """A split would make Inf - Inf, overflow, and lose the last bits of the smallest values."""
    x = drawn(problem)["x"]
    x[0, 3, 0, 4, 4], x[0, 4, 0, 0, 1], x[1, 5, 0, 2, 2], x[1, 6, 0, 6, 6] = np.inf, -np.inf, np.nan, 1e37
    check(device, problem, algorithm, x=x)
    tiny = {name: t * (1e-41 if name == "x" else 1e30) for name, t in drawn(problem).items() if t.ndim > 4}
    check(device, problem, algorithm, **tiny)


def test_a_split_convolution():
    check_range(hopper(1), conv((2, 36, 7, 7), 36, 3, "float32"), "gemm/wgmma/64x64x4")


def test_a_split_weight_gradient():
    check_range(hopper(), weight_gradient(conv((2, 36, 7, 7), 36, 1, "float32")), "gemm/wgmma/64x64x4")


def test_warpgroups_in_turns():
    problem = conv((3, 8, 15, 15), 36, 1, "float32", has="scales bias residual", activation="relu", precision="tf32")
    check(hopper(1), problem, "gemm/wgmma/256x64x4")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["default", "tf32"])
@pytest.mark.parametrize(("filters", "order"), [(136, "last"), (24, "first")])
def test_every_tile_on_a_card(filters, order, precision, gpu):
    """A block takes several tiles."""
    shape = (24, 36, 47, 49)
    if not gpu.target.has_wgmma:
        pytest.skip("needs Hopper")
    problem = conv(shape, filters, 1, "float32", order, has="scales bias residual", precision=precision)
    small = conv((2, 36, 15, 13), filters, 3, "float32", order, stride=2, precision=precision)
    for each in (problem, weight_gradient(small)):
        for algorithm in candidates(gpu, each, "gemm/wgmma"):
            check(gpu, each, algorithm)
    for each in (small, weight_gradient(small)) if precision == "default" else ():
        check_range(gpu, each, "gemm/wgmma")
    for each in map(input_gradient, (small, conv((2, 3, 21, 19), 32, 7, "float32", order, 1, 2, precision=precision))):
        check(gpu, each, candidates(gpu, each)[0])
