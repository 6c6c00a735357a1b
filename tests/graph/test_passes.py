"""What each pass makes of a small graph, and what it must leave alone."""

import numpy as np
import pytest

import numdnn
from numdnn._graph.blocks import placed
from numdnn._graph.graph import Graph, Stage
from numdnn._graph.passes import optimised
from numdnn._graph.uses import Uses
from numdnn._graph.views import meet
from numdnn._runtime import choosing, registry
from numdnn._runtime.options import changed
from numdnn.backend import CHANNELS_LAST
from numdnn.backend.planner import scratch

from ..growth import planning_cost

pytestmark = pytest.mark.usefixtures("reference")


@pytest.fixture
def planned(monkeypatch):
    """`planned(function, *inputs)` gives the problems that a replay runs, having checked its results."""

    def run(function, *inputs):
        choices = []
        with changed(passes=False):
            expected = numdnn.capture(function, *inputs)(*inputs)
        monkeypatch.setattr(choosing, "_log_choice", choices.append)
        results = numdnn.capture(function, *inputs)(*inputs)
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4)
        return [choice.problem for choice in choices]

    return run


def ops(problems):
    return " ".join(problem.op for problem in problems)


def last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def test_a_bias_a_residual_and_an_activation_become_the_epilogue(planned, normal):
    weight, bias = normal(8, 8, 3, 3), normal(8, 1, 1)

    def block(x):
        return (numdnn.activation(numdnn.add(x, numdnn.add(numdnn.conv(x, weight, padding=1), bias)), "relu6"),)

    (conv,) = planned(block, normal(2, 8, 5, 5))
    assert conv.bias and conv.residual and conv.activation.kind == "relu6"


def test_a_chain_of_the_result_alone_becomes_the_epilogue(planned, normal):
    weight = normal(8, 8, 3, 3)

    def block(x):
        y = numdnn.elementwise(lambda z: 0.5 * z - 1, numdnn.conv(x, weight, padding=1))
        return (numdnn.multiply(y, numdnn.activation(y, "tanh")),)

    (conv,) = planned(block, last(normal(2, 8, 5, 5)))
    assert conv.activation.function.op == "multiply"


def test_a_scaled_sum_is_no_residual():
    one = np.ones((1, 1, 1), "float32")
    replay = numdnn.capture(lambda x, b: numdnn.add(numdnn.conv(x, 2 * one), b, alpha=0.25), one, one)
    assert replay(one, 4 * one) == 3


def test_a_result_that_is_also_returned_stays(planned, normal):
    weight = normal(8, 8, 1)
    assert (
        ops(planned(lambda x: (y := numdnn.conv(x, weight), numdnn.activation(y, "relu")), normal(2, 8, 5)))
        == "conv map"
    )


def test_a_replay_may_write_over_the_input_of_a_layer_before_its_last(normal):
    x, weight = normal(1, 4, 9), normal(4, 4, 3)

    def function(x):
        return numdnn.activation(numdnn.conv(x, weight, padding=1), "relu")

    expected = function(x)
    with changed(backend=None):  # The reference reads all before it writes, and would hide a fault.
        numdnn.capture(function, x)(x, out=x)
    np.testing.assert_allclose(x, expected, atol=1e-5)


def test_a_chain_is_one_map_and_its_sum_joins_it(planned, normal):
    def chain(a, b):
        y = numdnn.multiply(numdnn.activation(numdnn.add(a, b), "tanh"), a)
        return y, numdnn.sum(y, 0)

    assert ops(planned(chain, normal(6, 8), normal(8))) == "reduce"


@pytest.mark.parametrize("kind", ["relu", "silu"])
def test_a_norm_takes_in_its_activation_in_both_directions(kind, planned, normal):
    weight, bias = normal(2, 8)

    def step(x, dy):
        z, norm = numdnn.batch_norm(x, None, None, weight, bias, training=True, save=True)
        y, activation = numdnn.activation(z, kind, save=True)
        return y, numdnn.batch_norm_backward(numdnn.activation_backward(dy, activation).x, norm).x

    forward, backward = planned(step, normal(4, 8, 3), normal(4, 8, 3))
    assert forward.activation.kind == backward.activation.kind == kind
    assert backward.y is None and backward.dweight is None


def test_a_norm_between_casts_reads_and_writes_halves(planned, normal):
    def step(x, dy):
        y, saved = numdnn.layer_norm(numdnn.transform(x, dtype="float32"), 8, save=True)
        dx = numdnn.layer_norm_backward(numdnn.transform(dy, dtype="float32"), saved).x
        return numdnn.transform(y, dtype="float16"), numdnn.transform(dx, dtype="float16")

    assert ops(planned(step, *normal(2, 5, 8, dtype="float16"))) == "layer_norm layer_norm_backward"


