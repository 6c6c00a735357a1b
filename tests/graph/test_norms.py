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


def trained(x):
    return numdnn.batch_norm(x, None, None, training=True, activation="relu")


def test_in_training_the_convolution_gives_the_moments(planned, normal):  # noqa: F811
    weight = normal(8, 8, 3)
    conv, norm = planned(lambda x: (trained(numdnn.conv(x, weight)),), normal(2, 8, 9))
    assert conv.moments and norm.moments.buffer == conv.moments.buffer


def dense_block(weights, spoil=False):
    """Each layer reads all the channels before its own."""

    def block(x):
        features = numdnn.activation(x, "tanh") if spoil else x
        for count, weight in zip((4, 6), weights, strict=True):
            numdnn.conv(trained(features[:, :count]), weight, out=features[:, count : count + 2])
            if spoil:
                numdnn.activation(features[:, :2], "tanh", out=features[:, :2])
        return (trained(features[:, :8]),)

    return block


def test_the_norms_of_a_concatenation_find_the_moments_of_each_channel_once(planned, normal):  # noqa: F811
    problems = planned(dense_block([normal(2, 4, 1), normal(2, 6, 1)]), normal(3, 8, 5))
    norms = [problem for problem in problems if problem.op == "batch_norm"]
    assert len(norms) == 3 and all(norm.moments for norm in norms)
    assert [problem.moments.shape[1] for problem in problems if problem.op in ("moments", "conv")] == [4, 2, 2]


def test_channels_that_have_changed_get_new_moments(planned, normal):  # noqa: F811
    problems = planned(dense_block([normal(2, 4, 1), normal(2, 6, 1)], spoil=True), normal(3, 8, 5))
    assert not problems[-1].moments
