"""Problems that only the graph's passes make, and their check against the oracle."""

from dataclasses import replace

import numpy as np

from numdnn._runtime.choosing import Offers, matches
from numdnn.backend import CHANNELS_FIRST, CHANNELS_LAST, Activation, Window, accumulator_dtype
from numdnn.backend.planner import scratch
from numdnn.backend.problems.conv import Conv
from numdnn.backend.problems.norm import BatchNorm, BatchNormBackward
from numdnn.testing._oracle import Oracle, error_factor

from .maps import run

ORDERS = {"first": CHANNELS_FIRST, "last": CHANNELS_LAST}


def conv(shape, filters, size, dtype, order="last", groups=1, stride=1, activation="identity", has="", **fields):
    """Padded by half a filter. `has` names its optional tensors."""
    (batch, channels, *extent), wide, half = shape, accumulator_dtype(dtype), (0, size // 2, size // 2)
    outputs = batch, filters, 1, *((length - 1) // stride + 1 for length in extent)
    optional = {
        "scales": scratch((filters,), wide),
        "bias": scratch((filters,), wide),
        "residual": scratch(outputs, dtype, ORDERS[order]),
        "moments": scratch((2, filters), wide),
    }
    return Conv(
        x=scratch((batch, channels, 1, *extent), dtype, ORDERS[order]),
        weight=scratch((groups, filters // groups, channels // groups, 1, size, size), dtype, (0, 1, 3, 4, 5, 2)),
        y=scratch(outputs, dtype, ORDERS[order]),
        window=Window((1, size, size), (1, stride, stride), (1, 1, 1), half, half),
        activation=Activation(activation),
        **{name: optional[name] for name in has.split()},
        **fields,
    )


def images(shape, dtype, order, margin=0):
    """With a `margin`, a slice that has so many more channels on each side."""
    (batch, channels, *extent) = shape
    return scratch((batch, channels + 2 * margin, 1, *extent), dtype, ORDERS[order]).slice(1, margin, channels)


def vectors(shape, dtype, names):
    return {name: scratch(shape[1:2], accumulator_dtype(dtype)) for name in names.split()}


def norm(shape, dtype, order="last", margin=0, activation="relu", has="residual"):
    """In training. Each of its images has another pitch."""
    x, residual, y = (images(shape, dtype, order, margin * k) for k in (1, 2, 3))
    optional = {"residual": residual, "moments": scratch((2, shape[1]), accumulator_dtype(dtype))}
    fields = vectors(shape, dtype, "weight bias running_mean running_var mean rstd")
    fields |= {name: optional[name] for name in has.split()}
    return BatchNorm(x=x, y=y, training=True, activation=Activation(activation), **fields)


def norm_gradient(shape, dtype, order="last", margin=0, activation="relu", has="y dresidual"):
    fields = {name: images(shape, dtype, order, margin * k) for k, name in enumerate(f"dy x dx {has}".split(), 1)}
    fields |= vectors(shape, dtype, "weight bias mean rstd dweight dbias")
    return BatchNormBackward(training=True, activation=Activation(activation), **fields)


def candidates(device, problem, pattern="*"):
    names = [name for name in Offers(problem, device, "cuda").candidates if matches(name, pattern)]
    assert names, f"no {pattern} for {problem}"
    return names


def drawn(problem, **given):
    random = np.random.default_rng(0)
    read = {name: t for name, t in problem.tensors.items() if not problem.writes(name) or name.startswith("running")}
    values = {name: random.normal(size=t.shape) for name, t in read.items()}
    return values | {name: abs(values[name]) for name in ("rstd", "running_var") if name in values} | given


def check(device, problem, algorithm, **given):
    """Returns the results."""
    values, results = run(device, problem, drawn(problem, **given), algorithm)
    problem = problem.with_tensors({name: replace(t, buffer=name, offset=0) for name, t in problem.tensors.items()})
    inputs = [(tensor, values.get(name)) for name, tensor in problem.tensors.items()]
    oracle = Oracle(inputs, [(problem, error_factor(problem, [algorithm], False))])
    for name, result in results.items():
        complaint = oracle[problem.tensors[name]].complaint(result)
        assert not complaint, f"{name} of {problem} by {algorithm}: {complaint}"
    return results


def check_moments(device, problem, algorithm):
    """Channel 0 is constant, 1 lies far from zero, and 2 has a NaN. The moments must be those of the stored values."""
    values = drawn(problem)
    weight, bias = values["weight"].reshape(problem.y.shape[1], -1), values["bias"]
    weight[0], bias[:3] = 0, (0.7, 3000, np.nan)
    results = check(device, problem, algorithm, **values)
    y = results["y"].swapaxes(0, 1).reshape(len(bias), -1)
    (mean, variance), deviation = results["moments"], y.std(1)
    assert (mean[0], variance[0]) == (y[0, 0], 0), algorithm
    np.testing.assert_allclose(mean, y.mean(1), 1e-6, 1e-6 * np.nanmax(deviation), err_msg=algorithm)
    np.testing.assert_allclose(variance, deviation**2, 1e-4, err_msg=algorithm)
    np.testing.assert_array_equal(run(device, problem, values, algorithm)[1]["moments"], results["moments"])
