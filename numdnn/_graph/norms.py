"""The fusions that move a batch norm's work into the convolution before it, or into a sum after it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from .._ops.conv.problems import Conv
from .._ops.elementwise.problems import Map, Reduce
from .._ops.norm.problems import BatchNorm, Moments
from ..backend import IDENTITY, Tensor, Tensors
from ..backend.expr import activated, apply, operand, together
from ..backend.planner import scratch
from .draft import Draft, Node
from .fusions import Fusion
from .maps import assembled, is_stepped
from .views import coincide, innermost, is_own, translated


def into_scales(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """Outside training, a norm is a scale and a bias for the convolution before it."""
    conv, norm = first.problem, then.problem
    is_bare = conv.activation == IDENTITY and not (conv.scales or conv.residual or conv.accumulate)
    if norm.training or not is_bare or type(conv) is not Conv or not coincide(conv.y, norm.x):
        return None
    if (
        not norm.eps
        or innermost(norm.y) != innermost(conv.y)
        or (norm.residual and norm.residual.buffer == norm.x.buffer)
    ):
        return None  # Without eps a scale may be infinite, and the bias then NaN.
    if not all(draft.is_private(t, first, then) for t in (conv.y, norm.mean, norm.rstd)):
        return None
    factors = _factors(conv, norm)
    scales, bias = factors.results
    fused = replace(conv, scales=scales, bias=bias, residual=norm.residual, activation=norm.activation, y=norm.y)
    if node := draft.allows(factors, then.options) and draft.fuse([first, then], fused):
        draft.add_before(factors, node)
    return node


def _factors(conv: Conv, norm: BatchNorm) -> Map:
    present = [tensor for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias, conv.bias) if tensor]
    mean, variance, *rest = (operand(place, tensor.dtype) for place, tensor in enumerate(present))
    weight, shift, bias = (
        rest.pop(0) if t else absent for t, absent in ((norm.weight, 1), (norm.bias, 0), (conv.bias, 0))
    )
    scale = weight / apply("sqrt", variance + norm.eps)
    results = Tensors(scratch(norm.mean.shape, norm.mean.dtype) for _ in range(2))
    return Map(inputs=Tensors(present), results=results, expr=together(scale, (bias - mean) * scale + shift))


NORM_FUSIONS = [Fusion(Conv, BatchNorm, into_scales)]


def recompute_result(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """A norm's result is not kept for a later stage's sum alone, as a squeeze's gradient is. That reads `x` instead."""
    norm, total = first.problem, then.problem
    readers = [node for node in draft.users(norm.y.buffer) if node.stage > first.stage]
    is_kept = any(node.place > then.place for node in draft.users(norm.x.buffer))
    if readers != [then] or not is_kept or not is_own(norm.y) or norm.residual:
        return None
    # A comparison or a floor would miss the rounding.
    if is_stepped(total.expr) or any(term.type == "bool" for term in total.expr.terms()):
        return None
    vectors = [t for t in (norm.mean, norm.rstd, norm.weight, norm.bias) if t]
    is_left = all(draft.can_reread(t, first, then, left=True) for t in vectors)
    if not (is_left and draft.can_reread(norm.x, first, then)):
        return None
    sources = norm.x, *(t.reshape(t.size, 1, 1, 1).broadcast(norm.x.shape) for t in vectors)
    views: Any = [translated(tensor, norm.y, t) for t in sources]
    if None in views:
        return None
    x, mean, rstd, *rest = (operand(place, t.dtype) for place, t in enumerate(sources, len(total.inputs)))
    weight, bias = (rest.pop(0) if t else absent for t, absent in ((norm.weight, 1), (norm.bias, 0)))
    y = activated(norm.activation, (x - mean) * (rstd * weight) + bias)
    terms = total.expr.given({k: y for k, t in enumerate(total.inputs) if coincide(t, tensor)}).results
    return draft.fuse([then], assembled(total, [*total.inputs, *views], list(zip(total.results, terms, strict=True))))


SUM_FUSIONS = [Fusion(BatchNorm, Reduce, recompute_result)]  # This comes once the sums have taken in their Maps.


def share_moments(draft: Draft) -> None:
    """A channel's moments are found once, and by the convolution that makes it if that can.

    Norms that read the leading channels of one concatenation, as DenseNet's do, share one array of them.
    """
    readers = defaultdict(list)
    for node in draft.nodes(BatchNorm):
        if node.problem.training and not node.problem.moments:
            x = node.problem.x
            readers[x.buffer, x.offset, x.strides, x.dtype, x.shape[0], x.shape[2:]].append(node)
    for nodes in readers.values():
        _share_moments(draft, nodes)


def _share_moments(draft: Draft, nodes: list[Node]) -> None:
    first, known = nodes[0], 0
    moments = scratch((2, max(node.problem.x.shape[1] for node in nodes)), first.problem.mean.dtype)
    since = first.place
    for node in nodes:
        x = node.problem.x
        given, fresh = replace(node.problem, moments=moments.slice(1, 0, x.shape[1])), x.shape[1] - known
        if known and not draft.is_undisturbed(x.slice(1, 0, known), (since, node.place), ()):
            return
        if not draft.allows(given, node.options):
            return
        if fresh > 0:
            rest = Moments(x=x.slice(1, known, fresh), moments=moments.slice(1, known, fresh))
            if not _into_producer(draft, rest, node):
                if len(nodes) == 1 or not draft.allows(rest, node.options):
                    return
                draft.add_before(rest, node)
        draft.rewrite({node: given})
        known, since = max(known, x.shape[1]), node.place


def _into_producer(draft: Draft, problem: Moments, reader: Node) -> Node | None:
    node = draft.producer(problem.x, reader)
    if node and type(node.problem) is Conv and not node.problem.moments and coincide(node.problem.y, problem.x):
        return draft.fuse([node], replace(node.problem, moments=problem.moments))
    return None
