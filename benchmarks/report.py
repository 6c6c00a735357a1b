"""Write the results in docs/performance.md, and the README's chart, from benchmarks/results/."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterator, Sequence

from benchmarks.chart import Groups, chart
from benchmarks.record import RESULTS, Record, Row, file_of
from benchmarks.tables import Table, cell, figure, grouped, mean_of
from numdnn._config import typed_path

DOCS = RESULTS.parents[1] / "docs"

_GENERATED = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
_LOSSES_SHOWN = 8
_PEERS = ("eager", "reduce-overhead")
_BESIDES = (("first_step", 1), ("peak_bytes", 2**-20))  # Ours and the best peer's, in seconds and in MiB.


def markdown(table: Table) -> str:
    headings, *lines = ["| " + " | ".join(text.replace("|", "\\|") for text in line) + " |" for line in table]
    return "\n".join([headings, "|---" * len(table[0]) + "|", *lines])


def machines() -> list[Record]:
    """GPUs and then CPUs, each in order of name."""
    records = map(Record, RESULTS.glob("*.json"))
    return sorted(records, key=lambda record: (record.hardware["device"] == "cpu", record.name))


def _columns(heading: str, records: Sequence[Record], cells: Callable[[Record], dict[str, str]]) -> Iterator[str]:
    """A table with a column for each machine that has any of it."""
    columns = {record.name: column for record in records if (column := cells(record))}
    if labels := list(dict.fromkeys(label for column in columns.values() for label in column)):
        lines = ([label, *(column.get(label, "–") for column in columns.values())] for label in labels)
        yield markdown([[heading, *columns], *lines])


def _networks(record: Record) -> dict[str, str]:
    def text(row: Row) -> str:
        if "ratio" not in row:
            return "failed"
        others = "".join(f"; {name} {cell(time / row['ours'])}" for name, time in row.get("others", {}).items())
        return f"**{cell(row['ratio'])}** ({figure(row['ours'], 1e3)} ms{others})"

    return {f"{suite}: {row['name']}": text(row) for suite in ("training", "inference") for row in record.rows(suite)}


def _compiled(record: Record) -> Iterator[str]:
    def line(row: Row) -> list[str]:
        if "ratio" not in row:
            return [row["name"], "failed" if "failure" in row else "no peer", *"–" * 5]
        times = (figure(seconds, 1e3) for seconds in (row["ours"], *map(row["others"].get, _PEERS)))
        pairs = (f"{figure(row[name], unit)}, {figure(row[f'peer_{name}'], unit)}" for name, unit in _BESIDES)
        return [row["name"], f"**{cell(row['ratio'])}**", *times, *pairs]

    if rows := record.rows("compiled"):
        times = (f"{name}, ms" for name in ("numdnn", *_PEERS))
        headings = f"Compiled, on the {record.name}", "Ratio", *times, "First step, s", "Peak MiB"
        yield markdown([[*headings], *map(line, rows)])


def _layers(record: Record) -> list[Row]:
    return record.rows("layers") + record.rows("drawn")


def _sets(record: Record) -> dict[str, str]:
    cells = {}
    for (name, dtype), rows in sorted(grouped(_layers(record), "set", "dtype").items()):
        losses, failures = sum(row.get("ratio", 1) < 1 for row in rows), sum("failure" in row for row in rows)
        notes = [cell(mean_of(rows, "share"), ".0%"), f"{losses} of {len(rows)} lost"]
        notes += [f"{failures} failed"] * bool(failures)
        cells[f"{name}, {dtype}"] = f"**{cell(mean_of(rows, 'ratio'))}** ({', '.join(notes)})"
    return cells


def _overheads(record: Record) -> dict[str, str]:
    cells = {}
    for row in record.rows("overheads"):
        label = row["name"] + (f", against {row['against']}" if "baseline" in row else "")
        times = f" ({cell(row['value'] / row['baseline'])}×)" if "baseline" in row else ""
        cells[label] = f"{figure(row['value'])} {row['unit']}{times}" if "value" in row else "failed"
    rows = [row for row in record.rows("first_guess") if "ratio" in row]
    others = [row for row in rows if row["set"].startswith("other/")]
    for label, part in (("these sets", [row for row in rows if row not in others]), ("other networks", others)):
        if part:
            worst = max(row["ratio"] for row in part)
            cells[f"First guess over tuned time, in {label}"] = (
                f"{cell(mean_of(part, 'ratio'))}, at worst {cell(worst)}"
            )
    return cells


def _losses(records: Sequence[Record]) -> Iterator[str]:
    """The worst row of each set and dtype, so that one weak set does not hide the others."""
    rows = [
        row | {"machine": record.name, "group": (row.get("set", row["name"]), row.get("dtype"))}
        for record in records
        for suite in ("compiled", "training", "inference", "layers", "drawn")
        for row in record.rows(suite)
        if row.get("ratio", 1) < 1
    ]
    worst = (min(members, key=lambda row: row["ratio"]) for members in grouped(rows, "machine", "group").values())
    table = [["Worst losses", "Machine", "numdnn, µs", "Peer, µs", "Ratio"]]
    for row in sorted(worst, key=lambda row: row["ratio"])[:_LOSSES_SHOWN]:
        label = ", ".join(row[field] for field in ("set", "dtype", "name", "pass") if field in row)
        table.append([label, row["machine"], figure(row["ours"], 1e6), figure(row["peer"], 1e6), cell(row["ratio"])])
    yield markdown(table) if rows else "The peer is faster in no row."


def _machine_table(records: Sequence[Record]) -> Table:
    table = [["Machine", "Hardware", "Peers", "Measured"]]
    for record in records:
        hardware, dates = record.hardware, sorted({run["date"].split()[0] for run in record.runs})
        versions = (item for run in record.runs for item in run["versions"].items())
        peers = sorted(
            {f"{name} {version}" for name, version in versions if name.startswith(("PyT", "ONNX", "Open", "cuD"))}
        )
        cores = f" ({hardware['variant']}, {hardware['threads']} threads)" if hardware["device"] == "cpu" else ""
        link = f"[{record.name}](../benchmarks/results/{record.path.name})"
        table.append(
            [link, hardware["model"] + cores, ", ".join(peers), " to ".join(sorted({*dates[:1], *dates[-1:]}))]
        )
    return table


def results(records: Sequence[Record]) -> str:
    blocks = []
    for heading, is_cpu in (("GPU", False), ("CPU", True)):
        if members := [record for record in records if (record.hardware["device"] == "cpu") == is_cpu]:
            blocks += [f"## {heading}", markdown(_machine_table(members))]
            blocks += [
                *(table for record in members for table in _compiled(record)),
                *_columns("Network", members, _networks),
            ]
            blocks += [*_columns("Set of layers", members, _sets), *_losses(members)]
            blocks += _columns("Overhead", members, _overheads)
    return "\n" + "\n\n".join(blocks) + "\n\n"


def page(records: Sequence[Record]) -> str:
    return _GENERATED.sub(lambda _: results(records), (DOCS / "performance.md").read_text("utf-8"))


def _charted(record: Record) -> Groups:
    """Whole models, and the layers that nobody tuned for."""
    compiled, files, drawn = (
        [row for row in record.rows(suite) if "ratio" in row] for suite in ("compiled", "inference", "drawn")
    )
    files = [row for row in files if "OpenVINO" in row.get("others", ())]
    peer = "torch.compile" if any(_PEERS[1] in row["others"] for row in compiled) else "eager PyTorch"
    groups = {
        f"{use.title()}, against {peer}": [row["ratio"] for row in compiled if row["name"].endswith(use)]
        for use in ("training", "inference")
    }
    groups["ONNX files, against ONNX Runtime"] = [row["ratio"] for row in files]
    groups["ONNX files, against OpenVINO"] = [row["others"]["OpenVINO"] / row["ours"] for row in files]
    library = "oneDNN" if record.hardware["device"] == "cpu" else "cuDNN"
    groups[f"Convolutions drawn by seed, against {library}"] = [row["ratio"] for row in drawn]
    return {label: ratios for label, ratios in groups.items() if ratios}


def picture(records: Sequence[Record]) -> str:
    def title(record: Record) -> str:
        return record.name + f", {record.hardware.get('threads')} threads" * (record.hardware["device"] == "cpu")

    return chart({title(record): groups for record in records if (groups := _charted(record))})


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks report", description=__doc__)
    parser.add_argument("files", nargs="*", metavar="FILE", help="results from elsewhere, to take in first")
    try:
        for other in [Record(typed_path(file)) for file in parser.parse_args(words).files]:
            Record(RESULTS / file_of(other.hardware), other.hardware).add(other.rows())
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"cannot take in a result file: {error}")
    records = machines()
    for name, text in (("performance.md", page(records)), ("speed.svg", picture(records))):
        (DOCS / name).write_text(text, "utf-8")
    return 0
