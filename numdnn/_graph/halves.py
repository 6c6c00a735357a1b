"""The pass by which values that only move between two casts do so as halves."""

from __future__ import annotations

from collections.abc import Collection, Hashable

from .._ops.elementwise.problems import Transform
from .._ops.layer_norm.problems import LayerNorm, LayerNormBackward
from ..backend import Tensor
from ..backend.planner import Scratch, scratch
from .draft import Draft, Node
from .maps import copied
from .views import is_whole


def move_halves(draft: Draft) -> None:
    """Scratch of float32 that is only ever narrowed, or that holds only widened halves, becomes halves itself.

    So the cast passes through the copies of a roll or a permutation, until it meets a layer norm, which takes it in.
    """
    for backwards in (True, False):
        tried = set()
        for pair in filter(None, (copied(node.problem) for node in draft.nodes(backwards=backwards))):
            wide, half = pair if backwards else pair[::-1]
            if wide.dtype == "float32" and half.itemsize == 2 and wide.buffer not in tried:
                tried.add(wide.buffer)
                _narrow(draft, wide.buffer, half.dtype, is_read=backwards)


def _narrow(draft: Draft, buffer: Hashable, half: str, is_read: bool) -> None:
    """`is_read` says whether the casts are the buffer's readers, or its writers."""
    writers = list(draft.writers(buffer))
    readers = [node for node in draft.users(buffer) if node not in writers]
    casts, others = (readers, writers) if is_read else (writers, readers)
    if not isinstance(buffer, Scratch) or not _are_copies(casts, is_read, half):
        return
    room = scratch((buffer.nbytes // 4,), half)

    def narrowed(tensor: Tensor) -> Tensor:
        return room.view(tensor.shape, tensor.strides, tensor.offset // 4) if tensor.buffer == buffer else tensor

    is_moved, whole = _are_copies(others, not is_read, "float32"), _normed(others, buffer, casts)
    if not is_moved and not whole:
        return
    if any(t.dtype != "float32" for node in (*casts, *others) for t in node.tensors.values() if t.buffer == buffer):
        return
    nodes = casts + others * is_moved
    problems = {
        node: node.problem.with_tensors({name: narrowed(t) for name, t in node.tensors.items()}) for node in nodes
    }
    if all(draft.allows(problem, node.options) for node, problem in problems.items()):
        draft.rewrite(problems)
        if whole:
            x, y = (whole, narrowed(whole)) if is_read else (narrowed(whole), whole)
            draft.add_before(Transform(x=x, y=y), min(casts, key=lambda node: node.place) if is_read else others[0])


def _are_copies(nodes: Collection[Node], side: bool, dtype: str) -> bool:
    """Whether there are some, and each has that dtype for its source, or with `side` for its target."""
    return bool(nodes) and all((pair := copied(node.problem)) and pair[side].dtype == dtype for node in nodes)


def _normed(nodes: list[Node], buffer: Hashable, casts: list[Node]) -> Tensor | None:
    """All of the buffer, if it is a norm's `y` or `dy`, and the casts are more than the plain one that it takes in."""
    if len(nodes) != 1:
        return None
    problem, sides = nodes[0].problem, [tensor.strides for tensor in casts[0].tensors.values()]
    tensor = (
        problem.y if isinstance(problem, LayerNorm) else problem.dy if isinstance(problem, LayerNormBackward) else None
    )
    is_plain = len(casts) == 1 and sides[0] == sides[1]
    is_near = all(cast.stage == nodes[0].stage for cast in casts)
    return tensor if tensor and tensor.buffer == buffer and is_whole(tensor) and is_near and not is_plain else None
