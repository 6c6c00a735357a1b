"""Planning Map and Reduce: their tensors become matrices, repeated along outer axes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from numdnn.backend import FLOATS, Expr, Order, Planner, Tensor, coalesce, expr, separated
from numdnn.backend.problems.elementwise import Map, Reduce, Transform

from ...encoding import number_words
from ...launch import Absent, Private, Work, launch, variant_of
from ...skeletons.blocking import ITEM_ELEMENTS, cut, cut_into
from ...skeletons.geometry import FETCH_AHEAD, SHORT_SUM, Cut
from ...variants import Shape
from .geometry import INDEX, Blocks, Operands, Sums

_VECTORS = 2
_LONG = {"sin", "cos", "power", "fmod", "remainder", "floor_divide"}  # A second vector would only double their code.
_SUMMED_COLUMNS = 1024  # Their totals stay in the first cache.
_ITEMS = 128  # A sum is split until there are about so many.
_PART_ELEMENTS = 4 * ITEM_ELEMENTS  # About the least that is worth a thread.
_FEWEST_ROWS = 64  # With fewer in a block, the parts would be a fair share of the data.
_FLOAT64_ROWS = 1024  # Their sum has no wider type to go on in, so longer blocks let it drift.

Result = tuple[Tensor, Expr]


class _Walk(NamedTuple):
    """What a kernel visits. The tensors share one shape, and the last axis is the innermost."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    sums: list[Tensor]  # With a stride of 0 on the axes that are summed.
    terms: Expr

    @property
    def operands(self) -> Operands:
        """A row of one column counts as contiguous, so that it needs no kernel of its own."""
        return tuple(
            (INDEX if t.buffer is INDEX else t.dtype, t.shape[-1] > 1 and not t.strides[-1]) for t in self.inputs
        )

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *self.outputs]

    def viewed(self, tensors: Sequence[Tensor]) -> _Walk:
        reads, moving = len(self.inputs), len(self.tensors)
        return self._replace(inputs=[*tensors[:reads]], outputs=[*tensors[reads:moving]], sums=[*tensors[moving:]])


def as_bytes(tensor: Tensor) -> Tensor:
    return replace(tensor, dtype="uint8") if tensor.dtype == "bool" else tensor


def build(problems: Sequence[Map | Reduce], plan: Planner) -> None:
    for problem in problems:
        shape = (*problem.inputs, *problem.results)[0].shape
        outputs, integers, floats = list[Result](), list[Result](), list[Result]()
        for tensor, term in zip(problem.results, problem.expr.results, strict=True):
            (outputs if tensor.shape == shape else floats if term.type in FLOATS else integers).append((tensor, term))
        if integers and floats:  # First, as an output may replace an input.
            _run(plan, problem.inputs, [], integers)
        _run(plan, problem.inputs, outputs, floats or integers)


def _run(plan: Planner, inputs: Sequence[Tensor], outputs: list[Result], sums: list[Result]) -> None:
    shape = (*inputs, *(tensor for tensor, _ in outputs))[0].shape
    lead = max([*(tensor for tensor, _ in outputs), *inputs], key=lambda tensor: _distinct(tensor).size)
    order = tuple(sorted(lead.order, key=lambda axis: shape[axis] > 1))
    widest = max((term.type for _, term in sums), key=expr.TYPES.index, default="")
    terms = [expr.cast(term, "int64") if term.type == "bool" else term for _, term in outputs]
    terms += [expr.cast(term, widest) for _, term in sums]
    flags = {k: expr.cast(expr.operand(k, "uint8"), "bool") for k, t in enumerate(inputs) if t.dtype == "bool"}
    whole = expr.together(*terms).given(flags)
    walk = _Walk([_readable(plan, as_bytes(tensor), order) for tensor in inputs], [], [], whole)
    if expr.INDEX in whole.terms():
        index = Tensor(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), "uint8", buffer=INDEX)
        whole = whole.rewritten(lambda term: expr.operand(len(inputs), "int64") if term is expr.INDEX else term)
        walk = _Walk([*walk.inputs, index], [], [], whole)
    with _writable(plan, [as_bytes(tensor) for tensor, _ in outputs + sums], order) as written:
        walk = walk._replace(
            outputs=written[: len(outputs)], sums=[t.broadcast(shape) for t in written[len(outputs) :]]
        )
        walk = walk.viewed(coalesce(*(tensor.permute(*order) for tensor in (*walk.tensors, *walk.sums))))
        (_sum if sums else _map)(plan, walk)


