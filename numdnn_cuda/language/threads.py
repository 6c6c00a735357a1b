"""A thread's place in its grid, which has one axis, and what threads do together."""

from __future__ import annotations

from llvmlite import ir

from ..compiler.emitter import Emitter, primitive
from ..compiler.types import I32, INT32, Value, bits_of


@primitive
def thread_index(b: Emitter) -> Value:
    return Value(INT32, b.special_register("tid.x"))


@primitive
def block_index(b: Emitter) -> Value:
    return Value(INT32, b.special_register("ctaid.x"))


@primitive
def block_count(b: Emitter) -> Value:
    return Value(INT32, b.special_register("nctaid.x"))


@primitive
def barrier(b: Emitter) -> None:
    """Wait for the whole block, and see what it has written."""
    b.ptx("bar.sync 0;", [])


@primitive
def shuffle(b: Emitter, value: Value, distance: Value) -> Value:
    """The vector of the thread whose index is this one's XOR `distance`. The whole warp takes part."""
    words = b.bitcast(value.ir, ir.VectorType(I32, value.type.lanes * bits_of(value.ir.type.element) // 32))
    text = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    theirs = [b.ptx(text, [I32], word, distance.ir)[0] for word in b.lanes_of(words)]
    return Value(value.type, b.bitcast(b.vector_of(theirs), value.ir.type))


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
