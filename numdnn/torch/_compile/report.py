"""What `explain` says of a compiled model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from .program import Program
from .region import witness

_DIRECTIONS = ("forward", "backward")


def observed(call: Callable[[], Any]) -> list[Program]:
    """The programs that a call runs. What they change in place is put back."""
    outer, calls = witness.calls, list[Any]()
    witness.calls = calls
    try:
        call()
    finally:
        witness.calls = outer
        for _, before in reversed(calls):
            for x, copy in before:
                x.data.copy_(copy)
    return [program for program, _ in calls]


def report(programs: Sequence[Program], table: Callable[[list[tuple[str, ...]]], list[str]]) -> str:
    parts = [(_DIRECTIONS[way], part) for program in programs for way, part in enumerate(program.summaries)]
    names, left = dict(parts), Counter((op, name, why) for name, part in parts for op, why in part.left)

    def totals(field: str) -> str:
        return ", ".join(f"{sum(getattr(p, field) for way, p in parts if way == name)} {name}" for name in names)

    summary = [
        ("graphs", str(len(programs))),
        ("regions", totals("regions")),
        ("launches", totals("launches")),
        ("ops on numdnn", totals("lowered")),
        ("ops left to PyTorch", str(left.total())),
    ]
    problems = Counter((problem, name) for name, part in parts for problem in part.problems)
    tables: list[list[Any]] = [
        summary,
        [
            ("left to PyTorch", "in", "times", "because"),
            *((op, way, str(n), why) for (op, way, why), n in left.items()),
        ],
        [("on numdnn", "in", "times"), *((*problem, str(count)) for problem, count in problems.items())],
    ]
    return "\n\n".join("\n".join(table(rows)) for rows in tables if rows[1:])
