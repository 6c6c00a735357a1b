"""The forward and backward passes that `conv` and `conv_transpose` share."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._runtime.description import Description
from ...backend import IDENTITY, Activation, Tensor, Window
from ...backend.planner import scratch
from ..arguments import check_matches
from ..elementwise.mapping import sloping, sum_channels
from ..elementwise.problems import Transform, Zero
from ..gradients import Form, accumulating_gradient, activate_saving, can_fuse, gradient, wanted
from ..pad.margins import Margins
from ..spatial import Axes
from .problems import Conv, ConvBackwardInput, ConvBackwardWeight

_EPILOGUE_TERMS, _LONG = 32, {"sin", "cos", "fmod", "remainder", "floor_divide"}


class Layer(NamedTuple):
    """One layer, apart from its arrays."""

    axes: Axes
    window: Window
    groups: int
    x: Form
    y: Form
    activation: Activation = IDENTITY
    transposed: bool = False
    margins: Margins | None = None  # Padding other than zeros, which goes into a copy of the input.

    def padded(self, mode: str) -> Layer:
        """With its window's padding in this mode."""
        before, after = self.window.before, self.window.after
        if mode == "zeros" or not any((*before, *after)):
            return self
        window = Window(self.window.size, self.window.stride, self.window.dilation)
        return self._replace(window=window, margins=Margins.of(self.axes, self.x, before, after, mode))

    def read(self, call: Description, x: Tensor) -> Tensor:
        """What the window slides over. A copy is made again for the gradient, so that only `x` is kept."""
        return x if self.margins is None else self.margins.pad(call, x, self.margins.room())


def grouped(weight: Tensor, groups: int) -> Tensor:
    """The view of `(out, in, *kernel)` with six axes."""
    (outputs, inputs, *kernel), (step, input_step, *steps) = weight.shape, weight.strides
    missing = 3 - len(kernel)
    shape = (groups, outputs // groups, inputs, *(1,) * missing, *kernel)
    return weight.view(shape, (step * shape[1], step, input_step, *(0,) * missing, *steps))


def suits_an_epilogue(activation: Activation) -> bool:
    """A product has a copy of its epilogue for each register of its tile, so a long function is better as a Map."""
    if not activation.function:
        return True
    ops = [term.op for term in activation.function.terms() if term.op not in ("number", "named")]
    return "operand" in ops and len(ops) <= _EPILOGUE_TERMS and _LONG.isdisjoint(ops)


def forward(
    call: Description, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
) -> None:
    check_matches(residual, layer.y.shape, x.dtype)
    y, accumulate = call.accumulating_result(*layer.y, may_be=("residual",))
    fused = layer.activation
    if not can_fuse(call, fused, y, accumulate) or not suits_an_epilogue(fused):
        y, accumulate, fused = activate_saving(call, layer.y, y, fused, accumulate), False, IDENTITY
    if layer.transposed:
        convolve_backwards(call, layer, x, weight, y, accumulate, bias)
    else:
        convolve(call, layer, layer.read(call, x), weight, y, accumulate, bias, residual, fused)
    gate = None if layer.activation == IDENTITY else y
    call.save((x, weight, gate), layer, Form.of(bias), None if residual is None else layer.y)


def convolve(
    call: Description,
    layer: Layer,
    x: Tensor,
    weight: Tensor,
    y: Tensor,
    accumulate: bool,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation = IDENTITY,
) -> None:
    x, residual, y = layer.axes(x, residual, y)
    call.run(
        Conv(
            x=x,
            weight=grouped(weight, layer.groups),
            bias=bias,
            residual=residual,
            y=y,
            window=layer.window,
            activation=activation,
            accumulate=accumulate,
            precision=call.options.precision,
        )
    )


def convolve_backwards(
    call: Description,
    layer: Layer,
    dy: Tensor,
    weight: Tensor,
    dx: Tensor,
    accumulate: bool,
    bias: Tensor | None = None,
) -> None:
    dy, dx = layer.axes(dy, dx)
    call.run(
        ConvBackwardInput(
            dy=dy,
            weight=grouped(weight, layer.groups),
            bias=bias,
            dx=dx,
            window=layer.window,
            accumulate=accumulate,
            precision=call.options.precision,
        )
    )


def correlate(call: Description, layer: Layer, dy: Tensor, x: Tensor, dweight: Tensor, accumulate: bool) -> None:
    """The weight gradient."""
    if dy.size:
        dy, x = layer.axes(dy, x)
        call.run(
            ConvBackwardWeight(
                dy=dy,
                x=x,
                dweight=grouped(dweight, layer.groups),
                window=layer.window,
                accumulate=accumulate,
                precision=call.options.precision,
            )
        )
    elif not accumulate:
        call.run(Zero(y=dweight))


def describe_backward(
    call: Description,
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    gate: Tensor | None,
    needs: Any,
    layer: Layer,
    bias: Form | None,
    residual: Form | None,
) -> None:
    """`gate` is the activation's input, or its output if that shows the slope as well."""
    check_matches(dy, layer.y.shape, layer.y.dtype)
    forms = wanted(needs, x=layer.x, weight=Form.of(weight), bias=bias, residual=residual)
    dx, add_dx = accumulating_gradient(call, forms[0])
    dweight, add_dweight = accumulating_gradient(call, forms[1])
    dbias, dresidual = gradient(call, forms[2]), gradient(call, forms[3])
    if gate is not None:
        dz = dresidual or scratch(*layer.y)
        call.run(sloping(layer.activation, dy, gate, dz))
        dy = dz
    elif dresidual is not None:
        call.run(Transform(x=dy, y=dresidual))
    if dx is not None and layer.margins is not None:
        convolve_backwards(call, layer, dy, weight, padded := layer.margins.room(), False)
        layer.margins.gather(call, padded, call.staged(dx, layer.x.order, True) if add_dx else dx)
    elif dx is not None:
        (convolve if layer.transposed else convolve_backwards)(call, layer, dy, weight, dx, add_dx)
    if dweight is not None:
        correlate(call, layer, *((x, dy) if layer.transposed else (dy, layer.read(call, x))), dweight, add_dweight)
    if dbias is not None:
        sum_channels(call, dy, dbias, -1 if layer.axes.last else 1)
