"""A plain call of any op, from the case table. It stands in wherever a test has no row of its own for the op."""

import math

import numdnn
from numdnn import testing

SIZES = range(50, 501)  # Of the largest input: enough for a fault to show, and few enough to vary each element.


def ops_beyond(names):
    """The ops of the case table that are not among `names`."""
    return sorted({case.op for case in testing.cases()} - set(names))


def has_gradient(op):
    return hasattr(numdnn, f"{op}_backward")


def plain_case(op):
    """The op's first small float32 case that has no empty input."""
    for case in testing.cases():
        sizes = [math.prod(entry.shape) for entry in case.inputs.values()]
        if case.op == op and case.dtype == "float32" and min(sizes) and max(sizes) in SIZES:
            return case
    raise LookupError(f"{op} needs a float32 case whose largest input has {SIZES[0]} to {SIZES[-1]} elements")
