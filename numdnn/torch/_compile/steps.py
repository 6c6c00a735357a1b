"""The kinds of step that a program takes. Each reads and writes a list of values, whose places are Slots."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import repeat
from operator import itemgetter, or_
from typing import Any

from torch import Tensor
from torch._C._dynamo.guards import _reinterpret_tensor  # type: ignore[attr-defined]
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from ..._arrays.library import Allocator
from ..._arrays.torch import PyTorch
from ..._errors import ArgumentTypeError
from ..._integration import Layout
from ...backend import Device, Plan
from ...backend.tensor import MAX_ALIGNMENT
from .recycling import recycler

_LIBRARY = PyTorch()
_address = Tensor.data_ptr


class Slot(int):
    __slots__ = ()


class Room(Layout):
    """Of a vector in which tensors are kept, and which the caller never sees."""

    __slots__ = ()


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return itemgetter(*places) if len(places) > 1 else lambda values: [values[place] for place in places]


def view(x: Tensor, shape: Sequence[int], strides: Sequence[int], start: int) -> Tensor:
    """It shares the version of `x`, but autograd takes it for no view, which it would forbid a caller to change."""
    return x.as_strided(shape, strides, x.storage_offset() + start).detach()


def restrided(x: Tensor, strides: Sequence[int]) -> Tensor:
    """`x`, or a copy if its strides are not these. A kernel of PyTorch's or a hook may not keep to the trace."""
    if all(size == 1 or own == step for size, own, step in zip(x.shape, x.stride(), strides, strict=True)):
        return x
    copy, once = x.new_empty_strided(x.shape, strides), tuple(slice(None if step else 1) for step in strides)
    copy[once] = x[once]
    return copy


class Call:
    """A function of PyTorch's."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Slot) -> None:
        self._function, self._arguments, self._result = function, (args, kwargs), result
        self.reads = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is Slot]
        self.makes = [result]
        self.strides: tuple[int, ...] | None = None  # Those that later steps rely on.

    def __call__(self, values: list[Any]) -> None:
        args, kwargs = map_aggregate(self._arguments, lambda leaf: values[leaf] if type(leaf) is Slot else leaf)
        result = self._function(*args, **kwargs)
        if self.strides is not None and result.stride() != self.strides:
            result = restrided(result, self.strides)
        values[self._result] = result


class Carve:
    """Makes tensors of the parts of a block. Autograd takes them for fresh ones, and not for views."""

    def __init__(self, block: Slot, parts: Mapping[Slot, tuple[Layout, int]]) -> None:
        self.reads, self.makes = [block], list(parts)
        self._geometry = list(
            zip(*((shape, strides, start) for (shape, strides, _), start in parts.values()), strict=True)
        )

    def __call__(self, values: Any) -> None:
        parts = map(_reinterpret_tensor, repeat(values[self.reads[0]]), *self._geometry)
        for slot, part in zip(self.makes, parts, strict=True):
            values[slot] = part


def _allocator(layout: Layout, device: Device) -> Allocator:
    fresh, recycles = _LIBRARY.allocator(*layout, device), device.name == "cpu" and isinstance(layout, Room)
    return recycler().allocator(layout.shape[0], layout.dtype, fresh) if recycles else fresh


def _workspace(nbytes: int, device: Device) -> Allocator:
    fresh = _LIBRARY.workspace(nbytes, device)
    return recycler().allocator(nbytes, "uint8", fresh, brief=True) if device.name == "cpu" else fresh


class Launch:
    """A plan over the tensors in `slots`, of which it allocates the `fresh` ones."""

    def __init__(
        self, plan: Plan, device: Device, slots: Sequence[Slot], fresh: Mapping[Slot, Layout], written: set[Slot]
    ) -> None:
        self.reads, self.makes = [slot for slot in slots if slot not in fresh], list(fresh)
        self.launches, self.problems = len(plan.steps), list[str]()  # For `explain`.
        self._given = picker(self.reads)
        self._written = [slot in written for slot in self.reads]
        self._allocators = [(slot, _allocator(layout, device)) for slot, layout in fresh.items()]
        self._workspace = _workspace(plan.workspace, device) if plan.workspace else None
        self._run, self._stream = device.prepare(plan.steps), _LIBRARY.stream(device)

    def __call__(self, values: list[Any]) -> None:
        addresses = list(map(_address, self._given(values)))
        if reduce(or_, addresses, 0) % MAX_ALIGNMENT or not all(addresses):
            self._run_on_copies(values)
        else:
            self._launch(values, addresses)

    def _launch(self, values: list[Any], addresses: list[int]) -> None:
        for slot, allocate in self._allocators:
            values[slot], address = allocate()
            addresses.append(address)
        if self._workspace is not None:
            workspace = self._workspace()
            addresses.append(workspace[1])
        self._run(addresses, self._stream())

    def _run_on_copies(self, values: list[Any]) -> None:
        """Plans take aligned memory. PyTorch's `clone` also fills in lazy zeros, and refuses storage that was freed."""
        originals, updates = {}, []
        for slot, written in zip(self.reads, self._written, strict=True):
            if _address(x := values[slot]) % MAX_ALIGNMENT or not _address(x):
                length = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
                originals[slot] = x
                values[slot] = view(x.data, (length,), (1,), 0).clone().as_strided(x.shape, x.stride())
                updates += [slot] * written
        if not all(addresses := list(map(_address, self._given(values)))):
            raise ArgumentTypeError("a compiled model was given a tensor whose values are not in memory")
        self._launch(values, addresses)
        for slot in updates:
            originals[slot].data.copy_(values[slot])
        for slot, x in originals.items():
            values[slot] = x


Step = Call | Carve | Launch
