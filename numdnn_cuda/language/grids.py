"""A barrier for the blocks of a cooperative launch, in two halves so that work can go between them."""

from __future__ import annotations

from ..compiler.emitter import Emitter, primitive
from ..compiler.types import Value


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
