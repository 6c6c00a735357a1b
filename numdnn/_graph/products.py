"""The fusions that let a batch of products read and write its matrices where they lie, as attention's heads do.

A framework copies them so that the batch is one axis. Here that axis is split again, as the copy had it.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from .._ops.elementwise.problems import Map, Transform
from .._ops.matmul.problems import MAX_BATCH_AXES, Matmul, runs_along
from ..backend import Tensor
from ..backend.tensor import MAX_ALIGNMENT
from .draft import Draft, Node
from .fusions import Fusion
from .maps import copied
from .views import reindexed, translated


def _splits(problem: Matmul, copy: Tensor) -> Iterator[Matmul]:
    """The problem, and then each way to make two of its first batch axis, of which the outer is the copy's."""
    yield problem
    batch, tensors = problem.y.shape[0], problem.tensors.items()
    for outer in itertools.accumulate(copy.shape, operator.mul) if problem.y.ndim < 2 + MAX_BATCH_AXES else ():
        if 1 < outer < batch and batch % outer == 0:
            sizes = outer, batch // outer
            yield problem.with_tensors({name: t.reshape(*sizes, *t.shape[1:]) for name, t in tensors if name != "bias"})


def _is_as_good(old: Tensor, new: Tensor) -> bool:
    """Whether its lines are adjacent elements, and as well aligned."""

    def has_vectors(matrices: Tensor) -> bool:
        return any(matrices.has_vectors(axis, MAX_ALIGNMENT // old.itemsize) for axis in (-1, -2))

    return new.dtype == old.dtype and 1 in new.strides[-2:] and has_vectors(new) >= has_vectors(old)


def read_heads(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    name, pair = next(name for name, read in then.reads.items() if read is tensor), copied(first.problem)
    if not pair or name not in ("a", "b") or tensor.ndim == 2 or not draft.can_reread(pair[0], first, then):
        return None
    for problem in _splits(then.problem, pair[1]):
        if (view := translated(problem.tensors[name], pair[1], pair[0])) and _is_as_good(tensor, view):
            return draft.fuse([then], problem.with_tensors({name: view}))
    return None


def write_heads(draft: Draft, first: Node, then: Node, tensor: Tensor) -> Any:
    product, pair = first.problem, copied(then.problem)
    if not pair or product.y.ndim == 2 or product.accumulate or not draft.is_private(product.y, first, then):
        return None
    for problem in _splits(product, tensor.permute(*tensor.order)):
        if (y := reindexed(problem.y, *pair)) and _is_as_good(product.y, y):
            problem = problem.with_tensors({"y": y})
            if not runs_along(problem.y, 0):
                return draft.fuse([first, then], problem)
            return problem.is_bare and draft.fuse([first, then], problem.transposed())
    return None


HEAD_FUSIONS = [Fusion(Map | Transform, Matmul, read_heads), Fusion(Matmul, Map | Transform, write_heads)]
