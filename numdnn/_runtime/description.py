"""Description: what an op says of one call, before any kernel is chosen."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from .._arrays.library import Facts
from .._errors import ArgumentError, ArgumentTypeError, Error
from .._ops.elementwise.problems import Transform
from ..backend import FLOATS, Order, Problem, Tensor
from ..backend.planner import scratch
from ..backend.tensor import Shape, dense_strides, is_addressable, overlaps_itself
from . import overlap
from .choosing import Task
from .limits import Limit
from .options import Options

P = TypeVar("P", bound=Problem)


class Op(NamedTuple):
    """An op's traits. `describe(call, *tensors, *attributes)` validates a call, and names its results and problems."""

    name: str
    describe: Callable[..., None]
    inputs: tuple[str, ...]  # The names of its arrays, such as "x" or, in a nest, "arrays[0]". An absent one is None.
    gather: Callable[..., Any] | None = None  # Makes the return value from several results.
    backward: Op | None = None  # Its gradient.
    state: tuple[str, ...] = ()  # The inputs that it updates in place. The results do not depend on them.
    fields: tuple[str, ...] = ()  # Of a gradient: the forward op's input for each result, in order.
    keeps_workspace: bool = False
    keeps_constants: bool = False  # Whether all the calls of one plan give it the same ones.
    itemised: bool = False  # Whether its gradient's `needs` can name single arrays of a nest.

    @property
    def gradients(self) -> tuple[str, ...]:
        """The inputs that have gradients, in the order in which `backward` gives them."""
        return tuple(name for name in self.backward.fields if name in self.inputs) if self.backward else ()


def argument_of(name: str) -> str:
    """The public function's argument that holds an input: "weights" for "w_ih of weights[0]"."""
    return name.rpartition(" ")[2].partition("[")[0]


class Fresh(NamedTuple):
    """An array that the call allocates."""

    buffer: str
    shape: Shape
    strides: Shape
    dtype: str


class Pullback(NamedTuple):
    """How to differentiate a call: an op that takes `dy` and the saved arrays, and then `needs` and these."""

    op: Op
    attributes: tuple[Hashable, ...]


