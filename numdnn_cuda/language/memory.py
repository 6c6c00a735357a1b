"""Moving vectors between memory and registers, 16 bytes at a time, converting on the way."""

from __future__ import annotations

from collections.abc import Iterator

from llvmlite import ir

from ..compiler.arrays import element_address
from ..compiler.conversion import cast
from ..compiler.emitter import Emitter, operand_list, primitive
from ..compiler.types import (
    ELEMENTS,
    GLOBAL,
    I16,
    I32,
    I64,
    Mistake,
    PointerType,
    Value,
    VectorType,
    bits_of,
    described,
    is_a,
)

_WIDEST = 128  # Bits in one access.


@primitive
def address(b: Emitter, array: Value, *indices: Value) -> Value:
    """A pointer to `array[indices]`, or to the first element of that if it has further axes."""
    pointer = element_address(b, array, indices)
    return Value(PointerType(array.type.dtype, array.type.space), pointer)


@primitive
def recast(b: Emitter, dtype: str, pointer: Value) -> Value:
    kind = PointerType(dtype, pointer.type.space)
    return Value(kind, b.bitcast(pointer.ir, kind.llvm))


def _accesses(b: Emitter, pointer: Value, lanes: int) -> Iterator[tuple[ir.Value, ir.VectorType, ir.VectorType]]:
    """For each access: its address, what it holds, and that as the machine words that move."""
    if not is_a(pointer, PointerType):
        raise Mistake(f"{described(pointer)} is not a pointer; address(array, *indices) gives one")
    element = ELEMENTS[pointer.type.dtype]
    each = min(lanes, _WIDEST // bits_of(element))
    bits = each * bits_of(element)
    words = ir.VectorType(I32, bits // 32) if bits >= 32 else ir.VectorType(ir.IntType(bits), 1)
    for first in range(0, lanes, each):
        place = b.bitcast(b.gep(pointer.ir, [I32(first)]), words.as_pointer(pointer.type.space))
        yield place, ir.VectorType(element, each), words


def _require_global(pointer: Value) -> None:
    if pointer.type.space != GLOBAL:
        raise Mistake("only an access to global memory takes a condition")


def _suffix(words: ir.VectorType) -> str:
    return (f".v{words.count}" if words.count > 1 else "") + f".b{words.element.width}"


def _register(words: ir.VectorType) -> ir.Type:
    return I32 if words.element == I32 else I16


def _guarded(text: str, condition: int) -> str:
    return f"{{.reg .pred p; setp.ne.u32 p, ${condition}, 0; @p {text}}}"


def _size(words: ir.VectorType) -> int:
    return words.count * words.element.width // 8


@primitive
def load(b: Emitter, kind: VectorType, pointer: Value, inside: Value | None = None, word: Value | None = None) -> Value:
    """A vector of adjacent elements, aligned to its size or to 16 bytes.

    Unless `inside` there is no access, and memory reads as zeros, or as copies of a 32-bit `word`.
    """
    lanes = []
    for place, piece, words in _accesses(b, pointer, kind.lanes):
        if inside is None:
            got = b.load(place, align=_size(words))
        else:
            # A predicate, not a branch, so that ptxas can issue a thread's loads together.
            _require_global(pointer)
            count, register = words.count, _register(words)
            text = _guarded(f"ld.global{_suffix(words)} {operand_list(0, count)}, [${count}];", count + 1)
            outside = [register(0) if word is None else word.ir] * count
            parts = b.ptx(text, [register] * count, place, b.zext(inside.ir, I32), tied=outside)
            got = b.vector_of([b.trunc(part, words.element) for part in parts])
        lanes += b.lanes_of(cast(b, b.bitcast(got, piece), pointer.type.dtype, kind.dtype))
    return Value(kind, b.vector_of(lanes))


@primitive
def store(b: Emitter, pointer: Value, value: Value, inside: Value | None = None) -> None:
    """The inverse of `load`, rounding to the pointer's dtype."""
    lanes = iter(b.lanes_of(value.ir))
    for place, piece, words in _accesses(b, pointer, value.type.lanes):
        part = cast(b, b.vector_of([next(lanes) for _ in range(piece.count)]), value.type.dtype, pointer.type.dtype)
        if inside is None:
            b.store(b.bitcast(part, words), place, align=_size(words))
        else:
            # Behind a branch, LLVM would put off computing the value, and keep all its inputs in registers.
            _require_global(pointer)
            parts = [b.zext(word, _register(words)) for word in b.lanes_of(b.bitcast(part, words))]
            text = f"st.global{_suffix(words)} [$0], {operand_list(2, words.count)};"
            b.ptx(_guarded(text, 1), [], place, b.zext(inside.ir, I32), *parts)


@primitive
def prefetch(b: Emitter, pointer: Value, inside: Value) -> None:
    """If `inside`, start to bring an address into the second-level cache. That holds no register."""
    b.ptx(_guarded("prefetch.global.L2 [$0];", 1), [], pointer.ir, b.zext(inside.ir, I32))


@primitive
def ahead(b: Emitter, pointer: Value, count: Value) -> Value:
    """`pointer + count` for an int32, as one instruction that LLVM cannot take apart."""
    size = bits_of(ELEMENTS[pointer.type.dtype]) // 8
    (moved,) = b.ptx(f"mad.wide.s32 $0, $1, {size}, $2;", [I64], count.ir, pointer.ir)
    return Value(pointer.type, b.inttoptr(moved, pointer.ir.type))


@primitive
def advanced(b: Emitter, offset: Value, count: Value, stride: Value) -> Value:
    """`offset + count * stride` in 64 bits. In a loop LLVM would widen an int32 stride, and need four instructions."""
    if stride.ir.type == I64:
        return Value(offset.type, b.add(offset.ir, b.mul(b.sext(count.ir, I64), stride.ir)))
    return Value(offset.type, b.ptx("mad.wide.s32 $0, $1, $2, $3;", [I64], count.ir, stride.ir, offset.ir)[0])


@primitive
def copy_async(b: Emitter, target: Value, source: Value, inside: Value) -> None:
    """Start 16 bytes on their way from global to shared memory. Unless `inside`, zeros, and no access."""
    _copy(b, "cg.shared.global [$0], [$1], 16", target, source, inside)


def piece_copier(nbytes: int) -> primitive:
    """Makes a primitive that does the same for 4 or 8 bytes, which pass through the first-level cache."""

    def copy(b: Emitter, target: Value, source: Value, inside: Value) -> None:
        _copy(b, f"ca.shared.global [$0], [$1], {nbytes}", target, source, inside)

    return primitive(copy)


def _copy(b: Emitter, form: str, target: Value, source: Value, inside: Value) -> None:
    text = f"{{.reg .pred outside; setp.eq.u32 outside, $2, 0; cp.async.{form}, outside;}}"
    b.ptx(text, [], target.ir, source.ir, b.zext(inside.ir, I32))


@primitive
def commit_copies(b: Emitter) -> None:
    """Close a group of `copy_async`."""
    b.ptx("cp.async.commit_group;", [])


def await_copies(pending: int) -> primitive:
    """Makes a primitive that waits until at most `pending` of this thread's groups are under way."""

    def wait(b: Emitter) -> None:
        b.ptx(f"cp.async.wait_group {pending};", [])

    return primitive(wait)
