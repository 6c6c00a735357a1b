"""Small models, written in ONNX's text form, and what the tests ask of them."""

import numpy as np

import numdnn

from ..conftest import require

onnx = require("onnx")
require("onnx.parser"), require("numdnn.onnx")


def written(text, opset=17, functions="", **weights):
    """`text` is `(inputs) => (outputs) {nodes}`. A weight that is a plain number or a list is float32 or int64."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]>'
    model = onnx.parser.parse_model(f"{header} model {text} {functions}")
    for name, value in weights.items():
        array = np.asarray(value)
        is_plain = isinstance(value, float | list) and array.dtype == float
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(array.astype("float32") if is_plain else array, name)
        )
    return model


def loaded(*arguments, **settings):
    return numdnn.onnx.load(written(*arguments, **settings))


def peer(model, feed):
    """ONNX Runtime's results, for a path or a ModelProto, with each node run as it stands."""
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feed)


def assert_close(results, expected, tolerance=1e-5):
    """Relative to each result's largest value."""
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype) and result.flags.c_contiguous
        np.testing.assert_allclose(
            result, wanted, rtol=0, atol=tolerance * abs(np.nan_to_num(wanted * 1.0, posinf=0, neginf=0)).max(initial=0)
        )


def agreeing(model, tolerance=1e-5, **feed):
    """The problems of its plan, once its results are known to be ONNX Runtime's."""
    own = numdnn.onnx.load(model)
    assert_close(own.run(None, feed), peer(model, feed), tolerance)
    return problems(own)


def problems(model):
    """Those of the plan that ran last. A chain counts as its two."""
    found = [task.problem for task in model._latest.tasks]
    return [part for one in found for part in ((one.first, one.then) if one.op == "chain" else (one,))]


def ops(found):
    return [problem.op for problem in found]
