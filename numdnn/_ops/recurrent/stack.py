"""The forward and backward passes of a stack of recurrent layers, as matrix products round time loops."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._runtime.description import Description
from ...backend import Tensor, Window
from ...backend.planner import scratch
from ..arguments import check_matches
from ..conv.layer import grouped
from ..conv.problems import Conv, ConvBackwardInput, ConvBackwardWeight
from ..dense import write_dense
from ..elementwise.mapping import sum_channels
from ..elementwise.problems import Transform, Zero
from ..gradients import Form, accumulating_gradient, gradient, wanted
from .problems import GATES, REMEMBERED, ClearPadding, Recur, RecurBackward

Target = tuple[Tensor | None, bool]  # Where a gradient goes, if it is wanted, and whether it is added there.


class Parameters(NamedTuple):
    """Of one layer in one direction."""

    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None
    w_hr: Tensor | None = None


def fields_of(size: int) -> tuple[str, ...]:
    """Those of Parameters that an entry of so many arrays has. As in PyTorch, a projection comes last."""
    return Parameters._fields[: size - size % 2] + Parameters._fields[4:] * (size % 2)


class Stack(NamedTuple):
    """The layers, apart from their arrays."""

    cell: str
    directions: int
    batch_first: bool
    hidden: int
    features: int  # Of `h`: `hidden`, or what that is projected to.
    weights: tuple[tuple[Form | None, ...], ...]
    state: tuple[Form | None, ...]  # Of the initial h, and in an LSTM of c.

    def by_time(self, tensor: Tensor) -> Tensor:
        return tensor.permute(1, 0, 2) if self.batch_first else tensor

    def states(self, batch: int) -> list[tuple[int, ...]]:
        """The shapes of `h` and of `c`."""
        return [(len(self.weights), batch, size) for size in (self.features, self.hidden)]

    def part(self, tensor: Tensor, direction: int) -> Tensor:
        """One direction's columns of a layer's output."""
        return tensor.slice(2, direction * self.features, self.features)


class Trace(NamedTuple):
    """What the gradient needs, beside the weights."""

    x: Tensor
    lengths: Tensor | None
    c0: Tensor | None
    memory: Tensor | None  # This and `previous` have a leading axis over layers and directions.
    previous: Tensor | None
    between: Tensor | None  # The outputs of all layers but the last.
    unprojected: Tensor | None


def forward(
    call: Description, stack: Stack, x: Tensor, lengths: Tensor | None, h0: Any, c0: Any, weights: list[Parameters]
) -> Trace:
    """Declare the results, and plan each layer and direction as a projection of all steps and then a time loop."""
    (steps, batch, _), dtype, hidden = stack.by_time(x).shape, x.dtype, stack.hidden
    layers, width = len(weights) // stack.directions, stack.directions * stack.features
    (h_shape, c_shape), cells = stack.states(batch), (steps, batch, hidden)
    y = stack.by_time(call.result((*x.shape[:2], width), dtype, x.order))
    y = y if _has_rows(y) else call.staged(y)
    h = _final_state(call, Form(h_shape, dtype), h0)
    c = _final_state(call, Form(c_shape, dtype), c0) if stack.cell == "lstm" else None
    trace = Trace(x, lengths, c0, None, None, None, None)
    if call.saving:
        trace = trace._replace(
            memory=call.kept((len(weights), steps, batch, REMEMBERED[stack.cell] * hidden), dtype),
            previous=call.kept((len(weights), steps, batch, stack.features), dtype),
            unprojected=weights[0].w_hr and call.kept((len(weights), *cells), dtype),
            between=call.kept((layers - 1, steps, batch, width), dtype) if layers > 1 else None,
        )
        if c0 is not None and call.written:  # `out` may be about to overwrite it.
            trace = trace._replace(c0=(kept := call.kept(c_shape, dtype)))
            call.run(Transform(x=c0, y=kept))

    source, lengths, h0, c0 = (_dense(call, tensor) for tensor in (stack.by_time(x), lengths, h0, c0))
    precision = call.options.precision
    for layer in range(layers):
        target = y if layer == layers - 1 else _entry(trace.between, layer) or scratch(y.shape, dtype)
        for direction in range(stack.directions):
            index = layer * stack.directions + direction
            w_ih, w_hh, b_ih, b_hh, w_hr = weights[index]
            inputs = scratch((steps, batch, GATES[stack.cell] * hidden), dtype)
            projection = grouped(w_ih, 1)
            call.run(
                Conv(
                    x=_rows(source), weight=projection, bias=b_ih, y=_rows(inputs), window=Window(), precision=precision
                )
            )
            call.run(
                Recur(
                    cell=stack.cell,
                    reverse=bool(direction),
                    inputs=inputs,
                    weight=_dense(call, w_hh),
                    bias=_dense(call, b_hh, dtype),
                    lengths=lengths,
                    h0=_entry(h0, index),
                    c0=_entry(c0, index),
                    y=stack.part(target, direction),
                    h=_entry(h, index),
                    c=_entry(c, index),
                    memory=_entry(trace.memory, index),
                    previous=_entry(trace.previous, index),
                    precision=precision,
                    projection=_dense(call, w_hr),
                    unprojected=w_hr and (_entry(trace.unprojected, index) or scratch(cells, dtype)),
                )
            )
        source = target
    return trace


def backward(
    call: Description, stack: Stack, trace: Trace, weights: list[Parameters], given: tuple[Any, ...], needs: Any
) -> None:
    """`given` holds the gradients of `y`, `h` and `c`, or None for zeros. The last layer goes first."""
    x, (dy, dh, dc) = trace.x, given
    (steps, batch, _), dtype, hidden = stack.by_time(x).shape, x.dtype, stack.hidden
    width, states = stack.directions * stack.features, stack.states(batch)
    check_matches(dy, (*x.shape[:2], width), dtype)
    check_matches(dh, states[0], dtype)
    check_matches(dc, states[1], dtype)
    dx, dweights, (dh0, dc0) = _declare_gradients(call, stack, x, needs, states)

    if dy is not None:
        dy = stack.by_time(dy) if _has_rows(dy) else call.copy(stack.by_time(dy))
    dh, dc, lengths, c0 = (_dense(call, tensor) for tensor in (dh, dc, trace.lengths, trace.c0))
    precision = call.options.precision
    for layer in reversed(range(len(weights) // stack.directions)):
        dsource = scratch((steps, batch, width), dtype) if layer else dx
        if dweights:
            source = _entry(trace.between, layer - 1) if layer else _without_padding(call, stack, x, lengths)
        for direction in range(stack.directions):
            index = layer * stack.directions + direction
            dinputs = scratch((steps, batch, GATES[stack.cell] * hidden), dtype)
            loop = RecurBackward(
                cell=stack.cell,
                reverse=bool(direction),
                dy=dy and stack.part(dy, direction),
                dh=_entry(dh, index),
                dc=_entry(dc, index),
                weight=_dense(call, weights[index].w_hh),
                lengths=lengths,
                memory=_entry(trace.memory, index),
                previous=_entry(trace.previous, index),
                c0=_entry(c0, index),
                dinputs=dinputs,
                dhidden=scratch(dinputs.shape, dtype) if stack.cell == "gru" else None,
                dh0=_entry(dh0, index),
                dc0=_entry(dc0, index),
                precision=precision,
                projection=_dense(call, weights[index].w_hr),
                dprojected=trace.unprojected and scratch((steps, batch, stack.features), dtype),
            )
            call.run(loop)
            if dsource is not None:
                call.run(
                    ConvBackwardInput(
                        dy=_rows(dinputs),
                        weight=grouped(weights[index].w_ih, 1),
                        dx=_rows(dsource),
                        window=Window(),
                        accumulate=bool(direction),
                        precision=precision,
                    )
                )
            if dweights:
                _parameter_gradients(call, loop, source, _entry(trace.unprojected, index), dweights[index])
        dy = dsource


def _final_state(call: Description, form: Form, initial: Tensor | None) -> Tensor:
    return write_dense(call, call.result(*form, may_be=[str(initial.buffer)] if initial else []))


def _declare_gradients(
    call: Description, stack: Stack, x: Tensor, needs: Any, states: list[tuple[int, ...]]
) -> tuple[Tensor | None, list[dict[str, Target]], list[Any]]:
    """A dense `dx` by time, each entry's targets if they are wanted, and dense room for `dh0` and `dc0` in any case."""
    form = Form.of(x)
    x_form, with_weights, with_state = wanted(needs, x=form, weights=form, state=form)
    dx = gradient(call, x_form)

    def target(name: str, like: Form | None) -> Target:
        like = with_weights and like
        return accumulating_gradient(call, like) if name.startswith("w") else (gradient(call, like), False)

    named = (zip(fields_of(len(entry)), entry, strict=True) for entry in stack.weights)
    dweights = [{name: target(name, like) for name, like in entry} for entry in named]
    parts = zip(stack.state, states, strict=False)
    dstate = [
        write_dense(call, gradient(call, with_state and part) or scratch(shape, x.dtype)) for part, shape in parts
    ]
    return dx and write_dense(call, stack.by_time(dx)), dweights if with_weights else [], [*dstate, None][:2]


