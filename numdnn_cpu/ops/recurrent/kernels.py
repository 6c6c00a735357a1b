"""The time loops of recurrent layers. A step is a round of the thread pool, which ends before the next begins.

An item is one tile's width of hidden units, with all their gates, for a block of sequences. It
multiplies the vectors that the last round left in one half of `exchange` by its own panels of the
weight, applies the cell, and leaves its part of the next vectors in the other half. What no other
item needs stays in `carried`. A thread has the same items in every round, so its panels stay in
its cache if they fit. That cache bounds one sequence, and the FMA units bound several.

With a projection a step has two phases, each a round, and each fills the other's `exchange`.
"""

from collections.abc import Callable
from typing import Any

from numba import njit

from numdnn.backend.problems.recurrent import GATES, REMEMBERED

from ...language import Kernel, Pointer, Tile, Values, full, load, store, strided
from ...skeletons.contraction.kernels import multiplier
from ...skeletons.epilogue.kernels import load_or
from ...skeletons.geometry import FETCH_AHEAD
from ...skeletons.indexing import block_of, peel
from ...variants import Shape
from .cell_kernels import cell_named
from .geometry import Padding, Phases, TimeLoop


@njit
def locate(item: int, g: TimeLoop) -> tuple[int, int, int, int]:
    """An item's round, its panel, and where its sequences begin and end.

    A thread goes through its panels to and fro, so that it starts a round with those still in its cache.
    """
    rest, begin, end = peel(item, g.sequences)
    turn, panel = divmod(rest, g.units.blocks)
    if turn % 2:
        share = ((panel + 1) * g.threads - 1) // g.units.blocks
        panel = g.units.blocks * share // g.threads + g.units.blocks * (share + 1) // g.threads - 1 - panel
    return turn, panel, begin, end


@njit
def takes(lengths: Pointer, n: int, t: int, g: TimeLoop) -> bool:
    """Whether sequence `n` has a step `t`."""
    return (t >= 0) & (t < (min(lengths[n], g.steps) if lengths else g.steps))


@njit
def store_parts(first: Pointer, distance: int, parts: Any, count: int) -> None:
    for number in range(len(parts)):
        store(first + number * distance, parts[number], count)


def _product(T: Tile) -> Callable[..., None]:
    multiply, rows, columns = multiplier(T), T.rows, T.columns

    @njit
    def product(
        sums: Pointer, start: Values, vectors: Pointer, panel: Pointer, depth: int, block: tuple[int, int],
        lengths: Pointer, t: int, g: TimeLoop,
    ) -> None:  # fmt: skip
        """`start + vectors @ panel` for a block of sequences, but for the tiles in which none has a step `t`."""
        begin, end = block
        for m in range(begin, end, rows):
            needed = False
            for n in range(m, min(m + rows, end)):
                needed |= takes(lengths, n, t, g)
            if needed:
                tile = strided(T, vectors + m * g.pitch, g.pitch, end - m)
                totals = multiply(start, tile, end - m, 1, panel, depth, (panel + FETCH_AHEAD, columns))
                store(strided(T, sums + (m - begin) * columns, columns), totals)

    return product


