"""How an op says that some arrays are Exprs of others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..._runtime.description import Description
from ...backend import Activation, Expr, Tensor, Tensors
from ...backend.derivatives import gradients
from ...backend.expr import activated, operand, sloped, together
from ...backend.tensor import Shape
from .problems import Map, Reduce, Zero

_MOST_RESULTS = 4  # Of one problem. More would run out of registers.

Result = tuple[Tensor, Expr]


def operands(*tensors: Tensor) -> list[Expr]:
    return [operand(place, tensor.dtype) for place, tensor in enumerate(tensors)]


def problem_of(shape: Shape, inputs: Sequence[Tensor], *results: Result) -> Map | Reduce:
    """Inputs are broadcast to `shape`, and those that no term reads are left out. A smaller result is a sum."""
    expr = together(*(term for _, term in results))
    targets = Tensors(_with_rank(tensor, len(shape)) for tensor, _ in results)
    kind = Map if all(target.shape == shape for target in targets) else Reduce
    read = sorted(term.detail for term in expr.terms() if term.op == "operand") or [0] * (kind is Reduce)
    expr = expr.given({old: operand(new, inputs[old].dtype) for new, old in enumerate(read)})
    return kind(inputs=Tensors(inputs[place].broadcast(shape) for place in read), results=targets, expr=expr)


def compute(call: Description, shape: Shape, inputs: Sequence[Tensor], *results: Result) -> None:
    """As `problem_of`, for results of any shapes. Each is rounded once."""
    groups = defaultdict(list)
    for tensor, term in results:
        groups[_with_rank(tensor, len(shape)).shape].append((tensor, term))
    if 0 in shape:
        for tensor, _ in results:
            call.run(Zero(y=tensor))
        return
    whole = groups.pop(shape, [])
    batches = [*groups.values()] or [[]]
    batches[-1] += whole  # They share a pass with some sums.
    for batch in batches:
        for first in range(0, len(batch), _MOST_RESULTS):
            call.run(problem_of(shape, inputs, *batch[first : first + _MOST_RESULTS]))


def sum_into(call: Description, x: Tensor, y: Tensor) -> None:
    """Plan to sum `x` over the axes along which `y` would be broadcast."""
    compute(call, x.shape, [x], (y, operand(0, x.dtype)))


def sum_channels(call: Description, x: Tensor, y: Tensor, axis: int = 1) -> None:
    """Plan the gradient of a bias."""
    sum_into(call, x, y.reshape(y.size, *(1,) * (x.ndim - 1 - axis % x.ndim)))


def activating(activation: Activation, x: Tensor, y: Tensor) -> Map | Reduce:
    return problem_of(y.shape, [x], (y, activated(activation, *operands(x))))


def sloping(activation: Activation, dy: Tensor, x: Tensor, dx: Tensor) -> Map | Reduce:
    """`dx` is `dy` times the slope at `x`."""
    given, z = operands(dy, x)
    term = gradients(activated(activation, z), given, [z])[0] if activation.function else sloped(activation, given, z)
    return problem_of(dx.shape, [dy, x], (dx, term))


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor.broadcast((1,) * (rank - tensor.ndim) + tensor.shape)