def _parameter_gradients(
    call: Description, loop: RecurBackward, source: Tensor, unprojected: Tensor | None, targets: dict[str, Target]
) -> None:
    """Sums over all steps and sequences, to which the padding adds zeros."""
    sides = (loop.dinputs, loop.dhidden or loop.dinputs)
    if not source.size:
        for target, accumulate in targets.values():
            if target is not None and not accumulate:
                call.run(Zero(y=target))
        return
    factors: Any = {"w_ih": (sides[0], source), "w_hh": (sides[1], loop.previous)}
    for name, (dy, x) in (factors | ({"w_hr": (loop.dprojected, unprojected)} if unprojected else {})).items():
        dweight, accumulate = targets[name]
        assert dweight is not None
        call.run(
            ConvBackwardWeight(
                dy=_rows(dy),
                x=_rows(x),
                dweight=grouped(dweight, 1),
                window=Window(),
                accumulate=accumulate,
                precision=loop.precision,
            )
        )
    done = None
    for name, dy in zip(("b_ih", "b_hh"), sides, strict=True):
        dbias, _ = targets.get(name, (None, False))
        if dbias is not None and done is not None and loop.dhidden is None and done.dtype == dbias.dtype:
            call.run(Transform(x=done, y=dbias))
        elif dbias is not None:
            sum_channels(call, dy, done := dbias, -1)


