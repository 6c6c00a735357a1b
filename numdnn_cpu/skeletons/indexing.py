"""From an item's number to its place in the tensors."""

from numba import njit

from .geometry import Cut, Strides

Row = tuple[int, int, int]  # Image, depth and height.


@njit
def ceil_div(dividend: int, divisor: int) -> int:
    return dividend if divisor == 1 else (dividend + divisor - 1) // divisor  # A branch is cheaper than a division.


@njit
def block_of(cut: Cut, number: int) -> tuple[int, int]:
    """Where a block begins and ends."""
    return number * cut.block, min((number + 1) * cut.block, cut.size)


@njit
def peel(item: int, cut: Cut) -> tuple[int, int, int]:
    """Take the fastest coordinate off an item's number: what is left, and where that block begins and ends."""
    rest, number = (item, 0) if cut.blocks == 1 else divmod(item, cut.blocks)
    begin, end = block_of(cut, number)
    return rest, begin, end


@njit
def row_at(number: int, depth: int, height: int) -> Row:
    plane, h = divmod(number, height)
    n, d = (plane, 0) if depth == 1 else divmod(plane, depth)
    return n, d, h


@njit
def offset(strides: Strides, row: Row) -> int:
    n, d, h = row
    return n * strides.batch + d * strides.depth + h * strides.height
