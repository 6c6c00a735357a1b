"""The two kinds of kernel, and the names that each understands.

An ordinary kernel takes arrays, and its numbers are stock Numba's. A tile kernel takes pointers, and its numbers are
C's: Numba would widen every integer result to 64 bits, which costs a GPU two to four instructions for one.
"""

from __future__ import annotations

from typing import Any

from ..arguments import Array, Signature
from .emitter import Emitter, with_constants
from .mathematics import MATH
from .operators import OPERATORS
from .ordinary import ORDINARY
from .rewrite import Dialect
from .threads import FUNCTIONS, PROPERTIES
from .types import SHARED, Mistake, PointerType, Value


@with_constants("shape")
def _shared_pointer(b: Emitter, shape: Any, dtype: str) -> Value:
    if shape != 0:
        raise Mistake("a tile kernel's launch sizes its shared memory, so the shape must be 0")
    kind = PointerType(dtype, SHARED)
    return Value(kind, b.bitcast(b.shared_memory(), kind.llvm))


_TILES = Dialect({**OPERATORS, **MATH, **FUNCTIONS, "cuda.shared.array": _shared_pointer}, PROPERTIES, is_stock=False)
_STOCK = Dialect({**ORDINARY, **MATH, **FUNCTIONS}, PROPERTIES, is_stock=True)


def dialect_of(signature: Signature) -> Dialect:
    return _STOCK if _has_array(signature) else _TILES


def _has_array(part: Any) -> bool:
    return isinstance(part, Array) or (isinstance(part, tuple) and any(map(_has_array, part)))
