"""Verify and time a network on this machine, time an ONNX file, or compare one problem's algorithms.

With no arguments it runs MobileNet V1, with random weights, on the best device. A layer's limit
is the time that its bytes take at the machine's copy bandwidth, or its FLOPs at the machine's
peak, whichever is longer; both are measured in the run. A layer can beat its limit if it fits in
the caches, which are warm, or if its algorithm saves multiplications. A ratio is PyTorch's time
over numdnn's.

Given MODEL.onnx, it shows the time of each layer, as it is after fusion. Made-up inputs have
--batch for a dynamic first axis, and --side for any other. After the file, NAME=1x128 gives an
input's shape, AXIS=128 the size of a named axis, and NAME=FILE.npy a real input.

Given a line that NUMDNN_LOG=1 printed, in quotes, or a file of them, it times every
algorithm for each problem as tuning does, and records nothing.
"""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from .._errors import Error
from .._runtime.choosing import Offers, choose
from .._runtime.options import Options
from ..backend import Device, Problem
from .bench_onnx import show_model, time_model
from .models import is_model
from .output import Progress, table
from .workload import add_workload, blaming, logged_problems, network_settings

_DEFAULT_NETWORK = "mobilenet_v1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload(parser, _DEFAULT_NETWORK, "; or MODEL.onnx, and its inputs")
    parser.add_argument("--no-pytorch", action="store_true", help="do not compare with PyTorch")


def run(arguments: argparse.Namespace) -> int:
    if arguments.problem and is_model(arguments.problem[0]):
        with blaming("run the model"):
            text = show_model(found := time_model(arguments))
    elif arguments.problem:
        found = {"problems": _time_problems(logged_problems(arguments))}
        text = "\n\n".join(map(_show_problem, found["problems"]))
    else:
        with blaming("run the network"):
            text = _show_network(found := _time_network(arguments))
    print(json.dumps(found, indent=2) if arguments.json else text)
    return 0


def _time_network(arguments: argparse.Namespace) -> dict[str, Any]:
    from .._bench import networks
    from .._bench.limits import NETWORK_TOLERANCES
    from .._bench.survey import Survey, pytorch_can_use

    device, dtype, batch, side = network_settings(arguments)
    name = arguments.network or _DEFAULT_NETWORK
    network = networks.NETWORKS[name](side)
    if sys.stderr.isatty():
        print(f"measuring the limits of {device.name}, and checking {name} against the reference", file=sys.stderr)
    survey = Survey(network, device.name, dtype, batch, not arguments.no_pytorch and pytorch_can_use(device.name))
    error, tolerance = survey.error(), NETWORK_TOLERANCES[dtype]
    if not error <= tolerance:
        raise Error(f"{name}'s logits are wrong by {error:.2g}, and {dtype} allows {tolerance}; run `numdnn check`")
    progress = Progress(len(network), "layers")
    try:
        layers, whole = survey.layers(progress.advance), survey.whole()
    finally:
        progress.clear()
    return {
        **{"network": name, "device": device.name, "model": device.model, "dtype": dtype, "batch": batch, "side": side},
        "relative_error": error,
        "limits": survey.limits._asdict(),
        "layers": [layer._asdict() for layer in layers],
        "whole": whole._asdict(),
    }


def _show_network(found: dict[str, Any]) -> str:
    compared = found["whole"]["pytorch_seconds"] is not None
    rows = [["layer", "count", "algorithm", f"{'µs':>9}", "of limit", *["PyTorch µs", "ratio"] * compared]]
    for layer in (*found["layers"], found["whole"]):
        ours, peer = layer["seconds"], layer["pytorch_seconds"]
        figures = [f"{ours * 1e6:9.1f}", f"{layer['share_of_limit']:8.0%}"]
        figures += [f"{peer * 1e6:10.1f}", f"{peer / ours:5.2f}"] if compared else []
        rows.append([layer["name"], layer["repeats"], layer["algorithm"], *figures])
    (bandwidth, peak), whole = found["limits"].values(), found["whole"]["seconds"]
    heading = "{network} on {device} ({model}): {dtype}, batch {batch}, {side}x{side}, channels-last".format(**found)
    return (
        f"{heading}\n"
        f"verified: the logits are within {found['relative_error']:.1e} of the float64 reference\n"
        f"limits: copy {bandwidth / 1e9:.0f} GB/s, matrix product {peak / 1e9:,.0f} GFLOP/s\n\n"
        f"{table(rows)}\n\n"
        "A layer can pass 100% of its limit if it fits in a cache, or if its algorithm saves multiplications.\n"
        f"{whole * 1e3:,.2f} ms a batch, or {found['batch'] / whole:,.0f} images a second"
    )


def _time_problems(work: list[tuple[Problem, Device]]) -> list[dict[str, Any]]:
    progress, found = Progress(len(work), "problems"), []
    try:
        for problem, device in work:
            with blaming(f"run `{problem}`"):
                found.append(_time_problem(problem, device))
            progress.advance()
    finally:
        progress.clear()
    return found


def _time_problem(problem: Problem, device: Device) -> dict[str, Any]:
    from .._runtime.tuning import best_rounds, time_candidates

    offers, seconds = Offers(problem, device), best_rounds(time_candidates(problem, device, Options()))
    unbuilt = {name: "it cannot be built for this problem" for name in offers.candidates if name not in seconds}
    return {
        **{"problem": str(problem), "device": device.name, "model": device.model},
        **{"flops": problem.flops, "bytes": problem.bytes_moved},
        "candidates": [{"algorithm": name, "seconds": time} for name, time in seconds.items()],
        "first_guess": offers.first().name,
        "in_use": choose(problem, device, Options()).name,
        "refused": dict(offers.refusals) | unbuilt,
    }


def _show_problem(found: dict[str, Any]) -> str:
    rows = [["algorithm", f"{'µs':>9}", f"{'GFLOP/s':>9}", f"{'GB/s':>7}", ""]]
    for candidate in sorted(found["candidates"], key=lambda candidate: candidate["seconds"]):
        name, seconds = candidate["algorithm"], candidate["seconds"]
        rates = f"{found['flops'] / seconds / 1e9:9.1f}", f"{found['bytes'] / seconds / 1e9:7.1f}"
        roles = ", ".join(role.replace("_", " ") for role in ("first_guess", "in_use") if found[role] == name)
        rows.append([name, f"{seconds * 1e6:9.1f}", *rates, roles])
    refusals = (f"{name} does not fit: {reason}" for name, reason in found["refused"].items())
    return "\n".join([found["problem"], f"on {found['device']} ({found['model']})", "", table(rows), *refusals])
