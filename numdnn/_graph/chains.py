"""The fusions by which a product or a layer norm takes in the Map or the Reduce after it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .._ops.chain.problems import LINKS, Chain
from .._ops.elementwise.problems import Map, Reduce, Transform
from .._ops.layer_norm.problems import LayerNorm, LayerNormBackward
from .._ops.matmul.problems import Matmul
from ..backend import Tensor, Tensors, coalesce
from ..backend.expr import INDEX, cast, operand, together
from ..backend.planner import scratch
from .draft import Draft, Node
from .fusions import Fusion
from .maps import as_map
from .views import coincide, is_packed, is_whole


def _covers(view: Tensor, tensor: Tensor) -> bool:
    """Whether it has just the elements of a tensor, and neither has gaps."""
    lies_alike = all(getattr(view, name) == getattr(tensor, name) for name in ("buffer", "offset", "size", "dtype"))
    return lies_alike and is_packed(view) and is_packed(tensor)


def _in_rows(tensors: list[Tensor], columns: int) -> list[Tensor] | None:
    """With the fewest axes, in the memory order of the first, and so many columns. A sum keeps its axes of size 1."""
    lead = tensors[0]
    views = coalesce(*(tensor.broadcast(lead.shape).permute(*lead.order) for tensor in tensors))
    *outer, length = views[0].shape
    if length % columns:
        return None
    shape = (*outer, *[length // columns] * (length > columns or not outer), columns)
    views = tuple(view.reshape(*shape) for view in views)
    return [
        view.view(
            [n if step or tensor.size == lead.size else 1 for n, step in zip(shape, view.strides, strict=True)],
            view.strides,
        )
        for view, tensor in zip(views, tensors, strict=True)
    ]


def start_chain(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """A result that others read too becomes one of the Chain's."""
    name, after = LINKS[first.problem.op], as_map(then.problem)
    if not (link := first.tensors.get(name)) or not _covers(tensor, link):
        return None
    others = [other for other in after.inputs if not coincide(other, tensor)]
    if any(other.buffer == link.buffer for other in others) or (INDEX in after.expr.terms() and not tensor.is_dense()):
        return None
    places = iter(range(1, len(after.inputs)))
    renumbered = {k: operand(0 if coincide(t, tensor) else next(places), t.dtype) for k, t in enumerate(after.inputs)}
    results, terms = list(after.results), list(after.expr.given(renumbered).results)
    if not draft.is_private(link, first, then):
        results, terms = [tensor, *results], [operand(0, link.dtype), *terms]
    if not link.is_dense() or not (views := _in_rows([tensor, *others, *results], link.shape[-1])):
        return None
    source = first.problem.with_tensors({name: scratch(link.shape, link.dtype)})
    inputs, outputs = Tensors(views[1 : 1 + len(others)]), Tensors(views[1 + len(others) :])
    return draft.fuse([first, then], Chain(first=source, inputs=inputs, results=outputs, expr=together(*terms)))


def sum_in_chain(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """The columns of a result may be summed in any order of its rows, which `fuse_maps` cannot say."""
    chain, total = first.problem, then.problem
    made = (pair for pair in zip(chain.results, chain.expr.results, strict=True) if _covers(tensor, pair[0]))
    (result, term), columns = next(made, (None, None)), chain.shape[-1]
    if not result or not term or result.strides[-1] != 1 or total.expr is not operand(0, tensor.dtype):
        return None
    views = _in_rows([tensor, *total.results], columns)
    if not views or views[1].shape != (1, columns):
        return None
    results = Tensors([*chain.results, views[1].reshape(*[1] * (result.ndim - 1), columns)])
    expr = together(*chain.expr.results, cast(term, result.dtype))
    return draft.fuse([first, then], replace(chain, results=results, expr=expr))


def make_again(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """A Chain that reads an activation's input for the slope also makes its output again, so that is not kept."""
    chain, made = then.problem, dict(zip(first.problem.expr.results, first.problem.results, strict=True))
    link, places = operand(0, tensor.dtype), [k for k, other in enumerate(chain.inputs, 1) if other is tensor]
    if (
        first.stage == then.stage
        or not places
        or link not in made
        or not _covers(tensor, made[link])
        or tensor.dtype != first.problem.link.dtype
    ):
        return None
    term, kept = next((pair for pair in made.items() if pair[0].op == "activate"), (link, tensor))
    is_pure = term is not link and {t for t in term.terms() if t.op in ("operand", "index")} == {link}
    is_alike = all(t.is_dense() and t.size == tensor.size for t in (tensor, kept, made[link]))
    if not (is_pure and is_alike and is_whole(kept)):
        return None
    readers = [node for node in draft.users(kept.buffer) if node.stage > first.stage]
    if {node.stage for node in readers} != {then.stage} or then in readers or len(draft.writers(kept.buffer)) > 1:
        return None
    again, earliest = scratch(kept.shape, kept.dtype), min(then, *readers, key=lambda node: node.place)
    results = Tensors([*chain.results, again.reshape(*chain.shape)])
    expr = together(*chain.expr.results, term.given({0: operand(places[0], tensor.dtype)}))
    problems, chain = draft.moved(kept, again, readers), replace(chain, results=results, expr=expr)
    if not (problems and draft.can_move(then, earliest.place, (then,)) and draft.allows(chain, then.options)):
        return None
    draft.remove(then)
    draft.add_before(chain, earliest)
    draft.rewrite(problems)
    return True


CHAINS = [
    Fusion(Matmul | LayerNorm | LayerNormBackward, Map | Reduce | Transform, start_chain),
    Fusion(Chain, Reduce, sum_in_chain),
    Fusion(Chain, Chain, make_again),
]
