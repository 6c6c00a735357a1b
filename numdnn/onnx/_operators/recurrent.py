"""Recurrent layers, whose gates ONNX orders otherwise than numdnn."""

from __future__ import annotations

import operator as python
from collections.abc import Sequence
from typing import Any

import numdnn

from ..._errors import UnsupportedError
from ...backend import Tensor
from ...backend.expr import where
from .._table import operator
from .._values import computed, filled, joined, require, reshaped, with_absent
from .indexing import Gather, counting

_DIRECTIONS = ("forward", "reverse", "bidirectional")


def _layer(
    cell: Any, gates: Sequence[int], arrays: Sequence[Any], direction: str, layout: int, **settings: Any
) -> list[Tensor]:
    """`gates` has ONNX's place for each of numdnn's. A reversed layer is the second half of a bidirectional one."""
    x, w, r, b, lengths, *states = with_absent(arrays, 6 + (cell is numdnn.lstm))
    count, hidden, is_reversed = 1 + (direction == "bidirectional"), r.shape[-1], direction == "reverse"
    rows, (steps, batch) = len(gates) * hidden, x.shape[1::-1] if layout else x.shape[:2]
    fits = w.shape[:2] == r.shape[:2] == (count, rows) and (b is None or b.shape == (count, 2 * rows))
    require(fits, f"its weights do not have {count} directions of {rows} rows")

    def entry(array: Tensor, at: int, start: int = 0) -> Tensor:
        own = reshaped(array.slice(0, at, 1), array.shape[1:])
        return joined([own.slice(0, start + gate * hidden, hidden) for gate in gates], 0)

    weights = [(entry(w, at), entry(r, at), b and entry(b, at), b and entry(b, at, rows)) for at in range(count)]
    states = [
        (h.permute(1, 0, 2) if layout else h) if h else filled(0, (count, batch, hidden), x.dtype) for h in states
    ]
    if is_reversed:
        weights, states = weights * 2, [joined([h, h], 0) for h in states]
    if lengths:  # Taking from the valid lengths checks them.
        lengths = Gather(counting(steps + 1), computed(lambda n: where(n < 0, steps + 1, n), lengths))
    settings |= {"lengths": lengths, "bidirectional": direction != "forward", "batch_first": bool(layout)}
    y, final = cell(x, weights, tuple(states) if states[1:] else states[0], **settings)
    y = reshaped(y, (*y.shape[:2], len(weights), hidden)).slice(2, is_reversed, count)
    finals = [h.slice(0, is_reversed, count) for h in (final if states[1:] else [final])]
    return [y, *(h.permute(1, 0, 2) for h in finals)] if layout else [y.permute(0, 2, 1, 3), *finals]


def _unrolled_gru(
    x: Tensor, weights: Sequence[Any], state: Tensor, lengths: Tensor | None, bidirectional: bool, batch_first: bool
) -> tuple[Tensor, Tensor]:
    """As `gru`, but the reset gate comes before its product. No kernel has that, so the plan has every step."""
    x, hidden, sides, finals = x.permute(1, 0, 2) if batch_first else x, state.shape[2], [], []
    steps, batch, _ = x.shape
    left = reshaped(lengths, (batch, 1)) if lengths else filled(steps, (), "int64")

    def gate(kind: str, inputs: Tensor, h: Tensor, w_hh: Tensor, b_hh: Tensor | None, at: int) -> Tensor:
        weight, bias = (each and each.slice(0, at * hidden, hidden) for each in (w_hh, b_hh))
        return numdnn.linear(h, weight, bias, residual=inputs.slice(2, at * hidden, hidden), activation=kind)

    for direction, (w_ih, w_hh, b_ih, b_hh) in enumerate(weights):
        projected, h, outputs = numdnn.linear(x, w_ih, b_ih), state.slice(0, direction, 1), {}
        for step in range(steps)[:: -1 if direction else 1]:
            inputs, goes_on = (
                projected.slice(0, step, 1),
                computed(python.gt, left, filled(step, (), "int64"), dtype="bool"),
            )
            reset, update = (gate("sigmoid", inputs, h, w_hh, b_hh, at) for at in range(2))
            new = gate("tanh", inputs, computed(python.mul, reset, h), w_hh, b_hh, 2)
            h = computed(lambda h, z, new, on: where(on, (1 - z) * new + z * h, h), h, update, new, goes_on)
            outputs[step] = computed(lambda h, on: where(on, h, 0.0), h, goes_on)
        sides.append(joined([outputs[step] for step in range(steps)], 0))
        finals.append(h)
    y = joined(sides, 2)
    return y.permute(1, 0, 2) if batch_first else y, joined(finals, 0)


def _check_activations(given: Sequence[str], *usual: str) -> None:
    if any(name != usual[place % len(usual)] for place, name in enumerate(given)):
        raise UnsupportedError(f"numdnn does not have it with the activations {given}")


@operator(direction=_DIRECTIONS, without=["P"], input_forget=[0], activations=("Sigmoid", "Tanh"))
def LSTM(
    *arrays: Any,
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    _check_activations(activations, "Sigmoid", "Tanh", "Tanh")
    return _layer(numdnn.lstm, (0, 2, 3, 1), arrays, direction, layout)


@operator(direction=_DIRECTIONS, activations=("Sigmoid", "Tanh"))
def GRU(
    *arrays: Any,
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    _check_activations(activations, "Sigmoid", "Tanh")
    return _layer(numdnn.gru if linear_before_reset else _unrolled_gru, (1, 0, 2), arrays, direction, layout)


@operator(direction=_DIRECTIONS, activations=("Tanh", "Relu"))
def RNN(
    *arrays: Any,
    activations: Sequence[str] = ("Tanh",),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    _check_activations(activations, activations[0])
    return _layer(numdnn.rnn, (0,), arrays, direction, layout, nonlinearity=activations[0].lower())