def _distinct(tensor: Tensor) -> Tensor:
    return tensor.view(
        [size if step else 1 for size, step in zip(tensor.shape, tensor.strides, strict=True)], tensor.strides
    )


def _is_apart(tensor: Tensor, order: Order) -> bool:
    return bool(order) and tensor.strides[order[-1]] not in (0, 1)


def _readable(plan: Planner, tensor: Tensor, order: Order) -> Tensor:
    return plan.copy(_distinct(tensor), order).broadcast(tensor.shape) if _is_apart(tensor, order) else tensor


@contextmanager
def _writable(plan: Planner, tensors: list[Tensor], order: Order) -> Iterator[list[Tensor]]:
    staged = [plan.scratch(t.shape, t.dtype, order) if _is_apart(t, order) else t for t in tensors]
    yield staged
    for source, target in zip(staged, tensors, strict=True):
        if source is not target:
            plan.run(Transform(x=source, y=target))


def _tile(plan: Planner, walk: _Walk) -> Shape:
    terms = walk.terms.terms()
    is_narrow = any(term.type == "float32" for term in terms) or any(t.itemsize < 8 for t in walk.outputs)
    vectors = 1 if any(term.op in _LONG for term in terms) else _VECTORS
    return variant_of(plan).shape(1, vectors, "float32" if is_narrow else "float64")


def _steps(tensors: Sequence[Tensor], *axes: int) -> tuple[int, ...]:
    return tuple(tensor.strides[axis] for axis in axes for tensor in tensors)


def _blocks(walk: _Walk, tile: Shape, rows: Cut, columns: Cut, outer: Sequence[int], ahead: int) -> tuple[Expr, Blocks]:
    """The kernel's structure and geometry. Rows and columns are the last two axes."""
    tensors, (structure, numbers) = walk.tensors, separated(walk.terms, len(walk.inputs))
    steps = [tensor.strides[-1] for tensor in walk.inputs if tensor.buffer is INDEX]
    return structure, Blocks(
        rows,
        columns,
        axes=len(outer),
        sizes=tuple(tensors[0].shape[axis] for axis in outer),
        tensors=len(tensors),
        outer_steps=_steps(tensors, *outer),
        row_steps=_steps(tensors, -2),
        ahead=ahead,
        index_step=sum(steps),
        ramp=tuple(column * step for step in steps for column in range(tile.columns)),
        numbers=number_words(numbers),
    )


def _pointers(walk: _Walk) -> list[list[Tensor | Absent]]:
    return [[Absent("uint8") if t.buffer is INDEX else t for t in walk.inputs], [*walk.outputs]]


def _work(walk: _Walk, items: int) -> Work:
    moved = sum(_distinct(tensor).nbytes for tensor in walk.tensors if tensor.buffer is not INDEX)
    return Work(items, moved, walk.tensors[0].size * len(walk.terms.terms()))


