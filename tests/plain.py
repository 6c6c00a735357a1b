"""A plain call of any op, from the case table. It stands in wherever a test has no row of its own for the op."""

import copy
import math
import re

import numpy as np

import numdnn
from numdnn import testing
from numdnn._ops import registry
from numdnn._runtime.nesting import leaves_of

SIZES = range(50, 501)  # Of the largest input: enough for a fault to show, and few enough to vary each element.


def ops_beyond(names):
    """The ops of the case table that are not among `names`."""
    return sorted({case.op for case in testing.cases()} - set(names))


def has_gradient(op):
    return hasattr(numdnn, f"{op}_backward")


def by_name(function):
    """The function, with any `*arrays` as one more keyword."""

    def call(**arguments):
        leading = (arguments.pop("function"), *leaves_of(arguments.pop("arrays"))) if "function" in arguments else ()
        return function(*leading, **arguments)

    return call


def plain_case(op):
    """The op's first small float32 case that has no empty input."""
    for case in testing.cases():
        sizes = [math.prod(entry.shape) for entry in case.inputs.values()]
        if case.op == op and case.dtype == "float32" and min(sizes) and max(sizes) in SIZES:
            return case
    raise LookupError(f"{op} needs a float32 case whose largest input has {SIZES[0]} to {SIZES[-1]} elements")


def _stack(gates, states):
    def arguments(normal):
        weights = [tuple(normal(gates * 3, *shape) / 2 for shape in ((2,), (3,), (), ())[:n]) for n in (4, 2)]
        state = normal(2, 3, 3) if states == 1 else (normal(2, 3, 3), normal(2, 3, 3))
        return {"x": normal(4, 3, 2), "weights": weights, "state": state}, {"lengths": [4, 1, 3], "bidirectional": True}

    return arguments


# For the ops whose arrays are nested, and those that have no cases of their own.
_ARGUMENTS = {
    "concat": lambda normal: ({"arrays": [normal(2, 3), normal(2, 1)]}, {"axis": 1}),
    "conv_backward_input": lambda normal: (
        {"dy": normal(2, 3, 4), "weight": normal(3, 2, 2)},
        {"input_shape": (2, 2, 5)},
    ),
    "conv_backward_weight": lambda normal: ({"dy": normal(2, 3, 4), "x": normal(2, 2, 5)}, {"weight_shape": (3, 2, 2)}),
    "elementwise": lambda normal: ({"arrays": [normal(2, 3), normal(3)]}, {"function": lambda a, b: a * np.tanh(b)}),
    "gru": _stack(3, 1),
    "lstm": _stack(4, 2),
    "rnn": _stack(1, 1),
}


def plain_arguments(op, normal):
    """NumPy arrays, perhaps nested, and the other arguments of a small call of any op in the registry."""
    if op in _ARGUMENTS:
        return _ARGUMENTS[op](normal)
    own = [case for case in testing.cases() if case.op == op and not re.search("float(16|8)", case.name)]
    own = [case for case in own if "64" not in case.dtype]
    own = [case for case in own if case.dtype == "float32" or not has_gradient(op)]
    case = min(own, key=lambda case: abs(math.log(max(_size(case), 1) / 200)))
    random = np.random.default_rng(0)
    arrays = {name: np.asarray(entry.fill(random, entry.shape), entry.dtype) for name, entry in case.inputs.items()}
    return arrays, dict(case.attributes)


def _size(case):
    return max(math.prod(entry.shape) for entry in case.inputs.values())


def core_outcome(op, arrays, options):
    """The core's results as a list, and the gradients by argument of half the sum of the floats' squares."""
    entry, arrays = registry.entry(op), copy.deepcopy(arrays)
    if entry.backward is None:
        return [*leaves_of(by_name(entry.function)(**arrays, **options))], {}
    result, saved = by_name(entry.function)(**arrays, **options, save=True)
    results = [*leaves_of(result)]
    gradients = entry.backward(result if results[-1].dtype.kind == "f" else results[0], saved)
    return results, {name: getattr(gradients, name) for name in entry.gradients if name in arrays}