@pytest.mark.parametrize(("count", "dtype", "launches"), [(8, "float32", 1), (41, "float16", 1), (41, "float32", 2)])
def test_a_mean_is_one_sum_unless_its_roundings_would_show(count, dtype, launches, planned):
    def mean(x):
        return (numdnn.transform(numdnn.sum(x, 0), scale=1 / count),)

    assert len(planned(mean, np.ones((count, 2), dtype))) == launches


def test_a_norm_whose_weight_alone_is_cast_stays_as_it_is(planned, normal):
    def step(x, dy, weight):
        _, saved = numdnn.layer_norm(x, 8, numdnn.transform(weight, dtype="float32"), save=True)
        return numdnn.layer_norm_backward(dy, saved, ("weight",))[1:2]

    assert planned(step, *normal(2, 5, 8), normal(8, dtype="float16"))[-1].x.dtype == "float32"


def test_a_rounding_stays_if_it_is_a_conversion_or_another_reader_sees_it(normal):
    def remainders(x, half):
        rounded = numdnn.transform(numdnn.transform(numdnn.add(x, x), dtype="float16"), dtype="float32")
        square = numdnn.multiply(half, half)
        is_whole = numdnn.elementwise(lambda y: y == np.floor(y), numdnn.elementwise(lambda y: y + 1024, half))
        return numdnn.add(rounded, x, alpha=-2.0), square, numdnn.transform(square, dtype="float32"), is_whole

    inputs = normal(40), abs(normal(40, dtype="float16"))
    for fused, apart in zip(numdnn.capture(remainders, *inputs)(*inputs), remainders(*inputs), strict=True):
        np.testing.assert_array_equal(fused, apart)


@pytest.mark.parametrize(("training", "last_op"), [(True, "map"), (False, "reduce")])
def test_the_gradient_of_a_bias_before_a_training_norm_reads_no_image(training, last_op, planned, normal):
    def step(x, dy):
        _, saved = numdnn.batch_norm(x, *np.ones((4, 8), "float32"), training=training, save=True)
        gradients = numdnn.batch_norm_backward(dy, saved)
        return *gradients[:3], numdnn.sum(gradients.x, (0, 2))

    x, dy = normal(2, 4, 8, 3)
    dy[1, 2, 0] = np.nan
    assert planned(step, x, dy)[-1].op == last_op


@pytest.mark.parametrize(("groups", "last_op"), [(8, "map"), (4, "reduce")])
def test_nor_does_that_of_a_bias_before_an_instance_norm(groups, last_op, planned, normal):
    def step(x, dy):
        _, saved = numdnn.group_norm(x, groups, *np.ones((2, 8), "float32"), save=True)
        gradients = numdnn.group_norm_backward(dy, saved)
        return *gradients, numdnn.sum(gradients.x, (0, 2))

    x, dy = normal(2, 4, 8, 3)
    x[1, 2, 0] = np.inf
    assert planned(step, x, dy)[-1].op == last_op


def test_an_input_gradient_is_added_to_the_shortcuts(planned, normal):
    weight = normal(8, 8, 1)

    def step(dy):
        shortcut, inner = numdnn.activation(dy, "relu"), numdnn.conv(dy, weight)
        return (numdnn.conv(numdnn.add(numdnn.conv_backward_input(inner, weight, dy.shape), shortcut), weight),)

    problems = planned(step, last(normal(2, 8, 5)))
    assert ops(problems) == "map conv conv_backward_input conv" and problems[2].accumulate


def test_a_growing_concatenation_copies_nothing(planned, normal):
    weights = [normal(8, 8 * max(count, 1), 1, 1) for count in range(5)]

    def dense_block(x):
        features = [numdnn.conv(x, weights[0])]
        for weight in weights[1:]:
            features.append(numdnn.conv(numdnn.concat(features, 1), weight))
        return (numdnn.concat(features, 1),)

    assert ops(planned(dense_block, last(normal(2, 8, 3, 3)))) == "conv conv conv conv conv"


def test_a_concatenation_that_no_convolution_reads_copies_nothing(planned, normal):
    weight = normal(8, 8, 1, 1)

    def head(x):
        first = numdnn.conv(x, weight)
        return (numdnn.adaptive_avg_pool(numdnn.concat([first, numdnn.conv(first, weight)], 1), 1),)

    assert ops(planned(head, normal(2, 8, 3, 3))) == "conv conv avg_pool"


def test_images_between_dense_layers_have_their_channels_last(planned, normal):
    weight = normal(8, 8, 3, 3)

    def network(x):
        y = numdnn.conv(x, weight, padding=1)
        return (numdnn.conv(numdnn.multiply(numdnn.max_pool(y, 1), y), weight),)

    first, pool, product, final = planned(network, normal(2, 8, 5, 5))
    assert all(t.is_dense(CHANNELS_LAST) for t in (first.y, pool.y, final.x)) and final.y.is_dense()
    assert len({t.strides for t in product.tensors.values()}) == 1


