"""Of copies and maps."""

from typing import NamedTuple

from ...skeletons.geometry import Cut


class Copy(NamedTuple):
    """Matrices of `rows` by `columns`, repeated along outer axes."""

    rows: Cut
    columns: Cut  # Of `y`. Those from `read` on are set to zero.
    read: int
    x_row: int
    x_column: int
    y_row: int
    y_column: int
    axes: int
    sizes: tuple[int, ...]  # Of the outer axes, innermost first.
    x_strides: tuple[int, ...]
    y_strides: tuple[int, ...]
    scale: float
    accumulate: bool


class Map(NamedTuple):
    elements: Cut
    a: float  # The activation's arguments.
    b: float
