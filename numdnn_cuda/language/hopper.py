"""Hopper's asynchronous machinery (sm_90a): barriers in shared memory, the copy engine, and `wgmma`.

Operands lie in shared memory as panels: rows of 128 or 64 bytes, swizzled, and aligned to 1024.
"""

from __future__ import annotations

from typing import Any

from ..compiler.conversion import SIGNS
from ..compiler.emitter import Emitter, Primitive, operand_list, primitive
from ..compiler.operators import slot
from ..compiler.types import I16, I32, I64, INT32, Value

WARPGROUP = 128

_ARRIVES = "mbarrier::complete_tx::bytes"
_PANEL_BYTES, _EIGHT_ROWS = 8192, 1024
_SWIZZLES = {128: 1 << 62, 64: 2 << 62}  # A descriptor's field, by the bytes in a row.
_STEP_BYTES = 32  # Of the depth, in one instruction.


def _statement(text: str, doc: str) -> Primitive:
    def emit(b: Emitter, *operands: Value) -> None:
        b.ptx(text, [], *(operand.ir for operand in operands))

    emit.__doc__ = doc
    return Primitive(emit)


# Each barrier needs a statement of its own: a cubin declares as many as it has of these, and sanitizers track no more.
init_barrier = _statement("mbarrier.init.shared.b64 [$0], $1;", "(barrier, arrivals that complete a phase)")
arrive = _statement("mbarrier.arrive.shared.b64 _, [$0];", "(barrier)")
expect = _statement("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", "(barrier, bytes): arrive, and await copies.")
wait = _statement(
    "{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [$0], $1; @!p bra again;}",
    "(barrier, parity): wait until the phase of that parity is complete.",
)
warpgroup_barrier = _statement(f"bar.sync $0, {WARPGROUP};", "(number from 1 to 15)")
publish = _statement("fence.proxy.async.shared::cta;", "Show this thread's writes to the copy engine.")
prefetch_map = _statement("prefetch.tensormap [$0];", "(map)")
load_rows = _statement(
    f"cp.async.bulk.tensor.2d.shared::cluster.global.{_ARRIVES} [$0], [$1, {{$3, $4}}], [$2];",
    "(panel, map, barrier, column, row)",
)
load_tap = _statement(
    f"cp.async.bulk.tensor.3d.shared::cluster.global.{_ARRIVES} [$0], [$1, {{$3, $4, $5}}], [$2];",
    "(panel, map, barrier, column, tap, row)",
)
store_rows = _statement(
    "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$1, {$2, $3}], [$0];", "(panel, map, column, row)"
)
store_windows = _statement(
    "cp.async.bulk.tensor.4d.global.shared::cta.im2col_no_offs.bulk_group [$1, {$2, $3, $4, $5}], [$0];",
    "(panel, map, channel, w, h, image)",
)
commit_stores = _statement("cp.async.bulk.commit_group;", "Close a group of this thread's stores.")
await_stores = _statement("cp.async.bulk.wait_group.read 0;", "Wait until this thread's stores have left the panels.")


@primitive
def load_windows(b: Emitter, panel: Value, layout: Value, barrier: Value, corner: Any, tap: Any) -> None:
    """One tap, (h, w) from the corner, of consecutive windows from `corner`, which is (channel, w, h, image)."""
    text = f"cp.async.bulk.tensor.4d.shared::cluster.global.im2col.{_ARRIVES}"
    offsets = [b.trunc(offset.ir, I16) for offset in reversed(tap)]
    operands = [value.ir for value in (panel, layout, barrier, *corner)]
    b.ptx(f"{text} [$0], [$1, {operand_list(3, 4)}], [$2], {operand_list(7, 2)};", [], *operands, *offsets)


@primitive
def thread_afresh(b: Emitter) -> Value:
    """`cuda.threadIdx.x`. What is worked out from it stays in its loop, and holds no registers during a product."""
    return Value(INT32, b.ptx("mov.u32 $0, %tid.x;", [I32])[0])


def _update(b: Emitter, total: Value, text: str, *operands: Any) -> None:
    """A statement that reads and writes every register of the accumulator."""
    slots = [slot(b, total, [index]) for index in range(total.type.count)]
    before = [lane for place in slots for lane in b.lanes_of(b.load(place))]
    after = iter(b.ptx(text, [lane.type for lane in before], *operands, tied=before))
    for place in slots:
        b.store(b.vector_of([next(after) for _ in range(total.type.item.lanes)]), place)


def multiplier(left_transposed: bool, right_transposed: bool, row_bytes: int = 128) -> Primitive:
    """Makes `multiply(total, left, right)`, which starts `total += left @ right.T` on a warpgroup.

    The depth is `row_bytes`. Only halves may be transposed. For bytes the total is int32, and `right` is signed.

    `total` is a register array of `tensor_cores.ACCUMULATOR`, one for each 16 columns; each warp
    holds 16 of the 64 rows. An operand's panel has a row for each of its rows, or, if transposed,
    for each step of the depth, with a further panel for each 64 rows. When it returns, the product
    before this one is complete, and its panels are free.
    """

    def describe(b: Emitter, panel: Value, transposed: bool, step: int) -> Any:
        leading, advance = (_PANEL_BYTES, 2 * _EIGHT_ROWS) if transposed else (16, _STEP_BYTES)
        fields = _SWIZZLES[row_bytes] | (8 * row_bytes >> 4) << 32 | (leading >> 4) << 16
        address = b.lshr(b.and_(b.ptrtoint(panel.ir, I64), I64(0x3FFFF)), I64(4))
        return b.add(address, I64(fields + (step * advance >> 4)))

    def multiply(b: Emitter, total: Value, left: Value, right: Value) -> None:
        count, dtype = 8 * total.type.count, left.type.dtype
        if dtype in SIGNS:
            form, flags = f"k32.s32.{SIGNS[dtype]}8.s8", "1"
        elif dtype == "float32":
            form, flags = "k8.f32.tf32.tf32", "1, 1, 1"
        else:
            name = {"bfloat16": "bf16", "float16": "f16"}[dtype]
            form, flags = f"k16.f32.{name}.{name}", f"1, 1, 1, {left_transposed:d}, {right_transposed:d}"
        text = (
            f"wgmma.mma_async.sync.aligned.m64n{2 * count}{form} {operand_list(0, count)}, "
            f"${count}, ${count + 1}, {flags};"
        )
        b.ptx("wgmma.fence.sync.aligned;", [])
        for step in range(row_bytes // _STEP_BYTES):
            _update(
                b, total, text, describe(b, left, left_transposed, step), describe(b, right, right_transposed, step)
            )
        b.ptx("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;", [])

    return Primitive(multiply)


@primitive
def finish_multiplying(b: Emitter, total: Value) -> None:
    """Wait for the last product. Only then may `total` be read."""
    _update(b, total, "wgmma.wait_group.sync.aligned 0;")
