"""Values in arrays that stand for numbers are checked as the numbers are."""

import numpy as np
import pytest

import numdnn

REALS, BYTES = np.ones((2, 3), np.float32), np.ones((2, 3), np.int8)
STEPS, CELL = np.ones((4, 2, 3), np.float32), [(np.ones((3, 3), np.float32),) * 2]
BAD_SCALES = [0, -1, np.nan, np.inf, 1e-40]

# A call with `out`, the dtype and shape of that, a good array, the name of its argument, and bad values for it.
USES = {
    "quantize": (lambda v, out: numdnn.quantize(REALS, v, axis=0, out=out), BYTES, "float32", "scale", BAD_SCALES),
    "dequantize": (lambda v, out: numdnn.dequantize(BYTES, v, axis=0, out=out), REALS, "float32", "scale", BAD_SCALES),
    "zero points": (
        lambda v, out: numdnn.quantize(REALS, np.ones(2, np.float32), v, axis=0, out=out),
        BYTES,
        "int32",
        "zero_point",
        [300, 128, -129],
    ),
    "linear": (
        lambda v, out: numdnn.quantized_linear(BYTES, BYTES, x_scale=1.0, weight_scale=v, out=out),
        REALS[:, :2],
        "float32",
        "weight_scale",
        BAD_SCALES,
    ),
    "rnn": (
        lambda v, out: numdnn.rnn(STEPS, CELL, lengths=v, out=(out, None)),
        STEPS,
        "int64",
        "lengths",
        [5, -1, 2**40],
    ),
}


@pytest.fixture(autouse=True)
def reference():
    with numdnn.options(backend="reference"):
        yield


@pytest.mark.parametrize("way", ["array", "constant", "replay", "replay of a view", "closed over", "nested"])
@pytest.mark.parametrize("use", USES)
def test_a_bad_value_is_refused_on_any_call_and_nothing_is_written(use, way):
    function, like, dtype, name, bad = USES[use]
    values, out = np.ones(2, dtype), np.zeros_like(like)
    replay, closed = numdnn.capture(function, values, out), numdnn.capture(lambda out: function(values, out), out)
    nested = numdnn.capture(replay, values, out)
    call = {
        "array": lambda: function(values, out),
        "constant": lambda: function(numdnn.constant(np.tile(values, 2))[2:], out),
        "replay": lambda: replay(values, out),
        "replay of a view": lambda: replay(np.repeat(values, 2)[::2], out),
        "closed over": lambda: closed(out),
        "nested": lambda: nested(values, out),
    }[way]
    call()
    assert out.any()
    out[...] = 0
    for values[1] in bad:
        with pytest.raises(numdnn.ArgumentError, match=rf"{name}\[1\]=\S+ must be"):
            call()
    assert not out.any()


def test_a_constant_is_refused_every_time_and_held_to_each_limit():
    lengths = numdnn.constant(np.array([4, 1]))
    numdnn.rnn(STEPS, CELL, lengths=lengths)
    for _ in range(2):
        with pytest.raises(numdnn.ArgumentError, match=r"rnn: lengths\[0\]=4 must be from 0 to 3"):
            numdnn.rnn(STEPS[:3], CELL, lengths=lengths)


def test_a_scale_with_no_axes_is_checked():
    with pytest.raises(numdnn.ArgumentError, match=r"scale=0\.0 must be positive"):
        numdnn.quantize(REALS, np.array(0, np.float32))


@pytest.mark.parametrize("room", [None, np.zeros(2, np.float32)])
def test_scales_that_a_replay_computes_are_checked_once_they_exist(room):
    replay = numdnn.capture(lambda x: numdnn.quantize(x, numdnn.sum(x, 1, out=room), axis=0), REALS)
    assert replay(np.array([[1, 1, -1], [4, -2, 0]], np.float32)).tolist() == [[1, 1, -1], [2, -1, 0]]
    with pytest.raises(numdnn.ArgumentError, match=r"scale\[0\]=-3.0 must be positive"):
        replay(-REALS)


def test_a_computed_scale_is_checked_between_compiled_kernels():
    with numdnn.options(backend="cpu"):
        replay = numdnn.capture(lambda x: numdnn.quantize(x, numdnn.sum(x, 1), axis=0), REALS)
        with pytest.raises(numdnn.ArgumentError, match="must be positive"):
            replay(-REALS)


@pytest.mark.gpu
def test_a_constant_on_a_gpu_is_checked():
    x, good, bad = (numdnn.constant(np.array(values, np.float32), "cuda") for values in ([2, 6], [1, 2], [1, 0]))
    with numdnn.options(backend="cuda"):
        assert numdnn.quantize(x, good, axis=0).to_numpy("cpu").tolist() == [2, 3]
        with pytest.raises(numdnn.ArgumentError, match=r"scale\[1\]=0.0 must be positive"):
            numdnn.quantize(x, bad, axis=0)
