"""The fusions that skip a cast or a sum altogether."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from .._ops.elementwise.problems import Map, Reduce, Transform
from .._ops.group_norm.problems import GroupNorm, GroupNormBackward
from .._ops.layer_norm.problems import LayerNorm, LayerNormBackward
from .._ops.norm.problems import BatchNormBackward
from .._ops.softmax.problems import CrossEntropy
from ..backend import Problem, Tensor, Tensors
from ..backend.expr import cast, operand
from .draft import Draft, Node
from .fusions import Fusion
from .maps import as_map, copied
from .views import coincide, is_whole, reindexed, translated

_HALVES = ("float16", "bfloat16")


def stay_narrow(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """A norm between a cast to float32 and one back, as autocast has it. Its kernels compute in float32 anyway."""
    pair = copied(first.problem)
    if not pair or pair[0].dtype not in _HALVES or pair[1].dtype != "float32":
        return None
    half, views, casts = pair[0].dtype, {}, []
    for name, wide in then.tensors.items():
        if name in ("x", "dy") and (source := draft.producer(wide, then)) and (pair := copied(source.problem)):
            views[name] = draft.can_reread(pair[0], source, then) and translated(wide, pair[1], pair[0])
        elif name in ("y", "dx"):
            casts.append(reader := next((node for node in draft.users(wide.buffer) if node is not then), then))
            pair = copied(reader.problem)
            views[name] = pair and draft.is_private(wide, then, reader) and reindexed(wide, *pair)
    is_narrow = all(view and view.dtype == half for view in views.values())
    return is_narrow and draft.fuse([then, *casts], then.problem.with_tensors(views))


def read_narrow(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """Cross-entropy reads the logits that were widened for it, and layer norm's gradient its `dy`."""
    pair, problem = copied(first.problem), then.problem
    if not pair or pair[0].dtype not in _HALVES or pair[1].dtype != "float32":
        return None
    if not (view := draft.can_reread(pair[0], first, then) and translated(tensor, pair[1], pair[0])):
        return None
    if isinstance(problem, CrossEntropy):
        return draft.fuse([then], replace(problem, x=view))
    return tensor is problem.dy and draft.fuse([then], replace(problem, dy=view, narrow=True))


def write_narrow(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """Layer norm stores the halves that a product is to read."""
    pair, norm = copied(then.problem), first.problem
    if not pair or pair[0].dtype != "float32" or pair[1].dtype not in _HALVES or tensor.buffer != norm.y.buffer:
        return None
    y = draft.is_private(norm.y, first, then) and reindexed(norm.y, *pair)
    return y and draft.fuse([first, then], replace(norm, y=y, narrow=True))


def share_cast(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """Autocast narrows a value anew for each product that reads it, as for queries, keys and values."""

    def result(node: Node) -> Tensor | None:
        pair = copied(node.problem)
        if not pair or not coincide(pair[0], tensor) or pair[1].dtype == tensor.dtype or node.stage != then.stage:
            return None
        return pair[1] if is_whole(pair[1]) and len(draft.writers(pair[1].buffer)) == 1 else None

    if not (own := result(then)):
        return None
    earlier = (result(node) for node in draft.users(tensor.buffer) if first.place < node.place < then.place)
    shared = next((other for other in earlier if other == own), None)
    problems = shared and draft.moved(own, shared, [node for node in draft.users(own.buffer) if node is not then])
    if problems:
        draft.remove(then)
        draft.rewrite(problems)
    return problems


def scale_terms(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """A mean is a sum of scaled terms, where their roundings cannot show: the mean of ones must be 1."""
    total, after = first.problem, as_map(then.problem)
    scaling = after.expr
    if scaling.op not in ("multiply", "divide") or [term.op for term in scaling.arguments] != ["operand", "number"]:
        return None
    factor = scaling.arguments[1].detail
    is_mean = 0 < factor < 1 if scaling.op == "multiply" else 1 < factor < 2**53  # So that no term overflows.
    if not is_mean or total.expr.type != scaling.type or not draft.is_private(total.results[0], first, then):
        return None
    if math.frexp(factor)[0] != 0.5 and after.results[0].dtype not in _HALVES:
        return None
    result = reindexed(total.results[0], tensor, after.results[0])
    scaled = total.expr * (factor if scaling.op == "multiply" else 1 / factor)
    return result and draft.fuse([first, then], replace(total, results=Tensors([result]), expr=scaled))


def skip_zero_sum(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    """A norm that takes away each channel's own mean has an input gradient that sums to 0 over that channel.

    That is the gradient of a bias before the norm. It is NaN where the norm's own sums are not finite.
    """
    norm, total = first.problem, then.problem
    is_centred = norm.training if isinstance(norm, BatchNormBackward) else norm.mean.shape == norm.x.shape[:2]
    if not (is_centred and norm.dx and norm.dweight and norm.dbias) or total.expr is not operand(0, tensor.dtype):
        return None
    (result,) = total.results
    spread = reindexed(norm.dx, tensor, result.broadcast(tensor.shape))
    if not spread or any(spread.strides[:1] + spread.strides[2:]) or result.size != norm.dx.shape[1]:
        return None
    vectors = [vector for vector in (norm.dweight, norm.dbias, norm.rstd, norm.weight) if vector and vector.ndim == 1]
    if not all(draft.can_reread(vector, first, then, left=True) for vector in vectors):
        return None
    zero = cast(sum(operand(k, v.dtype) * 0.0 for k, v in enumerate(vectors)), total.expr.type)  # type: ignore[arg-type]
    sums = spread.view(spread.shape[1:2], spread.strides[1:2])
    return draft.fuse([then], Map(inputs=Tensors(vectors), results=Tensors([sums]), expr=zero))


SHORTCUTS = [
    Fusion(Problem, Map | Transform, share_cast),
    Fusion(Map | Transform, LayerNorm | LayerNormBackward | GroupNorm | GroupNormBackward, stay_narrow),
    Fusion(Map | Transform, CrossEntropy | LayerNormBackward, read_narrow),
    Fusion(LayerNorm, Map | Transform, write_narrow),
    Fusion(Reduce, Map | Transform, scale_terms),
    Fusion(BatchNormBackward | GroupNormBackward, Reduce, skip_zero_sum),
]
