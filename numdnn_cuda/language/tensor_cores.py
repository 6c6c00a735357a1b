"""A warp's tensor cores (`mma.sync`, from sm_80), in blocks of 16 × 16.

A fragment is 16 rows by 32 bytes of depth, spread over the warp as four 32-bit words a thread. An
accumulator is 16 × 16 float32, eight a thread: thread `4 * g + t` has columns `2 * t` and `2 * t + 1`
of rows `g` and `g + 8`, and then the same again 8 columns on.
"""

from __future__ import annotations

from llvmlite import ir

from ..compiler.conversion import cast
from ..compiler.emitter import Emitter, operand_list, primitive
from ..compiler.types import F32, I32, SHARED, Mistake, PointerType, Value, VectorType, described, is_a

FRAGMENT = VectorType("int32", 4)
ACCUMULATOR = VectorType("float32", 8)

_SHAPES = {
    "bfloat16": "m16n8k16.row.col.f32.bf16.bf16.f32",
    "float16": "m16n8k16.row.col.f32.f16.f16.f32",
    "float32": "m16n8k8.row.col.f32.tf32.tf32.f32",
    "int8": "m16n8k32.row.col.s32.s8.s8.s32",
    "uint8": "m16n8k32.row.col.s32.u8.s8.s32",
}


def _require_tensor_cores(b: Emitter) -> None:
    if b.level < 80:
        raise Mistake("tensor cores need sm_80 or later: ask has_tensor_cores(device) first")


def _matrices(b: Emitter, modifier: str, row: Value) -> Value:
    _require_tensor_cores(b)
    if not (is_a(row, PointerType) and row.type.space == SHARED):
        raise Mistake(f"a fragment comes from an address in shared memory, not from {described(row)}")
    text = f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {operand_list(0, 4)}, [$4];"
    return Value(FRAGMENT, b.vector_of(b.ptx(text, [I32] * 4, row.ir)))


@primitive
def load_fragment(b: Emitter, row: Value) -> Value:
    """From shared memory. Thread `i` points at row `i % 16`, at byte `16 * (i // 16)` of the depth."""
    return _matrices(b, "", row)


@primitive
def load_fragment_transposed(b: Emitter, line: Value) -> Value:
    """Of halves stored depth first. Thread `i` points at depth `i % 8 + 8 * (i // 16)`, row `i & 8`."""
    return _matrices(b, ".trans", line)


@primitive
def to_tf32(b: Emitter, fragment: Value) -> Value:
    """float32 bits rounded to TF32; the tensor cores would truncate them."""
    floats = [b.bitcast(word, F32) for word in b.lanes_of(fragment.ir)]
    return Value(FRAGMENT, b.vector_of([b.ptx("cvt.rna.tf32.f32 $0, $1;", [I32], value)[0] for value in floats]))


@primitive
def multiply_add(b: Emitter, dtype: str, total: Value, left: Value, right: Value) -> Value:
    """`total + left @ right.T`. For bytes the total is int32, and `right` is always signed.

    `right` may have just 8 rows, in two words, and `total` then has four sums a thread.
    """
    _require_tensor_cores(b)
    if dtype not in _SHAPES:
        raise Mistake(f"tensor cores take {', '.join(_SHAPES)}, not {described(dtype)}")
    operands = ", ".join([operand_list(0, 4), operand_list(4, 4), operand_list(8, 2), operand_list(10, 4)])
    sums, rows, columns = (b.lanes_of(value.ir) for value in (total, left, right))
    text, kinds, count = f"mma.sync.aligned.{_SHAPES[dtype]} {operands};", [sums[0].type] * 4, len(columns) // 2
    parts = [b.ptx(text, kinds, *rows, *columns[part::count], *sums[4 * part : 4 * part + 4]) for part in range(count)]
    return Value(total.type, b.vector_of([lane for part in parts for lane in part]))


@primitive
def load_accumulator(b: Emitter, row: Value) -> Value:
    """16 × 16 halves from shared memory, addressed as for `load_fragment`."""
    bits = b.bitcast(_matrices(b, "", row).ir, ir.VectorType(ir.IntType(16), 8))
    return Value(ACCUMULATOR, cast(b, bits, row.type.dtype, "float32"))


@primitive
def store_accumulator(b: Emitter, row: Value, total: Value) -> None:
    """The inverse of `load_accumulator`, from sm_90."""
    words = b.bitcast(cast(b, total.ir, "float32", row.type.dtype), FRAGMENT.llvm)
    b.ptx(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operand_list(1, 4)};", [], row.ir, *b.lanes_of(words))
