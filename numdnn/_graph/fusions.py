"""The table of fusions. A row looks at a node and at the one that makes one of its inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from .._ops.conv.layer import suits_an_epilogue
from .._ops.conv.problems import Conv, ConvBackwardInput, ConvBackwardWeight
from .._ops.elementwise.problems import Map
from .._ops.group_norm.problems import GroupNorm, GroupNormBackward
from .._ops.matmul.problems import Matmul
from .._ops.norm.problems import BatchNorm, BatchNormBackward
from .._ops.pool.problems import MaxPool, MaxPoolBackward
from .._ops.take.problems import TakeBackward
from ..backend import IDENTITY, Activation, Expr, Tensor
from ..backend._rules import MAX_COMPACT_TAPS
from ..backend.activations import DEFAULT_PARAMETERS, KINDS
from ..backend.expr import INDEX, activated, sloped, type_for
from ..backend.planner import scratch
from .draft import Draft, Node
from .maps import copied
from .views import coincide, innermost, is_broadcast, is_packed, is_whole, reindexed


class Fusion(NamedTuple):
    """`apply(draft, first, then, tensor)` returns whether it changed the draft. `then` reads `tensor` from `first`."""

    first: Any
    then: Any
    apply: Callable[[Draft, Node, Node, Tensor], Any]


def apply_fusions(draft: Draft, table: list[Fusion]) -> None:
    """Until none applies. One may open the way for another far off, as the backward pass does for the forward."""
    changed = True
    while changed:
        changed = False
        for first, then, apply in table:
            for node in draft.nodes(then):
                sources = ((draft.producer(tensor, node), tensor) for tensor in node.reads.values())
                changed |= any(s and isinstance(s.problem, first) and apply(draft, s, node, t) for s, t in sources)


def _activation_of(term: Expr) -> Activation | None:
    """The built-in activation whose value or slope this is."""
    if term.op not in ("activate", "slope") or term.arguments[-2].op != "number":
        return None
    build = activated if term.op == "activate" else sloped
    offered = (Activation(kind, term.arguments[-2].detail if kind in DEFAULT_PARAMETERS else 0.0) for kind in KINDS)
    return next((activation for activation in offered if build(activation, *term.arguments[:-2]) is term), None)


def _operands(problem: Map, terms: tuple[Expr, ...]) -> list[Tensor] | None:
    """If the terms are all plain inputs, of the dtype of the only result."""
    tensors = [problem.inputs[term.detail] for term in terms if term.op == "operand"]
    alike = len(tensors) == len(terms) and all(tensor.dtype == problem.results[0].dtype for tensor in tensors)
    return tensors if alike else None


def _addend(problem: Map, term: Expr, tensor: Tensor) -> Tensor | None:
    """What the term adds to `tensor`."""
    pair = _operands(problem, term.arguments) if term.op == "add" else None
    others = [other for other in pair or () if other.buffer != tensor.buffer]
    return others[0] if len(others) == 1 and any(coincide(tensor, other) for other in pair or ()) else None


def _is_open(layer: Any) -> bool:
    """Whether more may follow in its epilogue. The kernels that suit a weight's gradient have none."""
    is_gradient = isinstance(layer, Matmul) and isinstance(layer.as_convolution(), ConvBackwardWeight)
    return layer.activation == IDENTITY and not getattr(layer, "accumulate", False) and not is_gradient


