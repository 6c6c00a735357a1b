"""Eager calls that were made before, recognised by one test in C++ in place of the core's look at each tensor.

These run outside autograd whatever the grad mode, so recording them is up to the caller.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from .._errors import Error, OutOfMemoryError, UnsupportedError
from .._integration import backward_inputs, execute_with
from .._runtime import calling, state
from .._runtime.description import Op, Pullback
from .._runtime.nesting import leaves_of
from .._runtime.options import Options, changed, current
from ._context import PLAIN
from ._shapes import described, empty, layouts
from ._steps import Attributes

_TABLE = (None,)  # Where the core keeps `table(None)`, which holds the shortcuts.
_VARIANTS = 8  # For one key: other weights, strides and dtypes.


class NoRoomError(OutOfMemoryError, torch.OutOfMemoryError):
    """Caught by handlers written for either library."""


class Shortcut(NamedTuple):
    fits: Callable[..., bool]  # Whether tensors have the class, device, dtype, shape and strides that it is for.
    alignments: list[int]
    call: calling.Launcher
    pullback: Pullback | None  # Held, because its identity is in the key.


def execute(options: Options, op: Op, inputs: tuple[Any, ...], attributes: Attributes, save: bool = False) -> Any:
    """As `execute_with`."""
    tensors = [tensor for tensor in inputs if tensor is not None]
    key = op.describe, attributes, options, save, len(tensors), inputs[0].shape
    found, addresses = _find(key, inputs, tensors)
    if found is not None and calling.same_types(attributes, found.call.attributes):
        return run(found.call, inputs, addresses)
    return _learn(key, options, op, inputs, attributes, save)


def known(options: Options, op: Op, inputs: tuple[Any, ...], attributes: Attributes, save: bool) -> Shortcut | None:
    """The shortcut that `execute` has left for a call."""
    tensors = [tensor for tensor in inputs if tensor is not None]
    return _find((op.describe, attributes, options, save, len(tensors), inputs[0].shape), inputs, tensors)[0]


def table(name: Hashable) -> dict[Any, Any]:
    """A table that is one entry among the core's calls, so that it is forgotten with them."""
    found = state.calls.get((name,))
    if found is None:
        with state.lock:
            state.remember((name,), found := {})
    return found


def remember(table: dict[Any, Any], key: Hashable, value: Any) -> None:
    if len(table) >= state.CAPACITY:
        table.clear()
    table[key] = value


def pull(
    options: Options, pullback: Pullback, needs: tuple[str, ...], given: Sequence[Any], saved: Sequence[Any]
) -> Any:
    """The gradients of the arguments in `needs`, from those of the results, in a flat list."""
    inputs = backward_inputs(pullback.op, given, saved)
    tensors = [tensor for tensor in inputs if tensor is not None]
    key = id(pullback), needs, options, len(tensors)  # A Pullback is slow to hash.
    found, addresses = _find(key, inputs, tensors)
    if found is not None:
        nest = run(found.call, inputs, addresses)
    else:
        nest = _learn(key, options, pullback.op, inputs, (needs, *pullback.attributes), False, pullback)
    gradients = [part for part in nest if part is not None]
    is_flat = {*map(type, gradients)} == {torch.Tensor}  # Quicker to see than to walk.
    return gradients if is_flat else [gradient for gradient in leaves_of(nest) if gradient is not None]


def run(call: calling.Launcher, inputs: Sequence[Any], addresses: list[int]) -> Any:
    try:
        return call.run([*inputs], [], addresses)
    except OutOfMemoryError as error:
        raise NoRoomError(*error.args) from None


def _find(key: tuple[Any, ...], inputs: Sequence[Any], tensors: list[Any]) -> tuple[Shortcut | None, list[int]]:
    """The call that suits the `tensors` among `inputs`, if one is known, and the addresses of `inputs`."""
    try:
        shortcuts = state.calls[_TABLE][key] if current.recorder is None else ()
    except (KeyError, TypeError):  # New, or with a list among its attributes.
        shortcuts = ()
    for shortcut in shortcuts:
        if shortcut.fits(*tensors):
            addresses, alignments = locate(inputs)
            if alignments == shortcut.alignments:
                return shortcut, addresses
    return None, []


def locate(inputs: Sequence[Any]) -> tuple[list[int], list[int]]:
    """The addresses, and what a plan may assume of them. A tensor whose storage was freed has none."""
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in inputs]
    return addresses, [address & 15 if address else -1 for address in addresses]


def _learn(
    key: tuple[Any, ...],
    options: Options,
    op: Op,
    inputs: tuple[Any, ...],
    attributes: Attributes,
    save: bool,
    pullback: Pullback | None = None,
) -> Any:
    """Take the long way, which validates the call, and leave a shortcut if it can have one."""
    tensors = [tensor for tensor in inputs if tensor is not None]
    # PyTorch's guards pass no tensor twice.
    guardable = len({id(tensor) for tensor in tensors if type(tensor) in PLAIN and tensor.numel()}) == len(tensors)
    try:
        with torch.no_grad():
            if not guardable or current.recorder is not None:
                return execute_with(options, op, inputs, attributes, save)
            with changed(**options._asdict()):
                call = calling.planned(op, inputs, attributes, save).unwatched()
    except Error as error:
        if isinstance(error, OutOfMemoryError) or (
            isinstance(error, UnsupportedError) and _lacks_room(op, inputs, attributes, save)
        ):
            raise NoRoomError(*error.args) from None
        raise
    addresses, alignments = locate(inputs)
    if not call.awaits_tuning and call.attributes == attributes:
        guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        shortcut, shortcuts = Shortcut(guards.check, alignments, call, pullback), table(None)
        remember(shortcuts, key, (shortcut, *shortcuts.get(key, ()))[:_VARIANTS])
    return run(call, inputs, addresses)


def _lacks_room(op: Op, inputs: tuple[Any, ...], attributes: Attributes, save: bool) -> bool:
    """Results that are too large for any kernel are often too large for the device, which is what to report."""
    try:
        [empty(fresh, inputs[0]) for fresh in described(op, layouts(inputs), attributes, save).fresh]
    except RuntimeError:
        return True
    return False
