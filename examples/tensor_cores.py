"""A plug-in backend whose one kernel multiplies matrices on tensor cores. docs/cuda.md explains its vocabulary.

It serves `numdnn.linear` on float16 and bfloat16. To install it, give `Backend` an entry point, as
examples/backend/pyproject.toml does. It shows the way, and is far slower than numdnn's own product.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from numba import cuda

from numdnn import backend
from numdnn.backend import Candidate, Device, Planner, Problem, Proposals, Refusal
from numdnn.backend.problems.conv import Conv
from numdnn.language.cuda import (
    ACCUMULATOR,
    WARP,
    Array,
    address,
    has_tensor_cores,
    launch,
    load_fragment,
    multiply_add,
    scalar,
    unroll,
    zeros,
)

SIDE = 16  # Of the square that one instruction multiplies.


@cuda.jit(device=True)
def stage(square: Array, matrix: Array, top: int, left: int) -> None:
    """The warp copies a square of a matrix to shared memory, with zeros beyond its edges."""
    for item in range(cuda.laneid, SIDE * SIDE, WARP):
        i, j = divmod(item, SIDE)
        inside = top + i < matrix.shape[0] and left + j < matrix.shape[1]
        square[i, j] = matrix[top + i, left + j] if inside else 0


@cuda.jit
def product(a: Array, b: Array, c: Array) -> None:
    """`c = a @ b.T`. A block is one warp, which owns one square of `c`."""
    squares = cuda.shared.array((2, SIDE, SIDE), a.dtype)
    top, left, lane = cuda.blockIdx.x * SIDE, cuda.blockIdx.y * SIDE, cuda.laneid
    total = zeros(ACCUMULATOR)
    for depth in range(0, a.shape[1], SIDE):
        stage(squares[0], a, top, depth)
        stage(squares[1], b, left, depth)
        cuda.syncwarp()
        rows = load_fragment(address(squares, 0, lane % 16, lane // 16 * 8))
        columns = load_fragment(address(squares, 1, lane % 16, lane // 16 * 8))
        total = multiply_add(a.dtype, total, rows, columns)
        cuda.syncwarp()
    for k in unroll(8):  # A thread has two neighbouring columns of two rows, in each half of the square.
        i, j = top + lane // 4 + k // 2 % 2 * 8, left + lane % 4 * 2 + k % 2 + k // 4 * 8
        if i < c.shape[0] and j < c.shape[1]:
            c[i, j] = scalar(total[k])


class Backend(backend.Backend):
    kinds = ("cuda",)
    priority = 1
    understands: ClassVar[Mapping[str, str]] = {"conv": "x weight y window"}  # A linear layer is a 1×1 convolution.

    def propose(self, problem: Problem, device: Device) -> Proposals:
        assert isinstance(problem, Conv)
        x = problem.x  # Its channels are the features, and its width is the rows.
        if not has_tensor_cores(device) or x.itemsize != 2:
            return [Refusal("squares", "needs sm_80 or later, and float16 or bfloat16")]
        if problem.window != backend.Window() or problem.weight.shape[0] > 1 or max(x.shape[0], *x.shape[2:4]) > 1:
            return [Refusal("squares", "serves only linear layers")]
        return [Candidate("squares", partial(_build, problem))]


def _build(problem: Conv, planner: Planner) -> None:
    a, c = (tensor.reshape(tensor.shape[1], tensor.shape[4]).permute(1, 0) for tensor in (problem.x, problem.y))
    b = problem.weight.reshape(*problem.weight.shape[1:3])
    launch(planner, product, tuple(-(-size // SIDE) for size in c.shape), WARP, a, b, c)
