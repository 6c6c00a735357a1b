"""The pass that keeps the rows of products and layer norms adjacent in the elementwise work between them.

A framework hands on any memory order that it meets, so one transposed value would turn a whole stream of residuals.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from .._ops.elementwise.problems import Map, Reduce, Transform
from .._ops.layer_norm.problems import LayerNorm, LayerNormBackward
from .._ops.matmul.problems import Matmul
from ..backend import Tensor
from ..backend.planner import scratch
from .draft import Draft, Node, Place
from .layouts import alike, whole_of
from .maps import copied
from .views import innermost, is_own, is_packed

_ELEMENTWISE = Map | Reduce | Transform


def keep_rows(draft: Draft) -> None:
    """Their order spreads through the scratch that only elementwise work uses. What is left is transposed once."""
    layers = (n for n in draft.nodes(Matmul | LayerNorm | LayerNormBackward) if n.writes[0].ndim == 2)
    pending = list(
        dict.fromkeys(tensor.buffer for node in layers for tensor in node.tensors.values() if is_own(tensor))
    )
    settled, orders = set(pending), {}
    for buffer in pending:  # It grows.
        for place in [node.place for node in draft.users(buffer) if isinstance(node.problem, _ELEMENTWISE)]:
            node = draft.at(place)
            assert node is not None
            whole = [t for t in alike(node) if t.size == max(other.size for other in node.tensors.values())]
            if place in orders or not (model := next((t for t in whole if t.buffer == buffer), None)):
                continue
            orders[place] = model
            for tensor in whole:
                if is_own(tensor) and tensor.buffer not in settled and (home := _turned(draft, tensor, model)):
                    settled.add(home)
                    pending.append(home)
    _transpose_once(draft, orders)


def _turned(draft: Draft, tensor: Tensor, model: Tensor) -> Hashable:
    """The buffer in which it runs as the model does, if it can."""
    users = draft.users(tensor.buffer)
    if not all(isinstance(node.problem, _ELEMENTWISE) for node in users):
        return None
    if innermost(tensor) == innermost(model):
        return tensor.buffer
    old = whole_of(tensor, [view for node in users for view in alike(node) if view.buffer == tensor.buffer])
    if not old or not (problems := draft.moved(old, new := scratch(old.shape, old.dtype, model.order), users)):
        return None
    draft.rewrite(problems)
    return new.buffer


def _transpose_once(draft: Draft, models: dict[Place, Tensor]) -> None:
    """For the caller's arrays. The readers of one share a copy, and a result is copied from scratch."""
    copies: dict[Hashable, tuple[Tensor, Node]] = {}
    reads = Counter(
        (node.stage, t.buffer) for node in draft.nodes() if node.place in models for t in node.reads.values()
    )
    for place, model in sorted(models.items(), key=lambda pair: pair[0]):
        node, views = draft.at(place), dict[str, Tensor]()
        if node is None or not draft.allows(node.problem, node.options):
            continue
        for name, tensor in node.tensors.items():
            if (
                is_own(tensor)
                or tensor.shape != model.shape
                or innermost(tensor) == innermost(model)
                or not is_packed(tensor)
            ):
                continue
            room = scratch(tensor.shape, tensor.dtype, model.order)
            if node.problem.writes(name):
                if isinstance(node.problem, Map) and len(node.writes) == 1 and not copied(node.problem):
                    draft.add_before(node.problem.with_tensors(views | {name: room}), node)
                    draft.rewrite({node: Transform(x=room, y=tensor)})
                    views = {}
            elif reads[node.stage, tensor.buffer] > 1:
                key = node.stage, tensor.buffer, tensor.offset, tensor, model.order
                if key not in copies or not draft.can_reread(tensor, copies[key][1], node):
                    copies[key] = room, draft.add_before(Transform(x=tensor, y=room), node)
                views[name] = copies[key][0]
        if views:
            draft.rewrite({node: node.problem.with_tensors(views)})
