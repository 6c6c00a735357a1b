"""The vocabulary of the CPU's kernels, which is `numdnn.language.cpu`. docs/cpu.md lists it.

It works in any `@njit` function. A kernel treats a tile of registers as one value, so the heart of a matrix product is

    for k in range(depth):
        sums += load(T, weights + k * columns) * splat(T, pixels + k)

Any tile compiles for any target.
"""

import importlib
from collections.abc import Callable
from typing import Any, TypeAlias

from ..compiler.types import Tile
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
from .memory import (
    cropped,
    indirect,
    load,
    local,
    padded,
    patch,
    pointer,
    prefetch,
    prefetch_to_write,
    splat,
    store,
    strided,
    viewed,
)
from .permutations import even_columns, interleave, resize, row_products, row_transform, transpose
from .registers import settled

# For annotations. The compiler takes the real types from the launch.
Pointer: TypeAlias = Any  # The address of elements of some dtype, or one address per row. False if absent.
Values: TypeAlias = Any  # The contents of a Tile.

Kernel: TypeAlias = Callable[..., None]

__all__ = [
    "Kernel", "Pointer", "Tile", "Values", "cast", "column_bits", "cropped", "even_columns", "exp", "first_columns",
    "full", "indirect", "interleave", "largest", "largest_by_column", "launch", "load", "local", "log", "maximum",
    "minimum", "padded", "pair_products", "paired", "patch", "pointer", "polynomial", "prefetch", "prefetch_to_write",
    "resize", "row_products", "row_transform", "settled", "splat", "sqrt", "store", "strided", "total", "transpose",
    "viewed", "where",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """`launch` plans, so it is fetched in a way that keeps the planning code out of every kernel's key in the cache."""
    if name == "launch":
        return importlib.import_module(".launching", __name__).launch
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
