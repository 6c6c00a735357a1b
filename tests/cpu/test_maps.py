"""Map and Reduce, beyond the conformance suite: each primitive's last bits, and every kind of layout."""

import numpy as np
import pytest

import numdnn
from numdnn._ops.elementwise.problems import Map, Reduce
from numdnn._runtime.calling import execute
from numdnn._runtime.description import Op
from numdnn.backend import Tensors, expr
from numdnn.backend.expr import INDEX, TYPES, operand, together

from ..backend.primitives import EVERY, check, trial


def _describe(call, *arguments):
    *tensors, terms = arguments
    count = len(terms.results)
    inputs, results = Tensors(tensors[:-count]), Tensors(map(call.updates, tensors[-count:]))
    call.no_result()
    kind = Map if all(result.shape == tensors[0].shape for result in results) else Reduce
    call.run(kind(inputs=inputs, results=results, expr=terms))


def solve(terms, inputs, results, **options):
    arrays = (*inputs, *results)
    with numdnn.options(**options):
        execute(Op("solve", _describe, tuple(f"a{k}" for k in range(len(arrays)))), arrays, (terms,))
    return results


@pytest.mark.parametrize("kind", TYPES)
def test_each_primitive_is_numpys(kind):
    ops = [op for op, own in EVERY if own == kind and op != "where"]
    for arity in (1, 2):
        trials = [trial(op, kind) for op in ops if expr.PRIMITIVES[op].arity == arity]
        values = [np.concatenate(column) for column in zip(*(values for _, values in trials), strict=True)]
        results = [np.empty(len(values[0]), term.type) for term, _ in trials]
        solve(together(*(term for term, _ in trials)), values, results)
        start = 0
        for (term, own), result in zip(trials, results, strict=True):
            check(term, own, result[start : (start := start + len(own[0]))])


def scrambled(random, shape, dtype):
    """Small integers, in any memory order, with gaps and reversed axes."""
    order, steps = random.permutation(len(shape)), random.choice([1, 1, 1, 1, 2, -1], len(shape))
    whole = random.integers(-3, 4, [shape[axis] * abs(steps[axis]) for axis in order]).astype(dtype)
    return np.asarray(whole).transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]


def test_any_layouts_broadcasts_and_summed_axes():
    random = np.random.default_rng(0)
    x, mask = operand(0, "float32"), operand(1, "bool")
    chosen = expr.where(mask, x * 2.0, -1.0)
    for _ in range(150):
        shape = tuple(random.choice([1, 2, 3, 7, 40, 300], random.integers(0, 5)))
        if np.prod(shape) > 300_000:
            continue
        thinned, kept = (tuple(np.where(random.random(len(shape)) < 0.4, 1, shape).astype(int)) for _ in range(2))
        inputs = scrambled(random, shape, "float32"), np.broadcast_to(scrambled(random, thinned, "bool"), shape)
        terms = together(chosen > 1.0, INDEX * mask, chosen, chosen * x)
        forms = (shape, "bool"), (kept, "int64"), (kept, "float32"), (kept, "float32")
        actual = solve(terms, inputs, [scrambled(random, *form) for form in forms])
        expected = solve(terms, inputs, [np.empty(*form) for form in forms], backend="reference")
        for one, other in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(one, other, f"{shape} to {kept}")


@pytest.mark.parametrize(
    ("shape", "kept"),
    [
        ((3, 9000), (1, 9000)),
        ((9000, 5), (9000, 1)),
        ((70, 9, 1100), (70, 1, 1100)),
        ((1 << 21,), (1,)),
        ((1 << 17, 9), (1, 9)),
        ((300, 7, 500), (1, 7, 1)),
    ],
)
def test_a_sum_does_not_drift_or_depend_on_the_threads(shape, kept):
    x = np.random.default_rng(0).uniform(1, 2, shape).astype("float32")
    one, many = (solve(operand(0, "float32"), [x], [np.empty(kept, "float32")], threads=n)[0] for n in (1, 3))
    np.testing.assert_array_equal(one, many)
    axes = tuple(axis for axis, size in enumerate(kept) if size == 1)
    np.testing.assert_allclose(one, x.sum(axes, "float64", keepdims=True), rtol=3e-7)
