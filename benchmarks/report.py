"""Writes docs/performance.md and the README's chart from the files in benchmarks/results/."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.chart import Bar, Heading, chart
from benchmarks.record import Row, load
from benchmarks.tables import (
    Table,
    cell,
    figure,
    grouped,
    guess_table,
    mean_of,
    network_table,
    overhead_table,
    set_table,
)

Result = dict[str, Any]

ROOT = Path(__file__).parents[1]

_INTRODUCTION = """\
# Performance

A ratio is the peer's time over numdnn's, so above 1 numdnn is faster. A set's ratio is the geometric
mean of its rows. `python -m benchmarks.report` writes this page from `benchmarks/results/`, whose files
also hold each row's error, algorithm and workspace, and the name of the peer's kernel. To measure your
own machine, run `numdnn bench`, or the commands below with the `benchmarks` extra installed."""

_METHOD = """\
## Method

- Every result is checked on random data before it is timed, against PyTorch in a higher precision.
  A float32 training step is checked against PyTorch's float32 without TF32.
- Time goes through the public interface. Single layers and training pass ordinary weights, so packing
  is timed. Inference folds the norms and uses `constant` and `capture`.
- The peer has the same dtype, layout and TF32 setting, and cuDNN's search is on. In `depthwise-large`
  it has whichever layout is faster for it. In inference PyTorch runs each layer's convolution, addition
  and in-place relu as separate operators, and ONNX Runtime has all its graph optimisations.
- On a GPU, a time is the median of CUDA events round graph replays, on both sides. A single layer's
  inputs rotate through copies that exceed the L2 cache. Eager training is timed by the host's clock.
- The `recurrent` set runs `nn.LSTM` and `nn.GRU`, converted on our side and with flattened weights on
  the peer's. Both sides are eager, with events round the calls. `both` is forward and backward, by autograd.
- The peer of the `int8` set is numdnn's own float16, and both sides add a bias and apply a relu. Its
  limit takes the tensor cores' int8 rate as twice that measured in float16.
- On the CPU, the runners have equal threads and take turns, with pauses so that idle threads stop
  spinning. A time is the median call, with warm caches.
- The CPUs are two cores of shared virtual machines: a Zen 3 (family 25 model 1), a Zen 4 (family 25 model 17),
  a Zen 5 (family 26), a Skylake (model 85) and an Ice Lake (model 106). The Skylake was measured once.
  Other tenants move the ratios. From run to run on the Zen 3, inference ranged from 0.92 to 1.14 for
  MobileNet V1 and from 1.08 to 1.29 for ResNet-50, and MobileNet V1's training at batch 1 from 1.21 to 1.42.
  On the Zen 4, inference ranged from 1.19 to 1.31 for MobileNet V1 and from 1.34 to 1.45 for ResNet-50,
  and MobileNet V1's training from 1.38 to 1.45 at batch 1 and from 1.52 to 1.59 at batch 40.
  On the Ice Lake, inference ranged from 1.13 to 1.22 for MobileNet V1 and from 1.21 to 1.29 for ResNet-50.
  Training there ranged from 1.32 to 1.45 for ResNet-50, and for MobileNet V1 from 1.63 to 1.65 at batch 1
  and from 1.51 to 1.56 at batch 40.
  On the Zen 5, inference ranged from 1.18 to 1.27 for MobileNet V1 and from 1.28 to 1.38 for ResNet-50.
  Training there ranged from 1.25 to 1.43 for ResNet-50, and for MobileNet V1 from 1.45 to 1.53 at batch 1
  and from 1.53 to 2.18 at batch 40.
- Ten images can take more than ten times as long as one. On the Zen 5 they took 9.8 to 12.5 times as long,
  and 11.3 times in the median of nine runs. The first layers grew most in a profile: for ten images, the
  input and output of each are 21 to 46 MiB together, and the last cache holds 32.
- A training step is the forward pass, a cross-entropy loss and all gradients, with no optimizer.
  bfloat16 is autocast over float32 parameters, unless the command has `--no-autocast`. float32 on a GPU
  allows TF32 in convolutions on both sides, as PyTorch does by default. A peak is the most that a step
  holds from PyTorch's allocator. On a GPU that counts whole blocks, and moves by a few MiB from run to run.
