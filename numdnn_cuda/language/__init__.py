"""The vocabulary that kernels are written in. docs/cuda.md introduces it.

A kernel is plain Python, and so are the functions that it calls. Its numbers are C's: integers are
32 bits wide until they meet a 64-bit one, and `//` and `%` take no negative operands. Floats live
in vectors, which a thread holds in registers; a scalar or a one-lane vector stretches to fit.
"""

from typing import Any

from ..compiler.rewrite import unroll
from ..geometry.sweep import WARP
from .elementary import arithmetic, exp, log
from .memory import ahead, load, recast, shared, store
from .threads import barrier, block_count, block_index, shuffle, thread_index
from .vectors import (
    INT32,
    INT64,
    convert,
    fill,
    gather,
    join,
    lane_max,
    lane_sum,
    long,
    maximum,
    minimum,
    registers,
    scalar,
    short,
    sqrt,
    vector,
    where,
    within,
    zeros,
)

# For annotations. Numba infers the real types from the launch's arguments.
Pointer = Any
Vector = Any
Registers = Any

__all__ = [
    "INT32", "INT64", "WARP", "Pointer", "Registers", "Vector", "ahead", "arithmetic", "barrier", "block_count",
    "block_index", "convert", "exp", "fill", "gather", "join", "lane_max", "lane_sum", "load", "log", "long",
    "maximum", "minimum", "recast", "registers", "scalar", "shared", "short", "shuffle", "sqrt", "store",
    "thread_index", "unroll", "vector", "where", "within", "zeros",
]  # fmt: skip
