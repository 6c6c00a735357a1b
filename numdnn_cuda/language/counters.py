"""Counting with atomics. Integers add up alike in any order."""

from __future__ import annotations

from ..compiler.emitter import Emitter, primitive
from ..compiler.types import INT32, Value


@primitive
def claim(b: Emitter, counter: Value, count: Value) -> Value:
    """Add to an int32, and give it as it was. Which thread comes first differs from run to run."""
    return Value(INT32, b.atomic_rmw("add", counter.ir, count.ir, "monotonic"))
