"""The CTC loss and its gradient. States hold the logarithms of probabilities."""

from __future__ import annotations

import math
from collections.abc import Callable

from numba import cuda, int32, int64

from ...language import (
    WARP,
    Pointer,
    Vector,
    fill,
    join,
    lane_max,
    lane_sum,
    load,
    registers,
    scalar,
    store,
    unroll,
    vector,
    where,
    within,
    zeros,
)
from ...language.memory import prefetch
from ...skeletons.sweep.team_kernels import team_reducer
from .geometry import Lattice, Scores, Sequences

_Index, _Two, _Span, _Long = vector("int32"), vector("int32", 2), vector("int32", 4), vector("int64")
_NEVER = -math.inf
_AHEAD = 8  # Steps: about as long as memory takes to answer.
_LOADS = 4  # That a thread has under way, along a row of scores.


@cuda.jit(device=True)
def _entry(table: Pointer, position: int) -> int:
    return scalar(load(_Long, table + position))


@cuda.jit(device=True)
def _length(lengths: Pointer, n: int, most: int) -> int:
    return int32(min(max(_entry(lengths, n), 0), most))


@cuda.jit(device=True)
def _span(g: Sequences, n: int) -> tuple[int, int, int]:
    """A sequence's steps, its first label and their count."""
    most, start = g.pitch if g.pitch else g.labels, n * g.pitch
    for earlier in range(0 if g.pitch else n):
        start = min(start + _length(g.target_lengths, earlier, most), g.labels)
    return _length(g.input_lengths, n, g.steps), start, _length(g.target_lengths, n, most)


@cuda.jit(device=True)
def _states(g: Sequences, lattice: Lattice, backwards: int, t: int, n: int, start: int) -> Pointer:
    return lattice.states + ((int64(backwards) * g.steps + t) * (g.labels + g.batch.value) + (start + n)) * 2


@cuda.jit(device=True)
def _any_of(terms: Vector) -> Vector:
    """`log(sum(exp(terms)))`."""
    largest = lane_max(terms)
    largest = where(largest == _NEVER, 0.0, largest)
    return largest + math.log(lane_sum(math.exp(terms - largest)))


@cuda.jit(device=True)
def _link(labels: Pointer, links: Pointer, count: int, j: int) -> None:
    own, later, earlier = _entry(labels, j), j + 1, j - 1
    while later < count and _entry(labels, later) != own:
        later += 1
    while earlier >= 0 and _entry(labels, earlier) != own:
        earlier -= 1
    store(links + j, fill(_Index, later if earlier < 0 else ~later))


def sweep(wide: str, pairs: int, threads: int) -> Callable[..., None]:
    """A block takes one sequence through its steps. The latency of a step bounds the speed.

    A thread holds some blanks, each with the label after it, and hands its last label on through shared memory.
    For a gradient, a second block sweeps backwards at the same time, and a third links the labels of each class.
    """
    One, over_block = vector(wide), team_reducer("int32", threads)
    States, Integers = registers(One, pairs), registers(int32, pairs)

    @cuda.jit(device=True)
    def walk(g: Sequences, lattice: Lattice, n: int, backwards: int, span: tuple[int, int, int], loss: Pointer) -> None:
        (steps, start, count), first, shared = span, cuda.threadIdx.x * pairs, cuda.shared.array(0, wide)
        classes, skips, blanks, labels, coming = zeros(Integers), 0, zeros(States), zeros(States), zeros(States)
        way, targets = -1 if backwards else 1, g.targets + (start + (count - 1 if backwards else 0))
        for k in unroll(pairs):
            classes[k] = int32(scalar(load(_Long, targets + (first + k) * way, first + k < count)))
            before = scalar(load(_Long, targets + (first + k - 1) * way, within(first + k - 1, count)))
            skips |= 1 << k if before != classes[k] else 0
            blanks[k], labels[k] = where(first + k == 0, zeros(One), _NEVER), fill(One, _NEVER)
        onward, t = g.scores.step * way, steps - 1 if backwards else 0
        row = g.scores.data + (n * g.scores.item + t * g.scores.step)
        coming_blank = load(One, row + g.blank, steps > 0)
        for k in unroll(pairs):
            coming[k] = load(One, row + classes[k], steps > 0)
        for left in range(steps, -1, -1):  # One more, without its scores, brings every path to the last blank.
            store(shared + ((left & 1) * threads + cuda.threadIdx.x), labels[pairs - 1])
            cuda.syncthreads()
            if first > count:
                continue
            earlier = where(
                first > 0, load(One, shared + ((left & 1) * threads + max(cuda.threadIdx.x - 1, 0))), _NEVER
            )
            row, of_blank, kept = row + onward, coming_blank, _states(g, lattice, backwards, t, n, start)
            coming_blank = load(One, row + g.blank, left > 1)
            prefetch(row + (_AHEAD * onward + g.blank), left > 1 + _AHEAD)
            for k in unroll(pairs):
                of_label, coming[k] = coming[k], load(One, row + classes[k], left > 1)
                prefetch(row + (_AHEAD * onward + classes[k]), left > 1 + _AHEAD)
                at_blank = _any_of(join(blanks[k], earlier))
                at_label = _any_of(join(labels[k], blanks[k], where(skips >> k & 1 != 0, earlier, _NEVER)))
                earlier, blanks[k], labels[k] = labels[k], at_blank + of_blank, at_label + of_label
                pair = where(backwards != 0, join(at_blank, at_label), join(blanks[k], labels[k]))
                store(kept + 2 * (first + k), pair, bool(lattice.states) & (left > 0) & (first + k <= count))
                result = where(g.zero_infinity & (scalar(at_blank) == _NEVER), 0.0, 0.0 - at_blank)
                store(loss, result, (left == 0) & (first + k == count) & (backwards == 0))
            t += way

    @cuda.jit
    def kernel(g: Sequences, lattice: Lattice, losses: Pointer) -> None:
        role, n = divmod(cuda.blockIdx.x, g.batch)
        steps, start, count = span = _span(g, n)
        labels, flaws, leads = g.targets + start, 1 if start + count > g.labels else 0, cuda.threadIdx.x == 0
        for j in range(cuda.threadIdx.x, 0 if flaws else count, threads):
            flaws |= 0 if within(_entry(labels, j), int64(g.classes)) else 1
        flaws = scalar(over_block(fill(_Index, flaws)))
        cuda.syncthreads()  # Shared memory is free again.
        if role == 2:
            store(lattice.spans + 4 * n, join(fill(_Index, steps), fill(_Index, start), fill(_Two, count)), leads)
            for j in range(cuda.threadIdx.x, 0 if flaws or count > steps else count, threads):
                _link(labels, lattice.links + start, count, j)
        elif flaws or count > steps:
            store(losses + n, fill(One, math.nan if flaws else 0.0 if g.zero_infinity else math.inf), leads)
        else:
            walk(g, lattice, n, role, span, losses + n)

    return kernel


