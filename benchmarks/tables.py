"""Summaries of result rows, for the terminal. A table's first line is its headings."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.record import Row

Table = list[list[str]]

_KERNELS_SHOWN, _KERNEL_WIDTH = 20, 80


def grouped(rows: Iterable[Row], *fields: str) -> dict[tuple[Any, ...], list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[field] for field in fields), []).append(row)
    return groups


def mean_of(rows: Iterable[Row], field: str) -> float | None:
    """The geometric mean over the rows that have `field`."""
    values = [row[field] for row in rows if field in row]
    return statistics.geometric_mean(values) if values else None


def cell(value: float | None, form: str = ".2f") -> str:
    return "–" if value is None else format(value, form)


def figure(value: float | None, scale: float = 1) -> str:
    """Three significant digits or more, and no exponent."""
    if value is None:
        return "–"
    value *= scale
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def set_table(rows: Iterable[Row]) -> Table:
    table = [["Set", "dtype", "Rows", "Ratio", "Each pass", "Share of limit", "Losses", "Failures"]]
    for (name, dtype), members in grouped(rows, "set", "dtype").items():
        passes = (f"{kind} {cell(mean_of(part, 'ratio'))}" for (kind,), part in grouped(members, "pass").items())
        means = [cell(mean_of(members, "ratio")), ", ".join(passes), cell(mean_of(members, "share"), ".0%")]
        losses, failures = sum(row.get("ratio", 1) < 1 for row in members), sum("failure" in row for row in members)
        table.append([name, dtype, str(len(members)), *means, str(losses), str(failures)])
    return table


def network_table(rows: Sequence[Row]) -> Table:
    """Columns that no row fills are left out."""
    lines = []
    for row in rows:
        line = {"Workload": row["name"], "numdnn, ms": figure(row.get("ours"), 1e3)}
        if "ratio" in row:
            line |= {f"{row['peer_name']}, ms": figure(row["peer"], 1e3), "Ratio": cell(row["ratio"])}
        for name, seconds in row.get("others", {}).items():
            line[f"{name}, ms (ratio)"] = f"{figure(seconds, 1e3)} ({cell(seconds / row['ours'])})"
        if "share" in row:
            line["Share of limit"] = cell(row["share"], ".0%")
        if "peer_peak_bytes" in row:
            peaks = (figure(row[field], 2**-20) for field in ("peak_bytes", "peer_peak_bytes"))
            line["Peak MiB, ours / PyTorch's"] = " / ".join(peaks)
        lines.append(line | ({"Failure": row["failure"]} if "failure" in row else {}))
    if len(rows) > 1:
        lines.append({"Workload": "geometric mean", "Ratio": cell(mean_of(rows, "ratio"))})
    headings = sorted(dict.fromkeys(heading for line in lines for heading in line), key="Failure".__eq__)
    return [headings, *([line.get(heading, "") for heading in headings] for line in lines)]


def overhead_table(rows: Iterable[Row]) -> Table:
    table = [["What", "numdnn", "Against", "Times that", "Notes"]]
    for row in rows:
        ours = f"{figure(row['value'])} {row['unit']}" if "value" in row else "failed"
        against = ["", ""]
        if "baseline" in row:
            against = [
                f"{row['against']}: {figure(row['baseline'])} {row['unit']}",
                cell(row["value"] / row["baseline"]),
            ]
        table.append([row["name"], ours, *against, row.get("failure") or row.get("note", "")])
    return table


def guess_table(rows: list[Row]) -> Table:
    """Geometric means for each set, and for those of its rows that have more than one candidate."""
    sets = {name: members for (name,), members in grouped(rows, "set").items()}
    if others := [row for row in rows if row["set"].startswith("other/")]:
        sets["other networks"] = others
    table = [["Set", "Rows", "First guess / tuned", "Rows with a choice", "Their ratio", "Changed", "Worst"]]
    for name, members in sets.items():
        done = [row for row in members if "failure" not in row]
        raced, changed = [row for row in done if row["races"]], [r for r in done if r["tuned"] != r["first_guess"]]
        worst = max((row["ratio"] for row in done), default=None)
        means = (text for part in (done, raced) for text in (str(len(part)), cell(mean_of(part, "ratio"))))
        table.append([name, *means, str(len(changed)), cell(worst)])
    return table


def kernel_table(name: str, kernels: list[Row]) -> Table:
    """The longest of a profiled row's kernels, and the sum of them all."""
    total = {field: sum(kernel[field] for kernel in kernels) for field in ("seconds", "launches")} | {"name": "all"}
    shown = [*kernels[:_KERNELS_SHOWN], total]
    lines = ([figure(k["seconds"], 1e6), str(k["launches"]), k["name"][:_KERNEL_WIDTH]] for k in shown)
    return [["µs", "Runs", name], *lines]


def progress_line(row: Row) -> str:
    label = ", ".join(str(row[field]) for field in ("set", "dtype", "name", "pass") if field in row)
    parts = [f"FAILED {row['failure']}"] if "failure" in row else [cell(row["ratio"])] if "ratio" in row else []
    if "ratio" in row and "ours" in row:
        parts.append(f"({figure(row['ours'], 1e6)} µs against {figure(row['peer'], 1e6)})")
    parts.append(" + ".join([row["algorithm"], *row.get("includes", ())] if "algorithm" in row else ()))
    if row.get("tuned") != row.get("first_guess"):
        parts.append(" > ".join(" + ".join(row[field]) for field in ("first_guess", "tuned")))
    outcomes = row.get("candidates", {})
    times = {name: seconds for name, seconds in outcomes.items() if isinstance(seconds, float)}
    if times and (best := min(times, key=times.get)) != row["algorithm"]:
        parts.append(f"best: {best}, {figure(times[best], 1e6)} µs")
    parts += (f"FAILED {name}" for name in outcomes if name not in times)
    return " ".join(filter(None, [f"{label}:", *parts]))


def print_table(table: Table) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(map(str.ljust, line, widths)).rstrip(), flush=True)
