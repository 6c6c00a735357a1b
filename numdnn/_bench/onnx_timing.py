"""Times an ONNX model, whole and layer by layer. A layer is one problem of its plan."""

from __future__ import annotations

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numdnn

from .._graph.graph import title_of
from .._runtime.choosing import Builder, Choice, choose, pack
from ..backend import Device, Problem, Step
from ..backend.tensor import Shape
from ..onnx import Model
from ..onnx._planning import Program
from .alternation import alternate

_SECONDS, _FEWEST_ROUNDS, _GPU_REPEATS = 0.5, 3, 5


def time_layers(model: Model, feed: Mapping[str, Any]) -> dict[str, Any]:
    feed = {name: model._placed(name, array) for name, array in feed.items()}

    def run() -> None:
        model.run(None, feed)
        numdnn.synchronize(model._device)

    start = time.perf_counter()
    run()
    first, seconds = time.perf_counter() - start, alternate({"": run}, 1, _SECONDS, 0)[""]
    program, _, inputs, _ = model._prepared(None, feed)
    samples = defaultdict(list)
    for choice, spent in _layers(program, inputs, max(int(_SECONDS / seconds), _FEWEST_ROUNDS)):
        samples[title_of(choice.problem), _shapes(choice.problem), choice.algorithm, choice.problem.flops].append(spent)
    fields = ("name", "shapes", "algorithm", "flops", "repeats", "seconds")
    rows = ((*layer, len(times), statistics.mean(times)) for layer, times in samples.items())
    return {"layers": [dict(zip(fields, row, strict=True)) for row in rows], "seconds": seconds, "first_seconds": first}


def _layers(program: Program, inputs: list[int], rounds: int) -> list[tuple[Choice, float]]:
    """The plan is made again, to learn which launches are whose."""
    device, choices, ends = program.device, list[Choice](), [0]
    builder = Builder(device, choices.append)
    for task in program.tasks:
        builder.add(task, choose(task.problem, device, task.options))
        ends.append(len(builder.planner._pending))
    plan = builder.planner.finish([*program.buffers, *(result.buffer for result in program.results)])
    memories = [device.allocate(max(result.nbytes, 1), None) for result in program.results]
    addresses = [*inputs, *program.addresses, *(memory.address for memory in memories)]
    for packing in plan.packings:
        memories.append(pack(packing, addresses, device, 0))
        addresses.append(memories[-1].address)
    memories.append(device.allocate(max(plan.workspace, 1), None))
    addresses.append(memories[-1].address)
    parts = [plan.steps[start:end] for start, end in itertools.pairwise(ends)]
    times = _in_turn(device, parts, addresses, rounds) if device.name == "cpu" else _apart(device, parts, addresses)
    return list(zip((choice for choice in choices if not choice.included), times, strict=True))


def _in_turn(device: Device, parts: Sequence[Sequence[Step]], addresses: list[int], rounds: int) -> list[float]:
    """So that each finds the caches as it does in a run."""

    def timed(launch: Callable[..., None]) -> float:
        start = time.perf_counter()
        launch(addresses, 0)
        return time.perf_counter() - start

    launches = [device.prepare(steps) for steps in parts]
    return list(map(statistics.median, zip(*([*map(timed, launches)] for _ in range(rounds)), strict=True)))


def _apart(device: Device, parts: Sequence[Sequence[Step]], addresses: list[int]) -> list[float]:
    return [statistics.median(device.measure(partial(device.run, steps, addresses), _GPU_REPEATS)) for steps in parts]


def _shapes(problem: Problem) -> str:
    """Of what it mainly reads and writes. A problem's images have five axes, so those of size 1 are left out."""

    def text(shape: Shape) -> str:
        return "x".join(str(size) for size in shape if size != 1) or "1"

    tensors = problem.tensors
    read = [tensor.shape for name, tensor in tensors.items() if not problem.writes(name)][: 1 + bool(problem.flops)]
    written = next(tensor.shape for name, tensor in tensors.items() if problem.writes(name))
    return text(written) if read in ([], [written]) else f"{', '.join(map(text, read))} -> {text(written)}"
