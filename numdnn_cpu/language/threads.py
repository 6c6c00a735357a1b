"""What the thread pool is made of: atomic operations on int64 words, and calls through addresses."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from ..compiler.types import I8, I32, I64, Builder, Definition, PointerType, call, primitive

_ORDER = "seq_cst"
_ARM_YIELD = 1


@primitive
def atomic_load(word: PointerType) -> Definition:
    return types.int64, lambda b, rows: b.load_atomic(rows[0], _ORDER, 8)


@primitive
def atomic_add(word: PointerType, amount: Any) -> Definition:
    """Add to a word, and return what it held."""
    return types.int64, lambda b, rows, amount: b.atomic_rmw("add", rows[0], amount, _ORDER)


@primitive
def exchange(word: PointerType, value: Any) -> Definition:
    """Set a word, and return what it held."""
    return types.int64, lambda b, rows, value: b.atomic_rmw("xchg", rows[0], value, _ORDER)


@primitive
def replace(word: PointerType, old: Any, new: Any) -> Definition:
    """Set a word to `new` if it holds `old`, and say whether it did."""
    return types.boolean, lambda b, rows, old, new: b.extract_value(b.cmpxchg(rows[0], old, new, _ORDER), 1)


@primitive
def pause() -> Definition:
    """Tell the core that this is a spin loop."""

    def emit(b: Builder) -> None:
        if b.target.architecture == "x86_64":
            call(b, "llvm.x86.sse2.pause", ir.VoidType())
        else:
            call(b, "llvm.aarch64.hint", ir.VoidType(), I32(_ARM_YIELD))

    return types.void, emit


def _word(b: Builder) -> ir.Value:
    with b.goto_entry_block():
        return b.alloca(I32)


@primitive
def float_mode() -> Definition:
    """This thread's control word: its rounding, and whether it flushes subnormal numbers."""

    def emit(b: Builder) -> ir.Value:
        if b.target.architecture != "x86_64":
            return call(b, "llvm.aarch64.get.fpcr", I64)
        word = _word(b)
        call(b, "llvm.x86.sse.stmxcsr", ir.VoidType(), b.bitcast(word, I8.as_pointer()))
        return b.zext(b.load(word), I64)

    return types.int64, emit


@primitive
def set_float_mode(mode: Any) -> Definition:
    def emit(b: Builder, mode: ir.Value) -> None:
        if b.target.architecture != "x86_64":
            call(b, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
        else:
            word = _word(b)
            b.store(b.trunc(mode, I32), word)
            call(b, "llvm.x86.sse.ldmxcsr", ir.VoidType(), b.bitcast(word, I8.as_pointer()))

    return types.void, emit


@primitive
def words_at(address: Any) -> Definition:
    """A pointer to the int64 words at an address."""
    return PointerType("int64"), lambda b, address: [b.inttoptr(address, I64.as_pointer())]


@primitive
def address_of(pointer: PointerType) -> Definition:
    return types.int64, lambda b, rows: b.ptrtoint(rows[0], I64)


@primitive
def invoke(address: Any, *arguments: Any) -> Definition:
    """Call the C function at `address` with integers and pointers. Its result, if it has one, is an `int`."""

    def emit(b: Builder, address: ir.Value, *values: Any) -> ir.Value:
        words = [b.ptrtoint(value[0], I64) if isinstance(value, list) else value for value in values]
        return b.sext(b.call(b.inttoptr(address, ir.FunctionType(I32, [I64] * len(words)).as_pointer()), words), I64)

    return types.int64, emit
