"""Hopper's asynchronous machinery (sm_90a): barriers in shared memory, the copy engine, and `wgmma`.

Operands lie in shared memory as panels: rows of 128 or 64 bytes, swizzled, and aligned to 1024.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from llvmlite import ir

from numdnn.backend import FLOAT8

from ..compiler.conversion import SIGNS
from ..compiler.emitter import AWAIT_TURN, Emitter, Primitive, operand_list, primitive, with_constants
from ..compiler.types import BOOLEAN, I16, I32, I64, INT32, Value
from ..tensor_map import PANEL

WARPGROUP = 128

_ARRIVES = "mbarrier::complete_tx::bytes"
_SWIZZLES = {128: 1 << 30, 64: -2 << 30}  # A descriptor's field, by the bytes in a row.
_STEP_BYTES = 32  # Of the depth, in one instruction.
_PANEL_ADDRESS, _ROW_ADDRESS = 0x3FC00, 0x3FFC0  # The bits that a descriptor keeps of one.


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
meet_other = _statement(f"bar.sync $0, {2 * WARPGROUP};", "(number): wait for another warpgroup's `signal_other`.")
signal_other = _statement(f"bar.arrive $0, {2 * WARPGROUP};", "(number)")
publish = _statement("fence.proxy.async.shared::cta;", "Show this thread's writes to the copy engine.")
await_turn = _statement(
    AWAIT_TURN, "For every thread. What comes before overlaps the previous kernel, and may touch no global memory."
)
prefetch_map = _statement("prefetch.tensormap [$0];", "(map)")
load_rows = _statement(
    f"cp.async.bulk.tensor.2d.shared::cluster.global.{_ARRIVES} [$0], [$1, {{$3, $4}}], [$2];",
    "(panel, map, barrier, column, row)",
)
load_tap = _statement(
    f"cp.async.bulk.tensor.3d.shared::cluster.global.{_ARRIVES} [$0], [$1, {{$3, $4, $5}}], [$2];",
    "(panel, map, barrier, column, tap, row)",
)
load_box = _statement(
    f"cp.async.bulk.tensor.5d.shared::cluster.global.{_ARRIVES} [$0], [$1, {operand_list(3, 5)}], [$2];",
    "(panel, map, barrier, column, row, and three axes of a batch)",
)
load_bytes = _statement(
    f"cp.async.bulk.shared::cluster.global.{_ARRIVES} [$0], [$1], $2, [$3];", "(target, source, bytes, barrier)"
)
store_box = _statement(
    f"cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [$1, {operand_list(2, 5)}], [$0];",
    "(panel, map, column, row, and three axes of a batch)",
)
store_rows = _statement(
    "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$1, {$2, $3}], [$0];", "(panel, map, column, row)"
)
commit_stores = _statement("cp.async.bulk.commit_group;", "Close a group of this thread's stores.")
await_stores = _statement("cp.async.bulk.wait_group.read 0;", "Wait until this thread's stores have left the panels.")


@primitive
def load_windows(b: Emitter, panel: Value, layout: Value, barrier: Value, corner: Any, tap: Any) -> None:
    """One tap, ([d,] h, w) from the corner, of consecutive windows from `corner`: (channel, w, h, [d,] image)."""
    rank = len(corner)
    text = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.im2col.{_ARRIVES}"
    offsets = [b.trunc(offset.ir, I16) for offset in reversed(tap)]
    operands = [value.ir for value in (panel, layout, barrier, *corner)]
    text += f" [$0], [$1, {operand_list(3, rank)}], [$2], {operand_list(3 + rank, rank - 2)};"
    b.ptx(text, [], *operands, *offsets)


@primitive
def store_windows(b: Emitter, panel: Value, layout: Value, corner: Any) -> None:
    """Consecutive pixels from such a corner."""
    text = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.im2col_no_offs.bulk_group"
    b.ptx(f"{text} [$1, {operand_list(2, len(corner))}], [$0];", [], *(value.ir for value in (panel, layout, *corner)))


@primitive
def thread_afresh(b: Emitter) -> Value:
    """`cuda.threadIdx.x`. What is worked out from it stays in its loop, and holds no registers during a product."""
    return Value(INT32, b.ptx("mov.u32 $0, %tid.x;", [I32])[0])


@primitive
def elected(b: Emitter) -> Value:
    """True in one thread of a whole warp. Under any other test, the assembler puts each copy in a loop over threads."""
    (chosen,) = b.ptx("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 $0, 1, 0, p;}", [I32])
    return Value(BOOLEAN, b.icmp_unsigned("!=", chosen, I32(0)))


@with_constants("count")
def shed_registers(b: Emitter, count: int) -> None:
    """A whole warpgroup keeps so many for each thread, in the branch that holds all its work."""
    b.ptx(f"setmaxnreg.dec.sync.aligned.u32 {count};", [])


@with_constants("count")
def claim_registers(b: Emitter, count: int) -> None:
    """Likewise, of those that another has shed. It waits for them."""
    b.ptx(f"setmaxnreg.inc.sync.aligned.u32 {count};", [])


class Panels(NamedTuple):
    """How an operand lies in shared memory.

    A panel has a row for each of the operand's, and further panels continue the depth. If `transposed`, it has a row
    for each step of the depth, and further panels continue the operand's rows. Only halves may be transposed.
    """

    transposed: bool = False
    rows: int = PANEL
    row_bytes: int = 128

    def describe(self, b: Emitter, first: Value, step: int, slab: int = 0) -> ir.Value:
        """The descriptor of one instruction's part: a step of the depth, from row `64 * slab` on."""
        size = self.rows * self.row_bytes
        if self.transposed:
            leading, offset = size, slab * size + step * _STEP_BYTES // 2 * self.row_bytes
        else:
            panel, byte = divmod(step * _STEP_BYTES, self.row_bytes)
            leading, offset = 16, panel * size + slab * PANEL * self.row_bytes + byte
        return _descriptor(b, first, _PANEL_ADDRESS, offset, self.row_bytes, leading, 8 * self.row_bytes)


