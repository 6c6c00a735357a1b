"""Whether arrays share memory."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from .._arrays.host import raw_view
from .._errors import ArgumentError
from ..backend import Tensor

_MAX_WORK = 100_000  # Exact overlap is NP-complete. Real views are decided in a few steps.


def share(first: Tensor, address: int, second: Tensor, other_address: int) -> bool:
    views = raw_view(first, address), raw_view(second, other_address)
    try:
        return np.shares_memory(*views, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


class Hazards:
    """A call's arrays, by their numbers. One that is written may overlap no other, unless both are `unchecked`.

    `written` has each such buffer, with those that it may be exactly.
    """

    def __init__(
        self,
        tensors: Mapping[int, Tensor],
        written: Mapping[Hashable, Collection[Hashable]],
        unchecked: Collection[Hashable],
    ) -> None:
        self._tensors, self._written, self._unchecked = tensors, written, unchecked
        self._spans = [(number, *tensor.span) for number, tensor in tensors.items()]

    def check(self, addresses: Sequence[int]) -> None:
        """Only arrays whose spans cross are compared, so a replay of thousands costs a sort."""
        spans = [(addresses[number] + low, addresses[number] + high, number) for number, low, high in self._spans]
        spans.sort()
        reach, crossing = 0, []
        for span in spans:
            if span[0] >= reach:
                reach, crossing = span[1], [span]
                continue
            crossing = [other for other in crossing if other[1] > span[0]]
            for other in crossing:
                self._compare(*sorted((other[2], span[2])), addresses=addresses)
            reach = max(reach, span[1])
            crossing.append(span)

    def _compare(self, *numbers: int, addresses: Sequence[int]) -> None:
        first, second = numbers if self._tensors[numbers[0]].buffer in self._written else numbers[::-1]
        target, source = self._tensors[first], self._tensors[second]
        if target.buffer not in self._written or (
            target.buffer in self._unchecked and source.buffer in self._unchecked
        ):
            return
        allowed = source.buffer in self._written[target.buffer] or target.buffer in self._written.get(source.buffer, ())
        may_be_same = allowed and (target.shape, target.strides, target.dtype) == (
            source.shape,
            source.strides,
            source.dtype,
        )
        if may_be_same and addresses[first] == addresses[second]:
            return
        if share(target, addresses[first], source, addresses[second]):
            hint = "; it may be exactly that array, but no other part of it" if may_be_same else ""
            raise ArgumentError(f"{target.buffer} overlaps {source.buffer}{hint}")
