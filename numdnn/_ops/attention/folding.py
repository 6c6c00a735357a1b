"""From arrays with any number of leading axes, which may broadcast, to the five axes of attention's problems."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._runtime.description import Description
from ...backend import Tensor
from ...backend.expr import operand
from ...backend.planner import scratch
from ...backend.tensor import Shape
from ..elementwise.mapping import problem_of

_OWN_AXES = 3  # Heads, length and size.


class Folding(NamedTuple):
    """The axes of `batch` before `split` become the outer one, and the others the inner one."""

    batch: Shape
    split: int

    @classmethod
    def of(cls, batch: Shape, tensors: Sequence[Tensor], mask: Tensor | None) -> Folding:
        """The one that copies least."""

        def copied(folding: Folding) -> int:
            views = [folding._spread(tensor, tensor is mask) for tensor in (*tensors, mask) if tensor]
            return sum(view.size for view in views if folding._folded(view) is None)

        return min((cls(batch, split) for split in range(max(len(batch), 1))[::-1]), key=copied)

    def read(self, call: Description, tensor: Tensor, is_mask: bool = False) -> Tensor:
        view = self._spread(tensor, is_mask)
        return self._folded(view) or call.copy(view).reshape(*self._shape(view))

    def write(self, call: Description, tensor: Tensor, is_mask: bool = False) -> Tensor:
        """The gradient of an array that was broadcast is summed into it at the end."""
        view = self._spread(tensor, is_mask)
        if view.size == tensor.size:
            return self._folded(view) or call.staged(view).reshape(*self._shape(view))
        whole = scratch(view.shape, view.dtype)
        call.run_last(problem_of(whole.shape, [whole], (tensor, operand(0, whole.dtype))))
        return whole.reshape(*self._shape(view))

    def _spread(self, tensor: Tensor, is_mask: bool) -> Tensor:
        """With all the batch's axes. A mask keeps its size of 1 on either part that it repeats over."""
        shape = (1,) * (len(self.batch) + _OWN_AXES - tensor.ndim) + tensor.shape
        own, parts = shape[:-_OWN_AXES], (slice(self.split), slice(self.split, None))
        outer, inner = (own[part] if is_mask and math.prod(own[part]) == 1 else self.batch[part] for part in parts)
        return tensor.broadcast((*outer, *inner, *shape[-_OWN_AXES:]))

    def _shape(self, view: Tensor) -> Shape:
        outer, inner = view.shape[: self.split], view.shape[self.split : -_OWN_AXES]
        return (math.prod(outer), math.prod(inner), *view.shape[-_OWN_AXES:])

    def _folded(self, view: Tensor) -> Tensor | None:
        return view.try_reshape(self._shape(view))
