"""The vocabulary of the kernels. This package alone holds LLVM IR and Numba's private names.

A kernel treats a tile of registers as one value, so the heart of a matrix product is

    for k in range(depth):
        sums += load(T, weights + k * columns) * splat(T, pixels + k)

Any tile compiles for any target. Kernels allocate nothing and cannot raise.
"""

from typing import Any, TypeAlias

from .arithmetic import (
    cast,
    column_bits,
    exp,
    first_columns,
    full,
    largest,
    largest_by_column,
    log,
    maximum,
    minimum,
    polynomial,
    sqrt,
    total,
    where,
)
from .integers import pair_products, paired
from .lowering import inline, outlined
from .memory import (
    cropped,
    indirect,
    load,
    local,
    padded,
    patch,
    prefetch,
    prefetch_to_write,
    splat,
    store,
    strided,
    viewed,
)
from .permutations import even_columns, interleave, resize, row_products, row_transform, transpose
from .registers import settled
from .types import Tile

# For annotations. The compiler takes the real types from the launch.
Pointer: TypeAlias = Any  # The address of elements of some dtype, or one address per row. False if absent.
Values: TypeAlias = Any  # The contents of a Tile.

__all__ = [
    "Pointer",
    "Tile",
    "Values",
    "cast",
    "column_bits",
    "cropped",
    "even_columns",
    "exp",
    "first_columns",
    "full",
    "indirect",
    "inline",
    "interleave",
    "largest",
    "largest_by_column",
    "load",
    "local",
    "log",
    "maximum",
    "minimum",
    "outlined",
    "padded",
    "pair_products",
    "paired",
    "patch",
    "polynomial",
    "prefetch",
    "prefetch_to_write",
    "resize",
    "row_products",
    "row_transform",
    "settled",
    "splat",
    "sqrt",
    "store",
    "strided",
    "total",
    "transpose",
    "viewed",
    "where",
]  # fmt: skip
