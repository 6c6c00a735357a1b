"""A convolution's `scales`, which only the graph's passes set, in each kernel that ends in the epilogue."""

import numpy as np
import pytest

import numdnn
from numdnn._ops.conv.layer import grouped
from numdnn._runtime.calling import execute
from numdnn._runtime.description import Op
from numdnn.backend import Activation, Window
from numdnn.backend.problems.conv import Conv


def _describe(call, x, weight, scales, bias, residual, groups):
    y, window = call.result(residual.shape, x.dtype, x.order), Window((1, 3, 3), before=(0, 1, 1), after=(0, 1, 1))
    given = {"scales": scales, "bias": bias, "residual": residual, "activation": Activation("relu")}
    call.run(Conv(x=x, weight=grouped(weight, groups), y=y, window=window, **given))


SCALED = Op("scaled", _describe, ("x", "weight", "scales", "bias", "residual"))


@pytest.mark.parametrize(
    ("algorithm", "inputs", "outputs", "groups"),
    [
        ("gemm/nhwc", 400, 22, 2),  # Its sums are of several slabs.
        ("gemm/nchw", 6, 22, 2),
        ("winograd/nhwc", 16, 22, 1),
        ("depthwise/nhwc/*x*", 32, 32, 32),
        ("depthwise/nhwc/*any", 19, 19, 19),
        ("depthwise/nchw", 5, 10, 5),
    ],
)
def test_scales_come_before_the_bias(algorithm, inputs, outputs, groups, normal):
    x, residual, weight = (
        normal(2, inputs, 1, 9, 11),
        normal(2, outputs, 1, 9, 11),
        normal(outputs, inputs // groups, 3, 3),
    )
    for bias in (normal(outputs), None):
        arrays = x, weight, normal(outputs), bias, residual
        with numdnn.options(backend="reference"):
            expected = execute(SCALED, arrays, (groups,))
        with numdnn.options(algorithm=algorithm):
            np.testing.assert_allclose(execute(SCALED, arrays, (groups,)), expected, atol=1e-5 * expected.max())