class Patch(NamedTuple):
    """An operand that is 8 × 8 pixels of a wider square, which has a swizzled row for each pixel.

    The swizzle goes by the address, so the operand may start at any pixel. Its depth is the channels under each of
    `size` × `size` taps in turn. If `transposed` the depth is the pixels, and its rows are the channels under one
    row of taps.
    """

    transposed: bool
    size: int
    row_bytes: int

    def describe(self, b: Emitter, first: Value, step: int, slab: int = 0) -> ir.Value:
        line = (7 + self.size) * self.row_bytes
        if self.transposed:
            leading, offset = self.row_bytes, 2 * step * line
        else:
            tap, byte = divmod(step * _STEP_BYTES, self.row_bytes)
            leading, offset = 16, tap // self.size * line + tap % self.size * self.row_bytes + byte
        return _descriptor(b, first, _ROW_ADDRESS, offset, self.row_bytes, leading, line)


def _descriptor(b: Emitter, first: Value, mask: int, offset: int, row_bytes: int, leading: int, eight: int) -> ir.Value:
    """The last two are the bytes from a panel to the next, and from eight rows to the next eight."""
    address = b.lshr(b.and_(b.ptrtoint(first.ir, I32), I32(mask)), I32(4))
    low, high = b.add(address, I32((leading >> 4 << 16) + (offset >> 4))), _SWIZZLES[row_bytes] | eight >> 4
    return b.bitcast(b.vector_of([low, I32(high)]), I64)  # In two words, so that nothing carries.


def _item(b: Emitter, array: Value, index: int) -> ir.Value:
    """Its address in a register array of any shape."""
    return b.gep(array.ir, [I32(index)], inbounds=True)


def _update(b: Emitter, total: Value, items: range, text: str, *operands: ir.Value, reads: bool = True) -> None:
    """A statement that writes every register of these items."""
    slots = [_item(b, total, index) for index in items]
    before = [lane for place in slots for lane in b.lanes_of(b.load(place))]
    after = iter(b.ptx(text, [lane.type for lane in before], *operands, tied=before if reads else ()))
    for place in slots:
        b.store(b.vector_of([next(after) for _ in range(total.type.item.lanes)]), place)


def multiplier(
    left: Panels | Patch | None, right: Panels | Patch, depth_bytes: int, slabs: int = 1, adds: bool = True
) -> Primitive:
    """Makes `multiply(total, left, right)`, which starts `total += left @ right.T` on a warpgroup, as one product.

    `total` is a register array of `tensor_cores.ACCUMULATOR`: for each slab of 64 rows, one for each 16 columns.
    Each warp holds 16 rows of a slab. Unless it `adds`, the product replaces `total`. For integers the total is int32,
    and `right` is signed. With None for its Panels, `left` is a register array with a FRAGMENT for each 32 bytes of
    depth. Nothing may change an operand, or touch `total`, until the product is complete.
    """

    def multiply(b: Emitter, total: Value, rows: Value, columns: Value) -> None:
        blocks, dtype = total.type.count // slabs, columns.type.dtype
        count = blocks * total.type.item.lanes
        if dtype in SIGNS:
            form, flags = f"k32.s32.{SIGNS[dtype]}8.s8", ""
        elif dtype == FLOAT8:
            form, flags = "k32.f32.e4m3.e4m3", ", 1, 1"
        elif dtype == "float32":
            form, flags = "k8.f32.tf32.tf32", ", 1, 1"
        else:
            name = {"bfloat16": "bf16", "float16": "f16"}[dtype]
            turned = "".join(f", {panels.transposed:d}" for panels in (left, right) if panels)
            form, flags = f"k16.f32.{name}.{name}", f", 1, 1{turned}"
        sources = f"${count}, ${count + 1}" if left else f"{operand_list(count, 4)}, ${count + 4}"
        head = f"wgmma.mma_async.sync.aligned.m64n{2 * count}{form} {operand_list(0, count)}, {sources}"
        b.ptx("wgmma.fence.sync.aligned;", [])
        for step, slab in itertools.product(range(depth_bytes // _STEP_BYTES), range(slabs)):
            first = [left.describe(b, rows, step, slab)] if left else b.lanes_of(b.load(_item(b, rows, step)))
            items, reads = range(slab * blocks, (slab + 1) * blocks), adds or step > 0
            _update(
                b, total, items, f"{head}, {reads:d}{flags};", *first, right.describe(b, columns, step), reads=reads
            )
        b.ptx("wgmma.commit_group.sync.aligned;", [])

    return Primitive(multiply)


@with_constants("pending")
def await_products(b: Emitter, pending: int) -> None:
    """Wait for all but the latest `pending`. Their operands are then free."""
    b.ptx(f"wgmma.wait_group.sync.aligned {pending};", [])


@with_constants("pending")
def await_total(b: Emitter, total: Value, pending: int) -> None:
    """Likewise, for the last product into `total`. Only this lets it be read."""
    _update(b, total, range(total.type.count), f"wgmma.wait_group.sync.aligned {pending};")