def test_weights_are_cast_in_one_launch(planned, normal):
    weights = [normal(4, 4, 1) / 4 for _ in range(3)]

    def network(x):
        for weight in weights:
            x = numdnn.conv(x, numdnn.transform(weight, dtype="float64"))
        return (x,)

    assert ops(planned(network, normal(1, 4, 5, dtype="float64"))) == "map_each conv conv conv"


def test_casts_come_only_so_long_before_their_time(planned, normal, monkeypatch):
    monkeypatch.setattr("numdnn._graph.maps._MOST_EARLY", 2 * 4 * 4 * 8)
    weights = [normal(4, 4, 1) / 4 for _ in range(4)]

    def network(x):
        for weight in weights:
            x = numdnn.conv(x, numdnn.transform(weight, dtype="float64"))
        return (x,)

    assert ops(planned(network, normal(1, 4, 5, dtype="float64"))) == "map_each conv conv map_each conv conv"


def test_a_write_through_another_closed_over_view_is_seen(normal):
    memory = np.ones(8, "float32")
    whole, part = memory[:], memory[:4]

    def function(x):
        doubled = numdnn.add(whole, whole)
        numdnn.transform(x[:4], out=part)
        return numdnn.add(doubled, x)

    x = np.full(8, 5, "float32")
    assert numdnn.capture(function, x)(x).tolist() == [7] * 8


def test_a_fusion_that_no_backend_takes_is_not_made(plugin, planned, normal):
    source = """
    understands = {**Reference.understands, "conv": "x weight y window"}
    """
    numdnn.add_backend_path(plugin("plain", source))
    weight = normal(4, 4, 1)
    with changed(backend="plain"):
        assert (
            ops(planned(lambda x: (numdnn.activation(numdnn.conv(x, weight), "relu"),), normal(1, 4, 5))) == "conv map"
        )


def layers(count, x, weight):
    """The stages of a training step."""

    def step(x):
        tape = []
        for _ in range(count):
            y, conv = numdnn.conv(x, weight, save=True)
            x, activation = numdnn.activation(numdnn.add(y, x), "relu", save=True)
            tape.append((conv, activation))
        for conv, activation in reversed(tape):
            x = numdnn.conv_backward(numdnn.activation_backward(x, activation).x, conv).x
        return x

    return step


def test_what_a_later_stage_reads_is_kept_in_blocks_that_it_frees_in_turn():
    x, weight = np.empty((64, 64, 4096), "float32"), np.empty((64, 64, 1), "float32")
    tasks = numdnn.capture(layers(8, x, weight), x)._tasks
    graph = Graph([Stage(tasks[:24]), Stage(tasks[24:])], registry.device_named("cpu"))
    stages, blocks = placed(graph)
    assert [len(pieces) for pieces in stages] == [1, 4]
    assert [blocks[0, last] // x.nbytes for last in range(1, 5)] == [2, 2, 2, 2]
    assert not optimised(graph).stages[1].tasks  # Its results are scratch that nothing reads.


def unrolled(count, x, weight):
    """A recurrent layer, whose states are joined."""

    def step(x):
        states = [x]
        for _ in range(count):
            states.append(numdnn.activation(numdnn.add(numdnn.conv(states[-1], weight), x), "tanh"))
        return numdnn.activation(numdnn.concat(states, 2), "relu")

    return step


@pytest.mark.parametrize(("model", "length"), [(layers, 3), (unrolled, 8)])
def test_planning_grows_with_the_length(model, length, normal):
    def cost(count):
        with planning_cost() as found:
            numdnn.capture(model(count, x, weight), x)(x)
        return np.array(found)

    x, weight = normal(2, 4, 2), np.zeros((4, 4, 1), "float32")
    _, short, long = map(cost, (1, length, 10 * length))
    assert all(long < 12 * short), long / short


def test_views_that_meet_are_filed_together():
    random, whole = np.random.default_rng(0), scratch((3, 40, 4), "float32")

    def part():
        view = whole.slice(1, int(random.integers(4, 36)), int(random.integers(1, 4)), int(random.choice([1, 1, -2])))
        return [view, view.slice(0, 1, 1), view.slice(2, 1, 2), whole.slice(0, 2, 1)][random.integers(4)]

    for _ in range(10):
        uses, views = Uses(), [part() for _ in range(30)]
        for number, view in enumerate(views):
            assert set(uses.near(view)) >= {k for k in uses.views if meet(views[k], view)}
            uses.add(number, view)
            uses.remove(int(random.integers(100)))
            assert set(uses.near(view)) <= set(uses.views)
