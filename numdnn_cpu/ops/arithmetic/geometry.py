"""Of broadcast arithmetic and sums."""

from typing import NamedTuple

from ...skeletons.geometry import Cut


class Steps(NamedTuple):
    outer: tuple[int, ...]  # Innermost first.
    row: int
    column: int


class Binary(NamedTuple):
    """Matrices of `rows` by `columns`, repeated along outer axes."""

    rows: Cut
    columns: Cut
    axes: int
    sizes: tuple[int, ...]
    a: Steps
    b: Steps
    y: Steps
    alpha: float


class Columns(NamedTuple):
    matrices: Cut
    rows: int
    columns: Cut
