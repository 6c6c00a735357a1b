"""From arrays of any rank to Matmul problems: folding a batch into the rows, or into the inner axis."""

from __future__ import annotations

import math

from ..._runtime.description import Description
from ...backend import IDENTITY, Activation, Tensor, coalesce
from ..dense import read_dense
from ..gradients import Form
from .problems import MAX_BATCH_AXES, Matmul, runs_along, swapped


def multiply(
    call: Description,
    a: Tensor,
    b: Tensor,
    y: Tensor,
    accumulate: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation = IDENTITY,
) -> None:
    """Plan `y = activation(a @ b + bias + residual)`, whose operands broadcast and have two axes or more."""
    if not y.size:
        return
    a, b = (tensor.broadcast(y.shape[:-2] + tensor.shape[-2:]) for tensor in (a, b))
    residual = residual and residual.broadcast(y.shape)
    precision = call.options.precision
    problem = Matmul(
        a=a, b=b, bias=bias, residual=residual, y=y, activation=activation, accumulate=accumulate, precision=precision
    )
    if not a.size:
        call.run(problem.epilogue(None))
        return
    if folded(problem).y.ndim > 2 + MAX_BATCH_AXES:  # Dense copies have only one.
        names = ("a", "residual", *["b"] * any(b.strides[:-2]))
        copies = {name: read_dense(call, t) for name, t in problem.tensors.items() if name in names}
        problem = problem.with_tensors(copies | {"y": y if y.is_dense() else call.staged(y, read=accumulate)})
    problem = folded(problem)
    keeps_b = bias is not None or b.constant or (problem.y.ndim > 2 and not any(problem.b.strides[:-2]))
    # Kernels would have a result's rows dense.
    call.run(folded(problem.transposed()) if runs_along(problem.y, 0) and not keeps_b else problem)


def folded(problem: Matmul) -> Matmul:
    """With the fewest batch axes. Those along which `b` stays the same join the rows, where the strides allow."""
    matrices = {name: tensor for name, tensor in problem.tensors.items() if name != "bias"}
    shape, b, y = problem.y.shape[:-1], problem.b, problem.y
    lines = {name: tensor.view(shape, tensor.strides[:-1]) for name, tensor in matrices.items()}
    lines["b"] = b.view(shape, (*b.strides[:-2], 0))
    order = sorted(range(len(shape)), key=lambda axis: (not lines["b"].strides[axis], -abs(y.strides[axis])))
    lines = dict(zip(lines, coalesce(*(line.permute(*order) for line in lines.values())), strict=True))
    sizes, shared = lines["b"].shape, [axis for axis, step in enumerate(lines["b"].strides) if not step]
    rows = max(reversed(shared), key=sizes.__getitem__, default=None)
    batch = [axis for axis in range(len(sizes)) if axis != rows]

    def matrix(name: str) -> Tensor:
        line, tensor = lines[name], matrices[name]
        height, step = (1, 0) if rows is None else (sizes[rows], line.strides[rows])
        height, step = (b.shape[-2], b.strides[-2]) if name == "b" else (height, step)
        return tensor.view(
            (*(sizes[axis] for axis in batch), height, tensor.shape[-1]),
            (*(line.strides[axis] for axis in batch), step, tensor.strides[-1]),
        )

    return problem.with_tensors({name: matrix(name) for name in matrices})


def multiply_summing(call: Description, a: Tensor, b: Tensor, y: Tensor, accumulate: bool) -> None:
    """As `multiply`, and summed over the batch axes that `y` lacks, by making them a part of the inner axis."""
    batch = Form.spanning([t.view(t.shape[:-2], t.strides[:-2]) for t in (a, b, y)], y.dtype).shape
    left, right, y = (t.broadcast((1,) * (len(batch) + 2 - t.ndim) + t.shape) for t in (a, swapped(b), y))
    summed = [axis for axis, size in enumerate(batch) if y.shape[axis] != size]
    kept, side = [axis for axis in range(len(batch)) if axis not in summed], len(batch)
    inner = sorted([*summed, side + 1], key=lambda axis: (-abs(right.strides[axis]), -abs(left.strides[axis])))

    def deepened(tensor: Tensor) -> Tensor:
        """A copy, if one is needed, keeps the axis that is adjacent."""
        moved, count = tensor.permute(*kept, side, *inner), len(kept)
        shape = (*moved.shape[: count + 1], math.prod(moved.shape[count + 1 :]))
        order = (*range(count), *range(count + 1, moved.ndim), count) if runs_along(tensor, 0) else None
        return moved.try_reshape(shape) or call.copy(moved, order).reshape(*shape)

    multiply(call, deepened(left), swapped(deepened(right)), y.permute(*kept, side, side + 1), accumulate)
