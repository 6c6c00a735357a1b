"""The skeleton of a recurrent layer: one resident grid takes every step, with a barrier after each.

A team of threads multiplies what the last step wrote, for 16 sequences, by the weights of 8 units,
and then each of its threads updates one cell. The weights stay in shared memory where they fit. The
latency of the barrier and of L2 bounds a small layer, and L2's bandwidth a large one.

A product that `polls` reads its operands again until they have all come, and needs a barrier only once in a lap of
steps. That barrier lies between the last reading of a slot and its clearing, and between that and its next use.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda, int32, int64

from numdnn.backend import accumulator_dtype

from ...language import (
    FULL_MASK,
    WARP,
    Pointer,
    Registers,
    Vector,
    join,
    load,
    recast,
    registers,
    scalar,
    store,
    unroll,
    vector,
    where,
    zeros,
)
from ...language.grids import announce, await_count, poll, zero_halves
from ...language.tensor_cores import FRAGMENT, multiply_add
from ...language.vectors import rounded
from .geometry import LAP, SEQUENCES, TEAM, UNITS, WARPS, Loop, Product

_LENGTH = vector("int64")
_NEGATIVE_ZEROS = -0x7FFF8000  # Two halves.
_SQUARE = 4  # Without them, a thread keeps this many sequences by this many units.


class Cell(NamedTuple):
    """One unit of one sequence."""

    sequence: int
    unit: int
    offset: int  # In a (sequences, units) array.
    length: int
    real: bool


class Outgoing(NamedTuple):
    """A sequence's rows of the exchange."""

    now: Pointer
    later: Pointer  # A lap on.
    clears: bool


def sender(product: Product) -> Callable[[Outgoing, int, Vector], None]:
    """Makes `send(outgoing, column, value)`. To one who polls, a zero means "not yet", so a real one is negative."""
    polls, dtype, One = product.polls, product.dtype, vector(accumulator_dtype(product.dtype))

    @cuda.jit(device=True)
    def send(outgoing: Outgoing, column: int, value: Vector) -> None:
        if polls:
            store(outgoing.now + column, where(rounded(dtype, value) == 0.0, -zeros(One), value))
            store(outgoing.later + column, zeros(One), outgoing.clears)
        else:
            store(outgoing.now + column, value)

    return send


class Operands(NamedTuple):
    state: Pointer  # The tile's first row of the exchange.
    rows: int  # That are left from there on.
    weight: Pointer  # Its first row of the weight.
    units: int  # That are left from there on.
    pitch: int
    gate_step: int


@cuda.jit(device=True)
def length_of(loop: Loop, sequence: int) -> int:
    given = scalar(load(_LENGTH, loop.lengths + sequence, bool(loop.lengths)))
    return int32(min(max(given, 0), loop.steps)) if loop.lengths else loop.steps