class Description:
    """The `call` that an op's `describe` receives. Each tensor lies in the buffer of its argument's name."""

    def __init__(
        self,
        op: Op,
        options: Options,
        outs: Sequence[Tensor | None] | None,
        accumulate: bool,
        save: bool,
        row_major: bool,
    ) -> None:
        if accumulate and not any(out is not None and out.dtype in FLOATS for out in outs or ()):
            raise ArgumentError("accumulate=True needs an `out` of a float dtype to add to")
        self.op, self.options, self.saving = op, options, save
        self._outs, self._accumulate = outs, accumulate
        self._row_major = row_major  # The library of the new arrays has no other memory order.
        self.tasks: list[Task] = []
        self._closing: list[Problem] = []
        self.results: list[Hashable | None] = []  # Each one's buffer.
        self.fresh: list[Fresh] = []
        self.written: dict[Hashable, Collection[Hashable]] = {}  # A caller's buffer, and those that it may be.
        self.could_be: dict[Hashable, Collection[str]] = {}  # Likewise for a new result, had it been given as `out`.
        self.unchecked: set[Hashable] = set()  # Buffers whose overlaps with each other were checked before.
        self.limits: list[Limit] = []
        self.samples: set[Hashable] = set()  # For `vmap`, as `batched` and `stackable` say.
        self.stacking: tuple[Any, ...] | None = None
        self.pullback: Pullback | None = None
        self.saved: tuple[Hashable | None, ...] = ()

    def result(self, shape: Shape, dtype: str, order: Order | None = None, may_be: Collection[str] = ()) -> Tensor:
        """Where to write the next result, which may be exactly one of the inputs in `may_be`.

        Under `accumulate` this is a scratch tensor, which is added to `out` at the end.
        """
        tensor, accumulate = self.accumulating_result(shape, dtype, order, may_be)
        if accumulate:
            total, tensor = tensor, scratch(shape, dtype, order)
            self.run_last(Transform(x=tensor, y=total, accumulate=True))
        return tensor

    def accumulating_result(
        self, shape: Shape, dtype: str, order: Order | None = None, may_be: Collection[str] = ()
    ) -> tuple[Tensor, bool]:
        """As `result`, for a problem that can add to its output itself, and whether it must."""
        index = len(self.results)
        out = self._outs[index] if self._outs is not None and index < len(self._outs) else None
        if out is None:
            tensor = self.kept(shape, dtype, order)
            self.could_be[tensor.buffer] = may_be
        else:
            if out.shape != tuple(shape):
                raise ArgumentError(f"{out.buffer} has shape {out.shape}, and the result has {tuple(shape)}")
            if out.dtype != dtype:
                raise ArgumentTypeError(f"{out.buffer} is {out.dtype}, and the result is {dtype}")
            tensor = self.updates(out, may_be)
        self.results.append(tensor.buffer)
        return tensor, self._accumulate and out is not None and dtype in FLOATS

    def no_result(self) -> None:
        """The next result is None."""
        index = len(self.results)
        if self._outs is not None and index < len(self._outs) and (out := self._outs[index]) is not None:
            raise ArgumentError(f"{out.buffer} was given for a result that this call does not have")
        self.results.append(None)

    def kept(self, shape: Shape, dtype: str, order: Order | None = None) -> Tensor:
        """A new array that outlives the call, for `save`."""
        fresh = Fresh(
            f"new{len(self.fresh)}", tuple(shape), dense_strides(shape, None if self._row_major else order), dtype
        )
        tensor = Tensor(fresh.shape, fresh.strides, dtype, buffer=fresh.buffer)
        if not is_addressable(tensor):
            raise ArgumentError(f"a result of shape {fresh.shape} is too large to address")
        self.fresh.append(fresh)
        return tensor

    def updates(self, tensor: Tensor, may_be: Collection[str] = ()) -> Tensor:
        """Declare that the call writes one of the caller's arrays."""
        if overlaps_itself(tensor):
            raise ArgumentError(f"{tensor.buffer} overlaps itself: shape {tensor.shape}, strides {tensor.strides}")
        self.written[tensor.buffer] = may_be
        return tensor

    def limit(self, vector: Tensor | None, low: float, high: float, rule: str = "") -> None:
        """Have an argument's values checked whenever the call runs, unless that would mean waiting for a device."""
        if vector is not None and vector.size:
            self.limits.append(Limit(str(vector.buffer), vector, low, high, rule or f"from {low} to {high}"))

    def protects(self, name: str) -> None:
        """Withdraw the leave to overwrite an input, because it is to be saved."""
        self.written = {buffer: [other for other in same if other != name] for buffer, same in self.written.items()}

    def run(self, problem: Problem, options: Options | None = None) -> None:
        """Add a problem, unless it has nothing to write."""
        if any(tensor.size for name, tensor in problem.tensors.items() if problem.writes(name)):
            self.tasks.append(Task(problem, options or self.options))

    def run_last(self, problem: Problem) -> None:
        """Add a problem after all others, but before those already put off."""
        self._closing.insert(0, problem)

    def copy(self, source: Tensor, order: Order | None = None) -> Tensor:
        """A dense scratch copy."""
        target = scratch(source.shape, source.dtype, order)
        self.run(Transform(x=source, y=target))
        return target

    def staged(
        self, target: Tensor, order: Order | None = None, accumulate: bool = False, read: bool = False
    ) -> Tensor:
        """A dense scratch tensor that is copied or added to `target` at the end. With `read` it starts as a copy."""
        source = self.copy(target, order) if read else scratch(target.shape, target.dtype, order)
        self.run_last(Transform(x=source, y=target, accumulate=accumulate))
        return source

    def outlives(self, tensor: Tensor) -> bool:
        """Whether `tensor` is an array that can be saved, and not scratch."""
        return isinstance(tensor.buffer, str)

    def batched(self, *tensors: Tensor | None) -> None:
        """Declare that axis 0 of these arguments, and of the results, runs over independent samples."""
        self.samples = {tensor.buffer for tensor in tensors if tensor is not None}

    def stackable(self, tensors: Sequence[Tensor | None], *attributes: Any) -> None:
        """Declare that a call with these attributes does the same for each index of a new first axis of `tensors`."""
        self.batched(*tensors)
        self.stacking = attributes

    def save(self, tensors: Sequence[Tensor | None], *attributes: Hashable) -> None:
        """Keep what the op's `backward` needs. It will get the whole arrays that `tensors` lie in."""
        if self.saving:
            assert self.op.backward is not None
            self.pullback = Pullback(self.op.backward, attributes)
            self.saved = tuple(None if tensor is None else tensor.buffer for tensor in tensors)

    def finish(self) -> None:
        if self._outs is not None and len(self._outs) != len(self.results):
            raise ArgumentError(f"out has {len(self._outs)} arrays, and the call has {len(self.results)} results")
        for problem in self._closing:
            self.run(problem)

    def hazards(self, facts: Sequence[Facts | None]) -> overlap.Hazards | None:
        """What to check of the arguments' addresses, if any of them is written."""
        tensors = {number: entry.tensor for number, entry in enumerate(facts) if entry and entry.tensor.size}
        return overlap.Hazards(tensors, self.written, self.unchecked) if self.written else None


