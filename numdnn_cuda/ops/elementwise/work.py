"""Work: the tensors of a Map or a Reduce, brought into the form that their kernels take."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from numdnn.backend import Expr, Planner, Tensor, coalesce, expr, separated
from numdnn.backend.problems.elementwise import Transform

from ...arguments import PARAMETER_WORDS, Long, passed
from ...target import WIDEST
from .geometry import Access, Body, Strided
from .transpose import turned

MOST_ITEMS = 2**30  # In one launch, which counts them in 32 bits.
MOST_LANES = 8  # More would hold too many registers as float32.
_WORTH_A_LAUNCH = 1 << 16  # Elements from which an odd length, or another memory order, pays for a second launch.
_INDEX = object()  # The buffer of a tensor whose offsets stand for the index.


class Work(NamedTuple):
    """The tensors share one shape. A sum is broadcast to it."""

    structure: Expr
    numbers: tuple[Any, ...]
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]

    @classmethod
    def of(cls, term: Expr, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Work:
        """Its operands are the inputs that the Expr uses, and the index if it uses that. Booleans are bytes."""
        shape = (*inputs, *results)[0].shape
        leaves = [leaf for leaf in term.terms() if leaf.op in ("operand", "index")]
        renumbered = {leaf: expr.operand(place, leaf.type) for place, leaf in enumerate(leaves)}
        structure, numbers = separated(term.rewritten(lambda part: renumbered.get(part, part)), len(leaves))
        index = replace(Planner.scratch(shape, "uint8"), buffer=_INDEX)
        operands = (index if leaf is expr.INDEX else _in_bytes(inputs[leaf.detail]) for leaf in leaves)
        stretched = (_in_bytes(result).broadcast(shape) for result in results)
        return cls(structure, tuple(map(passed, numbers)), tuple(operands), tuple(stretched))

    def fits_parameters(self) -> bool:
        """An array takes a word for each step, and those of all axes are padded to a multiple of 4."""
        axes = sum(size > 1 for size in self.shape)
        return (len(self.tensors) + 3) * (max(axes, 1) + 6) + len(self.numbers) <= PARAMETER_WORDS

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return *self.operands, *self.results

    @property
    def shape(self) -> tuple[int, ...]:
        return self.results[0].shape

    def with_tensors(self, tensors: Sequence[Tensor]) -> Work:
        count = len(self.operands)
        return self._replace(operands=tuple(tensors[:count]), results=tuple(tensors[count:]))

    def each(self, change: Callable[[Tensor], Tensor]) -> Work:
        """With a view of each tensor, and then as few axes as they allow."""
        return self.with_tensors(coalesce(*map(change, self.tensors)))

    def streams(self) -> list[Tensor]:
        """The tensors that are broadcast least, and so take the time."""
        sizes = [(math.prod(n for n, step in zip(t.shape, t.strides, strict=True) if step), t) for t in self.tensors]
        most = max(size for size, tensor in sizes if tensor.buffer is not _INDEX)
        return [tensor for size, tensor in sizes if size == most and tensor.buffer is not _INDEX]

    def full_lanes(self) -> int:
        return min(MOST_LANES, WIDEST // max(tensor.itemsize for tensor in self.streams()))

    def lanes(self) -> int:
        """A full vector, half of one, or a single element: each choice is another kernel to compile."""
        full, streams = self.full_lanes(), self.streams()
        choices = (full, full // 2) if full == MOST_LANES else (full,)
        return next((lanes for lanes in choices if any(tensor.has_vectors(-1, lanes) for tensor in streams)), 1)

    def cut(self, items: int) -> tuple[int, list[Work]] | None:
        """An axis and the two pieces along it, if a launch cannot count `items`, or an odd length keeps vectors out."""
        size, axis = max((size, axis) for axis, size in enumerate(self.shape))
        tail = size % self.full_lanes() if len(self.shape) == 1 and size > _WORTH_A_LAUNCH else 0
        if items > MOST_ITEMS:
            place = size // 2 - (size // 2 % WIDEST if size > 2 * WIDEST else 0)
        elif tail:
            place = size - tail
        else:
            return None
        ends = (0, place), (place, size - place)
        return axis, [self.with_tensors([tensor.slice(axis, *end) for tensor in self.tensors]) for end in ends]

    def body(self, lanes: int, moving: Sequence[int], most_bytes: int, most_depth: int) -> Body:
        """For threads whose vectors differ along the axes `moving`, and who load up to `most_bytes` at once."""
        reads = tuple(_access(t, lanes, still=not any(t.strides[axis] for axis in moving)) for t in self.operands)
        pairs = zip(self.operands, reads, strict=True)
        held = sum(t.itemsize * lanes for t, how in pairs if how.kind in ("run", "apart") and not how.still)
        depth = min(most_depth, 1 << max(most_bytes // max(held, 1), 1).bit_length() - 1)
        return Body(self.structure, reads, tuple(_access(t, lanes) for t in self.results), lanes, depth)


def _in_bytes(tensor: Tensor) -> Tensor:
    return replace(tensor, dtype="uint8") if tensor.dtype == "bool" else tensor


def is_index(tensor: Tensor) -> bool:
    return tensor.buffer is _INDEX


def _access(tensor: Tensor, lanes: int, still: bool = False) -> Access:
    if is_index(tensor):
        return Access("index", "int64")
    kind = "run" if tensor.has_vectors(-1, lanes) else "apart" if tensor.strides[-1] else "one"
    return Access(kind, tensor.dtype, still)


def in_vectors(values: Sequence[int], lanes: int, of_sizes: bool = False) -> list[int]:
    """Sizes or strides, with the innermost axis counted in vectors."""
    return [*values[:-1], values[-1] // lanes if of_sizes else values[-1] * lanes]


def strided(tensor: Tensor, outer: tuple[Long, ...], inner: tuple[Long, ...]) -> Strided:
    data = Long(tensor.offset) if is_index(tensor) else tensor
    return Strided(data, outer, inner, Long(tensor.strides[-1]))


@contextmanager
def in_one_order(plan: Planner, work: Work) -> Iterator[Work]:
    """The work with its axes in the order that most of its streams have. Large streams in another are transposed."""
    streams = work.streams()
    ((order, _),) = Counter(tensor.order for tensor in reversed(streams)).most_common(1)
    model, tensors, copies = Planner.scratch(work.shape, "uint8", order), list(work.tensors), []
    for number, tensor in enumerate(work.tensors):
        is_large = model.size > _WORTH_A_LAUNCH and all(
            step or size == 1 for size, step in zip(tensor.shape, tensor.strides, strict=True)
        )
        if is_large and not is_index(tensor) and turned(model, tensor):
            if number < len(work.operands):
                tensors[number] = plan.copy(tensor, order)
            else:
                tensors[number] = plan.scratch(tensor.shape, tensor.dtype, order)
                copies.append(Transform(x=tensors[number], y=tensor))
    yield work.with_tensors(tensors).each(lambda tensor: tensor.permute(*order))
    for copy in copies:
        plan.run(copy)
