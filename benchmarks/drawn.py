"""Convolutions that nobody tuned for, drawn from timm's and diffusers' models: forward with both gradients.

The seed picks each row's layer from census.csv, its memory order, and its batch, from 1 to 128.
A ratio is PyTorch's time over ours. The worst rows are listed last.
"""

from __future__ import annotations

import argparse
import csv
import functools
import math
import random
from collections.abc import Iterator, Sequence
from itertools import islice

from benchmarks import layers
from benchmarks.census import CENSUS
from benchmarks.comparison import compare
from benchmarks.convolutions import Layer
from benchmarks.harness import Job, positive
from benchmarks.record import Row
from benchmarks.sets import Case
from benchmarks.tables import Table, cell, figure, mean_of

_BATCHES = [1 << power for power in range(8)]
_LAYOUTS = ("nhwc", "nhwc", "nchw")
_MOST_ELEMENTS, _MOST_FLOPS = 1 << 27, 5e11  # Of an activation, and of one pass. A batch stays within them.
_WORST = 15

prepare = layers.prepare


def _layer(line: dict[str, str]) -> Layer:
    shapes = {key: tuple(map(int, line[key].split("x"))) for key in ("extent", "size", "stride", "padding", "dilation")}
    inputs, outputs, groups, transposed = (int(line[key]) for key in ("inputs", "outputs", "groups", "transposed"))
    notes = (
        f"/{line['stride']}" * (max(shapes["stride"]) > 1),
        f" dilated {line['dilation']}" * (max(shapes["dilation"]) > 1),
        " transposed" * transposed,
        f" {inputs}>{outputs}",
        f" in {groups} groups" * (groups > 1),
    )
    name = f"{line['model'].partition('/')[2]} {line['size']}{''.join(notes)} at {line['extent']}"
    return Layer(name, inputs, outputs, **shapes, groups=groups, transposed=bool(transposed))


def _fits(layer: Layer, batch: int) -> bool:
    x, weight, y = map(math.prod, layer.shapes(1))
    pixels = x // layer.inputs if layer.transposed else y // layer.outputs
    return batch == 1 or (batch * max(x, y) <= _MOST_ELEMENTS and 2 * batch * pixels * weight <= _MOST_FLOPS)


def draw(seed: int, dtype: str) -> Iterator[Case]:
    """Each layer of the census once."""
    chance = random.Random(seed)
    with CENSUS.open(newline="") as file:
        lines = list(csv.DictReader(file))
    for layer in map(_layer, chance.sample(lines, len(lines))):
        batch = chance.choice(_BATCHES)
        while not _fits(layer, batch):
            batch //= 2
        yield Case(f"drawn/{seed}", layer, "both", dtype, chance.choice(_LAYOUTS), batch)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    parser.add_argument("--rows", type=positive, default=200, help="(default: 200)")
    parser.set_defaults(candidates=False)


def select(arguments: argparse.Namespace) -> list[Job]:
    cases = islice(draw(arguments.seed, "float32" if arguments.device == "cpu" else "bfloat16"), arguments.rows)
    return [Job(case.identity, functools.partial(compare, case, arguments.device, False, ()), case) for case in cases]


def table(rows: Sequence[Row]) -> Table:
    lines = [["Layer", "Layout", "Batch", "numdnn, µs", "PyTorch, µs", "Ratio"]]
    for row in sorted(rows, key=lambda row: -row.get("ratio", 0))[-_WORST:]:
        times = (figure(row.get(side), 1e6) for side in ("ours", "peer"))
        lines.append([row["name"], row["layout"], str(row["batch"]), *times, cell(row.get("ratio"))])
    losses = sum(row.get("ratio", 0) < 1 for row in rows)
    return [*lines, [f"geometric mean of {len(rows)}, with {losses} losses", *[""] * 4, cell(mean_of(rows, "ratio"))]]