def gradient(wide: str, threads: int) -> Callable[..., None]:
    """A warp makes one step of one sequence: every class as if no path took it, and then again those that some do."""
    One, over_warp = vector(wide), team_reducer(wide, WARP)
    Held = registers(One, _LOADS)

    @cuda.jit(device=True)
    def share(early: Pointer, late: Pointer, state: int, count: int, loss: Vector) -> Vector:
        """Of the paths that are in a state at this step."""
        return math.exp(load(One, early + state) + load(One, late + (2 * count - state)) + loss)

    @cuda.jit
    def kernel(g: Sequences, lattice: Lattice, losses: Pointer, dy: Pointer, result: Scores) -> None:
        t, n = divmod(cuda.blockIdx.x * (threads // WARP) + cuda.threadIdx.x // WARP, g.batch)
        if t >= g.steps:
            return
        span, loss, factor = load(_Span, lattice.spans + 4 * n), load(One, losses + n), load(One, dy + n)
        steps, start, count, lane = scalar(span[0]), scalar(span[1]), scalar(span[2]), cuda.threadIdx.x % WARP
        scores = g.scores.data + (t * g.scores.step + n * g.scores.item)
        target, held = result.data + (t * result.step + n * result.item), zeros(Held)
        is_live = (t < steps) & (scalar(abs(loss)) < math.inf)
        filler = 0.0 if (t >= steps) | (g.zero_infinity & (scalar(loss) == math.inf)) else math.nan
        for c in range(lane, g.classes, _LOADS * WARP):
            for k in unroll(_LOADS):
                held[k] = load(One, scores + (c + k * WARP), is_live & (c + k * WARP < g.classes))
            for k in unroll(_LOADS):
                values = where(is_live, math.exp(held[k]) * factor, filler)
                store(target + (c + k * WARP), values, c + k * WARP < g.classes)
        if not is_live:
            return
        cuda.syncwarp()
        early, late, blanks = _states(g, lattice, 0, t, n, start), _states(g, lattice, 1, t, n, start), zeros(One)
        whole = zeros(One)  # It would be 1, but for the roundings of the sweeps, which all states mostly share.
        for state in range(lane, 2 * count + 1, WARP):
            whole += share(early, late, state, count, loss)
        whole = over_warp(whole)
        scale = where((whole > 0.5) & (whole < 2.0), 1.0 / whole, 1.0)
        for j in range(lane, count + 1, WARP):
            blanks += share(early, late, 2 * j, count, loss)
            if j < count and scalar(load(_Index, lattice.links + (start + j))) >= 0:
                label, shares, place = _entry(g.targets, start + j), zeros(One), j
                while place < count:
                    shares += share(early, late, 2 * place + 1, count, loss)
                    link = scalar(load(_Index, lattice.links + (start + place)))
                    place = max(link, ~link)
                blanks += where(label == g.blank, shares, 0.0)
                store(target + label, (math.exp(load(One, scores + label)) - shares * scale) * factor, label != g.blank)
        blanks = over_warp(blanks) * scale
        store(target + g.blank, (math.exp(load(One, scores + g.blank)) - blanks) * factor, lane == 0)

    return kernel
