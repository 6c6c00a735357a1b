"""The cells of LSTM, GRU and plain recurrent layers, forwards and backwards, on the time-loop skeleton."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda, int64

from numdnn.backend import Elementary, accumulator_dtype
from numdnn.backend.problems.recurrent import GATES, REMEMBERED

from ...compiler.elementary import arithmetic
from ...language import (
    Pointer,
    Registers,
    Vector,
    load,
    maximum,
    registers,
    scalar,
    store,
    unroll,
    vector,
    where,
    zeros,
)
from ...language.vectors import rounded
from .geometry import Backward, Forward, Loop, Product, Series
from .time_loop_kernels import Cell, Outgoing, Phase, sender, time_loop

_H, _C, _MORE = 0, 1, 2  # What a cell fetches: the two values that it carries, and then those of its step.


@cuda.jit(device=True)
def _row(loop: Loop, cell: Cell, t: int, count: int) -> int:
    """The offset of a cell's first value in a dense `(T, N, count * H)` array."""
    return (int64(t) * loop.sequences + cell.sequence) * (count * loop.units) + cell.unit


@cuda.jit(device=True)
def _at(series: Series, cell: Cell, t: int) -> Pointer:
    return series.data + (t * series.step + cell.sequence * series.sequence + cell.unit)


def _carrier(One: Any) -> tuple[Callable[..., None], Callable[..., None]]:
    @cuda.jit(device=True)
    def recall(fetched: Registers, loop: Loop, cell: Cell, round_: int, h: Pointer, c: Pointer) -> None:
        """The first round starts from the arrays `h` and `c`, which may be absent."""
        if round_ == 0:
            fetched[_H], fetched[_C] = load(One, h + cell.offset, bool(h)), load(One, c + cell.offset, bool(c))
        else:
            fetched[_H], fetched[_C] = (
                load(One, loop.carried + 2 * cell.offset),
                load(One, loop.carried + 2 * cell.offset + 1),
            )

    @cuda.jit(device=True)
    def carry(loop: Loop, cell: Cell, round_: int, values: tuple[Vector, Vector], h: Pointer, c: Pointer) -> None:
        """The last round leaves its values in the arrays `h` and `c`."""
        store(loop.carried + 2 * cell.offset, values[0])
        store(loop.carried + 2 * cell.offset + 1, values[1])
        store(h + cell.offset, values[0], round_ == loop.steps)
        store(c + cell.offset, values[1], (round_ == loop.steps) & bool(c))

    return recall, carry


def forward(*phases: tuple[str, Product]) -> Callable[..., None]:
    return time_loop(*(_forward(*phase) for phase in phases))


def backward(*phases: tuple[str, Product]) -> Callable[..., None]:
    return time_loop(*(_backward(*phase) for phase in phases))


