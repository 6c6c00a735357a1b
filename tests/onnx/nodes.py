"""ONNX's own tests of each operator. `python -m tests.onnx.nodes` runs them, and writes the list in docs/onnx.md."""

import functools
import re
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np

import numdnn

from .models import onnx, require

PAGE = Path(__file__).parents[2] / "docs/onnx.md"
GENERATED = re.compile(r"(?<=<!-- operators -->\n).*(?=<!-- end of operators -->)", re.DOTALL)


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in require("onnx.backend.test.case.node").collect_testcases(None)}


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _compare(result, expected, case):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if result.dtype.kind in "iub":
        np.testing.assert_array_equal(result, expected)
    else:  # ONNX's runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6 * (result.dtype.name == "bfloat16"))
        np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol, case.atol)


def _is_nearer_to_exact(case, inputs, place, result, expected):
    """A float16 case's results were rounded at every step, and so may be further out than its tolerance."""
    model = cases()[case.name.partition("_expanded")[0]].model
    wide = [x.astype(float) if x.dtype == np.float16 else x for x in inputs]
    feed = dict(zip((info.name for info in model.graph.input), wide, strict=True))
    exact = require("onnx.reference").ReferenceEvaluator(model).run(None, feed)[place]
    return (result.shape, result.dtype) == (exact.shape, expected.dtype) and abs(result - exact).max() <= abs(
        expected - exact
    ).max()


def outcome(case, device="cpu"):
    """Either "right" or "refused", or else what went wrong."""
    try:
        prepared = numdnn.onnx.backend.prepare(case.model, device.upper())
        for inputs, outputs in case.data_sets:
            inputs, outputs = list(map(_array, inputs)), map(_array, outputs)
            for place, (result, expected) in enumerate(zip(prepared.run(inputs), outputs, strict=True)):
                try:
                    _compare(result, expected, case)
                except AssertionError:
                    if expected.dtype != np.float16 or not _is_nearer_to_exact(case, inputs, place, result, expected):
                        raise
    except numdnn.UnsupportedError:
        return "refused"
    except (AssertionError, numdnn.Error) as error:
        return f"{type(error).__name__}: {error}"
    return "right"


def on_the_reference():
    with numdnn.options(backend="reference"):
        return {name: outcome(case) for name, case in cases().items()}


def by_operator(outcomes):
    """For the cases of one node, whether each is right."""
    found = defaultdict(list)
    for name, result in outcomes.items():
        first, *others = cases()[name].model.graph.node
        if not others and "_expanded" not in name:
            found[first.op_type].append(result == "right")
    return {op: results for op, results in sorted(found.items()) if any(results)}


def section(outcomes):
    right, found = sum(result == "right" for result in outcomes.values()), by_operator(outcomes)
    paragraphs = [
        f"Of the {len(outcomes):,} node tests of onnx {onnx.__version__}, {right:,} are right, and the others refused.",
        "**Every test is right:** " + ", ".join(op for op, results in found.items() if all(results)) + ".",
        "**Some are refused,** mostly for their dtypes. The right ones: "
        + ", ".join(f"{op} {sum(results)}/{len(results)}" for op, results in found.items() if not all(results))
        + ".",
    ]
    return "\n" + "\n\n".join(textwrap.fill(paragraph, 120) for paragraph in paragraphs) + "\n\n"


def wrong(outcomes):
    return {name: result for name, result in outcomes.items() if result not in ("right", "refused")}


if __name__ == "__main__":
    results = on_the_reference()
    assert not wrong(results), wrong(results)
    PAGE.write_text(GENERATED.sub(lambda _: section(results), PAGE.read_text("utf-8")), "utf-8")
