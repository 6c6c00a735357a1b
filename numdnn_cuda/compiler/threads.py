"""What `numba.cuda` names: a thread's place in its grid, and what threads do together."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import types

from .conversion import lanes_in
from .emitter import Emitter, Primitive, primitive, with_constants
from .types import I32, I64, INT32, INT64, Mistake, Value, bits_of, described, is_a

FULL_MASK = 0xFFFFFFFF  # Every thread of a warp.

_REGISTERS = {"threadIdx": "tid", "blockIdx": "ctaid", "blockDim": "ntid", "gridDim": "nctaid"}


def _register(name: str) -> Primitive:
    return Primitive(lambda b: Value(INT32, b.special_register(name)))


def _over_axes(count: str, start: str | None) -> Primitive:
    def emit(b: Emitter, ndim: Any) -> Any:
        def read(name: str, axis: str) -> ir.Value:
            return b.zext(b.special_register(f"{name}.{axis}"), I64)

        if ndim not in (1, 2, 3):
            raise Mistake(f"a grid has a constant 1, 2 or 3 axes, not {described(ndim)}")
        places = [
            Value(INT64, b.add(b.mul(read(count, axis), read("ntid", axis)), read(start, axis) if start else I64(0)))
            for axis in "xyz"[:ndim]
        ]
        return places[0] if ndim == 1 else tuple(places)

    return Primitive(emit, ["ndim"])


def _word(b: Emitter, value: Value) -> ir.Value:
    if not is_a(value, types.Integer):
        raise Mistake(f"a mask or a lane must be an integer, not {described(value)}")
    return b.frontend.convert(b.builder, value, INT32).ir


def _mask(b: Emitter, mask: Any, operand: int) -> tuple[str, list[ir.Value]]:
    """As PTX spells it, and the operand of that number if it is not a constant."""
    return (str((mask + 2**31) % 2**32 - 2**31), []) if type(mask) is int else (f"${operand}", [_word(b, mask)])


@primitive
def _syncthreads(b: Emitter) -> None:
    b.ptx("bar.sync 0;", [])


@with_constants("mask")
def _syncwarp(b: Emitter, mask: Any = FULL_MASK) -> None:
    members, operands = _mask(b, mask, 0)
    b.ptx(f"bar.warp.sync {members};", [], *operands)


def _shuffle(mode: str) -> Primitive:
    def emit(b: Emitter, mask: Any, value: Value, lane: Value) -> Value:
        lanes, kind = lanes_in(value), value.ir.type
        bits = lanes * bits_of(kind.element) if lanes else getattr(value.type, "bitwidth", 0)
        if not bits or bits % 32:
            raise Mistake(f"a shuffle moves whole 32-bit words, not {described(value)}")
        members, operands = _mask(b, mask, 3)
        text = f"shfl.sync.{mode}.b32 $0, $1, $2, {0 if mode == 'up' else 31}, {members};"
        words, source = b.lanes_of(b.bitcast(value.ir, ir.VectorType(I32, bits // 32))), _word(b, lane)
        theirs = [b.ptx(text, [I32], word, source, *operands)[0] for word in words]
        return Value(value.type, b.bitcast(b.vector_of(theirs), kind))

    return Primitive(emit, ["mask"])


def _ballot(b: Emitter, mask: Any, predicate: Value, negated: bool = False) -> ir.Value:
    (members, operands), truth = _mask(b, mask, 2), b.frontend.convert(b.builder, predicate, types.boolean).ir
    text = f"{{.reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, {members};}}"
    return b.ptx(text, [I32], b.zext(b.not_(truth) if negated else truth, I32), *operands)[0]


@with_constants("mask")
def _ballot_sync(b: Emitter, mask: Any, predicate: Value) -> Value:
    return Value(types.uint32, _ballot(b, mask, predicate))


@with_constants("mask")
def _any_sync(b: Emitter, mask: Any, predicate: Value) -> Value:
    return Value(types.boolean, b.icmp_unsigned("!=", _ballot(b, mask, predicate), I32(0)))


@with_constants("mask")
def _all_sync(b: Emitter, mask: Any, predicate: Value) -> Value:
    return Value(types.boolean, b.icmp_unsigned("==", _ballot(b, mask, predicate, negated=True), I32(0)))


@with_constants("mask")
def _eq_sync(b: Emitter, mask: Any, predicate: Value) -> Value:
    every, some = (vote.emit(b, mask, predicate).ir for vote in (_all_sync, _any_sync))
    return Value(types.boolean, b.icmp_unsigned("==", every, some))


@primitive
def _popc(b: Emitter, value: Value) -> Value:
    if not is_a(value, types.Integer):
        raise Mistake(f"cuda.popc counts the bits of an integer, not of {described(value)}")
    return Value(value.type, b.ctpop(value.ir))


# A kernel reads these, and calls those below.
PROPERTIES = {
    **{f"cuda.{name}.{axis}": _register(f"{ptx}.{axis}") for name, ptx in _REGISTERS.items() for axis in "xyz"},
    "cuda.laneid": _register("laneid"),
    "cuda.warpsize": Primitive(lambda b: Value(INT32, I32(32))),
}
FUNCTIONS = {
    "cuda.grid": _over_axes("ctaid", "tid"),
    "cuda.gridsize": _over_axes("nctaid", None),
    "cuda.syncthreads": _syncthreads,
    "cuda.syncwarp": _syncwarp,
    "cuda.shfl_sync": _shuffle("idx"),
    "cuda.shfl_up_sync": _shuffle("up"),
    "cuda.shfl_down_sync": _shuffle("down"),
    "cuda.shfl_xor_sync": _shuffle("bfly"),
    "cuda.ballot_sync": _ballot_sync,
    "cuda.any_sync": _any_sync,
    "cuda.all_sync": _all_sync,
    "cuda.eq_sync": _eq_sync,
    "cuda.popc": _popc,
}