def _forward(kind: str, product: Product) -> Phase:
    """Round 0 takes in the initial state, and each later one takes a step."""
    wide, gates, remembered = accumulator_dtype(product.dtype), GATES[kind], REMEMBERED[kind]
    One, math = vector(wide), Elementary.derive(arithmetic(wide))
    Kept, (recall, carry), is_relu = registers(One, max(remembered, 1)), _carrier(One), kind == "relu"
    send = sender(product)

    @cuda.jit(device=True)
    def lstm(kept: Registers, u: Registers, v: Registers, h: Vector, c: Vector) -> tuple[Vector, Vector]:
        i, f = math.sigmoid(u[_MORE] + v[0]), math.sigmoid(u[_MORE + 1] + v[1])
        g, o = math.tanh(u[_MORE + 2] + v[2]), math.sigmoid(u[_MORE + 3] + v[3])
        kept[0], kept[1], kept[2], kept[3], kept[4] = i, f, g, o, f * c + i * g
        return o * math.tanh(kept[4]), kept[4]

    @cuda.jit(device=True)
    def gru(kept: Registers, u: Registers, v: Registers, h: Vector, c: Vector) -> tuple[Vector, Vector]:
        r, z = math.sigmoid(u[_MORE] + v[0]), math.sigmoid(u[_MORE + 1] + v[1])
        n = math.tanh(u[_MORE + 2] + r * v[2])
        kept[0], kept[1], kept[2], kept[3] = r, z, n, v[2]
        return (1.0 - z) * n + z * h, c

    @cuda.jit(device=True)
    def plain(kept: Registers, u: Registers, v: Registers, h: Vector, c: Vector) -> tuple[Vector, Vector]:
        kept[0] = maximum(u[_MORE] + v[0], 0.0) if is_relu else math.tanh(u[_MORE] + v[0])
        return kept[0], c

    @cuda.jit(device=True)
    def linear(kept: Registers, u: Registers, v: Registers, h: Vector, c: Vector) -> tuple[Vector, Vector]:
        return v[0], c

    step = {"lstm": lstm, "gru": gru, "linear": linear}.get(kind, plain)

    @cuda.jit(device=True)
    def time(loop: Loop, round_: int) -> int:
        return loop.steps - round_ if loop.reverse else round_ - 1

    @cuda.jit(device=True)
    def fetch(fetched: Registers, a: Forward, loop: Loop, cell: Cell, round_: int) -> None:
        recall(fetched, loop, cell, round_, a.h0, a.c0)
        inputs = a.inputs + _row(loop, cell, time(loop, round_), gates)
        for gate in unroll(gates):
            fetched[_MORE + gate] = load(One, inputs + gate * loop.units, (round_ > 0) & (remembered > 0))
            fetched[_MORE + gates + gate] = load(One, a.bias + (gate * loop.units + cell.unit), bool(a.bias))

    @cuda.jit(device=True)
    def update(
        fetched: Registers, v: Registers, a: Forward, loop: Loop, cell: Cell, round_: int, out: Outgoing
    ) -> None:
        h, c, t, kept = fetched[_H], fetched[_C], time(loop, round_), zeros(Kept)
        if round_ > 0:
            for gate in unroll(gates):
                v[gate] += fetched[_MORE + gates + gate]
            active, (new_h, new_c) = t < cell.length, step(kept, fetched, v, h, c)
            send(out, cell.unit, where(active, new_h, h))
            store(_at(a.y, cell, t), where(active, new_h, 0.0))
            store(a.previous + _row(loop, cell, t, 1), where(active, h, 0.0), bool(a.previous))
            if a.memory:
                for k in unroll(remembered):
                    store(a.memory + _row(loop, cell, t, remembered) + k * loop.units, where(active, kept[k], 0.0))
            h, c = where(active, rounded(product.dtype, new_h), h), where(active, new_c, c)
        else:
            send(out, cell.unit, h)
        carry(loop, cell, round_, (h, c), a.h, a.c)

    return Phase(product, registers(One, _MORE + 2 * gates), fetch, update)


