"""Ratios as horizontal bars on a logarithmic axis, in SVG. A loss points left."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

Bar = tuple[str, float]  # A label and a ratio.
Heading = tuple[str, str]  # A machine and the peer on it.

_WIDTH, _LINE, _MARGIN = 840, 19, 14
_LABELS_END, _EVEN, _PER_DOUBLING = 370, 480, 76  # Pixels.
_TICKS = (0.5, 1, 2, 4, 8, 16)
_WIN, _LOSS, _GRID = "#2a72b5", "#d9730d", "#dddddd"
_TITLE = "The peer's time over numdnn's. To the right of 1×, numdnn is faster."


def _x(ratio: float) -> int:
    return round(_EVEN + _PER_DOUBLING * math.log2(ratio))


def _text(x: int, line: int, words: str, anchor: str = "start", weight: str = "normal") -> str:
    return f'<text x="{x}" y="{line * _LINE + 14}" text-anchor="{anchor}" font-weight="{weight}">{escape(words)}</text>'


def _box(left: int, right: int, top: int, height: int, colour: str) -> str:
    return f'<rect x="{left}" y="{top}" width="{max(right - left, 1)}" height="{height}" fill="{colour}"/>'


def _panel(line: int, heading: Heading, bars: Sequence[Bar]) -> Iterator[str]:
    machine, peer = heading
    yield _text(_MARGIN, line - 1, machine, weight="bold")
    yield _text(_MARGIN, line, f"against {peer}")
    for tick in _TICKS:
        yield _box(_x(tick), _x(tick), (line + 1) * _LINE, len(bars) * _LINE, "#333333" if tick == 1 else _GRID)
        yield _text(_x(tick), line + len(bars) + 1, f"{tick:g}×", "middle")
    for row, (label, ratio) in enumerate(bars, line + 1):
        left, right = sorted((_EVEN, _x(ratio)))
        yield _text(_LABELS_END, row, label, "end")
        yield _box(left, right, row * _LINE + 3, _LINE - 6, _WIN if ratio >= 1 else _LOSS)
        yield _text(right + 5, row, f"{ratio:.2f}")


def chart(panels: Mapping[Heading, Sequence[Bar]]) -> str:
    parts, line = [_text(_WIDTH // 2, 1, _TITLE, "middle")], 4
    for heading, bars in panels.items():
        parts += _panel(line, heading, bars)
        line += len(bars) + 4
    height = (line - 1) * _LINE
    size = f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, _box(0, _WIDTH, 0, height, "white"), *parts, "</svg>\n"])
