"""Problems that only the graph's passes make, and their check against the oracle."""

import numpy as np

from numdnn._runtime.choosing import Offers, matches
from numdnn.backend import CHANNELS_FIRST, CHANNELS_LAST, Activation, Window, accumulator_dtype
from numdnn.backend.planner import scratch
from numdnn.backend.problems.conv import Conv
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


def candidates(device, problem, pattern="*"):
    names = [name for name in Offers(problem, device, "cuda").candidates if matches(name, pattern)]
    assert names, f"no {pattern} for {problem}"
    return names


def drawn(problem, **given):
    random = np.random.default_rng(0)
    read = {name: t for name, t in problem.tensors.items() if not problem.writes(name) or name.startswith("running")}
    return {name: random.normal(size=t.shape) for name, t in read.items()} | given


def check(device, problem, algorithm, **given):
    """Returns the results."""
    values, results = run(device, problem, drawn(problem, **given), algorithm)
    inputs = [(tensor, values.get(name)) for name, tensor in problem.tensors.items()]
    oracle = Oracle(inputs, [(problem, error_factor(problem, [algorithm], False))])
    for name, result in results.items():
        complaint = oracle[problem.tensors[name]].complaint(result)
        assert not complaint, f"{name} of {problem} by {algorithm}: {complaint}"
    return results
