"""A barrier for the blocks of a cooperative launch, in two halves so that work can go between them."""

from __future__ import annotations

from ..compiler.conversion import constant
from ..compiler.emitter import Emitter, operand_list, primitive
from ..compiler.types import I32, Value
from .tensor_cores import FRAGMENT


def _fence(b: Emitter) -> str:
    return "fence.acq_rel.gpu" if b.level >= 70 else "membar.gl"


@primitive
def announce(b: Emitter, counter: Value) -> None:
    """Add one to an int32, after all that this thread has written, or seen through a barrier."""
    b.ptx(f"{_fence(b)}; red.global.add.u32 [$0], 1;", [], counter.ir)


@primitive
def await_count(b: Emitter, counter: Value, count: Value) -> None:
    """Wait until `count` have announced, and see what they wrote. Only blocks of a cooperative launch may."""
    loop = "again: ld.volatile.global.u32 seen, [$0]; sub.s32 seen, seen, $1; setp.lt.s32 p, seen, 0; @p bra again;"
    b.ptx(f"{{.reg .pred p; .reg .u32 seen; {loop} {_fence(b)};}}", [], counter.ir, count.ir)


@primitive
def poll(b: Emitter, pointer: Value, inside: Value, word: Value) -> Value:
    """Four words as other blocks have left them so far, or unless `inside`, copies of `word`."""
    text = f"{{.reg .pred p; setp.ne.u32 p, $5, 0; @p ld.volatile.global.v4.b32 {operand_list(0, 4)}, [$4];}}"
    return Value(FRAGMENT, b.vector_of(b.ptx(text, [I32] * 4, pointer.ir, b.zext(inside.ir, I32), tied=[word.ir] * 4)))


@primitive
def zero_halves(b: Emitter, words: Value) -> Value:
    """Not zero in each word of which a half is."""
    ones, signs = (constant(words.ir.type, bits) for bits in (0x10001, -0x7FFF8000))
    return Value(words.type, b.and_(b.and_(b.sub(words.ir, ones), b.not_(words.ir)), signs))
