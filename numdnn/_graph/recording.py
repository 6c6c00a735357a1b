"""The first half of a capture: placeholders, and the recorder that notes the calls made on them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NoReturn

from .._arrays.adapters import LIBRARIES
from .._arrays.library import Borrowed, Facts, Library
from .._arrays.views import Viewable
from .._errors import ArgumentTypeError
from .._ops.memory import listed
from .._runtime import overlap
from .._runtime.choosing import Task
from .._runtime.description import Description, Op, argument_names, carried, describe, relocate
from .._runtime.limits import Limit
from .._runtime.options import current
from .._runtime.saved import Saved
from ..backend import Tensor
from ..backend.planner import Scratch

_REFUSED = (
    "add radd iadd sub rsub isub mul rmul imul truediv rtruediv itruediv floordiv rfloordiv mod rmod pow rpow "
    "matmul rmatmul neg pos abs lt le gt ge eq ne bool int float index setitem "
    "array array_ufunc array_function dlpack dlpack_device torch_function"
)


class Placeholder(Viewable):
    """Stands for an array while a function is captured. It has views, and no values."""

    __slots__ = ("_device", "_recorder", "_tensor")

    def __init__(self, tensor: Tensor, device: str, recorder: Recorder) -> None:
        self._tensor, self._device, self._recorder = tensor, device, recorder

    def _viewed_as(self, tensor: Tensor) -> Any:
        return Placeholder(tensor, self._device, self._recorder)

    def __repr__(self) -> str:
        return f"<numdnn placeholder: shape={self.shape}, dtype={self.dtype}, device={self.device}>"


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise ArgumentTypeError(
        "a placeholder has no values: while a function is captured, its arrays allow only numdnn's ops, "
        "reshape, transpose and slicing, and they cannot be used afterwards"
    )


for _name in _REFUSED.split():
    setattr(Placeholder, f"__{_name}__", classmethod(_refuse) if _name == "torch_function" else _refuse)


class _Escaped(Library):
    """Serves placeholders that are used outside their capture."""

    def borrow(self, array: Any) -> Borrowed:
        _refuse()

    inspect = allocator = _refuse


LIBRARIES[Placeholder] = _Escaped()


class Recorder:
    """Takes the place of `execute` during a capture."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.limits: list[Limit] = []
        self.arrays: list[Any] = []  # The inputs, then the arrays that the function closes over.
        self.facts: list[Facts] = []
        self.addresses: dict[Hashable, int] = {}
        self.written: set[Hashable] = set()
        self._writes: dict[Hashable, list[Tensor]] = {}  # The views written so far, by buffer.
        self._read_only: set[Hashable] = set()
        self._closed_over: dict[int, Facts] = {}
        self._count = 0  # Of the ops so far.
        self._last_use: dict[Hashable, int] = {}
        # For each new result, the number of its op and the arrays that it may overwrite.
        self._born: dict[Hashable, tuple[int, set[Hashable]]] = {}

    def admit(self, array: Any, name: str) -> Facts:
        library = LIBRARIES[type(array)]
        address, _, held = library.borrow(array)
        self.facts.append(library.inspect(held, name))
        self.arrays.append(array)
        self.addresses[name] = address
        self._read_only |= set() if self.facts[-1].writable else {name}
        return self.facts[-1]

    def locate(self, array: Any) -> Facts:
        """Where a placeholder or a closed-over array lies."""
        if isinstance(array, Placeholder):
            if array._recorder is not self:
                _refuse()
            return Facts(array._tensor, array._device, array._tensor.buffer not in self._read_only)
        if id(array) not in self._closed_over:
            self._closed_over[id(array)] = self.admit(array, f"closed-over array {len(self._closed_over)}")
        return self._closed_over[id(array)]

    def beside(self, x: Any, integers: tuple[int, ...]) -> Any:
        """An array of numbers that were given as a list, on the device of `x`."""
        return listed(integers, self.locate(x).device)

    def record(self, op: Op, arguments: tuple[Any, ...], attributes: Any, accumulate: bool, save: bool) -> Any:
        names = argument_names(op, len(arguments))
        located = {name: self.locate(array) for name, array in zip(names, arguments, strict=True) if array is not None}
        homes: dict[Hashable, Tensor] = {name: facts.tensor for name, facts in located.items()}
        local = {n: facts._replace(tensor=replace(facts.tensor, buffer=n, offset=0)) for n, facts in located.items()}
        facts = [local.get(name) for name in names]
        call = describe(op, facts, attributes, accumulate, save, current.options)
        if hazards := call.hazards(facts):
            hazards.check([self._address(homes[n]) if n in homes else 0 for n in names])

        for fresh in call.fresh:
            tensor = Tensor(fresh.shape, fresh.strides, fresh.dtype)
            homes[fresh.buffer] = replace(tensor, buffer=Scratch(tensor.nbytes))
        self._note_lives(call, homes, [*located])
        self.limits += [carried(limit, homes, len(self.tasks), self.written) for limit in call.limits]
        # Even a closed-over `out` comes back as a placeholder, because nothing has been written to it yet.
        objects: dict[Hashable, Any] = {None: None, **dict(zip(names, arguments, strict=True))}
        for buffer in (*call.written, *(fresh.buffer for fresh in call.fresh)):
            objects[buffer] = Placeholder(homes[buffer], located[names[0]].device, self)
        self.written |= {homes[name].buffer for name in call.written}
        for name in call.written:
            self._writes.setdefault(homes[name].buffer, []).append(homes[name])
        self.tasks += [Task(relocate(problem, homes), options) for problem, options in call.tasks]
        results = [objects[buffer] for buffer in call.results]
        result = results[0] if op.gather is None else op.gather(*results)
        if call.pullback is not None:
            saved = tuple(objects[buffer] for buffer in call.saved)
            stamps = [(at, self._version, self._version(array)) for at, array in enumerate(saved) if array is not None]
            return result, Saved(call.pullback, saved, stamps)
        return result

    def _version(self, array: Any) -> int:
        """How many of the calls so far have written a part of it."""
        tensor = self.locate(array).tensor
        address, writes = self._address(tensor), self._writes.get(tensor.buffer, ())
        return sum(overlap.share(tensor, address, other, self._address(other)) for other in writes)

    def _note_lives(self, call: Description, homes: dict[Hashable, Tensor], arguments: list[str]) -> None:
        self._count += 1
        self._last_use |= {homes[name].buffer: self._count for name in arguments}
        for fresh in call.fresh:
            result, allowed = homes[fresh.buffer], call.could_be.get(fresh.buffer, ())
            exact = [name for name in arguments if name in allowed and _coincide(homes[name], result)]
            others = {homes[name].buffer for name in arguments if name not in exact}
            self._born[result.buffer] = self._count, {homes[name].buffer for name in exact} - others

    def finished_with(self, outputs: list[Tensor | None]) -> list[list[str]]:
        """For each result, the arrays that a replay's `out` may be, because nothing reads them once it is written."""
        needed = self.written | {output.buffer for output in outputs if output}  # These may be copied at the end.
        arrays, alike = {facts.tensor.buffer: facts.tensor for facts in self.facts}, defaultdict(list)
        for name, array in arrays.items():
            if name in self._last_use and name not in needed:
                alike[array.shape, array.dtype].append(str(name))

        def reusable(output: Tensor) -> list[str]:
            if output.buffer not in self._born:
                return [str(output.buffer)] * (output.buffer in arrays and _coincide(output, arrays[output.buffer]))
            born, overwritable = self._born[output.buffer]
            names = alike[output.shape, output.dtype]
            return [name for name in names if self._last_use[name] < born + (name in overwritable)]

        return [reusable(output) if output else [] for output in outputs]

    def shared(self) -> list[set[Hashable]]:
        """The sets of closed-over arrays whose spans cross, so that they may share memory."""
        tensors = [facts.tensor for facts in self._closed_over.values() if facts.tensor.size]
        groups: list[set[Hashable]] = []
        reach = 0
        for tensor in sorted(tensors, key=lambda tensor: self._address(tensor) + tensor.span[0]):
            low, high = (self._address(tensor) + edge for edge in tensor.span)
            groups += [set()] * (low >= reach)
            groups[-1].add(tensor.buffer)
            reach = max(reach, high)
        return [group for group in groups if len(group) > 1 and group & self.written]

    def _address(self, tensor: Tensor) -> int:
        """A stand-in for overlap checks. Closed-over arrays have real ones; the others lie far apart."""
        if isinstance(tensor.buffer, str) and tensor.buffer.startswith("closed"):
            return self.addresses[tensor.buffer] + tensor.offset
        key = ("apart", tensor.buffer)
        return self.addresses.setdefault(key, (1 << 62) + (len(self.addresses) << 44)) + tensor.offset


def _coincide(view: Tensor, whole: Tensor) -> bool:
    """Whether they would be the same array, if their buffers began at one address."""
    return (view.shape, view.strides, view.dtype, view.offset) == (whole.shape, whole.strides, whole.dtype, 0)
