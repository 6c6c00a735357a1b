"""Host code for each PTX statement that the portable and mma.sync tiers use.

A block's threads are fibers that run in turn. A barrier hands over to the next thread of the block,
and a warp-wide instruction to the next lane, so all have arrived when control comes round again.
"""

import functools
import re

from llvmlite import ir

from numdnn_cuda.compiler.conversion import cast, narrow_portably, narrow_to_float8
from numdnn_cuda.compiler.emitter import Emitter
from numdnn_cuda.compiler.types import F32, I8, I16, I32, I64, SHARED
from numdnn_cuda.language.integers import dot_portably

MAX_THREADS = 1024  # The context after theirs is Python's.
CONTEXT_BYTES = 8192  # Room for a ucontext_t.
SLOTS = 8  # What one thread can offer its warp at a time.
STATE = ("tid", "ctaid", "blocks", "threads", "shared_bytes", "contexts", "shared", "exchange", "parameters")
STATE += tuple(f"{count}.{axis}" for count in ("nctaid", "ntid") for axis in "xyz")


class HostEmitter(Emitter):
    def __init__(self, builder, level, state_address):
        super().__init__(builder, level)
        self._state = state_address

    def at(self, address, kind):
        return self.inttoptr(address, kind.as_pointer())

    def field(self, name):
        return self.at(I64(self._state + 8 * STATE.index(name)), I64)

    def special_register(self, name):
        def read(name):
            return self.trunc(self.load(self.field(name)), I32)

        if name == "laneid":
            return self.and_(read("tid"), I32(31))
        if name in STATE:
            return read(name)
        index, axis = name.split(".")
        place = read(index)
        for faster in "xyz"[: "xyz".index(axis)]:
            place = self.udiv(place, read(f"n{index}.{faster}"))
        return self.urem(place, read(f"n{name}"))

    def dynamic_shared_bytes(self):
        return self.special_register("shared_bytes")

    def shared_memory(self):
        return self.inttoptr(self.load(self.field("shared")), I8.as_pointer(SHARED))

    def context_of(self, thread):
        return self.add(self.load(self.field("contexts")), self.mul(thread, I64(CONTEXT_BYTES)))

    def hand_over(self, within_warp=False):
        me = self.load(self.field("tid"))
        following = self.add(me, I64(1))
        if within_warp:
            following = self.or_(self.and_(me, I64(-32)), self.and_(following, I64(31)))
        following = self.urem(following, self.load(self.field("threads")))
        self.store(following, self.field("tid"))
        self.intrinsic("swapcontext", I32, self.context_of(me), self.context_of(following))

    def exchange(self, values, read):
        """Offer values to the warp, and return `read(lane, peek)`. `peek(lane, slot, type)` is what one offered."""
        me, base = self.load(self.field("tid")), self.load(self.field("exchange"))

        def slot(lane, index, kind):
            thread = self.or_(self.and_(me, I64(-32)), lane)
            return self.at(self.add(base, self.add(self.mul(thread, I64(8 * SLOTS)), I64(8 * index))), kind)

        lane = self.and_(me, I64(31))
        for index, value in enumerate(values):
            self.store(value, slot(lane, index, value.type))
        self.hand_over(within_warp=True)
        result = read(lane, lambda *where: self.load(slot(*where)))
        self.hand_over(within_warp=True)
        return result

    def ptx(self, text, results, *operands, tied=()):
        if "fence.acq_rel" in text:  # A grid's barrier. With one multiprocessor, such a grid is one block.
            return []
        if text.startswith("griddepcontrol"):  # Launches here run one after another.
            return []
        if text.startswith("ld.param"):
            return [self.load(self.at(operands[0], I64))]
        if "ld.volatile.global.v4" in text:
            text, operands = "ld.global", (self.bitcast(operands[0], ir.VectorType(I32, 4).as_pointer(1)), operands[1])
        after_predicate = re.split("@p |outside, .2, 0;| (?=vote)", text)[-1]
        opcode = re.search(r"(ld\.global|[a-z0-9]+\.[\w.]+)", after_predicate)[1]
        if opcode.startswith("ld.global") and tied:
            words = self.twin_ld(text, results, *operands)
            inside = self.trunc(operands[1], ir.IntType(1))
            return [self.select(inside, *choices) for choices in zip(words, tied, strict=True)]
        return getattr(self, "twin_" + opcode.partition(".")[0])(text, results, *operands) or []

    def twin_bar(self, text, results, *mask):
        self.hand_over(within_warp=".warp" in text)

    def twin_ld(self, text, results, address, inside):
        nothing = ir.GlobalVariable(self.module, ir.ArrayType(I32, 4), self.module.get_unique_name("nothing"))
        nothing.initializer, nothing.align, nothing.linkage = nothing.type.pointee(None), 16, "internal"
        source = self.select(
            self.trunc(inside, ir.IntType(1)), self.ptrtoint(address, I64), self.ptrtoint(nothing, I64)
        )
        kind = address.type.pointee
        self.require_aligned(source, kind.count * kind.element.width // 8)
        return [self.zext(word, results[0]) for word in self.lanes_of(self.load(self.at(source, kind), align=1))]

    def twin_st(self, text, results, address, inside, *words):
        kind = address.type.pointee
        with self.if_then(self.trunc(inside, ir.IntType(1))):
            self.require_aligned(self.ptrtoint(address, I64), kind.count * kind.element.width // 8)
            self.store(self.vector_of([self.trunc(word, kind.element) for word in words]), address, align=1)

    def twin_mad(self, text, results, count, *others):
        if len(others) == 1:
            others = I32(int(text.split(", ")[2])), self.ptrtoint(others[0], I64)
        return [self.add(others[1], self.mul(self.sext(count, I64), self.sext(others[0], I64)))]

    def require_aligned(self, address, size):
        with self.if_then(self.icmp_unsigned("!=", self.and_(address, I64(size - 1)), I64(0))):
            self.intrinsic("llvm.trap", ir.VoidType())

    def twin_cp(self, text, results, *operands):
        if operands:
            target, source, inside = operands
            kind = ir.VectorType(I32, int(re.search(r"(\d+), outside;", text)[1]) // 4)
            words = self.twin_ld(text, [I32], self.bitcast(source, kind.as_pointer(source.type.addrspace)), inside)
            self.require_aligned(self.ptrtoint(target, I64), 4 * kind.count)
            self.store(self.vector_of(words), self.at(self.ptrtoint(target, I64), kind), align=1)

    def twin_cvt(self, text, results, *values):
        if ".pack" in text:
            low, high = map(I32, (0, 255) if ".u8" in text else (-128, 127))
            word = values[2]
            for value in values[:2]:
                value = self.intrinsic("llvm.smin.i32", I32, self.intrinsic("llvm.smax.i32", I32, value, low), high)
                word = self.or_(self.shl(word, I32(8)), self.and_(value, I32(0xFF)))
            return [word]
        if ".rni.s32" in text:
            return [self.intrinsic("llvm.fptosi.sat.i32.f32", I32, self.intrinsic("llvm.rint.f32", F32, values[0]))]
        if "e4m3" in text:
            return [self.bitcast(narrow_to_float8(self, self.vector_of(values[::-1])), I16)]
        if "tf32" in text:
            return [self.and_(self.add(self.bitcast(values[0], I32), I32(0x1000)), I32(-0x2000))]
        bits = narrow_portably(self, self.vector_of(values[::-1]), "bfloat16" if "bf16" in text else "float16")
        return [self.bitcast(bits, results[0])]

    def twin_prmt(self, text, results, low, high, selector):
        octet = [byte for word in (low, high) for byte in self.lanes_of(self.bitcast(word, ir.VectorType(I8, 4)))]
        return [self.bitcast(self.vector_of([octet[selector.constant >> 4 * byte & 15] for byte in range(4)]), I32)]

    def twin_dp4a(self, text, results, *operands):
        return [dot_portably(self, "uint8" if ".u32" in text else "int8", *operands)]

    def twin_max(self, text, results, x, y):
        keep = self.fcmp_ordered(">" if "max" in text else "<", x, y)
        return [self.select(self.or_(keep, self.fcmp_unordered("uno", x, x)), x, y)]

    twin_min = twin_max

    def twin_ex2(self, text, results, x):
        return [self.intrinsic("exp2f" if "ex2" in text else "log2f", F32, x)]

    twin_lg2 = twin_ex2

    def twin_prefetch(self, text, results, *operands):
        return []

    def twin_rsqrt(self, text, results, x):
        return [self.fdiv(F32(1), self.intrinsic("llvm.sqrt.f32", F32, x))]

    def twin_rcp(self, text, results, x):
        return [self.fdiv(F32(1), x)]

    def twin_shfl(self, text, results, word, other, *mask):
        def read(lane, peek):
            move = {"bfly": self.xor, "up": self.sub, "down": self.add, "idx": lambda lane, other: other}
            source = move[text.split(".")[2]](lane, self.zext(self.and_(other, I32(31)), I64))
            return [peek(self.select(self.icmp_unsigned("<", source, I64(32)), source, lane), 0, I32)]

        return self.exchange([word], read)

    def twin_vote(self, text, results, truth, *mask):
        def read(lane, peek):
            return [functools.reduce(self.or_, (self.shl(peek(I64(k), 0, I32), I32(k)) for k in range(32)))]

        return self.exchange([truth], read)

    def twin_ldmatrix(self, text, results, row):
        def read(lane, peek):
            group, pair, words = self.lshr(lane, I64(2)), self.shl(self.and_(lane, I64(3)), I64(1)), []
            for matrix in range(4):
                places = [(group, self.add(pair, I64(k))) for k in (0, 1)]
                halves = []
                for line, column in (place[::-1] for place in places) if ".trans" in text else places:
                    start = peek(self.add(line, I64(8 * matrix)), 0, I64)
                    halves.append(self.load(self.at(self.add(start, self.shl(column, I64(1))), I16)))
                words.append(self.bitcast(self.vector_of(halves), I32))
            return words

        self.require_aligned(self.ptrtoint(row, I64), 16)
        return self.exchange([self.ptrtoint(row, I64)], read)

    def twin_mma(self, text, results, *operands):
        dtype = "bfloat16" if "bf16" in text else "float32" if "tf32" in text else "float16"
        dtype = "uint8" if ".u8" in text else "int8" if ".s8" in text else dtype
        if f"mma_{dtype}" not in self.module.globals:
            function = ir.Function(
                self.module, ir.FunctionType(ir.VectorType(results[0], 4), [I32] * 6), f"mma_{dtype}"
            )
            function.attributes.add("noinline")
            inner = HostEmitter(ir.IRBuilder(function.append_basic_block()), self.level, self._state)
            inner.ret(inner.vector_of(inner.exchange(function.args, lambda *both: inner.products(dtype, *both))))
        products = self.lanes_of(self.call(self.module.globals[f"mma_{dtype}"], operands[:6]))
        add = self.fadd if results[0] == F32 else self.add
        return [add(total, product) for total, product in zip(operands[6:], products, strict=True)]

    def products(self, dtype, lane, peek):
        def values(lane, slot):
            word = peek(lane, slot, I32)
            if "int" in dtype:
                return [word]
            if dtype == "float32":
                return [self.bitcast(word, F32)]
            return self.lanes_of(cast(self, self.bitcast(word, ir.VectorType(I16, 2)), dtype, "float32"))

        totals = []
        for lower, odd in ((0, 0), (0, 1), (1, 0), (1, 1)):
            column, total = (
                self.add(self.shl(self.and_(lane, I64(3)), I64(1)), I64(odd)),
                (I32 if "int" in dtype else F32)(0),
            )
            for far in (0, 1):
                for t in range(4):
                    left = values(self.add(self.and_(lane, I64(28)), I64(t)), 2 * far + lower)
                    right = values(self.add(self.shl(column, I64(2)), I64(t)), 4 + far)
                    for x, y in zip(left, right, strict=True):
                        is_float = "int" not in dtype
                        total = (
                            self.fadd(total, self.fmul(x, y)) if is_float else dot_portably(self, dtype, x, y, total)
                        )
            totals.append(total)
        return totals
