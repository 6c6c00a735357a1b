"""The CTC loss and its gradient. An item is a sequence, and its exponentials and logarithms bound the speed.

A row has the logarithms of the probabilities of one step's states, as two lines. Blank `j` is at `j` in the first, and
the labels before and after it at `j` and `j + 1` in the second. So a step is the same in both directions of time.
"""

import functools
import math
from typing import Any

from numba import njit

from ...language import Kernel, Pointer, Tile, Values, exp, full, load, log, store, total, where
from ...variants import Shape
from .geometry import Sequences

Given = tuple[Pointer, Pointer, Pointer, Pointer]  # The scores, the targets, and the two lengths.

_NEVER, _NAN = -math.inf, math.nan
_SKIPS, _SCORES, _SHARES, _ROWS = range(4)  # The private lines.


@njit
def _sequence(n: int, g: Sequences, given: Given) -> tuple[int, Pointer, int]:
    """Its steps, its labels and their count, which is -1 if they are unsound, having changed since their check."""
    _, targets, input_lengths, target_lengths = given
    most, start = g.pitch if g.pitch else g.labels, n * g.pitch
    for earlier in range(0 if g.pitch else n):
        start += min(max(target_lengths[earlier], 0), most)
    count = min(max(target_lengths[n], 0), most)
    sound = start + count <= g.labels
    for j in range(count if sound else 0):
        sound &= 0 <= targets[start + j] < g.classes
    return min(max(input_lengths[n], 0), g.steps), targets + start, count if sound else -1


@njit
def _either(a: Values, b: Values) -> Values:
    """`log(exp(a) + exp(b))`."""
    high, low = where(a < b, b, a), where(a < b, a, b)
    return where(low == _NEVER, high, high + log(1.0 + exp(low - high)))


@functools.cache
def _sweeps(shape: Shape, dtype: str) -> tuple[Any, ...]:
    T, columns = Tile(*shape, dtype), shape.columns

    @njit
    def line_of(count: int) -> int:
        return (count + columns) // columns * columns + columns

    @njit
    def begin(row: Pointer, line: int, blank: int) -> None:
        """Before its first step, a path is at this blank."""
        for c in range(0, 2 * line, columns):
            store(row + c, full(T, _NEVER))
        row[blank] = 0.0

    @njit
    def look_up(scores: Pointer, labels: Pointer, count: int, room: Pointer) -> None:
        for j in range(count):
            room[j + 1] = scores[labels[j]]

    @njit
    def arrivals(row: Pointer, skips: Pointer, line: int, own: int) -> tuple[Values, Values]:
        """At some blanks, and at the labels that follow them. Those are at `own`: 1, or 0 if time runs backwards."""
        blanks = load(T, row)
        at_blanks = _either(blanks, load(T, row + (line + 1 - own)))
        return at_blanks, _either(load(T, row + (line + own)), where(load(T, skips) > 0.0, at_blanks, blanks))

    @njit
    def sweep(g: Sequences, scores: Pointer, sequence: Any, room: Pointer, rows: int) -> float:
        """The loss. Row `t % rows` is that before step `t`."""
        steps, labels, count = sequence
        if not 0 <= count <= steps:
            return _NAN if count < 0 else math.inf
        line = line_of(count)
        row, own = room + _ROWS * line, room + _SCORES * line
        begin(room, line, 0)
        begin(row, line, 0)
        for j in range(1, count):
            room[_SKIPS * line + j] = 1.0 if labels[j] != labels[j - 1] else 0.0
        for t in range(steps):
            following, step = room + (_ROWS + 2 * ((t + 1) % rows)) * line, scores + t * g.step_stride
            look_up(step, labels, count, own)
            following[line] = _NEVER
            for c in range(0, count + 1, columns):
                at_blanks, at_labels = arrivals(row + c, room + (_SKIPS * line + c), line, 1)
                store(following + c, at_blanks + step[g.blank])
                store(following + (line + c + 1), at_labels + load(T, own + (c + 1)))
            row = following
        store(own + line, _either(full(T, row[count]), full(T, row[line + count])))
        return 0.0 - own[line]

    return line_of, begin, look_up, arrivals, sweep