def argument_names(op: Op, count: int) -> tuple[str, ...]:
    """The names of the inputs, and then of the arrays in `out`."""
    outs = count - len(op.inputs)
    return (*op.inputs, *(["out"] if outs == 1 else [f"out[{index}]" for index in range(outs)]))


def describe(
    op: Op,
    facts: Sequence[Any],
    attributes: tuple[Any, ...],
    accumulate: bool,
    save: bool,
    options: Options,
    row_major: bool = False,
) -> Description:
    """Validate a call. `facts` holds the Facts of each input and each `out`, or None for an absent one."""
    tensors, present = [entry and entry.tensor for entry in facts], [entry for entry in facts if entry]
    try:
        if facts[0] is None:
            raise ArgumentTypeError(f"{op.inputs[0]} must be an array, not None")
        for tensor, device, _ in present:
            if device != facts[0].device:
                raise ArgumentError(
                    f"{tensor.buffer} is on {device} and {op.inputs[0]} is on {facts[0].device}; "
                    "copy one with numdnn.asarray(x, device)"
                )
        outs = tensors[len(op.inputs) :] or None
        call = Description(op, options, outs, flag("accumulate", accumulate), flag("save", save), row_major)
        op.describe(call, *tensors[: len(op.inputs)], *attributes)
        call.finish()
        call.limits = [limit._replace(name=f"{op.name}: {limit.name}") for limit in call.limits]
        for tensor, _, writable in present:
            if tensor.buffer in call.written and not writable:
                raise ArgumentError(f"{tensor.buffer} is read-only")
    except Error as error:
        raise type(error)(f"{op.name}: {error}") from None
    return call


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, Hashable) or value not in (True, False):
        raise ArgumentTypeError(f"{name}={value!r} must be True or False")
    return bool(value)


def moved(tensor: Tensor, home: Tensor) -> Tensor:
    """The tensor in a buffer that starts where `home` does."""
    return replace(tensor, buffer=home.buffer, offset=home.offset + tensor.offset, constant=home.constant)


def relocate(problem: P, homes: dict[Hashable, Tensor]) -> P:
    """The problem with the buffers in `homes` moved to the tensors there, which start where they did."""
    tensors = problem.tensors.items()
    return problem.with_tensors({name: moved(t, homes[t.buffer]) for name, t in tensors if t.buffer in homes})


def carried(limit: Limit, homes: dict[Hashable, Tensor], earlier: int, written: Collection[Hashable] = ()) -> Limit:
    """A call's limit, in a longer one that first runs `earlier` problems, which write the buffers in `written`."""
    tensor = moved(limit.tensor, homes[limit.tensor.buffer]) if limit.tensor.buffer in homes else limit.tensor
    is_computed = limit.after or tensor.buffer in written or not isinstance(tensor.buffer, str)
    return limit._replace(tensor=tensor, after=earlier + limit.after if is_computed else 0)
