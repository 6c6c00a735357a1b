"""The hot path: borrow the arrays, look the call up, and launch its plan."""

from __future__ import annotations

import copy
import struct
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from .._arrays.adapters import LIBRARIES
from .._arrays.array import packs_of
from .._arrays.library import Library
from .._errors import ArgumentTypeError, Error, OutOfMemoryError, UnsupportedError
from ..backend.plan import Packing
from ..backend.tensor import MAX_BYTES
from . import limits, registry, state
from .choosing import Chooser, Offers, choose, make_plan, pack
from .description import Description, Op, argument_names, describe
from .options import Options, current
from .saved import Saved
from .spares import Spares

_PLAIN = frozenset({int, float, bool, str, type(None)})
_ABSENT = -1  # The place, among a call's arrays, of a result that is None.

_calls = state.calls


def execute(
    op: Op,
    inputs: tuple[Any, ...],
    attributes: tuple[Any, ...],
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """Run an op on arrays of any library. Only the first call of its kind is validated and planned."""
    if out is not None:
        inputs += tuple(out) if isinstance(out, (tuple, list)) and out else (out,)
    if current.recorder is not None:
        return current.recorder.record(op, inputs, *_frozen(op, (attributes, accumulate, save)))
    addresses, arrays, parts = [], [], [op.describe, attributes, accumulate, save, current.options]
    for array in inputs:
        address, signature, held = (0, None, None) if array is None else LIBRARIES[type(array)].borrow(array)
        addresses.append(address)
        arrays.append(held)
        parts.append(signature)
    try:
        launcher = _calls[tuple(parts)]
    except (KeyError, TypeError):  # New, or with a list among its attributes.
        launcher = None
    if launcher is None or not same_types(attributes, launcher.attributes):  # To a dictionary, 2.0 is 2.
        launcher = _look_up(op, inputs, arrays, parts)
    return launcher.run([*inputs], arrays, addresses)


def planned(op: Op, inputs: tuple[Any, ...], attributes: tuple[Any, ...], save: bool) -> Launcher:
    """What `execute` would run, for a caller that has a quicker way to recognise the next call of its kind."""
    borrowed = [(0, None, None) if array is None else LIBRARIES[type(array)].borrow(array) for array in inputs]
    _, signatures, arrays = zip(*borrowed, strict=True)
    return _look_up(op, inputs, list(arrays), [op.describe, attributes, False, save, current.options, *signatures])


def _frozen(op: Op, value: Any) -> Any:
    """`value` as a part of a key: its lists become tuples, and whatever else could change is refused."""
    if type(value) in (tuple, list):
        return tuple([item if type(item) in _PLAIN else _frozen(op, item) for item in value])
    value = frozenset(value) if type(value) is set else value
    try:
        if not hasattr(value, "__dlpack_device__") or isinstance(value, type):  # A tensor hashes by identity.
            hash(value)
            return value
    except TypeError:
        pass
    raise ArgumentTypeError(f"{op.name}: an option cannot be a {type(value).__name__}: {value!r}")


def same_types(values: tuple[Any, ...], others: tuple[Any, ...]) -> bool:
    """Whether two equal tuples are also alike in the types of their parts."""
    index = 0  # This is on the path of every call, and zip is slower.
    for value in values:
        if value is not others[index]:
            other = others[index]
            nested = type(value) is tuple or type(other) is tuple
            if not (same_types(value, other) if nested else type(value) is type(other)):
                return False
        index += 1  # noqa: SIM113
    return True


def _types(value: Any) -> object:
    return tuple(map(_types, value)) if type(value) is tuple else type(value)


def _look_up(op: Op, inputs: tuple[Any, ...], arrays: list[Any], parts: list[Any]) -> Launcher:
    """Find a call that the first glance missed, or else plan it."""
    parts[1:4] = attributes, accumulate, save = _frozen(op, parts[1:4])
    key = tuple(parts)
    with state.lock:
        if (launcher := _calls.get(key)) and not same_types(attributes, launcher.attributes):
            launcher = _calls.get(key := (*key, _types(attributes)))
        if launcher is None:
            libraries = [None if array is None else LIBRARIES[type(array)] for array in inputs]
            named = zip(libraries, arrays, argument_names(op, len(inputs)), strict=True)
            facts = [library and library.inspect(array, name) for library, array, name in named]
            libraries = [library and library.serving(array) for library, array in zip(libraries, arrays, strict=True)]
            row_major = bool(libraries[0] and libraries[0].row_major)
            description = describe(op, facts, attributes, accumulate, save, current.options, row_major)
            try:
                launcher = Launcher(op, attributes, description, facts, libraries)
            except MemoryError as error:
                raise _out_of_memory(error) from None
            except (OverflowError, struct.error) as error:  # A backend derived a size that no argument can hold.
                raise UnsupportedError(f"{op.name}: its sizes are too large for the kernel's integers") from error
            if not launcher.awaits_tuning:
                state.remember(key, launcher)
        return launcher


def _tune(offers: Offers, options: Options) -> Any:
    from .tuning import tune  # Most programs never need it.

    return tune(offers, options)


def _out_of_memory(error: MemoryError) -> Exception:
    return error if isinstance(error, Error) else OutOfMemoryError(str(error) or "the host is out of memory")


class Launcher:
    """Runs a call's plan, on any arrays with the signatures that it was made for."""

    def __init__(
        self, op: Op, attributes: tuple[Any, ...], call: Description, facts: list[Any], libraries: list[Any]
    ) -> None:
        self.attributes = attributes
        lead: Library = libraries[0]
        buffers: list[Hashable] = [*argument_names(op, len(facts)), *(fresh.buffer for fresh in call.fresh)]
        numbers = {buffer: number for number, buffer in enumerate(buffers)}
        self._device = device = registry.device_named(facts[0].device)
        self._lead, self._stream = lead, lead.stream(device)
        # Nothing can be timed while a graph is recorded, so such a plan serves once.
        self.awaits_tuning = any(task.options.tune for task in call.tasks) and device.is_capturing(self._stream())
        chooser: Chooser = choose if self.awaits_tuning else partial(choose, tune=_tune)
        readable = [limit for limit in call.limits if device.name == "cpu" or limit.tensor.constant]
        later = [limit for limit in readable if limit.after]
        self._plan = make_plan(call.tasks, device, buffers, chooser, later)
        if self._plan.workspace > MAX_BYTES:
            raise OutOfMemoryError(f"{op.name} needs a workspace of {self._plan.workspace} bytes")
        self._launch = device.prepare(self._plan.steps)
        self._limits = [
            limits.checker(limit, numbers[limit.tensor.buffer], device, self._stream)
            for limit in readable
            if not limit.after
        ]
        self._hazards = call.hazards(facts)
        self._allocators = [lead.allocator(fresh.shape, fresh.strides, fresh.dtype, device) for fresh in call.fresh]
        self._workspace = lead.workspace(self._plan.workspace, device) if self._plan.workspace else None
        self._spares = Spares(device) if op.keeps_workspace and self._workspace else None
        self._keeps_constants = op.keeps_constants
        self._packs: list[int] | None = None if self._plan.packings else []  # Their addresses, if they cannot change.
        self._written = [(libraries[numbers[name]], numbers[name]) for name in call.written]
        # A constant is complete when it is made, and its release waits for every stream.
        others = {lib for lib, entry in zip(libraries, facts, strict=True) if entry and not entry.tensor.constant}
        self._other_streams = [] if device.name == "cpu" else [lib.stream(device) for lib in others - {lead}]
        self._other_streams += [partial(int, lib.named_stream) for lib in others if lib.named_stream]
        self._finish, self._fresh = lead.finish, slice(len(facts), None)
        self._results, self._saved = _picker(call.results, numbers), _picker(call.saved, numbers)
        self._gather, self._pullback = op.gather, call.pullback
        # The saved arrays that the caller can reach, in libraries that count writes.
        owners = dict.fromkeys(call.results, lead) | dict(zip(buffers, libraries, strict=False))
        saved = [(place, owners.get(buffer)) for place, buffer in enumerate(call.saved) if buffer is not None]
        self._watched: list[tuple[int, Any]] = [
            (place, library) for place, library in saved if library and library.version
        ]

    def unwatched(self, writes: bool = False) -> Launcher:
        """For a framework that watches the saved arrays itself. With `writes`, it is not told of those either."""
        other = copy.copy(self)
        other._watched, other._written = [], [] if writes else self._written
        return other

    def release(self) -> None:
        """Let go of the workspaces that it keeps."""
        self._spares = self._spares and Spares(self._device)

    def run(self, objects: list[Any], arrays: list[Any], addresses: list[int]) -> Any:
        """`objects` are the arguments as given, and `arrays` as borrowed. All three lists are extended."""
        if self._hazards:
            self._hazards.check(addresses)
        if self._limits:
            for check in self._limits:
                check(arrays, addresses)
        stream, workspace = self._stream(), None
        try:
            for allocate in self._allocators:
                array, address = allocate()
                objects.append(array)
                addresses.append(address)
            if self._packs is None:
                self._add_packs(arrays, addresses, stream)
            else:
                addresses += self._packs
            spare = None if self._spares is None else self._spares.of(stream)
            if self._workspace is not None:
                workspace = (spare and _take(spare)) or self._workspace()
                addresses.append(workspace[1])
            if self._other_streams:
                self._run_between_streams(addresses, stream)
            else:
                self._launch(addresses, stream)
        except MemoryError as error:
            raise _out_of_memory(error) from None
        if spare is not None and workspace is not None:
            spare.append(workspace)
        for library, number in self._written:
            library.written(objects[number])
        if self._finish is not None:
            objects[self._fresh] = map(self._finish, objects[self._fresh])
        objects.append(None)  # At _ABSENT.
        result = self._results(objects)[0] if self._gather is None else self._gather(*self._results(objects))
        if self._pullback is None:
            return result
        saved, stamps = self._saved(objects), []
        for place, library in self._watched:
            if (version := library.version(saved[place])) is not None:
                stamps.append((place, library.version, version))
            elif (kept := library.snapshot(saved[place])) is not saved[place]:
                saved = (*saved[:place], kept, *saved[place + 1 :])
        return result, Saved(self._pullback, saved, stamps)

    def _add_packs(self, arrays: list[Any], addresses: list[int], stream: int) -> None:
        start = len(addresses)
        for packing in self._plan.packings:
            addresses.append(self._packed(packing, arrays, addresses, stream))
        if self._keeps_constants and not self._device.is_capturing(stream):
            self._packs = addresses[start:]

    def _packed(self, packing: Packing, arrays: list[Any], addresses: list[int], stream: int) -> int:
        packs = packs_of(arrays[packing.constant])
        if packing.key in packs:
            return packs[packing.key].address
        if not self._device.is_capturing(stream):
            return packs.setdefault(packing.key, pack(packing, addresses, self._device, stream)).address
        # Nothing runs while a graph is recorded, so the packing becomes a part of the graph.
        packed, workspace = (self._lead.workspace(n or 1, self._device)() for n in (packing.nbytes, packing.workspace))
        arrays.append(packed)
        self._device.run(packing.steps, [*addresses, packed[1], workspace[1]], stream)
        return packed[1]

    def _run_between_streams(self, addresses: list[int], stream: int) -> None:
        """Run after the other libraries' queued work, and before their next, which includes freeing."""
        device = self._device
        others = {getter() for getter in self._other_streams} - {stream}
        if others and device.is_capturing(stream):
            others = set()  # A graph cannot wait for what is outside it.
        for other in others:
            device.order(other, stream)
        self._launch(addresses, stream)
        for other in others:
            device.order(stream, other)


def _picker(wanted: Sequence[Hashable | None], buffers: dict[Hashable, int]) -> Callable[[list[Any]], tuple[Any, ...]]:
    """A function that takes a call's arrays, and gives those in the `wanted` buffers."""
    numbers = [_ABSENT if buffer is None else buffers[buffer] for buffer in wanted]
    if len(numbers) > 1:
        return itemgetter(*numbers)
    return lambda objects: (objects[numbers[0]],) if numbers else ()


def _take(spare: list[tuple[Any, int]]) -> tuple[Any, int] | None:
    try:
        return spare.pop()
    except IndexError:  # Another thread was quicker.
        return None
