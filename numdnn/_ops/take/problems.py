"""Gathering by indices, and its gradient. The data is `(outer, size, inner)`, and the indices are a vector.

With `from_end`, a negative index counts from the end. On the host the core checks the range of the indices before a
candidate runs. Elsewhere one that is out of range gives NaN, or 0 in other dtypes than floats, and no gradient.
"""

from dataclasses import dataclass

from ...backend._rules import require
from ...backend.problem import Problem
from ...backend.tensor import COMPUTED, FLOATS, Tensor

INDEX_DTYPES = ("int64", "int32")


@dataclass(frozen=True, kw_only=True)
class Take(Problem):
    """`y[i, j, k] = x[i, indices[j], k]`, of any dtype."""

    op = "take"
    outputs = ("y",)

    x: Tensor
    indices: Tensor
    y: Tensor
    from_end: bool = True

    @property
    def bytes_moved(self) -> int:
        return 2 * self.y.nbytes + self.indices.nbytes

    def ranges(self) -> dict[str, tuple[int, int]]:
        return _range(self.x, self.from_end)

    def _check(self) -> None:
        self._expect("x", (None, None, None), COMPUTED)
        self._expect("indices", (None,), INDEX_DTYPES)
        self._expect("y", (self.x.shape[0], self.indices.size, self.x.shape[2]), [self.x.dtype])


@dataclass(frozen=True, kw_only=True)
class TakeBackward(Problem):
    """`dx[i, n, k]` sums `dy[i, j, k]` where `indices[j]` is `n`, in a fixed order. Index `frozen` gets no terms."""

    op = "take_backward"
    outputs = ("dx",)

    dy: Tensor
    indices: Tensor
    dx: Tensor
    from_end: bool = True
    frozen: int = -1
    accumulate: bool = False

    def ranges(self) -> dict[str, tuple[int, int]]:
        return _range(self.dx, self.from_end)

    def _check(self) -> None:
        self._expect("dx", (None, None, None), FLOATS)
        self._expect("indices", (None,), INDEX_DTYPES)
        self._expect("dy", (self.dx.shape[0], self.indices.size, self.dx.shape[2]), [self.dx.dtype])
        require(-1 <= self.frozen < self.dx.shape[1], f"frozen={self.frozen} must be an index of dx, or -1")


def _range(x: Tensor, from_end: bool) -> dict[str, tuple[int, int]]:
    return {"indices": (-x.shape[1] * from_end, x.shape[1] - 1)}
