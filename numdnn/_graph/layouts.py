"""The pass that chooses one memory order for the graph's own images."""

from __future__ import annotations

from collections.abc import Hashable

from .._ops.conv.problems import Conv, ConvBackwardInput, ConvBackwardWeight
from .._ops.elementwise.problems import Map, Reduce, Transform, Zero
from ..backend import CHANNELS_LAST, Order, Tensor
from ..backend.planner import scratch
from .draft import Draft, Node
from .views import is_broadcast, is_own, is_whole, translated

_IMAGE_AXES, _WEIGHT_AXES = 5, 6


def choose_layouts(draft: Draft) -> None:
    """Dense convolutions want their channels last. That order spreads from them, through the nodes that share it."""
    pending: list[tuple[Tensor, Order]] = []
    for node in draft.nodes(Conv | ConvBackwardInput | ConvBackwardWeight):
        weight = next(tensor for tensor in node.tensors.values() if tensor.ndim == _WEIGHT_AXES)
        if weight.shape[2] > 1:
            pending += [(tensor, CHANNELS_LAST) for tensor in alike(node)]
    homes: dict[Hashable, tuple[Tensor, Tensor]] = {}
    tried = set()
    for tensor, order in pending:  # It grows.
        if not is_own(tensor) or tensor.buffer in homes or (tensor.buffer, tensor.strides) in tried:
            continue
        tried.add((tensor.buffer, tensor.strides))
        views = [
            (node, view) for node in draft.users(tensor.buffer) for view in alike(node) if view.buffer == tensor.buffer
        ]
        if (whole := whole_of(tensor, [view for _, view in views])) is None:
            continue
        homes[tensor.buffer] = whole, scratch(whole.shape, whole.dtype, order)
        for node, view in views:
            if (new := translated(view, *homes[tensor.buffer])) and _tells_order(new, alike(node)):
                pending += [(other, new.order) for other in alike(node)]
    for old, new in homes.values():
        if old.strides != new.strides and (problems := draft.moved(old, new, draft.users(old.buffer))):
            draft.rewrite(problems)


def whole_of(part: Tensor, views: list[Tensor]) -> Tensor | None:
    """All of its buffer, with its axes. A view that shows that may have other axes of size 1."""
    for view in filter(is_whole, (part, *views)):
        sizes = dict(zip(view.strides, view.shape, strict=True)) | {0: 1}
        if sizes.keys() == {0, *part.strides}:
            return view.view([sizes[step] for step in part.strides], part.strides)
    return None


def alike(node: Node) -> list[Tensor]:
    """The tensors that its kernels would have in one order."""
    is_elementwise = isinstance(node.problem, Map | Reduce | Transform | Zero)
    return [t for t in node.tensors.values() if not is_broadcast(t) and (is_elementwise or t.ndim == _IMAGE_AXES)]


def _tells_order(tensor: Tensor, others: list[Tensor]) -> bool:
    """An axis of size 1 has no place in an order."""
    return all(size > 1 or all(other.shape[axis] == 1 for other in others) for axis, size in enumerate(tensor.shape))
