"""Every gradient against central differences, in float64 on the CPU backend."""

import numpy as np
import pytest

import numdnn
from numdnn.backend.activations import KINDS

from .plain import has_gradient, ops_beyond, plain_case

STEP = 1e-6
IMAGE = {"x": (2, 3, 5, 4)}
NORM = IMAGE | {"weight": (3,), "bias": (3,)}
TRAINING = {"running_mean": None, "running_var": None, "training": True}
CALLS = [
    ("conv", IMAGE | {"weight": (2, 3, 3, 2), "bias": (2,), "residual": (2, 2, 3, 3)}, {"stride": 2, "padding": 1}),
    ("conv", {"x": (1, 4, 9), "weight": (6, 2, 3)}, {"groups": 2, "dilation": 2, "activation": "relu"}),
    ("conv", IMAGE | {"weight": (6, 1, 3, 3), "bias": (6,)}, {"groups": 3, "padding": "same", "activation": "silu"}),
    ("conv", {"x": (1, 3, 4, 3, 2), "weight": (2, 2, 2, 2, 2)}, {"channel_axis": -1}),
    ("conv_transpose", IMAGE | {"weight": (3, 2, 3, 2), "bias": (2,)}, {"stride": 2, "output_padding": 1}),
    ("linear", {"x": (2, 3, 4), "weight": (5, 4), "bias": (5,), "residual": (2, 3, 5)}, {"activation": "tanh"}),
    ("matmul", {"a": (2, 1, 3, 4), "b": (3, 4, 2), "bias": (2,), "residual": (3, 1)}, {"activation": "tanh"}),
    ("matmul", {"a": (4,), "b": (2, 4, 3)}, {}),
    ("take", IMAGE, {"indices": np.array([[4, 0], [-1, 2]]), "axis": 2}),
    ("max_pool", IMAGE, {"kernel_size": 3, "stride": 2, "padding": 1}),
    ("avg_pool", IMAGE, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ("adaptive_max_pool", IMAGE, {"output_size": 3}),
    ("adaptive_avg_pool", IMAGE, {"output_size": 3}),
    ("softmax", IMAGE, {"axis": 1}),
    ("transform", IMAGE, {"order": "channels_last", "scale": 0.5}),
    ("batch_norm", NORM, TRAINING | {"activation": "relu"}),
    ("batch_norm", NORM | {"residual": IMAGE["x"]}, TRAINING | {"activation": "silu"}),
    ("batch_norm", NORM, {"running_mean": np.array([0.1, -1, 2]), "running_var": np.array([0.5, 1, 3])}),
    ("group_norm", {"x": (2, 6, 3, 2), "weight": (6,), "bias": (6,)}, {"num_groups": 2, "activation": "silu"}),
    ("layer_norm", IMAGE | {"weight": (5, 4), "bias": (5, 4)}, {"normalized_shape": (5, 4)}),
    ("rms_norm", IMAGE | {"weight": (3,)}, {"normalized_shape": 3, "axis": 1}),
    ("add", {"a": (2, 1, 4), "b": (3, 1)}, {"alpha": -0.5}),
    ("multiply", {"a": (2, 1, 4), "b": (3, 4)}, {}),
    ("sum", IMAGE, {"axis": (0, 2)}),
    ("interpolate", IMAGE, {"size": (3, 9), "mode": "linear"}),
    ("interpolate", IMAGE, {"size": (7, 3)}),
    *(("activation", {"x": (60,)}, {"kind": kind}) for kind in KINDS),
]
ELSEWHERE = ("lstm", "gru", "rnn", "concat", "elementwise", "ctc_loss")  # In ops/.
CALLS += [
    (case.op, {name: entry.shape for name, entry in case.inputs.items()}, case.attributes)
    for case in (plain_case(op) for op in ops_beyond([*ELSEWHERE, *(op for op, _, _ in CALLS)]) if has_gradient(op))
]


@pytest.mark.parametrize(("op", "shapes", "options"), CALLS, ids=[options.get("kind", op) for op, _, options in CALLS])
def test_gradient(op, shapes, options, normal):
    arrays = {
        name: normal(*shape, dtype="float64") * (3 if op == "activation" else 1) for name, shape in shapes.items()
    }
    function = getattr(numdnn, op)
    with numdnn.options(backend="cpu"):
        y, saved = function(**arrays, **options, save=True)
        dy = normal(*y.shape, dtype="float64")
        gradients = getattr(numdnn, f"{op}_backward")(dy, saved)
        for name, array in arrays.items():
            differences = np.empty(array.shape)
            for index in np.ndindex(array.shape):
                centre, sides = array[index], []
                for value in (centre + STEP, centre - STEP):
                    array[index] = value
                    sides.append(function(**arrays, **options, save=True)[0])
                array[index] = centre
                differences[index] = np.vdot(sides[0] - sides[1], dy) / (2 * STEP)
            np.testing.assert_allclose(getattr(gradients, name), differences, rtol=1e-6, atol=1e-7, err_msg=name)


def test_every_backward_function_is_checked():
    checked = {*ELSEWHERE, *(op for op, _, _ in CALLS)}
    assert {f"{op}_backward" for op in checked} == {name for name in numdnn.__all__ if name.endswith("_backward")}
