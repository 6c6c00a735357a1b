"""Of quantisation."""

from typing import NamedTuple

from ...skeletons.geometry import Cut


class Rescaling(NamedTuple):
    rows: Cut
    columns: Cut
    channels: int  # The rows count through them again and again, unless they are the columns.
    by_column: bool
    scale: float
    zero_point: float


class Widening(NamedTuple):
    rows: Cut
    columns: Cut
    zero_point: int
