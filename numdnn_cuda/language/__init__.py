"""The vocabulary that kernels are written in. docs/cuda.md introduces it.

A kernel is plain Python, and so are the functions that it calls. Its numbers are C's: integers are
32 bits wide until they meet a 64-bit one, and `//` and `%` take no negative operands. Floats live
in vectors, which a thread holds in registers; a scalar or a one-lane vector stretches to fit.
"""

from typing import Any

from ..compiler.elementary import arithmetic, exp
from ..compiler.mathematics import sqrt
from ..compiler.operators import where
from ..compiler.rewrite import unroll
from ..compiler.types import INT32, INT64
from ..geometry.sweep import WARP
from .elementary import rough_log as log
from .launching import has_tensor_cores, launch
from .memory import address, ahead, load, recast, shared, store
from .tensor_cores import ACCUMULATOR, FRAGMENT, load_fragment, load_fragment_transposed, multiply_add, to_tf32
from .threads import barrier, block_count, block_index, shuffle, thread_index
from .vectors import (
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
    vector,
    within,
    zeros,
)

# For annotations. Numba infers the real types from the launch's arguments.
Pointer = Any
Vector = Any
Registers = Any

__all__ = [
    "ACCUMULATOR",
    "FRAGMENT",
    "INT32",
    "INT64",
    "WARP",
    "Pointer",
    "Registers",
    "Vector",
    "address",
    "ahead",
    "arithmetic",
    "barrier",
    "block_count",
    "block_index",
    "convert",
    "exp",
    "fill",
    "gather",
    "has_tensor_cores",
    "join",
    "lane_max",
    "lane_sum",
    "launch",
    "load",
    "load_fragment",
    "load_fragment_transposed",
    "log",
    "long",
    "maximum",
    "minimum",
    "multiply_add",
    "recast",
    "registers",
    "scalar",
    "shared",
    "short",
    "shuffle",
    "sqrt",
    "store",
    "thread_index",
    "to_tf32",
    "unroll",
    "vector",
    "where",
    "within",
    "zeros",
]  # fmt: skip
