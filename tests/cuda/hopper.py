"""Hopper's asynchronous statements, for the emulator: barriers, the copy engine and `wgmma`.

In a kernel that takes a tensor map, such a statement leaves its operands in the thread's mailbox and returns to
Python, where a Block carries it out and picks the next warp. Everything happens as late as the kernel allows:

- A load spoils its panel at once, and lands when its barrier is waited for.
- A store or a product reads shared memory when it is waited for.
- Until then, an accumulator's registers hold a signalling NaN that names the product.
- The last warp that can run does, so a producer refills a stage as soon as it is given back.

A warp's lanes run in turn, so a lane may not wait for a later one of its own warp. A missing `publish` shows only
after `stmatrix`.
"""

import collections
import ctypes
import functools
import itertools
import re
from dataclasses import dataclass, field

import numpy as np
from llvmlite import ir

from numdnn._numbers import decode
from numdnn_cuda.compiler.types import I32, I64

from .twins import MAX_THREADS, HostEmitter

SHARED_WINDOW = 1 << 18  # A descriptor holds an address modulo this, so shared memory starts at a multiple.
PENDING = 0x7F900000  # A signalling NaN, which any arithmetic changes. The low 20 bits number a product.
MAIL = np.zeros(MAX_THREADS, [("statement", "i8"), ("operands", "i8", 15), ("registers", "u4", 130)])
STATEMENTS = []

_OF_A_WARP = r"wgmma\.\w+|bar\.(?:sync|arrive)|stmatrix|setmaxnreg|fence\.proxy|exit"
_OF_A_THREAD = r"mbarrier\.\w+|cp\.async\.bulk\.\w+"
_ROW_BYTES = {1: 128, 2: 64, 3: 32}  # By a descriptor's swizzle.


class Fault(AssertionError):
    """What would hang a GPU, or leave its result to chance."""


def require(condition, message):
    if not condition:
        raise Fault(message)


class HopperEmitter(HostEmitter):
    def hand_over(self, within_warp=False):
        return super().hand_over(True) if within_warp else self.ptx("exit;", [])

    def mail(self, name, kind, index=0):
        start = MAIL.ctypes.data + MAIL.dtype.fields[name][1] + 8 * index
        return self.at(self.add(self.mul(self.load(self.field("tid")), I64(MAIL.itemsize)), I64(start)), kind)

    def trap(self, text, condition):
        STATEMENTS.append(text)
        with self.if_then(condition):
            self.store(I64(len(STATEMENTS) - 1), self.mail("statement", I64))
            self.intrinsic("swapcontext", I32, *map(self.context_of, (self.load(self.field("tid")), I64(MAX_THREADS))))

    def ptx(self, text, results, *operands, tied=()):
        if "%tid.x" in text:
            return [self.special_register("tid.x")]
        if "elect.sync" in text:
            return [self.zext(self.icmp_unsigned("==", self.special_register("laneid"), I32(0)), I32)]
        if not re.search(f"{_OF_A_WARP}|{_OF_A_THREAD}", text):
            return super().ptx(text, results, *operands, tied=tied)
        values = [self.ptrtoint(v, I64) if isinstance(v.type, ir.PointerType) else self.sext(v, I64) for v in operands]
        for index, value in enumerate(values):
            self.store(value, self.mail("operands", I64, index))
        if "try_wait" in text:  # The barrier's word holds the parity of its last complete phase.
            self.trap(text, self.icmp_unsigned("!=", self.load(self.at(values[0], I64)), values[1]))
        elif re.search(_OF_A_THREAD, text):
            self.trap(text, ir.IntType(1)(1))
        else:
            held = self.vector_of([*tied, results[0](0) if tied else I32(0)])  # The zero marks the end.
            self.store(held, self.mail("registers", held.type), align=4)
            self.trap(text, self.icmp_unsigned("==", self.special_register("laneid"), I32(31)))
            self.hand_over(within_warp=True)
        if "mma_async" in text:
            return [self.load(self.mail("registers", results[0]))] * len(results)
        return self.lanes_of(self.load(self.mail("registers", held.type), align=4))[:-1] if tied else []