def ctc_loss(shape: Shape, dtype: str) -> Kernel:
    sweep = _sweeps(shape, dtype)[-1]

    @njit
    def kernel(n: int, g: Sequences, given: Given, losses: Pointer, room: Pointer) -> None:
        loss = sweep(g, given[0] + n * g.item_stride, _sequence(n, g, given), room, 2)
        losses[n] = 0.0 if g.zero_infinity and loss == math.inf else loss

    return kernel


def ctc_loss_backward(shape: Shape, dtype: str) -> Kernel:
    """It sweeps forwards and keeps every row, and then backwards, where it meets them."""
    (line_of, begin, look_up, arrivals, sweep), T, columns = _sweeps(shape, dtype), Tile(*shape, dtype), shape.columns

    @njit
    def write(target: Pointer, step: Pointer, shares: Pointer, scale: float, classes: int, dy: float) -> None:
        whole = classes - classes % columns  # Masks are slow, so only the tail has one.
        for c in range(0, whole, columns):
            store(target + c, (exp(load(T, step + c)) - load(T, shares + c) * scale) * dy)
        left = classes - whole
        store(target + whole, (exp(load(T, step + whole, left)) - load(T, shares + whole) * scale) * dy, left)

    @njit
    def sweep_back(
        g: Sequences, scores: Pointer, sequence: Any, room: Pointer, loss: float, dy: float, result: Pointer, sums: Any
    ) -> None:
        steps, labels, count = sequence
        line = line_of(count)
        own, shares, row = room + _SCORES * line, room + _SHARES * line, room + (_ROWS + 2 * (steps + 1)) * line
        following = row + 2 * line
        begin(row, line, count)
        begin(following, line, count)
        for t in range(steps - 1, -1, -1):
            step, early, blanks = scores + t * g.step_stride, room + (_ROWS + 2 * (t + 1)) * line, full(T, 0.0)
            look_up(step, labels, count, own)
            for c in range(0, count + 1, columns):
                at_blanks, at_labels = arrivals(row + c, room + (_SKIPS * line + c), line, 0)
                store(following + c, at_blanks + step[g.blank])
                store(following + (line + c), at_labels + load(T, own + c))
                blanks += exp(load(T, early + c) + at_blanks + loss)
                store(shares + c, exp(load(T, early + (line + c)) + at_labels + loss))
            whole = sums[g.blank] = total(blanks)
            for j in range(count):
                sums[labels[j]] += shares[j + 1]
                whole += shares[j + 1]
            # The shares add up to 1, but for the rounding that their large logarithms have in common.
            scale = 1.0 / whole if 0.5 < whole < 2.0 else 1.0
            write(result + t * g.result_step_stride, step, sums, scale, g.classes, dy)
            for j in range(count):
                sums[labels[j]] = 0.0
            row, following = following, row

    @njit
    def kernel(n: int, g: Sequences, given: Given, dy: Pointer, gradient: Pointer, room: Pointer, sums: Any) -> None:
        scores, sequence = given[0] + n * g.item_stride, _sequence(n, g, given)
        loss, result = sweep(g, scores, sequence, room, g.steps + 1), gradient + n * g.result_item_stride
        is_finite, is_dropped = abs(loss) < math.inf, g.zero_infinity and loss == math.inf
        for c in range(0, g.classes, columns):
            store(sums + c, full(T, 0.0))
        if is_finite:
            sweep_back(g, scores, sequence, room, loss, dy[n], result, sums)
        for t in range(sequence[0] if is_finite else 0, g.steps):
            values = full(T, 0.0 if is_dropped or t >= sequence[0] else _NAN)
            for c in range(0, g.classes, columns):
                store(result + (t * g.result_step_stride + c), values, g.classes - c)

    return kernel
