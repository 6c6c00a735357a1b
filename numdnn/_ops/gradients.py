"""What the `<op>_backward` functions share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from .._errors import ArgumentError, ArgumentTypeError
from .._runtime.calling import execute
from .._runtime.description import Description, Op, Pullback, argument_of
from .._runtime.saved import Saved, unchanged
from ..backend import IDENTITY, Activation, Order, Tensor
from ..backend.planner import scratch
from ..backend.tensor import Shape
from .elementwise.mapping import activating


class InputGradient(NamedTuple):
    """The gradient of an op with one array argument."""

    x: Any


class LayerGradients(NamedTuple):
    """The gradients of a layer's arguments: None for one that was absent or is not needed."""

    x: Any
    weight: Any
    bias: Any
    residual: Any


class NormGradients(NamedTuple):
    """The gradients of a norm's arguments: None for one that was absent or is not needed."""

    x: Any
    weight: Any
    bias: Any


class Form(NamedTuple):
    """Enough of an argument to allocate its gradient."""

    shape: Shape
    dtype: str
    order: Order | None = None

    @classmethod
    def of(cls, tensor: Tensor | None) -> Form | None:
        return None if tensor is None else cls(tensor.shape, tensor.dtype, tensor.order)

    @classmethod
    def spanning(cls, tensors: Sequence[Tensor], dtype: str) -> Form:
        """What they broadcast to, in the memory order of the first which has that shape."""
        sizes = [set(axis) - {1} for axis in zip_longest(*(tensor.shape[::-1] for tensor in tensors), fillvalue=1)]
        if any(len(axis) > 1 for axis in sizes):
            first, *others = tensors
            shapes = " and ".join(f"{tensor.buffer} has {tensor.shape}" for tensor in others)
            raise ArgumentError(f"{first.buffer} has shape {first.shape} and {shapes}, which do not broadcast together")
        shape = tuple(min(axis, default=1) for axis in reversed(sizes))
        return cls(shape, dtype, next((tensor.order for tensor in tensors if tensor.shape == shape), None))


def with_gradient(op: Op, describe: Callable[..., None], saved: str = "", gather: Any = InputGradient) -> Op:
    """`op` with the gradient `describe(call, dy, *saved, needs, *attributes)`. `saved` names what `call.save` keeps.

    `gather` is a named tuple, with a field for each of its results that is named after one of the op's inputs.
    """
    inputs = ("dy", *(f"the saved {word}" for word in saved.split()))
    return op._replace(backward=Op(f"{op.name}_backward", describe, inputs, gather, fields=gather._fields))


def pullback_of(name: str, saved: Any) -> Pullback:
    if not isinstance(saved, Saved) or saved._pullback.op.name != f"{name}_backward":
        raise ArgumentTypeError(f"{name}_backward: saved={saved!r} must come from {name}(..., save=True)")
    return saved._pullback


def backward_function(forward: Op, note: str = "") -> Callable[..., Any]:
    """The public `<op>_backward`."""
    name, fields = forward.name, [f"`{field}`" for field in dict.fromkeys(map(argument_of, forward.gradients))]

    def backward(dy: Any, saved: Saved, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any:
        op, attributes = pullback_of(name, saved)
        return execute(op, (dy, *unchanged(saved)), (needs, *attributes), out, accumulate)

    several = f"The gradients {', '.join(fields[:-1])} and {fields[-1]} of `{name}`, or those named in `needs`."
    backward.__doc__ = f"{several if fields[1:] else f'The gradient {fields[0]} of `{name}`.'} {note}".strip()
    backward.__module__ = "numdnn"
    backward.__name__ = backward.__qualname__ = f"{name}_backward"
    return backward


def wanted(needs: Any, **forms: Form | None) -> list[Form | None]:
    """The forms, with None for those that `needs` leaves out."""
    names = tuple(forms) if needs is None else needs if isinstance(needs, tuple | frozenset) else (needs,)
    if not all(name in forms for name in names):
        raise ArgumentError(f"needs={needs!r} may name only {', '.join(forms)}")
    return [form if name in names else None for name, form in forms.items()]


def gradient(call: Description, form: Form | None, may_be: tuple[str, ...] = ()) -> Tensor | None:
    """Declare the next result, if it is wanted."""
    if form is None:
        call.no_result()
        return None
    return call.result(*form, may_be)


def accumulating_gradient(call: Description, form: Form | None) -> tuple[Tensor | None, bool]:
    return (gradient(call, None), False) if form is None else call.accumulating_result(*form)


def activate_saving(call: Description, form: Form, y: Tensor, activation: Activation, accumulate: bool) -> Tensor:
    """Plan `y = activation(z)` for an array `z`, which the caller computes first and then saves.

    If nothing is saved, `z` is `y` itself.
    """
    z = call.kept(*form) if call.saving else scratch(*form) if accumulate else y
    call.run_last(activating(activation, z, call.staged(y, form.order, True) if accumulate else y))
    return z


def can_fuse(call: Description, activation: Activation, y: Tensor, accumulate: bool = False) -> bool:
    """Whether a saving call can do without the activation's input, because `y` shows its slope."""
    shows = activation.slope_shows_in_output and not accumulate and call.outlives(y)
    return not call.saving or activation == IDENTITY or shows
