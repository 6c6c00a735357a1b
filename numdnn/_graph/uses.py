"""Uses: the views that nodes have of one buffer, found by where they lie."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from ..backend import Tensor
from ..backend.tensor import MAX_BYTES

N = TypeVar("N", bound=Hashable)

_FEW = 8  # Nodes that are quicker to compare than to file, and cells that one view is filed in.
_EVERYWHERE = (None,)


class Uses(Generic[N]):
    """A long concatenation has thousands, and comparing each with each would take minutes.

    Its parts repeat with a period, which is the stride outside the joined axis. So a view is filed by its offsets
    within that period, in cells as wide as the smallest part. Views that share no cell share no byte.
    """

    def __init__(self) -> None:
        self.views: dict[N, list[Tensor]] = {}
        self._cells: dict[int | None, dict[N, None]] = defaultdict(dict)
        self._width = self._period = 0  # Bytes. Nothing is filed until they are known.

    def add(self, node: N, view: Tensor) -> None:
        self.views.setdefault(node, []).append(view)
        self._file(node, view)

    def remove(self, node: N) -> None:
        for view in self.views.pop(node, ()):
            for cell in self._cells_of(view):
                self._cells[cell].pop(node, None)

    def near(self, view: Tensor) -> Iterable[N]:
        """The nodes that use a part of it, and perhaps others."""
        if not self._period and len(self.views) > _FEW:
            uses = [(node, own) for node, views in self.views.items() for own in views]
            self._width, self._period = _pattern(min((own for _, own in uses), key=lambda own: own.size))
            for use in uses:
                self._file(*use)
        cells = self._cells_of(view)
        return self.views if not cells or cells is _EVERYWHERE else self._filed((None, *cells))

    def _filed(self, cells: Sequence[int | None]) -> Iterator[N]:
        seen: set[N] = set()
        for node in (node for cell in cells for node in self._cells[cell] if node not in seen):
            seen.add(node)
            yield node

    def _file(self, node: N, view: Tensor) -> None:
        for cell in self._cells_of(view):
            self._cells[cell][node] = None

    def _cells_of(self, view: Tensor) -> Sequence[int | None]:
        if not self._period:
            return ()
        low, high = view.view(view.shape, [s if s * view.itemsize % self._period else 0 for s in view.strides]).span
        start = (view.offset + low) % self._period
        end = start + high - low
        cells = range(start // self._width, (end - 1) // self._width + 1)
        return cells if end <= self._period and len(cells) <= _FEW else _EVERYWHERE


def _pattern(view: Tensor) -> tuple[int, int]:
    """The bytes of its runs of adjacent elements, and those from the start of one to the next."""
    run = 1
    for step, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if step > run:
            return run * view.itemsize, step * view.itemsize
        run += step * (size - 1)
    return run * view.itemsize, MAX_BYTES
