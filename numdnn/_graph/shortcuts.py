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
from ..backend import Tensor, Tensors
from ..backend.expr import cast, operand
from .draft import Draft, Node
from .fusions import Fusion
from .maps import as_map, copied
from .views import reindexed, translated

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
    """Cross-entropy reads the logits that were widened for it."""
    pair = copied(first.problem)
    if not pair or pair[0].dtype not in _HALVES or pair[1].dtype != "float32":
        return None
    x = draft.can_reread(pair[0], first, then) and translated(tensor, pair[1], pair[0])
    return x and draft.fuse([then], replace(then.problem, x=x))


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
    """In training, each channel of batch norm's input gradient sums to 0, or to NaN where its own sums are not finite.

    That is the gradient of a bias before the norm.
    """
    norm, total = first.problem, then.problem
    if not (norm.training and norm.dx and norm.dweight and norm.dbias) or total.expr is not operand(0, tensor.dtype):
        return None
    (result,) = total.results
    spread = reindexed(norm.dx, tensor, result.broadcast(tensor.shape))
    if not spread or any(spread.strides[:1] + spread.strides[2:]) or result.size != norm.dx.shape[1]:
        return None
    vectors = [vector for vector in (norm.dweight, norm.dbias, norm.rstd, norm.weight) if vector]
    if not all(draft.can_reread(vector, first, then, left=True) for vector in vectors):
        return None
    zero = cast(sum(operand(k, v.dtype) * 0.0 for k, v in enumerate(vectors)), total.expr.type)  # type: ignore[arg-type]
    sums = spread.view(spread.shape[1:2], spread.strides[1:2])
    return draft.fuse([then], Map(inputs=Tensors(vectors), results=Tensors([sums]), expr=zero))


SHORTCUTS = [
    Fusion(Map | Transform, LayerNorm | LayerNormBackward | GroupNorm | GroupNormBackward, stay_narrow),
    Fusion(Map | Transform, CrossEntropy, read_narrow),
    Fusion(Reduce, Map | Transform, scale_terms),
    Fusion(BatchNormBackward, Reduce, skip_zero_sum),
]