def _time_loop(phases: list[Kernel]) -> Kernel:
    """A phase takes its own geometry and the other's, its arrays, which end in its `exchange`, and the other's."""
    first, second, alone = phases[0], phases[-1], len(phases) == 1

    @njit
    def one_phase(item: int, g: Phases, arrays: Any, sums: Pointer) -> None:
        first(item, g.first, g.first, arrays, arrays[-1], sums)

    @njit
    def two_phases(item: int, g: Phases, early: Any, late: Any, sums: Pointer) -> None:
        round_, number = divmod(item, g.items)
        own = g.second if round_ % 2 else g.first
        items = own.units.blocks * own.sequences.blocks
        # Spread over the round, since each thread has its own run of the numbers.
        place = (number + 1) * items // g.items
        if place > number * items // g.items and round_ % 2:
            second(round_ // 2 * items + place - 1, g.second, g.first, late, early[-1], sums)
        elif place > number * items // g.items:
            first(round_ // 2 * items + place - 1, g.first, g.second, early, late[-1], sums)

    return one_phase if alone else two_phases


def forward(shape: Shape, dtype: str, cells: tuple[str, ...]) -> Kernel:
    return _time_loop([_forward(shape, dtype, cell, 1 - place) for place, cell in enumerate(cells)])


def backward(shape: Shape, dtype: str, cells: tuple[str, ...]) -> Kernel:
    return _time_loop([_backward(shape, dtype, cell, 1 - place) for place, cell in enumerate(cells)])


def _forward(shape: Shape, dtype: str, cell: str, lag: int) -> Kernel:
    """The first round takes in the initial state. `exchange` holds `h`, and `carried` holds `c`."""
    T, ROW, columns = Tile(*shape, dtype), Tile(1, *shape[1:], dtype), shape.columns
    product, step, gates, remembered = _product(T), cell_named(cell, ROW).step, GATES[cell], REMEMBERED[cell]

    @njit
    def kernel(item: int, g: TimeLoop, other: TimeLoop, arrays: Any, outgoing: Pointer, sums: Pointer) -> None:
        panels, lengths, inputs, bias, h0, c0, y, final_h, final_c, memory, previous, carried, exchange = arrays
        turn, panel, begin, end = locate(item, g)
        batch, hidden, unit = g.sequences.size, g.units.size, panel * columns
        t, count, spacing = g.steps - turn if g.reverse else turn - 1, hidden - unit, g.sequences.block * columns
        vectors, half = exchange + (turn + lag) % 2 * batch * g.pitch, batch * other.pitch
        before, after = outgoing + (turn + 1) % 2 * half, outgoing + turn % 2 * half
        for gate in range(gates):
            start = load_or(T, 0.0, bias, gate * hidden + unit, count)
            weights = panels + (gate * g.units.blocks + panel) * g.depth * columns
            product(sums + gate * spacing, start, vectors, weights, g.depth, (begin, end), lengths, t, g)

        for n in range(begin, end):
            own, state = carried + (panel * batch + n) * columns, n * hidden + unit
            if turn == 0:
                h, c = load_or(ROW, 0.0, h0, state, count), load_or(ROW, 0.0, c0, state, count)
            else:
                row, target = t * batch + n, y + (t * g.y_step + n * g.y_sequence + unit)
                h, c, zero = load(ROW, before + (n * other.pitch + unit), count), load(ROW, own), full(ROW, 0.0)
                active, kept_at = takes(lengths, n, t, g), memory + (row * remembered * hidden + unit)
                if previous:
                    store(previous + (row * hidden + unit), h if active else zero, count)
                if active:
                    u = (inputs + (row * gates * hidden + unit), hidden, count)
                    h, c, kept = step(u, (sums + (n - begin) * columns, spacing, columns), h, c)
                    store(target, h, count)
                    h = load(ROW, target, count)  # As the data's dtype rounds it.
                    if memory:
                        store_parts(kept_at, hidden, kept, count)
                else:
                    store(target, zero, count)
                    for number in range(remembered if memory else 0):
                        store(kept_at + number * hidden, zero, count)
            store(after + (n * other.pitch + unit), h, count)
            store(own, c)
            if turn == g.steps:
                store(final_h + state, h, count)
                if final_c:
                    store(final_c + state, c, count)

    return kernel


def _backward(shape: Shape, dtype: str, cell: str, lag: int) -> Kernel:
    """The last round gives out the state's gradient. `exchange` holds `dv`; `carried`, the rest of `dh`, and `dc`."""
    T, ROW, columns = Tile(*shape, dtype), Tile(1, *shape[1:], dtype), shape.columns
    product, gradient, gates, remembered = _product(T), cell_named(cell, ROW).gradient, GATES[cell], REMEMBERED[cell]

    @njit
    def kernel(item: int, g: TimeLoop, other: TimeLoop, arrays: Any, outgoing: Pointer, sums: Pointer) -> None:
        panels, lengths, dy, final_dh, final_dc, memory, previous, c0, dinputs, dhidden, dh0, dc0, carried, exchange = (
            arrays
        )
        turn, panel, begin, end = locate(item, g)
        batch, hidden, unit = g.sequences.size, g.units.size, panel * columns
        t, onwards = (turn, -1) if g.reverse else (g.steps - 1 - turn, 1)
        count, depth, zero = hidden - unit, gates * hidden, full(ROW, 0.0)
        vectors, after = exchange + (turn + lag) % 2 * batch * g.pitch, outgoing + turn % 2 * batch * other.pitch
        weights = panels + panel * g.depth * columns
        product(sums, full(T, 0.0), vectors, weights, g.depth, (begin, end), lengths, t + lag * onwards, g)

        for n in range(begin, end):
            own, state, row = carried + (panel * batch + n) * 2 * columns, n * hidden + unit, t * batch + n
            if turn == 0:
                dh, dc = load_or(ROW, 0.0, final_dh, state, count), load_or(ROW, 0.0, final_dc, state, count)
            else:
                dh, dc = load(ROW, own), load(ROW, own + columns)
            if takes(lengths, n, t + lag * onwards, g):
                dh += load(ROW, sums + (n - begin) * columns)
            if takes(lengths, n, t, g):
                kept = memory + (row * remembered * hidden + unit)
                if remembered and takes(lengths, n, t - onwards, g):  # An LSTM's c ends the earlier step's memory.
                    c = load(ROW, kept + (remembered - 1 - onwards * batch * remembered) * hidden, count)
                else:
                    c = load_or(ROW, 0.0, c0, state, count)
                h = load(ROW, previous + (row * hidden + unit), count)
                dh += load_or(ROW, 0.0, dy, t * g.y_step + n * g.y_sequence + unit, count)
                dh, dc, du, dv = gradient((kept, hidden, count), h, c, dh, dc)
                store_parts(dinputs + (row * depth + unit), hidden, du, count)
                store_parts(after + (n * other.pitch + unit), hidden, dv, count)
                if dhidden:
                    store_parts(dhidden + (row * depth + unit), hidden, dv, count)
            elif turn < g.steps:
                for gate in range(gates):
                    store(dinputs + (row * depth + gate * hidden + unit), zero, count)
                    store(after + (n * other.pitch + gate * hidden + unit), zero, count)
                    if dhidden:
                        store(dhidden + (row * depth + gate * hidden + unit), zero, count)
            else:
                store(dh0 + state, dh, count)
                if dc0:
                    store(dc0 + state, dc, count)
            store(own, dh)
            store(own + columns, dc)

    return kernel


def clear_padding(shape: Shape, dtype: str) -> Kernel:
    """An item is a block of rows, each of which is one step of one sequence."""
    ROW, columns = Tile(*shape, dtype), shape.columns

    @njit
    def kernel(item: int, g: Padding, y: Pointer, lengths: Pointer) -> None:
        begin, end = block_of(g.rows, item)
        for row in range(begin, end):
            t, n = divmod(row, g.batch)
            for i in range(0, g.features if t >= lengths[n] else 0, columns):
                store(y + (row * g.features + i), full(ROW, 0.0), g.features - i)

    return kernel
