"""`cuda.atomic`, for a plug-in's kernels. Each gives the element as it was."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from .arrays import single_element
from .conversion import type_of
from .emitter import Emitter, Primitive
from .types import Mistake, Value, bits_of, described, is_scalar

_INTEGERS, _FLOATS = ("int32", "int64"), ("float32", "float64")
_RELAXED = "monotonic"  # As in CUDA C, an atomic orders no other access.
_BEATS = {"max": ">", "min": "<"}


def _extreme(b: Emitter, symbol: str, address: ir.Value, value: ir.Value) -> ir.Value:
    """Of floats, for which there is no instruction. A NaN neither replaces a value nor is replaced."""
    word = ir.IntType(bits_of(value.type))
    place = b.bitcast(address, word.as_pointer(address.type.addrspace))
    first, before, attempt, done = b.load(place), b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(attempt)
    b.position_at_end(attempt)
    seen = b.phi(word)
    old = b.bitcast(seen, value.type)
    new = b.select(b.fcmp_ordered(symbol, value, old), b.bitcast(value, word), seen)
    outcome = b.cmpxchg(place, seen, new, _RELAXED)
    seen.add_incoming(first, before)
    seen.add_incoming(b.extract_value(outcome, 0), attempt)
    b.cbranch(b.extract_value(outcome, 1), done, attempt)
    b.position_at_end(done)
    return old


def _atomic(name: str, instruction: str, dtypes: tuple[str, ...]) -> Primitive:
    def emit(b: Emitter, ary: Value, idx: Any, val: Value) -> Value:
        address, dtype = single_element(b, ary, idx), ary.type.dtype
        if dtype not in dtypes or not address.type.addrspace:
            raise Mistake(f"cuda.atomic.{name} takes a global or shared array of {' or '.join(dtypes)}")
        if not is_scalar(val):
            raise Mistake(f"cuda.atomic.{name} takes a number, not {described(val)}")
        kind, value = b.frontend.convert(b.builder, val, type_of(dtype, None))
        if dtype in _INTEGERS:
            return Value(kind, b.atomic_rmw(instruction, address, value, _RELAXED))
        if name in _BEATS:
            return Value(kind, _extreme(b, _BEATS[name], address, value))
        return Value(kind, b.atomic_rmw("fadd", address, b.fneg(value) if name == "sub" else value, _RELAXED))

    return Primitive(emit)


ATOMICS = {
    **{f"cuda.atomic.{name}": _atomic(name, name, _INTEGERS + _FLOATS) for name in ("add", "sub", "max", "min")},
    **{f"cuda.atomic.{name}": _atomic(name, name.strip("_"), _INTEGERS) for name in ("and_", "or_", "xor")},
    "cuda.atomic.exch": _atomic("exch", "xchg", _INTEGERS),
}
