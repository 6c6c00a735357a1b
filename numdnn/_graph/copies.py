"""The passes that remove copies, among them those of a concatenation."""

from __future__ import annotations

import math
from collections import defaultdict

from .._ops.attention.problems import Attention, AttentionBackward
from .._ops.conv.problems import Conv, ConvBackwardInput, ConvBackwardWeight
from .._ops.elementwise.problems import Map, Reduce, Transform
from .._ops.matmul.problems import Matmul
from .._ops.norm.problems import BatchNorm, BatchNormBackward
from .._ops.pool.problems import AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward
from ..backend import Problem, Tensor
from ..backend.planner import Scratch
from .draft import Draft, Node
from .maps import copied
from .views import innermost, is_broadcast, is_own, is_whole, translated

# Their kernels read a slice of the channels where it lies. The others would copy it, each for itself.
_TAKE_SLICES = (
    Map,
    Reduce,
    Transform,
    Conv,
    ConvBackwardInput,
    ConvBackwardWeight,
    Matmul,
    Attention,
    AttentionBackward,
    BatchNorm,
    BatchNormBackward,
    MaxPool,
    MaxPoolBackward,
    AvgPool,
    AvgPoolBackward,
)


def _copy_of(node: Node | None) -> tuple[Tensor, Tensor] | None:
    pair = node and copied(node.problem)
    return pair if pair and pair[0].dtype == pair[1].dtype else None


def _is_as_good(problem: Problem, old: Tensor, new: Tensor) -> bool:
    """Whether the problem would read `new` as quickly."""
    is_alike = innermost(old) == innermost(new) and not is_broadcast(new) and new.alignment >= old.alignment
    return is_alike and (old.strides == new.strides or (isinstance(problem, _TAKE_SLICES) and new.ndim < 6))


def write_in_place(draft: Draft) -> None:
    """What is only made to be copied is made where the copy goes. Of several places, the largest buffer wins."""

    def room(node: Node) -> float:
        buffer = node.writes[0].buffer
        return buffer.nbytes if isinstance(buffer, Scratch) else math.inf

    for place in [node.place for node in sorted(filter(_copy_of, draft.nodes()), key=room, reverse=True)]:
        if (node := draft.at(place)) and (pair := _copy_of(node)) and is_whole(pair[0]):
            _write_in_place(draft, node, *pair)


def _write_in_place(draft: Draft, copy: Node, source: Tensor, target: Tensor) -> None:
    users, writers = [node for node in draft.users(source.buffer) if node is not copy], draft.writers(source.buffer)
    if not writers or source.buffer == target.buffer or innermost(source) != innermost(target):
        return
    if any(node.place > copy.place for node in writers):
        return
    if any(node.stage != copy.stage for node in (writers if is_own(target) else users)):
        return
    if not all(_is_as_good(node.problem, source, target) for node in users if node not in writers):
        return
    places = [node.place for node in (*users, copy)]
    if not draft.is_undisturbed(target, (min(places), copy.place), (copy,), by_reads=True):
        return
    if draft.is_undisturbed(target, places, (copy,)) and (problems := draft.moved(source, target, users)):
        draft.remove(copy)
        draft.rewrite(problems)


def join_copies(draft: Draft) -> None:
    """Copies of neighbouring slices, to neighbouring slices, become one."""
    runs = defaultdict(list)
    for node in draft.nodes():
        if pair := _copy_of(node):
            runs[tuple((tensor.buffer, tensor.strides) for tensor in pair)].append(node)
    for nodes in runs.values():
        first, *rest = sorted(nodes, key=lambda node: node.writes[0].offset)
        for node in rest:
            joined = _joined(*zip(_copy_of(first) or (), _copy_of(node) or (), strict=True))
            first = (joined and draft.fuse([first, node], joined)) or node


def _joined(*pairs: tuple[Tensor, Tensor]) -> Transform | None:
    """From two sources, and two targets."""
    first, second = pairs[0]
    for axis, size in enumerate(first.shape):
        shape = (*first.shape[:axis], size + second.shape[axis], *first.shape[axis + 1 :])
        is_next = all(b.offset - a.offset == size * a.strides[axis] * a.itemsize != 0 for a, b in pairs)
        if is_next and second.shape == (*shape[:axis], second.shape[axis], *shape[axis + 1 :]):
            x, y = (a.view(shape, a.strides) for a, _ in pairs)
            return Transform(x=x, y=y)
    return None


def read_in_place(draft: Draft) -> None:
    """A reader of a copy reads the original."""
    for node in draft.nodes():
        views = {}
        for name, tensor in node.reads.items():
            if (copy := draft.producer(tensor, node)) and (pair := _copy_of(copy)):
                view = translated(tensor, pair[1], pair[0])
                if view and _is_as_good(node.problem, tensor, view) and draft.can_reread(pair[0], copy, node):
                    views[name] = view
        if views:
            draft.fuse([node], node.problem.with_tensors(views))
