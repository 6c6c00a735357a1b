"""Operators that take or place elements by their indices."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...backend import Expr, Tensor
from ...backend.expr import apply, cast, where
from ...backend.tensor import dense_strides
from .._folding import known
from .._table import operator
from .._values import (
    along,
    axis_of,
    computed,
    converted,
    is_constant,
    joined,
    listed,
    require,
    reshaped,
    taken,
    values,
)


def counting(size: int, axis: int = 0, rank: int = 1) -> Tensor:
    return along(known(np.arange(size)), axis, rank)


@operator()
def Gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    size = x.shape[axis := axis_of(axis, x.ndim)]
    if not indices.size or not is_constant(indices):
        return taken(x, indices, axis)
    places = values(indices)
    require(-size <= places.min() and places.max() < size, f"an index is out of range for an axis of size {size}")
    places = places.astype(np.int64) % size
    first = int(places.flat[0])
    steps = [int(places.take(1, at).flat[0]) - first if count > 1 else 0 for at, count in enumerate(places.shape)]
    if (places != first + sum(map(np.multiply, np.indices(places.shape, sparse=True), steps))).any():
        return taken(x, indices, axis)
    # Evenly spaced indices, such as one alone or the positions of a sequence, give a view.
    shape, stride = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.strides[axis]
    return x.view(
        shape, (*x.strides[:axis], *(step * stride for step in steps), *x.strides[axis + 1 :]), first * stride
    )


def _at(x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """`x[coordinates]`, which broadcast. One that is out of range gives a place that is too."""
    sizes = x.shape[: len(coordinates)]

    def place(*indices: Expr) -> Expr:
        flat: Expr = sum(
            where(i < 0, i + n, i) * step for i, n, step in zip(indices, sizes, dense_strides(sizes), strict=True)
        )  # type: ignore[assignment]
        for index, size in zip(indices, sizes, strict=True):
            flat = where((index < -size) | (index >= size), math.prod(sizes), flat)
        return flat

    rows = reshaped(x, (math.prod(sizes), *x.shape[len(sizes) :]))
    return Gather(rows, computed(place, *coordinates, dtype="int64"))


@operator()
def GatherElements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    require(indices.ndim == x.ndim, f"indices of shape {indices.shape} do not suit {x.shape}")
    axis = axis_of(axis, x.ndim)
    return _at(x, [indices if at == axis else counting(size, at, x.ndim) for at, size in enumerate(indices.shape)])


@operator()
def GatherND(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    *shape, depth = indices.shape
    fits = 0 < depth <= x.ndim - batch_dims and tuple(shape[:batch_dims]) == x.shape[:batch_dims]
    require(fits, f"indices of shape {indices.shape} do not suit {x.shape}")
    batch = [counting(shape[axis], axis, len(shape)) for axis in range(batch_dims)]
    return _at(x, [*batch, *(indices.slice(-1, k, 1).reshape(*shape) for k in range(depth))])


@operator(reduction=["none"])
def ScatterND(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """With indices that are known, as those of an assignment to a slice are, each row has one source."""
    *shape, depth = indices.shape
    row, count = x.shape[depth:], math.prod(x.shape[:depth])
    require(updates.shape == (*shape, *row), f"updates of shape {updates.shape} do not suit {indices.shape}")
    sources = np.arange(count).reshape(x.shape[:depth])
    sources[(*np.moveaxis(values(indices), -1, 0), ...)] = count + np.arange(math.prod(shape)).reshape(shape)
    rows = joined([reshaped(x, (count, *row)), reshaped(updates, (math.prod(shape), *row))], 0)
    return Gather(rows, known(sources))


@operator()
def Trilu(x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    def kept(x: Expr, row: Expr, column: Expr, k: Expr) -> Expr:
        return where(column - row >= k if upper else column - row <= k, x, 0)

    return computed(kept, x, counting(x.shape[-2], 0, 2), counting(x.shape[-1]), (k or known(0)).reshape())


@operator()
def EyeLike(x: Tensor, dtype: str | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return converted(known(np.eye(rows, columns, k, bool)), dtype or x.dtype)


@operator()
def OneHot(indices: Tensor, depth: Tensor, choices: Tensor, axis: int = -1, *, wraps: bool = False) -> Tensor:
    (count,), rank = map(int, listed(depth)), indices.ndim + 1
    axis, (off, on) = axis_of(axis, rank), (choices.reshape(2).slice(0, at, 1) for at in range(2))

    def chosen(on: Expr, off: Expr, index: Expr, place: Expr) -> Expr:
        index = cast(index, "int64")
        return where(apply("equal", where(index < 0, index + count * wraps, index), place), on, off)

    spread = reshaped(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    return computed(chosen, on, off, spread, counting(count, axis, rank))


@operator("OneHot", since=11)
def OneHot11(indices: Tensor, depth: Tensor, choices: Tensor, axis: int = -1) -> Tensor:
    return OneHot(indices, depth, choices, axis, wraps=True)
