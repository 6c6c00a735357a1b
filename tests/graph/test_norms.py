"""What a batch norm leaves to the convolution before it."""

import numpy as np
import pytest

import numdnn

from .test_passes import last, ops, planned  # noqa: F401

pytestmark = pytest.mark.usefixtures("reference")


def test_outside_training_norms_become_scales_from_one_launch(planned, normal):  # noqa: F811
    layers = [(normal(8, 8, 3, 3), normal(8), normal(8), np.exp(normal(8)), normal(8), normal(8)) for _ in range(2)]

    def block(x):
        y = x
        for weight, bias, *statistics in layers:
            y = numdnn.batch_norm(numdnn.conv(y, weight, bias, padding=1), *statistics)
            y = numdnn.activation(numdnn.add(y, x), "relu")
        return (y,)

    problems = planned(block, last(normal(2, 8, 5, 5)))
    assert ops(problems) == "map_each conv conv"
    assert all(conv.scales and conv.residual and conv.activation.kind == "relu" for conv in problems[1:])


@pytest.mark.parametrize(("activation", "eps"), [("relu", 1e-5), (None, 0.0)])
def test_a_norm_stays_after_an_activation_or_without_eps(activation, eps, planned, normal):  # noqa: F811
    weight, mean, variance = normal(8, 8, 1), normal(8), np.exp(normal(8))

    def block(x):
        return (numdnn.batch_norm(numdnn.conv(x, weight, activation=activation), mean, variance, eps=eps),)

    assert ops(planned(block, normal(2, 8, 5))) == "conv batch_norm"