def _backward(kind: str, product: Product) -> Phase:
    """Each round but the last takes a step back. Its product is the gradient of `h` through the step after."""
    wide, gates, remembered = accumulator_dtype(product.dtype), GATES[kind], REMEMBERED[kind]
    One, math = vector(wide), Elementary.derive(arithmetic(wide))
    Slopes, (recall, carry), send = registers(One, 2, gates), _carrier(One), sender(product)
    is_lstm, is_gru, is_relu = kind == "lstm", kind == "gru", kind == "relu"
    before, dy = _MORE + remembered, _MORE + remembered + 1  # `before` is an LSTM's c, and a GRU's h.

    # Each fills slopes[0] for u and slopes[1] for v, and returns what passes to h and c besides the product.
    @cuda.jit(device=True)
    def lstm(slopes: Registers, kept: Registers, dh: Vector, dc: Vector) -> tuple[Vector, Vector]:
        i, f, g, o, squashed = (
            kept[_MORE],
            kept[_MORE + 1],
            kept[_MORE + 2],
            kept[_MORE + 3],
            math.tanh(kept[_MORE + 4]),
        )
        dc += dh * o * (1.0 - squashed * squashed)
        slopes[0, 0], slopes[0, 1] = dc * g * i * (1.0 - i), dc * kept[before] * f * (1.0 - f)
        slopes[0, 2], slopes[0, 3] = dc * i * (1.0 - g * g), dh * squashed * o * (1.0 - o)
        return zeros(One), dc * f

    @cuda.jit(device=True)
    def gru(slopes: Registers, kept: Registers, dh: Vector, dc: Vector) -> tuple[Vector, Vector]:
        r, z, n, candidate = kept[_MORE], kept[_MORE + 1], kept[_MORE + 2], kept[_MORE + 3]
        dn = dh * (1.0 - z) * (1.0 - n * n)
        slopes[0, 0], slopes[0, 1] = dn * candidate * r * (1.0 - r), dh * (kept[before] - n) * z * (1.0 - z)
        slopes[0, 2], slopes[1, 2] = dn, dn * r
        return dh * z, dc

    @cuda.jit(device=True)
    def plain(slopes: Registers, kept: Registers, dh: Vector, dc: Vector) -> tuple[Vector, Vector]:
        h = kept[_MORE]
        slopes[0, 0] = where(h <= 0.0, 0.0, dh) if is_relu else dh * (1.0 - h * h)
        return zeros(One), dc

    @cuda.jit(device=True)
    def linear(slopes: Registers, kept: Registers, dh: Vector, dc: Vector) -> tuple[Vector, Vector]:
        slopes[0, 0] = dh
        return zeros(One), dc

    step = {"lstm": lstm, "gru": gru, "linear": linear}.get(kind, plain)

    @cuda.jit(device=True)
    def time(loop: Loop, round_: int) -> int:
        return round_ if loop.reverse else loop.steps - 1 - round_

    @cuda.jit(device=True)
    def fetch(fetched: Registers, a: Backward, loop: Loop, cell: Cell, round_: int) -> None:
        recall(fetched, loop, cell, round_, a.dh, a.dc)
        t, stepping = time(loop, round_), round_ < loop.steps
        fetched[dy] = load(One, _at(a.dy, cell, t), stepping & bool(a.dy.data))
        for k in unroll(remembered):
            fetched[_MORE + k] = load(One, a.memory + _row(loop, cell, t, remembered) + k * loop.units, stepping)
        if is_gru:
            fetched[before] = load(One, a.previous + _row(loop, cell, t, 1), stepping)
        if is_lstm:
            earlier = t + 1 if loop.reverse else t - 1
            exists = 0 <= earlier < cell.length
            source = a.memory + _row(loop, cell, earlier, remembered) + 4 * loop.units if exists else a.c0 + cell.offset
            fetched[before] = load(One, source, exists | bool(a.c0))

    @cuda.jit(device=True)
    def update(
        fetched: Registers, v: Registers, a: Backward, loop: Loop, cell: Cell, round_: int, out: Outgoing
    ) -> None:
        dh, dc, t, slopes = fetched[_H] + v[0], fetched[_C], time(loop, round_), zeros(Slopes)
        if round_ < loop.steps:
            active, (new_dh, new_dc) = t < cell.length, step(slopes, fetched, dh + fetched[dy], dc)
            for gate in unroll(gates):
                offset = _row(loop, cell, t, gates) + gate * loop.units
                hidden = where(active, slopes[1 if is_gru and gate == 2 else 0, gate], 0.0)
                send(out, gate * loop.units + cell.unit, hidden)
                store(a.dinputs + offset, where(active, slopes[0, gate], 0.0))
                store(a.dhidden + offset, hidden, is_gru)
            dh, dc = where(active, new_dh, dh), where(active, new_dc, dc)
        carry(loop, cell, round_, (dh, dc), a.dh0, a.dc0)

    return Phase(product, registers(One, dy + 1), fetch, update)


def clear_padding(dtype: str, threads: int) -> Callable[..., None]:
    """A block takes one step of one sequence."""
    Zero, Length = vector(dtype), vector("int64")

    @cuda.jit
    def kernel(y: Pointer, lengths: Pointer, sequences: int, features: int) -> None:
        if cuda.blockIdx.x // sequences >= scalar(load(Length, lengths + cuda.blockIdx.x % sequences)):
            for feature in range(cuda.threadIdx.x, features, threads):
                store(y + (int64(cuda.blockIdx.x) * features + feature), zeros(Zero))

    return kernel
