"""Questions about views of one buffer."""

from __future__ import annotations

from operator import mul

from .._runtime import overlap
from ..backend import Tensor, coalesce
from ..backend.planner import Scratch
from ..backend.tensor import overlaps_itself

_SOMEWHERE = 1 << 62  # An address for a buffer, of which nothing is read.


def is_own(tensor: Tensor) -> bool:
    return isinstance(tensor.buffer, Scratch)


def is_whole(tensor: Tensor) -> bool:
    """Whether it is all of a scratch buffer, and has each element once."""
    return isinstance(tensor.buffer, Scratch) and tensor.nbytes == tensor.buffer.nbytes and is_packed(tensor)


def is_packed(tensor: Tensor) -> bool:
    """Dense, in any order."""
    return tensor.is_dense(tensor.order)


def is_broadcast(tensor: Tensor) -> bool:
    return any(size > 1 and not step for size, step in zip(tensor.shape, tensor.strides, strict=True))


def coincide(first: Tensor | None, second: Tensor | None) -> bool:
    """Equality ignores where a tensor lies, and this does not."""
    if first is None or second is None:
        return first is second
    return first == second and (first.buffer, first.offset) == (second.buffer, second.offset)


def meet(first: Tensor, second: Tensor) -> bool:
    """Whether two views of one buffer share a byte."""
    if first.offset == second.offset or is_whole(first) or is_whole(second):
        return True
    return overlap.share(first, _SOMEWHERE + first.offset, second, _SOMEWHERE + second.offset)


def innermost(tensor: Tensor) -> int | None:
    """The axis that moves fastest."""
    return next((axis for axis in reversed(tensor.order) if tensor.strides[axis]), None)


def translated(view: Tensor, old: Tensor, new: Tensor) -> Tensor | None:
    """The view that takes from `new` what `view` takes from `old`, which has the shape of `new`.

    None if `view` reaches outside `old`, or if no strides can say it.
    """
    if (view.buffer, view.dtype) != (old.buffer, old.dtype):
        return None
    if (view.shape, view.strides, view.offset) == (old.shape, old.strides, old.offset):
        return new
    if is_broadcast(old) or min(old.strides, default=0) < 0:
        return None
    old, new = coalesce(old.permute(*old.order), new.permute(*old.order))

    def digits(distance: int) -> list[int] | None:
        """How many steps on each axis of `old` go so far."""
        counts = []
        for step in old.strides:
            count, distance = divmod(distance, step) if step else (0, distance)
            counts.append(count)
        return None if distance or min(counts) < 0 else counts

    start, rest = divmod(view.offset - old.offset, old.itemsize)
    found = [counts for distance in (start, *view.strides) if (counts := digits(distance))]
    if rest or len(found) <= view.ndim:
        return None
    reaches = (1, *(size - 1 for size in view.shape))
    if any(sum(map(mul, reaches, steps)) >= size for size, *steps in zip(old.shape, *found, strict=True)):
        return None
    start, *strides = (sum(map(mul, counts, new.strides)) for counts in found)
    return new.view(view.shape, strides, start)


def reindexed(view: Tensor, old: Tensor, new: Tensor) -> Tensor | None:
    """As `translated`, but only if `view` has each element of `old` once."""
    return translated(view, old, new) if view.size == old.size and not overlaps_itself(view) else None