def _on_tensor_cores(product: Product) -> Callable[..., None]:
    """A sum does not care for the order of the depth, so 16 adjacent bytes serve as two fragments' shares."""
    ahead = 4 if product.teams * product.gates > 8 else 8  # Loads of each row under way, as registers allow.
    Totals, Held = registers(vector("float32", 4), product.gates), registers(FRAGMENT, ahead, 2)
    stride, polls = WARPS * 4 * product.lanes, product.polls

    @cuda.jit(device=True)
    def have_come(held: Registers, tile: Operands, depth: int, first: int) -> bool:
        gaps = zeros(FRAGMENT)
        for i in unroll(ahead):
            for half in unroll(2):
                k, sequence = first + i * stride, cuda.threadIdx.x % WARP // 4 + 8 * half
                source = recast("int32", tile.state + (int64(sequence) * depth + k))
                if polls:
                    held[i, half] = words = poll(source, (k < depth) & (sequence < tile.rows), _NEGATIVE_ZEROS)
                    gaps |= zero_halves(words)
                else:
                    held[i, half] = load(FRAGMENT, source, (k < depth) & (sequence < tile.rows))
        return scalar(gaps[0] | gaps[1] | gaps[2] | gaps[3]) == 0

    @cuda.jit(device=True)
    def multiply(sums: Pointer, tile: Operands, depth: int) -> None:
        row, quarter, totals, held = cuda.threadIdx.x % WARP // 4, cuda.threadIdx.x % 4, zeros(Totals), zeros(Held)
        weights, start = tile.weight + int64(min(row, tile.units - 1)) * tile.pitch, quarter * product.lanes
        for base in range(cuda.threadIdx.x % TEAM // WARP * 4 * product.lanes, depth, stride * ahead):
            while not have_come(held, tile, depth, base + start):
                pass
            cuda.syncwarp()
            for i in unroll(ahead):
                if base + i * stride < depth:
                    upper, lower, k = held[i, 0], held[i, 1], min(base + start + i * stride, depth - product.lanes)
                    for gate in unroll(product.gates):
                        w = load(FRAGMENT, recast("int32", weights + (gate * tile.gate_step + k)))
                        for j in unroll(2):
                            left = join(upper[2 * j], lower[2 * j], upper[2 * j + 1], lower[2 * j + 1])
                            right = join(w[2 * j], w[2 * j + 1])
                            totals[gate] = multiply_add(product.dtype, totals[gate], left, right)
        for gate in unroll(product.gates):
            for half in unroll(2):
                pair = join(totals[gate][2 * half], totals[gate][2 * half + 1])
                store(sums + gate * TEAM + (row + 8 * half) * UNITS + 2 * quarter, pair)

    return multiply


def _portably(product: Product) -> Callable[..., None]:
    """Eight threads cover the tile, and the four such groups of a warp take turns along the depth."""
    wide, lanes, ahead = accumulator_dtype(product.dtype), product.lanes, 4 if product.gates == 1 else 2
    V = vector(wide, lanes)
    Totals, Held = registers(vector(wide), product.gates, _SQUARE, _SQUARE), registers(V, ahead, _SQUARE)
    stride = TEAM // 8 * lanes

    @cuda.jit(device=True)
    def multiply(sums: Pointer, tile: Operands, depth: int) -> None:
        top, side, totals, held = cuda.threadIdx.x % 8 // 2 * _SQUARE, cuda.threadIdx.x % 2, zeros(Totals), zeros(Held)
        for base in range(cuda.threadIdx.x % TEAM // 8 * lanes, depth, stride * ahead):
            for i in unroll(ahead):
                for p in unroll(_SQUARE):
                    k = base + i * stride
                    held[i, p] = load(V, tile.state + (int64(top + p) * depth + k), (k < depth) & (top + p < tile.rows))
            for i in unroll(ahead):
                for q in unroll(_SQUARE):
                    line = tile.weight + int64(min(2 * q + side, tile.units - 1)) * tile.pitch
                    for gate in unroll(product.gates):
                        w = load(V, line + (gate * tile.gate_step + min(base + i * stride, depth - lanes)))
                        for lane in unroll(lanes):
                            for p in unroll(_SQUARE):
                                totals[gate, p, q] += held[i, p][lane] * w[lane]
        for gate in unroll(product.gates):
            for index in unroll(_SQUARE * _SQUARE):
                total = totals[gate, index // _SQUARE, index % _SQUARE]
                total += cuda.shfl_xor_sync(FULL_MASK, total, 8)
                total += cuda.shfl_xor_sync(FULL_MASK, total, 16)
                if cuda.threadIdx.x % WARP < 8:
                    store(sums + gate * TEAM + (top + index // _SQUARE) * UNITS + index % _SQUARE * 2 + side, total)

    return multiply


class Phase(NamedTuple):
    """One product of a step, and what follows it.

    In each round, `fetch(fetched, arrays, loop, cell, round)` starts a cell's loads into a register array
    of the type `Fetched`, and `update(fetched, products, arrays, loop, cell, round, outgoing)` finishes
    it, sending to `outgoing` what the next product needs.
    """

    product: Product
    Fetched: Any
    fetch: Callable[..., None]
    update: Callable[..., None]


def _rounds(phase: Phase, lag: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """Makes `keep_weights` and `take_round`, for a phase that multiplies what was written `lag` rounds before."""
    product, Fetched, fetch, update = phase
    wide, gates, threads = accumulator_dtype(product.dtype), product.gates, product.teams * TEAM
    slots = product.slots
    One, Run = vector(wide), vector(product.dtype, product.lanes)
    Products, multiply = registers(One, gates), (_on_tensor_cores if product.tensor_cores else _portably)(product)

    @cuda.jit(device=True)
    def kept() -> Pointer:
        return recast(product.dtype, cuda.shared.array(0, wide) + product.sums)

    @cuda.jit(device=True)
    def keep_weights(loop: Loop, first: int) -> None:
        for row in range(cuda.threadIdx.x // WARP, gates * UNITS, threads // WARP):
            source = (
                loop.weight + int64(row // UNITS * loop.units + min(first + row % UNITS, loop.units - 1)) * loop.depth
            )
            for k in range(cuda.threadIdx.x % WARP * product.lanes, loop.depth, WARP * product.lanes):
                store(kept() + row * loop.pitch + k, load(Run, source + k))

    @cuda.jit(device=True)
    def from_shared(loop: Loop, state: Pointer, rows: int, first: int) -> Operands:
        return Operands(state, rows, kept(), UNITS, loop.pitch, UNITS * loop.pitch)

    @cuda.jit(device=True)
    def from_global(loop: Loop, state: Pointer, rows: int, first: int) -> Operands:
        weight = loop.weight + int64(first) * loop.depth
        return Operands(state, rows, weight, loop.units - first, loop.depth, int64(loop.units) * loop.depth)

    operands = from_shared if product.resident else from_global

    @cuda.jit(device=True)
    def take_tile(arrays: Any, loop: Loop, reader: Loop, round_: int, top: int, first: int) -> None:
        member, half = cuda.threadIdx.x % TEAM, int64(loop.sequences) * loop.depth
        sequence, unit = min(top + member // UNITS, loop.sequences - 1), min(first + member % UNITS, loop.units - 1)
        real = (top + member // UNITS < loop.sequences) & (first + member % UNITS < loop.units)
        cell = Cell(sequence, unit, int64(sequence) * loop.units + unit, length_of(loop, sequence), real)
        fetched, products, sums = (
            zeros(Fetched),
            zeros(Products),
            cuda.shared.array(0, wide) + cuda.threadIdx.x // TEAM * WARPS * gates * TEAM,
        )
        fetch(fetched, arrays, loop, cell, round_)
        if round_ >= lag:
            state = loop.exchange + ((round_ - lag) % slots * half + int64(top) * loop.depth)
            multiply(
                sums + member // WARP * gates * TEAM, operands(loop, state, loop.sequences - top, first), loop.depth
            )
            cuda.syncthreads()
            for index in unroll(WARPS * gates):
                products[index % gates] += load(One, sums + index * TEAM + member)
        if real:
            now = reader.exchange + (int64(round_ % slots) * loop.sequences + sequence) * reader.depth
            later = reader.exchange + (int64((round_ + LAP) % slots) * loop.sequences + sequence) * reader.depth
            outgoing = Outgoing(now, later, round_ <= loop.steps - LAP)
            update(fetched, products, arrays, loop, cell, round_, outgoing)
        cuda.syncthreads()

    @cuda.jit(device=True)
    def take_round(arrays: Any, loop: Loop, reader: Loop, round_: int) -> None:
        band, place, tall = cuda.blockIdx.x // loop.band, cuda.blockIdx.x % loop.band, product.teams * SEQUENCES
        for top in range(band * tall, loop.sequences, cuda.gridDim.x // loop.band * tall):
            for first in range(place * UNITS, loop.units, loop.band * UNITS):
                take_tile(arrays, loop, reader, round_, top + cuda.threadIdx.x // TEAM * SEQUENCES, first)

    return keep_weights, take_round


@cuda.jit(device=True)
def _meet(loop: Loop, times: int) -> None:
    """Wait until the band's blocks have all come here so often."""
    if cuda.threadIdx.x == 0:
        counter = loop.arrivals + cuda.blockIdx.x // loop.band * WARP
        announce(counter)
        await_count(counter, times * loop.band)
    cuda.syncthreads()


def time_loop(*phases: Phase) -> Callable[..., None]:
    """Makes a kernel of `steps + 1` rounds. The first has nothing to multiply, and gets zeros.

    With a projection there are two phases, and each writes the other's exchange.
    """
    (keep_weights, first), second = _rounds(phases[0], 1), _rounds(phases[-1], 0)[1]
    is_resident, lap = phases[0].product.resident, LAP if phases[0].product.polls else 1

    @cuda.jit
    def one_phase(arrays: Any, loop: Loop) -> None:
        if is_resident:
            keep_weights(loop, cuda.blockIdx.x % loop.band * UNITS)
        for round_ in range(loop.steps + 1):
            first(arrays, loop, loop, round_)
            if (round_ < loop.steps) & (round_ % lap == lap - 1):
                _meet(loop, round_ // lap + 1)

    @cuda.jit
    def two_phases(early_arrays: Any, early: Loop, late_arrays: Any, late: Loop) -> None:
        for round_ in range(early.steps + 1):
            first(early_arrays, early, late, round_)
            _meet(early, 2 * round_ + 1)
            second(late_arrays, late, early, round_)
            _meet(early, 2 * round_ + 2)

    return one_phase if len(phases) == 1 else two_phases
