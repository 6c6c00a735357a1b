"""The rows of `inference` that run an ONNX file, each side as its users would."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import numdnn.onnx
from benchmarks import exports
from benchmarks.checking import check
from benchmarks.record import Row
from numdnn._bench.alternation import alternate
from numdnn._bench.limits import NETWORK_TOLERANCES

_TURN, _PAUSE = 0.4, 0.2

Runner = Callable[[], Any]


def _onnx_runtime(path: Path, feed: dict[str, Any], threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return functools.partial(session.run, None, feed)


def _openvino(path: Path, feed: dict[str, Any], threads: int) -> Runner:
    """With the shapes fixed, and in float32, which it would leave for bfloat16 where the processor has that."""
    sys.modules["openvino_telemetry"] = None  # Or importing it would report to its maker.
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: array.shape for name, array in feed.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return functools.partial(request.infer, feed, share_inputs=True)


def measure(name: str, batch: int, size: int | None, arguments: argparse.Namespace, row: Row) -> None:
    path, feed = exports.exported(name, arguments.folder), exports.feed(name, batch, size)
    runners = {
        "numdnn": functools.partial(numdnn.onnx.load(path).run, None, feed),
        "ONNX Runtime": _onnx_runtime(path, feed, arguments.threads),
        "OpenVINO": _openvino(path, feed, arguments.threads),
    }
    ours, expected, other = (torch.as_tensor(run()[0]) for run in runners.values())
    row["error"] = check([ours], [expected], NETWORK_TOLERANCES["float32"])
    check([other], [expected], NETWORK_TOLERANCES["float32"])
    times = alternate(runners, arguments.rounds, _TURN, _PAUSE)
    row |= {"ours": times.pop("numdnn"), "peer_name": "ONNX Runtime", "peer": times.pop("ONNX Runtime")}
    row |= {"ratio": row["peer"] / row["ours"], "others": times}
