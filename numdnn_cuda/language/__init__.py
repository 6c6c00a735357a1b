"""What numdnn adds to `numba.cuda`: `launch`, and tiles. docs/cuda.md introduces them.

The names below are public, as `numdnn.language.cuda`. The modules have more, for the backend's own kernels.
A tile is made of vectors, which a thread holds in registers; a scalar or a one-lane vector stretches to fit.
"""

from typing import Any

from ..compiler.operators import where
from ..compiler.rewrite import unroll
from ..compiler.threads import FULL_MASK
from ..target import WARP
from .launching import has_tensor_cores, launch
from .memory import address, load, recast, store
from .tensor_cores import ACCUMULATOR, FRAGMENT, load_fragment, load_fragment_transposed, multiply_add, to_tf32
from .vectors import (
    convert,
    fill,
    gather,
    join,
    lane_max,
    lane_sum,
    maximum,
    minimum,
    registers,
    scalar,
    vector,
    within,
    zeros,
)

# For annotations. Numba infers the real types from the launch's arguments.
Array = Any
Pointer = Any
Vector = Any
Registers = Any

__all__ = [
    "ACCUMULATOR", "FRAGMENT", "FULL_MASK", "WARP", "Array", "Pointer", "Registers", "Vector", "address", "convert",
    "fill", "gather", "has_tensor_cores", "join", "lane_max", "lane_sum", "launch", "load", "load_fragment",
    "load_fragment_transposed", "maximum", "minimum", "multiply_add", "recast", "registers", "scalar", "store",
    "to_tf32", "unroll", "vector", "where", "within", "zeros",
]  # fmt: skip
