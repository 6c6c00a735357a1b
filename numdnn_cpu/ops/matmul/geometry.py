"""Of the matrix product."""

from typing import NamedTuple

from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.geometry import Cut
from ..conv.geometry import Filters

BAND = 8  # Rows of `b` that a sweep reads side by side.


class Stack(NamedTuple):
    """The strides of some matrices: of three batch axes, from the outermost, and within one."""

    first: int
    second: int
    third: int
    row: int
    column: int


class Product(NamedTuple):
    second: int  # The sizes of the inner two batch axes.
    third: int
    a: Stack
    b: Stack
    residual: Stack
    y: Stack
    filters: Filters  # `b` again, as it is packed.
    epilogue: Epilogue
    rows: Cut
    columns: Cut
    slabs: Cut  # Of the depth.
