"""Embeddings, and the other ops that make indices, or read or add at them. Most are `take`, or its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ....backend import FLOATS, Expr, Tensor
from ....backend.expr import INDEX, cast, where
from ....backend.planner import scratch
from ....backend.problems.scan import Scan
from ....backend.problems.take import INDEX_DTYPES
from ..site import Site, require, rule

aten = torch.ops.aten

_ZEROS = (aten.zeros.default, aten.new_zeros.default, aten.zeros_like.default)


class _Lookup(NamedTuple):
    """`take(x.reshape(shape), indices, axis)`."""

    shape: tuple[int, ...]
    indices: Tensor
    axis: int = 0
    from_end: bool = False

    @property
    def taken(self) -> tuple[int, ...]:
        return (*self.shape[: self.axis], *self.indices.shape, *self.shape[self.axis + 1 :])


def _as(site: Site, x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.try_reshape(shape) or site.dense(x).reshape(*shape)


def _take(site: Site, x: Tensor, lookup: _Lookup) -> None:
    y = site.result
    target = y.try_reshape(lookup.taken) or scratch(lookup.taken, y.dtype)
    site.call("take", (_as(site, x, lookup.shape), lookup.indices), lookup.axis, lookup.from_end, -1, out=target)
    if target.buffer is not y.buffer:
        site.copy(target.reshape(*y.shape), y)


def _scatter(site: Site, source: Tensor, lookup: _Lookup, total: Tensor, frozen: int = -1) -> None:
    require(total.dtype in FLOATS and source.dtype == total.dtype, "numdnn has it only for floats of one dtype")
    dx, dy, (_, indices, *attributes) = total.reshape(*lookup.shape), _as(site, source, lookup.taken), lookup
    site.pull("take", (dx, indices), *attributes, frozen, dy=dy, saved=(indices,), x=dx)


def _add(site: Site, x: Tensor, source: Tensor, lookup: _Lookup, alpha: float = 1) -> None:
    """A gradient is added to zeros, which need not be read."""
    y = site.result
    is_alone = getattr(site.node.args[0], "target", None) in _ZEROS and alpha == 1 and y.is_dense()
    _scatter(site, source, lookup, total := y if is_alone else scratch(y.shape, y.dtype))
    if not is_alone:
        site.map(y, lambda x, total: x + (total if alpha == 1 else total * alpha), x, total)


def _joined(site: Site, sizes: Sequence[int], indices: Sequence[Tensor], from_end: bool) -> Tensor:
    """One index for several axes. It is out of range if one of its parts is."""

    def flat(*parts: Expr) -> Expr:
        total: Any = 0
        inside: Any = True
        for size, given in zip(sizes, parts, strict=True):
            index = where(given < 0, given + size, given) if from_end else given
            total, inside = index + total * size, (index >= 0) & (index < size) & inside
        return where(inside, total, math.prod(sizes))

    return site.map(scratch(torch.broadcast_shapes(*(index.shape for index in indices)), "int64"), flat, *indices)


def _count(site: Site, start: float, step: float) -> None:
    require(isinstance(start, int | float) and isinstance(step, int | float), "a number is complex")
    is_whole = isinstance(start + step, int)
    require(is_whole or site.result.dtype in FLOATS, "it counts integers by fractions")
    site.map(site.result, lambda: (INDEX if is_whole else cast(INDEX, "float64")) * step + start)


rule("arange.default")(lambda site, *_: _count(site, 0, 1))
rule("arange.start")(lambda site, start, *_: _count(site, start, 1))
rule("arange.start_step")(lambda site, start, _, step, *__: _count(site, start, step))


@rule("cumsum.default")
def cumsum(site: Site, x: Tensor, axis: int, _: Any) -> None:
    """Models find positions so. Its kernels are too plain for long sums of floats."""
    y = site.result
    require(y.dtype == "int64" and x.dtype not in FLOATS and x.ndim, "numdnn has it only for integers")
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis:][1:])
    site.run(Scan(x=site.dense(x, y.dtype).reshape(*shape), y=y.reshape(*shape)))


@rule("embedding.default")
def embedding(site: Site, weight: Tensor, indices: Tensor, *_: Any) -> None:
    _take(site, weight, _Lookup(weight.shape, indices))


@rule("embedding_dense_backward.default")
def embedding_backward(site: Site, dy: Tensor, indices: Tensor, _: int, padding: int, by_frequency: bool) -> None:
    require(not by_frequency, "its gradient is scaled by frequency")
    require(-1 <= padding < site.result.shape[0], "its padding_idx is no row")
    _scatter(site, dy, _Lookup(site.result.shape, indices), site.result, padding)


def _selection(x: Tensor, axis: int, index: Tensor) -> _Lookup:
    require(x.ndim, "its input has no axes")
    return _Lookup(x.shape, index, axis % x.ndim)


rule("index_select.default")(lambda site, x, *others: _take(site, x, _selection(x, *others)))


@rule("index_add.default")
def index_add(site: Site, x: Tensor, axis: int, index: Tensor, source: Tensor, alpha: float) -> None:
    _add(site, x, source, _selection(x, axis, index), alpha)


def _indexing(site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> _Lookup:
    axes, given = [axis for axis, index in enumerate(indices) if index], [index for index in indices if index]
    require(all(index.dtype in INDEX_DTYPES for index in given), "it has a mask for an index")
    require(axes and axes[-1] - axes[0] < len(axes), "its indices are not of neighbouring axes")
    before, sizes, after = x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1], x.shape[axes[-1] + 1 :]
    index = _joined(site, sizes, given, True) if given[1:] else given[0]
    return _Lookup((*before, math.prod(sizes), *after), index, axes[0], True)


rule("index.Tensor _unsafe_index.Tensor")(lambda site, x, indices: _take(site, x, _indexing(site, x, indices)))


@rule("index_put.default _unsafe_index_put.default")
def index_put(site: Site, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> None:
    require(accumulate, "it overwrites, and does not add")
    lookup = _indexing(site, x, indices)
    require(values.ndim <= len(lookup.taken), "its values have more axes")
    _add(site, x, values.broadcast(lookup.taken), lookup)


def _gathering(site: Site, x: Tensor, axis: int, index: Tensor) -> _Lookup:
    """On the other axes, an element's index is its own place."""
    require(x.ndim == index.ndim > 0, "a tensor has no axes")
    shapes = [(size, *(1,) * (x.ndim - 1 - at)) for at, size in enumerate(index.shape)]
    places = [
        index if at == axis % x.ndim else site.map(scratch(shape, "int64"), lambda: INDEX)
        for at, shape in enumerate(shapes)
    ]
    return _Lookup((x.size,), _joined(site, x.shape, places, False))


rule("gather.default")(lambda site, x, axis, index, _: _take(site, x, _gathering(site, x, axis, index)))


@rule("scatter_add.default")
def scatter_add(site: Site, x: Tensor, axis: int, index: Tensor, source: Tensor) -> None:
    _add(site, x, source.view(index.shape, source.strides), _gathering(site, x, axis, index))