- The limit is the larger of two times: one pass over each tensor at the measured copy bandwidth, and the
  textbook FLOPs at the measured rate of a large matrix product. A share can pass 100% where the data
  fits in a cache, or where Winograd or the CPU's `sparse` does fewer multiplications. Training batch
  norm must read its inputs twice, so it cannot reach 100%.
- CPU inference skips products with zeros, so its time [depends on the data](cpu.md#algorithms). The
  networks have random weights, whose ReLUs give about as many zeros as a trained ResNet-50's do.
- Training on a GPU is tuned on both sides, by `torch.backends.cudnn.benchmark`. No other table uses a tuning
  record, unless it is the one that the backend ships. "Without tuning" is the first guess's time over the tuned
  time, so 1 is best. The `other` networks did not shape the rules, but for `yolov8n`, which shaped the GPU's
  rule for narrow channels.
- A convolution's passes are `forward`, and the `input` and `weight` gradients. The `dense` sets are
  ResNet-50's distinct layers, `grouped` is ResNeXt-50's, and the `depthwise` sets are MobileNet V1's
  and some with larger filters. In a set that ends in `/mma`, numdnn is kept to the `mma.sync` tier and
  the peer is not."""

_TITLES = {
    "training": "Training",
    "inference": "Inference",
    "layers": "Single layers",
    "first_guess": "Without tuning",
    "overheads": "Overheads",
}
_TABLES = {"first_guess": guess_table, "overheads": overhead_table}
_IDENTITY = ("set", "name", "pass", "dtype", "layout", "batch", "side")


def markdown(table: Table) -> str:
    headings, *lines = ["| " + " | ".join(text.replace("|", "\\|") for text in line) + " |" for line in table]
    return "\n".join([headings, "|---" * len(table[0]) + "|", *lines])


def folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def machine_of(result: Result) -> str:
    hardware = result["hardware"]
    if hardware["device"] != "cpu":
        return hardware["model"]
    return f"{hardware['model']} ({hardware['variant']}, {hardware['threads']} threads)"


def merged(results: list[Result]) -> list[Row]:
    """Where runs overlap, the latest row stands."""
    return list({tuple(map(row.get, _IDENTITY)): row for result in results for row in result["rows"]}.values())


def rows_of(results: list[Result], benchmark: str) -> list[Row]:
    return merged([result for result in results if result["benchmark"] == benchmark])


def losses(rows: list[Row]) -> str:
    """Every row in which the peer is faster, worst first."""
    lost = sorted((row for row in rows if row.get("ratio", 1) < 1), key=lambda row: row["ratio"])
    if not lost:
        return "The peer is faster in none of these rows."
    lines = [f"The peer is faster in {len(lost)} of {len(rows)} rows:\n"]
    for (name, dtype, kind), members in sorted(grouped(lost, "set", "dtype", "pass").items()):
        listed = ", ".join(f"{row['name']} ({cell(row['ratio'])})" for row in members)
        lines.append(f"- **{name}, {dtype}, {kind}:** {listed}")
    return "\n".join(lines)


def layer_table(rows: list[Row]) -> Table:
    def entry(row: Row | None) -> str:
        if row is None or "ratio" not in row:
            return "–" if row is None else "failed"
        times = f"{figure(row['ours'], 1e6)} / {figure(row['peer'], 1e6)}{'†' * row.get('peer_reused', False)}"
        return f"**{cell(row['ratio'])}** ({times}, {row['share']:.0%})"

    passes = list(dict.fromkeys(row["pass"] for row in rows))
    table = [["Layer", *passes]]
    for (name,), members in grouped(rows, "name").items():
        by_pass = {row["pass"]: row for row in members}
        table.append([name, *(entry(by_pass.get(kind)) for kind in passes)])
    return table


def layer_blocks(rows: list[Row]) -> Iterator[str]:
    yield markdown(set_table(rows))
    if reused := sum("peer_reused" in row for row in rows):
        yield f"In {reused} rows, marked †, the peer's time is from an earlier run."
    yield losses(rows)
    if failed := [row for row in rows if "failure" in row]:
        yield "These rows failed, and are in no mean:"
        yield "\n".join(f"- {r['set']}, {r['dtype']}, {r['name']}, {r['pass']}: {r['failure']}" for r in failed)
    yield "Each cell below is the **ratio** (numdnn's µs / PyTorch's µs, share of the limit)."
    for (name, dtype, batch), members in grouped(rows, "set", "dtype", "batch").items():
        yield folded(f"{name}, {dtype}, batch {batch}", markdown(layer_table(members)))


def run_blocks(results: list[Result]) -> Iterator[str]:
    versions = (", ".join(f"{name} {version}" for name, version in r["versions"].items()) for r in results)
    yield "\n".join(f"- {line}" for line in dict.fromkeys(versions))
    runs = ([f"`{r['command']}`", r["date"], r["commit"] or "unknown"] for r in results)
    yield markdown([["Command", "Date, UTC", "Commit"], *runs])
    if limits := {dtype: limit for result in results for dtype, limit in result.get("limits", {}).items()}:
        rates = (
            [dtype, figure(limit["bytes_per_second"], 1e-9), figure(limit["flops_per_second"], 1e-12)]
            for dtype, limit in limits.items()
        )
        yield markdown([["Measured limits", "Copy, GB/s", "Matrix product, TFLOP/s"], *rates])


def machine_blocks(results: list[Result]) -> Iterator[str]:
    for benchmark, title in _TITLES.items():
        if rows := rows_of(results, benchmark):
            yield f"### {title}"
            if benchmark == "layers":
                yield from layer_blocks(rows)
            else:
                yield markdown(_TABLES.get(benchmark, network_table)(rows))
    yield "### Versions and commands"
    yield from run_blocks(results)


def by_machine(results: list[Result]) -> dict[str, list[Result]]:
    """GPUs and then CPUs, the latest measured first. A machine's own results are in order of date."""
    machines: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: result["date"]):
        machines.setdefault(machine_of(result), []).append(result)
    latest = {name: (runs[-1]["hardware"]["device"] != "cpu", runs[-1]["date"]) for name, runs in machines.items()}
    return {name: machines[name] for name in sorted(machines, key=latest.__getitem__, reverse=True)}


