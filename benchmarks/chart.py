"""Ratios on a logarithmic axis, in SVG: a dot for each workload, and a bar to their mean. A loss lies left of 1."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from statistics import geometric_mean

Groups = Mapping[str, Sequence[float]]  # The ratios under each label.

_WIDTH, _LINE, _MARGIN = 840, 26, 14
_EVEN, _PER_DOUBLING = 490, 96  # Pixels.
_TICKS = (0.5, 1, 2, 4, 8)
_WIN, _LOSS, _MEAN, _GRID, _AXIS = "#2a72b5", "#d9730d", "#cfe0f2", "#dddddd", "#333333"
_TITLE = "The peer's time over numdnn's. A dot is a workload, and a bar ends at their geometric mean."


def _x(ratio: float) -> int:
    """A ratio beyond the axis is drawn at its end."""
    return round(_EVEN + _PER_DOUBLING * math.log2(min(max(ratio, _TICKS[0]), _TICKS[-1])))


def _text(x: int, line: int, words: str, anchor: str = "start", weight: str = "normal") -> str:
    return f'<text x="{x}" y="{line * _LINE + 17}" text-anchor="{anchor}" font-weight="{weight}">{escape(words)}</text>'


def _box(left: int, right: int, top: int, height: int, colour: str) -> str:
    return f'<rect x="{left}" y="{top}" width="{max(right - left, 1)}" height="{height}" fill="{colour}"/>'


def _group(line: int, label: str, ratios: Sequence[float]) -> Iterator[str]:
    mean, middle = geometric_mean(ratios), line * _LINE + _LINE // 2
    left, right = sorted((_EVEN, _x(mean)))
    yield _text(2 * _MARGIN, line, label)
    yield _box(left, right, middle - 9, 18, _MEAN)
    for ratio in ratios:
        yield f'<circle cx="{_x(ratio)}" cy="{middle}" r="3" fill="{_WIN if ratio >= 1 else _LOSS}" opacity="0.7"/>'
    yield _text(_WIDTH - _MARGIN, line, f"{mean:.2f}×", "end", "bold")


def chart(machines: Mapping[str, Groups]) -> str:
    parts, line = [], 1
    for machine, groups in machines.items():
        parts.append(_text(_MARGIN, line, machine, weight="bold"))
        for row, (label, ratios) in enumerate(groups.items(), line + 1):
            parts += _group(row, label, ratios)
        line += len(groups) + 1
    height = (line + 1) * _LINE
    frame = [_box(0, _WIDTH, 0, height, "white"), _text(_WIDTH // 2, 0, _TITLE, "middle")]
    for tick in _TICKS:
        frame.append(_box(_x(tick), _x(tick), 2 * _LINE, (line - 2) * _LINE, _AXIS if tick == 1 else _GRID))
        frame.append(_text(_x(tick), line, f"{tick:g}×", "middle"))
    size = f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, *frame, *parts, "</svg>\n"])
