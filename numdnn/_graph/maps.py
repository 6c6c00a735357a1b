"""The passes on elementwise work: chains become one Map, and Maps that are alike become one launch."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from .._ops.elementwise.problems import Map, MapEach, Reduce, Transform
from ..backend import FLOAT8, FLOATS, Expr, Problem, Tensor, Tensors, accumulator_dtype
from ..backend.expr import INDEX, cast, operand, together
from ..backend.tensor import dense_strides
from .draft import Draft, Node, Place
from .views import coincide, innermost, is_broadcast, is_own, is_packed, reindexed, translated

_MOST_INPUTS, _MOST_RESULTS, _MOST_TERMS = 12, 4, 96  # Of a fused Map. More would run out of registers.
_CHEAP_TERMS = 12  # So many cost less than storing their result and loading it again.
_SMALL = 1 << 16  # Elements, below which a launch costs more than any order of access.
_MOST_EARLY = 8 << 20  # Bytes that one launch makes before their time. So many hide its cost, and stay in a cache.
_STEPS = ("floor", "ceil", "rint", "trunc", "floor_divide", "remainder", "fmod")


def as_map(problem: Problem) -> Any:
    """A Transform as the Map that it is. Any other problem stays, and so does one of float8, which no Expr has."""
    if not isinstance(problem, Transform) or problem.x.dtype == FLOAT8:
        return problem
    x, y, term = problem.x, problem.y, operand(0, problem.x.dtype)
    if not problem.is_copy:
        term = cast(term, "float64" if "float64" in (x.dtype, y.dtype) else "float32")
        term = term if problem.scale == 1 else term * problem.scale
        term = term + operand(1, y.dtype) if problem.accumulate else term
    return Map(inputs=Tensors([x, y] if problem.accumulate else [x]), results=Tensors([y]), expr=term)


def copied(problem: Problem) -> tuple[Tensor, Tensor] | None:
    """The source and the target of a problem that only moves values, or converts them between float types."""
    problem = as_map(problem)
    if isinstance(problem, Map) and len(problem.inputs) == len(problem.results) == 1:
        (x,), (y,) = problem.inputs, problem.results
        if problem.expr is operand(0, x.dtype) and (x.dtype == y.dtype or {x.dtype, y.dtype} <= set(FLOATS)):
            return x, y
    return None


def assembled(like: Map | Reduce, inputs: Sequence[Tensor], results: Sequence[tuple[Tensor, Expr]]) -> Map | Reduce:
    """A problem in which each input stands once, in the order of its first use, so that alike ones share a kernel."""
    expr, kept, numbers = together(*(term for _, term in results)), list[Tensor](), {}
    for term in (term for term in expr.terms() if term.op == "operand"):
        tensor = inputs[term.detail]
        place = next((place for place, other in enumerate(kept) if coincide(tensor, other)), len(kept))
        kept[place : place + 1] = [tensor]
        numbers[term.detail] = operand(place, tensor.dtype)
    sums = isinstance(like, Reduce) and any(tensor.shape != like.inputs[0].shape for tensor, _ in results)
    kind, kept = (Reduce, kept or [like.inputs[0]]) if sums else (Map, kept)
    return kind(inputs=Tensors(kept), results=Tensors(tensor for tensor, _ in results), expr=expr.given(numbers))


def results_of(problem: Map | Reduce) -> list[tuple[Tensor, Expr]]:
    return list(zip(problem.results, problem.expr.results, strict=True))


def fuse_maps(draft: Draft) -> None:
    """Each Map or Reduce takes in the Maps that make its inputs. Nothing takes in a Reduce, so those come last."""
    for node in itertools.chain(draft.nodes(Map | Transform), draft.nodes(Reduce)):
        latest: Node | None = node
        while latest is not None:
            inputs = getattr(as_map(latest.problem), "inputs", ())
            latest = next(filter(None, (_take_in(draft, latest, tensor) for tensor in inputs)), None)


def _take_in(draft: Draft, node: Node, tensor: Tensor) -> Node | None:
    source = draft.producer(tensor, node)
    if source is None or not isinstance(first := as_map(source.problem), Map):
        return None
    then, written = as_map(node.problem), next(t for t in first.results if t.buffer == tensor.buffer)
    inputs = [translated(tensor, written, other) for other in first.inputs]
    if None in inputs or translated(tensor, written, written) is None:
        return None
    if INDEX in first.expr.terms() and not _keeps_indices(tensor, written):
        return None

    # In the terms of `then`: its inputs, and after them those of `first`.
    shifted = first.expr.given({k: operand(len(then.inputs) + k, t.dtype) for k, t in enumerate(first.inputs)})
    # A slice of a slice may be better aligned than it knows, and must still be found among the inputs.
    views = (tensor if t is written else translated(tensor, written, t) for t in first.results)
    made = list(zip(views, shifted.results, strict=True))
    has_steps, is_private = is_stepped(then.expr), [draft.is_private(t, source, node) for t in first.results]
    skips_rounding = all(is_private) and not has_steps and not _converts(first)
    replaced = {
        k: cast(term, accumulator_dtype(t.dtype) if skips_rounding and t.dtype in FLOATS else t.dtype)
        for k, t in enumerate(then.inputs)
        for view, term in made
        if coincide(view, t) and draft.can_reread(t, source, node, left=True)  # Another result may have changed since.
    }
    results = list(zip(then.results, then.expr.given(replaced).results, strict=True))
    every: Any = [*then.inputs, *inputs]

    if reindexed(tensor, written, written) and all(view for view, _ in made):
        read = {t.buffer for k, t in enumerate(then.inputs) if k not in replaced}
        needed: Any = [pair for pair, private in zip(made, is_private, strict=True) if not private]
        merged = assembled(then, every, needed + results)
        apart = not read & {t.buffer for t in first.results} and not _overwrites(first, then)
        if apart and _is_worthwhile(merged) and (fused := draft.fuse([source, node], merged)):
            return fused
    if has_steps and first.expr.arguments:  # Another kernel may contract a product and a sum otherwise.
        return None
    if _is_cheap(first, written) and all(draft.can_reread(t, source, node) for t in first.inputs):
        repeated = assembled(then, every, results)
        return draft.fuse([node], repeated) if _is_worthwhile(repeated) else None
    return None


def is_stepped(expr: Expr) -> bool:
    """Whether the last bit of a float can decide its result, as it does when a row is compared with its maximum."""
    terms = (term for term in expr.terms() if term.arguments and term.arguments[0].type in FLOATS)
    return any(term.type in ("bool", "int64") or term.op in _STEPS for term in terms)


def _converts(problem: Map) -> bool:
    """Then its rounding may be the very purpose, as in `x - float32(bfloat16(x))`."""
    return len({tensor.dtype for tensor in problem.tensors.values()} - {"bool"}) > 1


def _keeps_indices(view: Tensor, written: Tensor) -> bool:
    counted = translated(view, written, Tensor(written.shape, dense_strides(written.shape), "int64"))
    return counted is not None and counted.offset == 0 and counted.is_dense()


def _overwrites(first: Map, then: Map | Reduce) -> bool:
    """Whether `then` writes where `first` has."""
    return bool({t.buffer for t in first.results} & {t.buffer for t in then.results})


def _is_cheap(first: Map, written: Tensor) -> bool:
    """Whether computing it again for each reader moves no more bytes than reading its result."""
    moved = sum(tensor.nbytes for tensor in first.inputs if not is_broadcast(tensor))
    return moved <= written.nbytes and len(first.expr.terms()) <= _CHEAP_TERMS and INDEX not in first.expr.terms()


def _is_worthwhile(problem: Map | Reduce) -> bool:
    """A large transposition has a kernel of its own."""
    if len(problem.inputs) > _MOST_INPUTS or len(problem.results) > _MOST_RESULTS:
        return False
    size = max(tensor.size for tensor in problem.tensors.values())
    full = [tensor for tensor in problem.tensors.values() if tensor.size == size and not is_broadcast(tensor)]
    return len(problem.expr.terms()) <= _MOST_TERMS and (size < _SMALL or len(set(map(innermost, full))) < 2)


def batch_maps(draft: Draft) -> None:
    """Alike Maps at the edge of the graph, such as the casts of all weights, run with the first of them or the last."""
    groups: dict[Any, list[Node]] = defaultdict(list)
    for node in draft.nodes(Map | Transform):
        if not isinstance(problem := as_map(node.problem), Map):
            continue
        tensors = problem.tensors.values()
        is_flat = len({t.strides for t in tensors}) == 1 and is_packed(problem.results[0])
        is_early, is_late = (not any(map(is_own, side)) for side in (problem.inputs, problem.results))
        if is_flat and (is_late or (is_early and problem.inputs)) and INDEX not in problem.expr.terms():
            groups[node.stage, is_late, problem.expr, node.options, *(t.dtype for t in tensors)].append(node)
    for (_, is_late, expr, *_), nodes in groups.items():
        for run in [nodes] if is_late else _runs(draft, nodes):
            _batch(draft, run, run[-is_late].place, expr)


def _runs(draft: Draft, nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """A result that a later stage reads is kept anyway, so only the others count."""
    run, held = list[Node](), 0
    for node in nodes:
        own = sum(t.nbytes for t in node.writes if all(user.stage == node.stage for user in draft.users(t.buffer)))
        if run and own and held + own > _MOST_EARLY:
            yield run
            run, held = [], 0
        run.append(node)
        held += own
    yield run


def _batch(draft: Draft, nodes: Sequence[Node], place: Place, expr: Expr) -> None:
    if len(members := [node for node in nodes if draft.can_move(node, place, (node,)) or node.place == place]) > 1:
        maps, options = [as_map(node.problem) for node in members], members[0].options
        inputs, results = (
            [t.view((t.size,), (1,)) for m in maps for t in getattr(m, side)] for side in ("inputs", "results")
        )
        if draft.allows(batch := MapEach(inputs=Tensors(inputs), results=Tensors(results), expr=expr), options):
            for node in members:
                draft.remove(node)
            draft.add(batch, options, place)


def restore_copies(draft: Draft) -> None:
    """A Map that only moves values is a Transform, which keeps their bits and transposes in tiles."""
    for node in draft.nodes(Map):
        if pair := copied(node.problem):
            draft.fuse([node], Transform(x=pair[0], y=pair[1]))