def into_epilogue(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """A layer takes in the bias or the residual that is added to its result, and the activation after that."""
    layer, after = first.problem, then.problem
    if not _is_open(layer) or not draft.is_private(layer.y, first, then):
        return None
    activation = _activation_of(after.expr) if after.expr.op == "activate" else None
    term = after.expr.arguments[0] if activation else after.expr
    changes = {"y": reindexed(layer.y, tensor, after.results[0]), "activation": activation or IDENTITY}
    addend = None if isinstance(layer, GroupNorm) else _addend(after, term, tensor)
    if addend and (added := reindexed(layer.y, tensor, addend)):
        axis = added.ndim - 1 if isinstance(layer, Matmul) else 1  # Of the channels.
        if not any(added.strides[:axis] + added.strides[axis + 1 :]) and layer.bias is None:
            changes["bias"] = added.view([added.shape[axis]], [added.strides[axis]])
        elif layer.residual is None and not is_broadcast(added) and innermost(added) == innermost(layer.y):
            changes["residual"] = added
        else:
            return None
    elif not (activation and (alone := _operands(after, (term,))) and coincide(alone[0], tensor)):
        return None
    return changes["y"] and draft.fuse([first, then], replace(layer, **changes))


def function_into_epilogue(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """A product takes in a whole chain that depends on nothing but its result."""
    conv, after = first.problem, then.problem
    if type(conv) not in (Conv, Matmul) or not _is_open(conv) or len(after.tensors) != 2:
        return None
    activation, (result,) = Activation("function", after.expr), after.results
    if after.expr.op == "activate" and after.expr.arguments[0].op == "operand":  # Only casts stood between.
        activation = _activation_of(after.expr) or activation
    is_alike = result.dtype == tensor.dtype and after.expr.type == type_for(tensor.dtype) and not copied(after)
    if not is_alike or INDEX in after.expr.terms() or not suits_an_epilogue(activation):
        return None
    y = draft.is_private(conv.y, first, then) and reindexed(conv.y, tensor, result)
    return (
        y and innermost(y) == innermost(conv.y) and draft.fuse([first, then], replace(conv, y=y, activation=activation))
    )


def _slope_before(slope: Map, norm: Any, tensor: Tensor) -> tuple[Activation, Tensor, Tensor] | None:
    """If a norm's `dy` is an activation's gradient: that activation, its `dy`, and where its slope is taken."""
    activation = _activation_of(slope.expr) if slope.expr.op == "slope" else None
    if not activation or tensor is not norm.dy or norm.activation != IDENTITY:
        return None
    views: Any = [reindexed(tensor, slope.results[0], t) for t in _operands(slope, slope.expr.arguments[:2]) or ()]
    is_plain = views and all(view and not is_broadcast(view) for view in views)
    return (activation, views[0], views[1]) if is_plain else None


def _can_repeat(draft: Draft, first: Node, then: Node, y: Tensor, activation: Activation) -> bool:
    """Whether a norm's gradient can take the slope at the input that it finds again, as well as at the norm's `y`."""
    forward, norm = first.problem, then.problem
    shows = forward.activation == IDENTITY or (forward.activation == activation and activation.slope_shows_in_output)
    return (
        shows
        and coincide(forward.y, y)
        and all(coincide(getattr(forward, name), getattr(norm, name)) for name in ("x", "mean", "rstd", "weight"))
        and all(draft.can_reread(t, first, then) for t in (forward.x, forward.weight, forward.bias) if t)
        and all(draft.producer(t, then) is first for t in (norm.mean, norm.rstd))
    )


def slope_into_norm(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """Batch norm's gradient takes in that of the activation after it."""
    norm = then.problem
    if norm.dresidual or not (found := _slope_before(first.problem, norm, tensor)):
        return None
    (activation, dy, y), dresidual = found, None if draft.is_private(tensor, first, then) else tensor
    return draft.fuse([first, then], replace(norm, dy=dy, y=y, dresidual=dresidual, activation=activation))


def recompute_gate(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """Batch norm's gradient finds the activation's input from `x`, so that it need not be kept or read."""
    forward, norm = first.problem, then.problem
    if tensor is not norm.y or forward.residual or norm.dresidual:
        return None
    can_repeat = _can_repeat(draft, first, then, tensor, norm.activation)
    return can_repeat and draft.fuse([then], replace(norm, y=None, bias=forward.bias))


def slope_into_group_norm(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """Both of those at once, since group norm's gradient always finds the activation's input from `x`."""
    norm = then.problem
    if not (found := _slope_before(first.problem, norm, tensor)) or not draft.is_private(tensor, first, then):
        return None
    activation, dy, y = found
    source = draft.producer(y, first)
    if not (source and isinstance(source.problem, GroupNorm) and _can_repeat(draft, source, then, y, activation)):
        return None
    return draft.fuse([first, then], replace(norm, dy=dy, bias=source.problem.bias, activation=activation))


def compact_indices(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """A maximum's place in its window takes one byte, where that in the plane takes eight."""
    pool, gradient = first.problem, then.problem
    if (
        tensor.dtype != "int64"
        or not pool.window
        or pool.window != gradient.window
        or pool.window.taps > MAX_COMPACT_TAPS
    ):
        return None
    if (
        not coincide(tensor, pool.indices)
        or not draft.is_private(tensor, first, then)
        or pool.x.shape != gradient.dx.shape
    ):
        return None
    indices = scratch(tensor.shape, "uint8", pool.y.order)
    problems = {node: replace(node.problem, indices=indices) for node in (first, then)}
    if allowed := all(draft.allows(problem, node.options) for node, problem in problems.items()):
        draft.rewrite(problems)
    return allowed


def accumulate_gradient(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """Where two gradients are summed, a product's or a lookup's is added to the other in place."""
    gradient, total, (written, *_) = first.problem, then.problem, first.writes
    other, result = _addend(total, total.expr, tensor), total.results[0]
    if not other or gradient.accumulate or not draft.is_private(written, first, then) or not is_whole(result):
        return None
    if not is_whole(other) or other.strides != result.strides or len(draft.writers(result.buffer)) > 1:
        return None
    users, stages = draft.users(other.buffer), {node.stage for node in draft.writers(other.buffer)}
    if stages != {then.stage} or any(node.place > then.place for node in users) or first.options != then.options:
        return None
    dx = reindexed(written, tensor, other)
    if not dx or not is_packed(dx) or not draft.can_move(first, then.place, (first, then)):
        return None
    fused = replace(gradient, accumulate=True, **{gradient.outputs[0]: dx})
    later = draft.moved(result, other, [node for node in draft.users(result.buffer) if node is not then])
    if later is None or not draft.allows(fused, first.options):
        return None
    draft.remove(first)
    draft.rewrite({then: fused} | later)
    return True


# These come before elementwise chains are fused, so each Map is still a single op.
FUSIONS = [
    Fusion(Map, BatchNormBackward, slope_into_norm),
    Fusion(BatchNorm, BatchNormBackward, recompute_gate),
    Fusion(Map, GroupNormBackward, slope_into_group_norm),
    Fusion(Conv | Matmul | BatchNorm | GroupNorm, Map, into_epilogue),
    Fusion(MaxPool, MaxPoolBackward, compact_indices),
    Fusion(ConvBackwardInput | Matmul | TakeBackward, Map, accumulate_gradient),
]
CHAIN_FUSIONS = [Fusion(Conv | Matmul, Map, function_into_epilogue)]  # And this comes after.