def swizzled(addresses, row_bytes):
    return addresses ^ (addresses >> 7 & row_bytes // 16 - 1) << 4


@dataclass
class Barrier:
    count: int
    word: np.ndarray
    arrived: int = 0
    awaited_bytes: int = 0
    loads: list = field(default_factory=list)

    def change(self, arrivals, nbytes):
        self.arrived, self.awaited_bytes = self.arrived + arrivals, self.awaited_bytes + nbytes
        require(self.arrived <= self.count, "a barrier has more arrivals than its count")
        if self.arrived == self.count and not self.awaited_bytes:
            self.arrived = 0
            self.word ^= 1

    def has_passed(self, parity):
        while self.word[0] != parity and self.loads:
            self.change(0, -self.loads.pop(0)())
        return self.word[0] == parity


@dataclass
class Warpgroup:
    registers: int
    is_fenced: bool = False
    products: list = field(default_factory=lambda: [[]])  # In groups. The last is not committed.
    sums: dict = field(default_factory=dict)  # Of the complete products, by the NaN that stands for each.


class Block:
    """`resume(thread)` runs a warp from that thread's place until some thread traps, and returns which."""

    def __init__(self, kernel, shared, maps, resume, places):
        self.shared, self.maps, self.resume, self.places = shared, maps, resume, places
        self.threads, self.barriers, self.numbers = kernel.threads, {}, itertools.count(PENDING)
        registers = min(65536 // (kernel.threads * kernel.resident) // 8 * 8, 255)
        self.groups, self.spare_registers = collections.defaultdict(lambda: Warpgroup(registers)), 0
        self.meetings, self.stores = collections.defaultdict(list), collections.defaultdict(lambda: [[]])
        self.unpublished = np.zeros(shared.size, np.uint8)  # For each byte, one more than the warp that wrote it.

    def run(self, backwards):
        """`backwards` reverses the order of the warps before the last."""
        *consumers, last = range(self.threads // 32)
        warps = {warp: self.warp(warp) for warp in (last, *consumers[:: -1 if backwards else 1])}
        conditions = dict.fromkeys(warps, lambda: True)
        while conditions:
            warp = next((warp for warp, holds in conditions.items() if holds()), None)
            if warp is None:
                waits = (f"warp {warp} in {self.statement_of(self.places[warp])}" for warp in sorted(conditions))
                raise Fault("deadlock: " + "\n".join(waits))
            conditions[warp] = next(warps[warp], None)
            if conditions[warp] is None:
                del conditions[warp]
        require(not any(barrier.loads for barrier in self.barriers.values()), "a block ends before its loads")
        require(not any(any(groups) for groups in self.stores.values()), "a block ends before its stores")
        require(not self.meetings, "a block ends with a barrier half full")
        require(not any(any(group.products) for group in self.groups.values()), "a block ends before its products")

    def statement_of(self, thread):
        text = re.sub(r"\{\$[^}]*\}", "{...}", STATEMENTS[MAIL["statement"][thread]])
        return f"{text} {(MAIL['operands'][thread, :2] % SHARED_WINDOW).tolist()}"

    def warp(self, warp):
        """Yields what must hold for it to go on."""
        while True:
            thread = self.places[warp] = self.resume(self.places[warp])
            for name, text in parsed(STATEMENTS[MAIL["statement"][thread]]):
                if name == "exit":
                    return
                yield from getattr(self, name)(text, thread, *MAIL["operands"][thread].tolist()) or [lambda: True]

    def meet(self, name, thread, count):
        """Arrive with a warp at a meeting of `count` threads. Returns the test of whether all have."""
        present = self.meetings[name]
        require(all(other == count for _, other in present), f"warps disagree on the size of barrier {name}")
        present.append((thread, count))
        if 32 * len(present) == count:
            del self.meetings[name]
        return lambda: 32 * len(present) == count

    def bar_sync(self, text, thread, *operands):
        given = [operands[int(word[1])] if "$" in word else int(word) for word in re.findall(r"\$?\d+", text)]
        name, count, *_ = *given, self.threads
        require(0 <= name < 16, f"there is no barrier {name}")
        all_have = self.meet(name, thread, count)
        return [all_have] if "sync" in text else None

    bar_arrive = bar_sync

    def mbarrier_init(self, text, thread, address, count, *_):
        word = self.shared[address % SHARED_WINDOW :][:8].view(np.int64)
        word[:], self.barriers[address] = 1, Barrier(count, word)

    def barrier(self, address):
        require(address in self.barriers and self.barriers[address].word[0] in (0, 1), "no barrier lies there")
        return self.barriers[address]

    def mbarrier_arrive(self, text, thread, address, nbytes, *_):
        self.barrier(address).change(1, nbytes if "expect_tx" in text else 0)

    def mbarrier_try_wait(self, text, thread, address, parity, *_):
        return [functools.partial(self.barrier(address).has_passed, parity)]

    def stmatrix(self, text, thread, *_):
        mail = MAIL["operands"][thread - 31 : thread + 1]
        require(not (mail[:, 0] % 16).any(), "stmatrix needs rows aligned to 16 bytes")
        rows = mail[:, 1:5].astype(np.uint32).T.copy().view(np.uint8).reshape(32, 16)
        places = mail[:, :1] % SHARED_WINDOW + np.arange(16)
        self.shared[places], self.unpublished[places] = rows, thread // 32 + 1

    def fence_proxy(self, text, thread, *_):
        self.unpublished[self.unpublished == thread // 32 + 1] = 0

    def reader(self, places):
        require(not self.unpublished[places].any(), "shared memory is read asynchronously before it is published")
        return lambda: self.shared[places]

    def cp_async_bulk_tensor(self, text, thread, panel, number, *operands):
        layout, is_load = self.maps[number], "mbarrier" in text
        require(f".{layout.rank}d." in text and ("im2col" in text) == layout.has_windows, f"the wrong map for {text}")
        require(panel % 128 == 0, "a box must be aligned to 128 bytes")
        corner, tap = operands[is_load:][: layout.rank], operands[1 + layout.rank :][:3] if is_load else ()
        places = swizzled(panel % SHARED_WINDOW + np.arange(layout.nbytes), layout.row_bytes)
        if not is_load:
            read = self.reader(places)
            self.stores[thread][-1].append(lambda: layout.write(corner, read()))
            return
        self.start_load(places, operands[0], lambda: layout.read(corner, tap))

    def cp_async_bulk_shared(self, text, thread, target, source, nbytes, barrier, *_):
        require((target | source | nbytes) % 16 == 0, "a copy must be of whole runs of 16 bytes")
        places = target % SHARED_WINDOW + np.arange(nbytes)
        self.start_load(places, barrier, lambda: np.frombuffer(ctypes.string_at(source, nbytes), np.uint8))

    def start_load(self, places, barrier, read):
        def land():
            self.shared[places] = read()
            return places.size

        self.shared[places] = 0xFF
        self.barrier(barrier).loads.append(land)

    def cp_async_bulk_commit_group(self, text, thread, *_):
        self.stores[thread].append([])

    def cp_async_bulk_wait_group(self, text, thread, *_):
        complete(self.stores[thread], text)

    def together(self, text, thread):
        """Wait for the whole warpgroup. Returns it to the warp that came last, which then acts for all."""
        if (all_have := self.meet((thread // 128, text), thread, 128))():
            return self.groups[thread // 128]
        yield all_have
        return None

    def setmaxnreg(self, text, thread, *_):
        if group := (yield from self.together(text, thread)):
            more = int(re.search(r" (\d+)", text)[1]) - group.registers
            require(more == 0 or (more > 0) == (".inc" in text), f"{text} with {group.registers} registers")
            yield lambda: more <= self.spare_registers
            self.spare_registers, group.registers = self.spare_registers - more, group.registers + more

    def wgmma_fence(self, text, thread, *_):
        if group := (yield from self.together(text, thread)):
            group.is_fenced = True

    def wgmma_commit_group(self, text, thread, *_):
        if group := (yield from self.together(text, thread)):
            group.products.append([])
            group.is_fenced = False

    def wgmma_wait_group(self, text, thread, *_):
        if group := (yield from self.together(text, thread)):
            complete(group.products, text)
            registers = MAIL["registers"][thread // 128 * 128 :][:128]
            while (number := int(registers[0, 0])) >> 20 & 0x7FB == PENDING >> 20:
                require(number in group.sums, "an accumulator is used before its product is complete")
                sums = group.sums.pop(number)
                require((registers[:, : sums.shape[1]] == number).all(), "an accumulator changed during its product")
                registers[:, : sums.shape[1]] = sums.view(np.uint32)
                registers = registers[:, sums.shape[1] :]

    def wgmma_mma_async(self, text, thread, *operands):
        if not (group := (yield from self.together(text, thread))):
            return
        require(group.is_fenced, "a product needs wgmma.fence before it")
        columns, *kinds, flags = re.search(r"m64n(\d+)k\d+\.\w+\.(\w+)\.(\w+) .*\$\d+, (.*);", text).groups()
        columns, (keeps, *flags) = int(columns), map(int, flags.split(", "))
        mail, is_held = MAIL[thread // 128 * 128 :][:128], text.count("{") == 2
        if is_held:
            words = mail["operands"][:, :4].astype(np.uint32).reshape(4, 8, 4, 2, 2).transpose(0, 4, 1, 3, 2).copy()
            left = functools.partial(words.view, np.uint8)
        else:
            left = self.operand(operands[0], 64, len(flags) == 4 and flags[2])
        right = self.operand(operands[4 if is_held else 1], columns, len(flags) > 2 and flags[-1])
        before, number = mail["registers"][:, : columns // 2].copy(), next(self.numbers)
        first, total = int(before[0, 0]), np.int32 if "8" in kinds[0] else np.float32

        def multiply():
            with np.errstate(all="ignore"):
                sums = numbers(left(), kinds[0]) @ numbers(right(), kinds[1]).T
                sums = sums.reshape(4, 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(128, -1)
                if keeps and first in group.sums:
                    require((before == first).all(), "an accumulator changed during its product")
                    sums += group.sums.pop(first)
                elif keeps:
                    sums += before.view(total)
                group.sums[number] = sums.astype(total)

        group.products[-1].append(multiply)
        mail["registers"][:, 0] = number

    def operand(self, descriptor, rows, is_transposed):
        start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        row_bytes = _ROW_BYTES[descriptor >> 62 & 3]
        return self.reader(swizzled(start + offsets(rows, is_transposed, leading, stride, row_bytes), row_bytes))


@functools.cache
def parsed(text):
    """Each statement, with the name of the Block's method for it."""
    found = re.finditer(f"({_OF_A_WARP}|{_OF_A_THREAD})[^;]*;", text)
    return [(match[1].replace(".", "_"), match[0]) for match in found]


def complete(groups, text):
    """Carry out all the committed groups but those that a `wait_group` leaves."""
    while len(groups) > 1 + int(re.search(r"(\d+);", text)[1]):
        for work in groups.pop(0):
            work()


@functools.cache
def offsets(rows, is_transposed, leading, stride, row_bytes):
    """Of the 32 bytes of depth in each row of an operand, before the swizzle."""
    row, byte = np.ogrid[:rows, :32]
    if not is_transposed:
        return row // 8 * stride + row % 8 * row_bytes + byte
    step = byte // 2
    return 2 * row // row_bytes * leading + 2 * row % row_bytes + step // 8 * stride + step % 8 * row_bytes + byte % 2


def numbers(raw, kind):
    raw = raw.reshape(-1, 32)
    if kind == "tf32":
        return (raw.view(np.uint32) & 0xFFFFE000).view(np.float32).astype(np.float64)
    if kind == "e4m3":
        return decode(raw, "float8_e4m3fn")
    if kind == "bf16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return raw.view({"f16": np.float16, "s8": np.int8, "u8": np.uint8}[kind]).astype(np.float64)
