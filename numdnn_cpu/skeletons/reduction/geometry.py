"""Of sums."""

from typing import NamedTuple

from ..geometry import Cut


class Rows(NamedTuple):
    rows: Cut
    length: int
    scale: float


class Channels(NamedTuple):
    """A dense `(rows, planes, columns)`. The channels are the planes, or else the columns of the only plane."""

    rows: Cut
    planes: int
    columns: Cut
    channels: int
    ahead: int  # How far beyond a tile memory is fetched.


class Totals(NamedTuple):
    """Partial sums, `pitch` apart, to be added up for each of `elements`."""

    elements: Cut
    parts: int
    pitch: int
    scale: float
