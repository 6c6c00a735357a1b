"""Of layer and RMS normalisation."""

from typing import NamedTuple

from ...skeletons.geometry import Cut


class RowNorm(NamedTuple):
    rows: Cut
    length: int
    ahead: int  # How far beyond a tile memory is fetched.
    eps: float
