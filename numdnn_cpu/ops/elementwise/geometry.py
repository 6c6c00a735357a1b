"""Of copies and maps."""

from typing import Any, NamedTuple

from ...skeletons.geometry import Cut

INDEX = "index"  # In place of an input's dtype: the element's place in the problem.

Operands = tuple[tuple[str, bool], ...]  # Each input's dtype, and whether it is constant along a row.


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


class Blocks(NamedTuple):
    """Matrices of `rows` by `columns`, repeated along outer axes. Steps are listed for the inputs, then the outputs."""

    rows: Cut
    columns: Cut
    axes: int
    sizes: tuple[int, ...]  # Of the outer axes, innermost first.
    tensors: int
    outer_steps: Any  # Axis by axis.
    row_steps: tuple[int, ...]
    ahead: int  # How far beyond a tile an input is fetched.
    index_step: int  # From one column to the next,
    ramp: tuple[int, ...]  # and so what each column of a tile adds to the index.
    numbers: tuple[int, ...]


class Sums(NamedTuple):
    """Blocks with one more axis, of groups, and then the steps between the places of their sums."""

    blocks: Blocks
    groups: Cut
    group_steps: tuple[int, ...]
    outer_steps: tuple[int, ...]
    group_step: int
    row_block_step: int
    column_block_step: int  # 0 if each column has a sum.
    pitch: int  # From one term's parts to the next one's.