def page(results: list[Result]) -> str:
    blocks = [_INTRODUCTION]
    for machine, members in by_machine(results).items():
        blocks += [f"## {machine}", *machine_blocks(members)]
    return "\n\n".join([*blocks, _METHOD]) + "\n"


def bars(results: list[Result]) -> Iterator[Bar]:
    for benchmark in ("training", "inference"):
        yield from ((f"{benchmark}: {r['name']}", r["ratio"]) for r in rows_of(results, benchmark) if "ratio" in r)
    for (name,), rows in grouped(rows_of(results, "layers"), "set").items():
        if name != "int8" and (ratio := mean_of(rows, "ratio")):  # The peer of int8 is numdnn itself.
            yield f"layers: {name}", ratio


def picture(results: list[Result]) -> str:
    """Every network and set, on the latest GPU and the latest CPU."""
    panels: dict[bool, tuple[Heading, list[Bar]]] = {}
    for machine, members in by_machine(results).items():
        is_cpu = members[0]["hardware"]["device"] == "cpu"
        peer = "PyTorch, and ONNX Runtime in inference" if is_cpu else "PyTorch on cuDNN"
        panels.setdefault(is_cpu, ((machine, peer), list(bars(members))))
    return chart(dict(panels.values()))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks" / "results", help="the folder to read")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "performance.md", help="the page; speed.svg too")
    arguments = parser.parse_args()
    results = [load(path) for path in sorted(arguments.results.glob("*.json"))]
    if not results:
        sys.exit(f"there are no results in {arguments.results}")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(page(results), "utf-8")
    arguments.out.with_name("speed.svg").write_text(picture(results), "utf-8")


if __name__ == "__main__":
    main()