def _without_padding(call: Description, stack: Stack, x: Tensor, lengths: Tensor | None) -> Tensor:
    """The gradient of `w_ih` multiplies the padding by zeros, which would not rid it of a NaN."""
    if lengths is None:
        return _dense(call, stack.by_time(x))
    copy = call.copy(stack.by_time(x))
    call.run(ClearPadding(y=copy, lengths=lengths))
    return copy


def _rows(tensor: Tensor) -> Tensor:
    """A dense `(steps, batch, features)` as one row of channels-last pixels."""
    steps, batch, features = tensor.shape
    return tensor.view((1, features, 1, 1, steps * batch), (0, 1, 0, 0, features))


def _has_rows(tensor: Tensor) -> bool:
    return tensor.shape[2] == 1 or tensor.strides[2] == 1


def _entry(tensor: Tensor | None, index: int) -> Any:
    return tensor and tensor.view(tensor.shape[1:], tensor.strides[1:], index * tensor.strides[0])


def _dense(call: Description, tensor: Tensor | None, dtype: str | None = None) -> Any:
    if tensor is None or (tensor.is_dense() and dtype in (None, tensor.dtype)):
        return tensor
    copy = scratch(tensor.shape, dtype or tensor.dtype)
    call.run(Transform(x=tensor, y=copy))
    return copy
