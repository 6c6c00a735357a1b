"""Recurrent layers: their nested arguments, taken apart and checked. `stack` plans the work."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..._errors import ArgumentError, ArgumentTypeError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op, flag
from ..._runtime.saved import Saved, unchanged
from ...backend import Tensor
from ...backend.window import MAX_INTEGER
from ..arguments import check_float, check_given, check_matches, check_per_channel
from ..gradients import Form, pullback_of
from ..memory import listed_beside
from ..registry import register
from . import stack as stacks
from .problems import GATES
from .stack import Parameters, Stack, fields_of

Names = str | tuple["Names", ...]  # A nest of arrays, with the name of each in its place.

_STATE: dict[str, Names] = {"lstm": ("h", "c"), "gru": "h", "rnn": "h"}


class RecurrentGradients(NamedTuple):
    """Each is nested as its argument was, and is None if that was absent or is not needed."""

    x: Any
    weights: Any
    state: Any


def lstm(
    x: Any,
    weights: Any,
    state: Any = None,
    *,
    lengths: Any = None,
    bidirectional: bool = False,
    batch_first: bool = False,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """A stack of LSTM layers. Returns `y, (h, c)`, where `y` has `directions * hidden` features.

    x: `(steps, batch, features)`.
    weights: one `(w_ih, w_hh, b_ih, b_hh)` per layer and direction, as `torch.nn.LSTM.all_weights`.
        A bias may be None, and both may be left out. With `proj_size`, each entry ends in `w_hr`, and `h` and `y` have
        its rows in place of `hidden`.
    state: `(h, c)`, each `(len(weights), batch, hidden)`; by default, zeros.
    lengths: each sequence's steps, as a list or an integer array. Beyond them `x` may hold anything, and `y` is zero.
    bidirectional: every second entry of `weights` runs backwards in time.
    batch_first: `x` and `y` are `(batch, steps, features)`.
    out: nested as the result, with None for a part to allocate. Its state may be exactly `state`.
    """
    return _forward("lstm", "lstm", x, weights, state, lengths, bidirectional, batch_first, out, accumulate, save)


def gru(
    x: Any,
    weights: Any,
    state: Any = None,
    *,
    lengths: Any = None,
    bidirectional: bool = False,
    batch_first: bool = False,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """A stack of gated recurrent units. Returns `y, h`.

    x, weights, lengths, bidirectional, batch_first, out: as in `lstm`.
    state: `h`, which is `(len(weights), batch, hidden)`; by default, zeros.
    """
    return _forward("gru", "gru", x, weights, state, lengths, bidirectional, batch_first, out, accumulate, save)


def rnn(
    x: Any,
    weights: Any,
    state: Any = None,
    *,
    nonlinearity: str = "tanh",
    lengths: Any = None,
    bidirectional: bool = False,
    batch_first: bool = False,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """A stack of Elman's recurrent layers. Returns `y, h`.

    x, weights, state, lengths, bidirectional, batch_first, out: as in `gru`.
    nonlinearity: "tanh" or "relu".
    """
    if not isinstance(nonlinearity, str) or nonlinearity not in ("tanh", "relu"):
        raise ArgumentError(f'rnn: nonlinearity={nonlinearity!r} must be "tanh" or "relu"')
    return _forward("rnn", nonlinearity, x, weights, state, lengths, bidirectional, batch_first, out, accumulate, save)


def lstm_backward(dy: Any, saved: Saved, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any:
    """The gradients `x`, `weights` and `state` of `lstm`, each nested as its argument was.

    dy: the gradient of `y` alone, or `(dy, (dh, dc))`, in which None stands for zeros.
    """
    return _backward("lstm", dy, saved, needs, out, accumulate)


def gru_backward(dy: Any, saved: Saved, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any:
    """The gradients `x`, `weights` and `state` of `gru`, each nested as its argument was.

    dy: the gradient of `y` alone, or `(dy, dh)`, in which None stands for zeros.
    """
    return _backward("gru", dy, saved, needs, out, accumulate)


def rnn_backward(dy: Any, saved: Saved, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any:
    """The gradients `x`, `weights` and `state` of `rnn`, each nested as its argument was.

    dy: the gradient of `y` alone, or `(dy, dh)`, in which None stands for zeros.
    """
    return _backward("rnn", dy, saved, needs, out, accumulate)


def _forward(name: str, cell: str, x: Any, weights: Any, state: Any, lengths: Any, *settings: Any) -> Any:
    bidirectional, batch_first, out, accumulate, save = settings
    if not isinstance(weights, tuple | list) or not weights or not all(_is_entry(name, entry) for entry in weights):
        raise ArgumentTypeError(
            f"{name}: weights must be a list with one (w_ih, w_hh, b_ih, b_hh) or (w_ih, w_hh) per layer and direction"
        )
    if len({len(entry) % 2 for entry in weights}) > 1:
        raise ArgumentError(f"{name}: either every entry of weights ends in w_hr, or none does")
    if isinstance(lengths, tuple | list):
        lengths = _listed_lengths(name, lengths, x, batch_first)
    h0, c0 = (*_flat(name, "state", state, _STATE[name]), None)[:2]
    parameters = [array for entry in weights for array in _every_parameter(entry)]
    outs = None if out is None else _flat(name, "out", out, ("y", _STATE[name]))
    sizes = tuple(map(len, weights))
    attributes = (name, cell, sizes, bidirectional, batch_first)
    return execute(_op(name, sizes), (x, lengths, h0, c0, *parameters), attributes, outs, accumulate, save)


def _backward(name: str, dy: Any, saved: Saved, needs: Any, out: Any, accumulate: bool) -> Any:
    title, (op, (sizes, stack)) = f"{name}_backward", pullback_of(name, saved)
    given = _flat(title, "dy", dy if isinstance(dy, tuple | list) else (dy, None), ("y", _STATE[name]))
    if all(array is None for array in given):
        raise ArgumentTypeError(f"{title}: dy must hold at least one array")
    outs = None if out is None else _flat(title, "out", out, ("x", _weight_names(sizes), _STATE[name]))
    return execute(op, (*unchanged(saved), *(*given, None)[:3]), (needs, sizes, stack), outs, accumulate)


def _is_entry(name: str, entry: Any) -> bool:
    return isinstance(entry, tuple | list) and len(entry) in ((2, 3, 4, 5) if name == "lstm" else (2, 4))


def _every_parameter(entry: Any) -> tuple[Any, ...]:
    """With None for biases that are left out."""
    return tuple(entry) if len(entry) >= 4 else (*entry[:2], None, None, *entry[2:])


def _weight_names(sizes: Any) -> Names:
    return tuple(map(fields_of, sizes))


def _flat(op: str, argument: str, nest: Any, names: Names) -> list[Any]:
    """The arrays of a nest. None may stand for any part of it."""

    def leaves(part: Any, form: Names) -> Iterator[Any]:
        is_sequence = isinstance(part, tuple | list)
        if isinstance(form, str) and not is_sequence:
            yield part
        elif isinstance(form, tuple) and (part is None or (is_sequence and len(part) == len(form))):
            for index, inner in enumerate(form):
                yield from leaves(part and part[index], inner)
        else:
            wanted = "one array" if isinstance(names, str) else "nested as " + str(names).replace("'", "")
            raise ArgumentTypeError(f"{op}: {argument} must be {wanted}")

    return list(leaves(nest, names))


def _listed_lengths(op: str, lengths: Any, x: Any, batch_first: Any) -> Any:
    """An array on the device of `x`."""
    shape = getattr(x, "shape", ())
    most = shape[flag(f"{op}: batch_first", batch_first)] if len(shape) == 3 else MAX_INTEGER
    return listed_beside(op, "lengths", lengths, most, "x", x)


def _parameter_names(sizes: Iterable[int]) -> list[str]:
    return [f"{field} of weights[{index}]" for index, size in enumerate(sizes) for field in fields_of(size)]


@functools.cache
def _op(name: str, sizes: tuple[int, ...]) -> Op:
    parameters, backward = _parameter_names(4 + size % 2 for size in sizes), _backward_op(name, sizes)
    if name == "lstm":
        inputs = ("x", "lengths", "state[0]", "state[1]", *parameters)
        return Op(name, _describe, inputs, lambda y, h, c: (y, (h, c)), backward)
    return Op(name, _describe, ("x", "lengths", "state", "no cell state", *parameters), lambda y, h: (y, h), backward)


def _backward_op(name: str, sizes: tuple[int, ...]) -> Op:
    def gather(dx: Any, *others: Any) -> RecurrentGradients:
        rest = iter(others)
        weights, state = [tuple(itertools.islice(rest, size)) for size in sizes], tuple(rest)
        return RecurrentGradients(
            dx,
            None if weights[0][0] is None else weights,
            None if all(array is None for array in state) else state if name == "lstm" else state[0],
        )

    saved = (f"the saved {word}" for word in (*stacks.Trace._fields, *_parameter_names(2 + size % 2 for size in sizes)))
    fields = ("x", *_parameter_names(sizes), *(("state[0]", "state[1]") if name == "lstm" else ("state",)))
    return Op(f"{name}_backward", _describe_backward, (*saved, "dy", "dh", "dc"), gather, fields=fields)


def _describe(call: Description, x: Tensor, lengths: Tensor | None, h0: Any, c0: Any, *arguments: Any) -> None:
    *tensors, name, cell, sizes, bidirectional, batch_first = arguments
    each = 4 + sizes[0] % 2
    weights = [Parameters(*tensors[first : first + each]) for first in range(0, len(tensors), each)]
    check_float(x)
    directions, batch_first = 1 + flag("bidirectional", bidirectional), flag("batch_first", batch_first)
    if x.ndim != 3 or not x.shape[batch_first] or not x.shape[2]:
        axes = "batch, steps" if batch_first else "steps, batch"
        raise ArgumentError(f"x has shape {x.shape}; it must be ({axes}, features), with at least one step and feature")
    if len(weights) % directions:
        raise ArgumentError(f"weights has {len(weights)} entries, and bidirectional=True needs two for each layer")
    (hidden, features), batch = _check_weights(weights, x, GATES[cell], directions, each == 5), x.shape[not batch_first]
    if lengths is not None:
        if lengths.dtype not in ("int32", "int64"):
            raise ArgumentTypeError(f"lengths is {lengths.dtype}, and must be int32 or int64")
        check_matches(lengths, (batch,), lengths.dtype)
        call.limit(lengths, 0, x.shape[batch_first])
    for state, size in ((h0, features), (c0, hidden)):
        check_matches(state, (len(weights), batch, size), x.dtype)
    given = zip(weights, map(fields_of, sizes), strict=True)
    forms = tuple(tuple(Form.of(getattr(entry, name)) for name in names) for entry, names in given)
    stack = Stack(
        cell, directions, batch_first, hidden, features, forms, (Form.of(h0), Form.of(c0))[: len(_STATE[name])]
    )
    trace = stacks.forward(call, stack, x, lengths, h0, c0, weights)
    call.save((*trace, *(matrix for entry in weights for matrix in (*entry[:2], *entry[4:each]))), sizes, stack)


def _check_weights(
    weights: list[Parameters], x: Tensor, gates: int, directions: int, projects: bool
) -> tuple[int, int]:
    """Returns the hidden size and that of `h`, which the first `w_hh` sets."""
    for index, entry in enumerate(weights):
        check_given(f"w_ih of weights[{index}]", entry.w_ih, x)
        check_given(f"w_hh of weights[{index}]", entry.w_hh, x)
    shape = weights[0].w_hh.shape
    if len(shape) != 2 or 0 in shape or (shape[0] % gates if projects else shape[0] != gates * shape[1]):
        columns = "proj_size" if projects else "hidden"
        raise ArgumentError(f"w_hh of weights[0] has shape {shape}, and must have ({gates} * hidden, {columns})")
    (rows, features), hidden = shape, shape[0] // gates
    for index, entry in enumerate(weights):
        check_matches(entry.w_ih, (rows, x.shape[2] if index < directions else directions * features), x.dtype)
        check_matches(entry.w_hh, shape, x.dtype)
        check_per_channel(entry.b_ih, rows, x.dtype)
        check_per_channel(entry.b_hh, rows, x.dtype)
        if projects:
            check_matches(check_given(f"w_hr of weights[{index}]", entry.w_hr, x), (features, hidden), x.dtype)
    return hidden, features


def _describe_backward(call: Description, *arguments: Any) -> None:
    *saved, dy, dh, dc, needs, sizes, stack = arguments
    count, each = len(stacks.Trace._fields), 2 + sizes[0] % 2
    matrices = [Parameters(*_every_parameter(saved[at : at + each])) for at in range(count, len(saved), each)]
    stacks.backward(call, stack, stacks.Trace(*saved[:count]), matrices, (dy, dh, dc), needs)


register(lstm, _op("lstm", (4,)), lstm_backward)
register(gru, _op("gru", (4,)), gru_backward)
register(rnn, _op("rnn", (4,)), rnn_backward)