def _map(plan: Planner, walk: _Walk) -> None:
    if walk.tensors[0].ndim == 1:
        walk = walk.viewed([tensor.broadcast((1, *tensor.shape)) for tensor in walk.tensors])
    (*sizes, height, width), tile = walk.tensors[0].shape, _tile(plan, walk)
    columns = cut(width, ITEM_ELEMENTS, tile.columns)
    rows = cut(height, ITEM_ELEMENTS // columns.block)
    structure, g = _blocks(walk, tile, rows, columns, range(len(sizes))[::-1], FETCH_AHEAD)
    options = tile, structure, walk.operands
    work = _work(walk, math.prod(sizes) * rows.blocks * columns.blocks)
    launch(plan, "elementwise.maps.mapping", options, work, g, _pointers(walk))


def _as_groups(walk: _Walk) -> _Walk:
    """With the longest kept axis and the longest summed one, or else new ones, just before the columns."""
    tensors = [tensor.broadcast((1, 1, *tensor.shape)) for tensor in (*walk.tensors, *walk.sums)]
    shape, steps = tensors[-1].shape, tensors[-1].strides
    axes = range(2, len(shape) - 1)
    groups = max((axis for axis in axes if steps[axis]), key=shape.__getitem__, default=0)
    rows = max((axis for axis in axes if not steps[axis]), key=shape.__getitem__, default=1)
    order = (*(axis for axis in axes if axis not in (groups, rows)), groups, rows, len(shape) - 1)
    return walk.viewed([tensor.permute(*order) for tensor in tensors])


def _sum(plan: Planner, walk: _Walk, is_last: bool = False, runs: bool = True) -> None:
    """`is_last` adds up the parts of another sum. Unless it `runs`, its kernel is only compiled."""
    walk, tile = _as_groups(walk), _tile(plan, walk)
    y, wide = walk.sums[0], "float64" if walk.terms.results[-1].type in FLOATS else "int64"
    (*sizes, count, height, width), along_rows = y.shape, not y.strides[-1] and not is_last
    whole = math.prod(sizes) * count  # Items that there are without splitting a sum.
    if along_rows:
        columns = cut(width, max(_PART_ELEMENTS, width * whole * height // _ITEMS), tile.columns)
        fewest = _PART_ELEMENTS // columns.block
    else:
        columns = cut(width, _SUMMED_COLUMNS, tile.columns)
        fewest = max(_PART_ELEMENTS // columns.block, _FEWEST_ROWS)
        fewest = min(fewest, _FLOAT64_ROWS) if walk.terms.results[-1].type == "float64" else fewest
    rows = cut_into(height, 1) if is_last else cut(height, max(fewest, height * whole * columns.blocks // _ITEMS))
    groups = cut(count, ITEM_ELEMENTS // (rows.block * columns.block))

    # The sums of each block, with an axis for the blocks wherever `y` has none.
    blocks = (*sizes, count, rows.blocks, columns.blocks if along_rows else width)
    targets = [tensor.view(blocks, tensor.strides) for tensor in walk.sums]
    is_direct = is_last or (len(targets) == 1 and _distinct(y).size == targets[0].size)
    summed_first = sorted(range(len(blocks)), key=lambda axis: bool(y.strides[axis]))
    parts = plan.scratch((len(targets), *blocks), wide, (0, *(axis + 1 for axis in summed_first)))
    *outer_steps, group_step, row_step, column_step = targets[0].strides if is_direct else parts.strides[1:]

    ahead = FETCH_AHEAD if along_rows else max(FETCH_AHEAD // 2, SHORT_SUM * width)
    structure, g = _blocks(walk, tile, rows, columns, range(len(sizes))[::-1], ahead)
    steps = tuple(outer_steps[::-1]), group_step, row_step, column_step * along_rows, parts.strides[0]
    pointers: list[Tensor | Absent] = [Absent(wide), y] if is_direct else [parts, Absent(y.dtype)]
    launch(
        plan,
        "elementwise.maps.summing",
        (tile, structure, walk.operands, len(targets), along_rows),
        _work(walk, math.prod(sizes) * groups.blocks * rows.blocks * columns.blocks * runs),
        Sums(g, groups, _steps(walk.tensors, -3), *steps),
        [*_pointers(walk), *pointers, Private(0 if along_rows else len(targets) * columns.block, wide)],
    )
    if not is_direct:
        for k, target in enumerate(targets):
            _add_parts(plan, parts.view(blocks, parts.strides[1:], k * parts.strides[0]), target)
    elif not is_last:  # So that a larger batch needs no other kernel.
        one = _Walk([parts.view((1,), (0,))], [], [y.view((1,), (0,))], expr.operand(0, wide))
        _sum(plan, one, is_last=True, runs=False)


def _add_parts(plan: Planner, parts: Tensor, y: Tensor) -> None:
    """In `parts` the summed axes lie outermost, and the kept ones are dense in their order."""
    y = _distinct(y)
    (y,) = coalesce(y)
    is_dense = y.strides[-1] in (0, 1)
    total = y if is_dense else plan.scratch(y.shape, y.dtype)
    shape = (parts.size // y.size, *y.shape)
    parts = replace(parts, shape=(parts.size,), strides=(1,)).reshape(*shape)
    _sum(plan, _Walk([parts], [], [total.broadcast(shape)], expr.operand(0, parts.dtype)), is_last=True)
    if not is_dense:
        plan.run(Transform(x=total, y=y))
