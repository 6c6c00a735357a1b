"""The pass that makes one problem of a product, a softmax and a product, if nothing else reads the weights.

Exported models write attention out so. A gradient would read the weights, so the compile backend looks before autograd.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .._ops.attention.problems import Attention
from .._ops.elementwise.mapping import operands, problem_of
from .._ops.elementwise.problems import Map
from .._ops.matmul.problems import Matmul
from .._ops.softmax.problems import Softmax
from ..backend import Expr, Tensor, accumulator_dtype
from ..backend.expr import apply, where
from ..backend.planner import scratch
from .draft import Draft, Node
from .views import coincide, is_whole, translated

_WIDEST = 256  # Larger heads are quicker apart.
_RANK = 5


def _is_rows(tensor: Tensor) -> bool:
    """Then all its views of this kind are reshapes of each other."""
    return is_whole(tensor) and tensor.is_dense()


def _source(draft: Draft, tensor: Tensor, *readers: Node) -> Node | None:
    """The node that makes it, for these alone."""
    node = draft.producer(tensor, readers[0])
    is_sole = node and len(node.writes) == 1 and node.writes[0].dtype == tensor.dtype
    return (
        node
        if node
        and is_sole
        and _is_rows(tensor)
        and _is_rows(node.writes[0])
        and draft.is_private(tensor, node, *readers)
        else None
    )


def _number(term: Expr) -> float | None:
    term = term.arguments[0] if term.op == "named" else term
    return term.detail if term.op == "number" else None


def _scaling(node: Node | None) -> tuple[Tensor, float] | None:
    """What it multiplies by a positive number, and that number."""
    if not (node and isinstance(node.problem, Map) and len(node.problem.inputs) == len(node.writes) == 1):
        return None
    expr, (x,) = node.problem.expr, node.problem.inputs
    for term, other in {"multiply": [expr.arguments, expr.arguments[::-1]], "divide": [expr.arguments]}.get(
        expr.op, ()
    ):
        factor = _number(other) or 0
        if term.op == "operand" and 1e-9 < factor < 1e9 and x.dtype == node.writes[0].dtype:
            return x, factor if expr.op == "multiply" else 1 / factor
    return None


def _is_of_operands(problem: Any, op: str) -> bool:
    return isinstance(problem, Map) and problem.expr.op == op and all(t.op == "operand" for t in problem.expr.arguments)


def _scores(draft: Draft, x: Tensor, reader: Node, may_add: bool = True) -> tuple[list[Node], float, Any] | None:
    """The nodes from a product to `x`, their scale, and the mask that the last of them adds."""
    node = _source(draft, x, reader)
    if node and isinstance(node.problem, Matmul):
        return ([node], 1.0, None) if node.problem.is_bare and not node.problem.accumulate else None
    if node and (scaling := _scaling(node)) and (found := _scores(draft, scaling[0], node, False)):
        return [*found[0], node], found[1] * scaling[1], None
    if node and may_add and _is_of_operands(node.problem, "add"):
        pair = [node.problem.inputs[term.detail] for term in node.problem.expr.arguments]
        for scores, mask in (pair, pair[::-1]):
            if scores.buffer != mask.buffer and (found := _scores(draft, scores, node, False)):
                return [*found[0], node], found[1], mask
    return None


def _weights(draft: Draft, product: Node) -> list[Node] | None:
    """The softmax that it reads, and any `where(isnan(p), 0, p)` between them."""
    node = _source(draft, product.problem.a, product)
    if node is None or isinstance(node.problem, Softmax):
        return node and [node]
    expr = node.problem.expr if isinstance(node.problem, Map) else None
    if expr is None or expr.op != "where" or {term.op for term in expr.arguments[::2]} != {"operand"}:
        return None
    is_nan, weights = (node.problem.inputs[expr.arguments[place].detail] for place in (0, 2))
    test = _source(draft, is_nan, node)
    if _number(expr.arguments[1]) != 0 or not test or not _is_of_operands(test.problem, "not_equal"):
        return None
    softmax = _source(draft, weights, test, node)
    is_same = all(coincide(tensor, weights) for tensor in test.problem.inputs)
    return [softmax, test, node] if is_same and softmax and isinstance(softmax.problem, Softmax) else None


def _unscaled(draft: Draft, x: Tensor, reader: Node, last: Node) -> tuple[Tensor, float]:
    """What a factor was scaled from, if that is still there for `last`."""
    node = draft.producer(x, reader)
    scaling = _scaling(node)
    view = node and scaling and draft.can_reread(scaling[0], node, last) and translated(x, node.writes[0], scaling[0])
    if node and scaling and view:
        original, factor = _unscaled(draft, view, node, last)
        return original, factor * scaling[1]
    return x, 1.0


def _attention(draft: Draft, before: list[Node], scale: float, mask: Tensor | None, last: Node) -> Attention | None:
    first = before[0]
    if not all(draft.can_reread(tensor, node, last) for node in before for tensor in node.reads.values()):
        return None
    (q, of_q), (k, of_k) = (_unscaled(draft, x, first, last) for x in (first.problem.a, first.problem.b))
    tensors = {
        "q": q,
        "k": k.permute(*range(k.ndim - 2), k.ndim - 1, k.ndim - 2),
        "v": last.problem.b,
        "y": last.problem.y,
    }
    for scores in [mask] if mask else [first.problem.y, last.problem.a]:
        shape = (1,) * (_RANK - scores.ndim) + scores.shape
        if len(shape) > _RANK or not shape[3:] == first.problem.y.shape[-2:] == last.problem.a.shape[-2:]:
            continue
        views: Any = {name: x.try_reshape((*shape[:3], *x.shape[-2:])) for name, x in tensors.items()}
        if (
            all(views.values())
            and max(q.shape[-1], last.problem.b.shape[-1]) <= _WIDEST
            and (not mask or mask.strides[-1])
        ):
            mask = mask and mask.broadcast(shape)
            return Attention(
                **views, mask=mask, scale=scale * of_q * of_k, unguarded=True, precision=first.problem.precision
            )
    return None


def _guarded(problem: Attention) -> list[Any]:
    """The problems for weights whose NaNs are replaced by zeros. Such a row gives `0 * v`, summed over the keys."""
    v, y = problem.v, problem.y
    plain, stats = scratch(y.shape, y.dtype, y.order), scratch((*y.shape[:4], 2), accumulator_dtype(y.dtype))
    nothing = scratch((*v.shape[:3], 1, v.shape[4]), y.dtype)
    inputs = [stats.slice(4, 1, 1), nothing, plain]
    logarithm, *choices = operands(*inputs)
    is_spoilt: Expr = ~apply("less_equal", 0.0, logarithm + 1.0)  # It is NaN or -inf.
    return [
        replace(problem, y=plain, stats=stats),
        problem_of(v.shape, [v], (nothing, operands(v)[0] * 0.0)),
        problem_of(y.shape, inputs, (y, where(is_spoilt, *choices))),
    ]


def fuse_attention(draft: Draft) -> None:
    for last in draft.nodes(Matmul):
        after = _weights(draft, last) if last.problem.is_bare and not last.problem.accumulate else None
        softmax = after and after[0].problem
        if not after or softmax.log or softmax.x.shape[1:] != (last.problem.a.shape[-1], 1):
            continue
        found = _scores(draft, softmax.x, after[0])
        if not found or any((node.options, node.stage) != (last.options, last.stage) for node in found[0]):
            continue
        if (problem := _attention(draft, *found, last)) is None:
            continue
        *earlier, final = problems = _guarded(problem) if len(after) > 1 else [problem]
        if all(draft.allows(each, last.options) for each in problems):
            for each in earlier:
                draft.add_before(each, last)
            draft.rewrite({last: final})
