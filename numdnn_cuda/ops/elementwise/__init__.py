"""Copies, conversions and activations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from numdnn.backend import ITEMSIZES, Candidate, Planner, Problem, Proposals, Tensor, accumulator_dtype, coalesce
from numdnn.backend.problems.arithmetic import Add, Multiply
from numdnn.backend.problems.elementwise import Activate, ActivateBackward, Transform, Zero
from numdnn.backend.problems.quantized import Quantize, Rescale

from ...arguments import Divisor, Long, Null, real
from ...gpu import Gpu, launch
from ...kernel import Kernel
from ...skeletons.sweep.geometry import ceil_div
from ...skeletons.vectors import as_bits, full_lanes, lanes_along
from .geometry import RANK, THREADS, TILE, UNROLL, Span, Strided

_MAX_ELEMENTS = 2**30  # In one launch, which counts in 32 bits.
_WORTH_A_TAIL = 1 << 16  # Elements from which an odd length is better served by vectors and a second launch.
_WORTH_TURNING = 16  # The shortest side of a transposition.


class _Map(NamedTuple):
    kernel: str
    dtype: str  # Of its registers.
    tensors: tuple[Tensor, ...]  # The output, then the inputs.
    options: tuple[Any, ...] = ()
    scalars: tuple[float, float] = (0.0, 0.0)
    stretches: bool = False  # The last input is constant along the output's innermost axis.


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    work = _map_of(problem)
    work = work._replace(tensors=coalesce(*(tensor.permute(*work.tensors[0].order) for tensor in work.tensors)))
    if isinstance(problem, Transform) and _turned_axis(*work.tensors[:2]) is not None:
        yield Candidate(f"transpose/{TILE}x{TILE}", partial(_transpose, work))
    yield Candidate("map/strided" if work.tensors[0].ndim > 1 else "map/linear", partial(_map, work))


def fill(plan: Planner, y: Tensor, value: float) -> None:
    _map(_Map("constant", "float32", coalesce(y.permute(*y.order)), (), (value, 0.0)), plan)


def _map_of(problem: Problem) -> _Map:
    match problem:
        case Zero(y=y):
            return _Map("zero", as_bits(y).dtype, (as_bits(y),))
        case Transform(x=x, y=y) if problem.is_copy:
            return _Map("copy", as_bits(y).dtype, (as_bits(y), as_bits(x)))
        case Transform(x=x, y=y, scale=scale, accumulate=accumulate):
            wide = "float64" if "float64" in (x.dtype, y.dtype) else "float32"
            return _Map("scale", wide, (y, x, y) if accumulate else (y, x), (), (scale, accumulate))
        case Rescale(x=x, y=y, scales=scales, zero_points=zero_points, scale=scale, zero_point=zero_point):
            arrays = [tensor for tensor in (scales, zero_points) if tensor is not None]
            options = isinstance(problem, Quantize), len(arrays)
            return _Map("rescale", "float32", (y, x, *arrays), options, (scale, zero_point))
        case Add() | Multiply():
            return _binary(problem)
        case Activate(x=x, y=y, activation=function):
            return _Map("activate", accumulator_dtype(y.dtype), (y, x), (function.formula,), function.arguments)
    assert isinstance(problem, ActivateBackward)
    function, tensors = problem.activation, (problem.dx, problem.dy, problem.x)
    wide = accumulator_dtype(problem.dx.dtype)
    return _Map("activate_backward", wide, tensors, (function.formula,), function.gradient_arguments)


def _binary(problem: Add | Multiply) -> _Map:
    """An operand that is constant along the vectors goes second."""
    y, a, b = coalesce(*(tensor.permute(*problem.y.order) for tensor in (problem.y, problem.a, problem.b)))
    factors = (1.0, problem.alpha if isinstance(problem, Add) else 1.0)
    if a.strides[-1] == 0:
        a, b, factors = b, a, (factors[1], factors[0])
    stretches = b.strides[-1] == 0
    return _Map(problem.op, accumulator_dtype(y.dtype), (y, a, b), (stretches,), factors, stretches)


def _pieces(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """The tensors cut along their first axes until each piece suits one launch."""
    first, length = tensors[0], tensors[0].shape[0]
    tail = length % full_lanes(*tensors) if first.ndim == 1 and length > _WORTH_A_TAIL else 0
    if first.ndim > RANK or first.size > _MAX_ELEMENTS:
        cut = length // 2 - (length // 2 % TILE if length > 2 * TILE else 0)
    elif tail:
        cut = length - tail
    else:
        yield tensors
        return
    for start, count in ((0, cut), (cut, length - cut)):
        yield from _pieces(coalesce(*(tensor.slice(0, start, count) for tensor in tensors)))


def _digits(values: Sequence[int], filler: int) -> list[int]:
    """Fastest first, and RANK of them."""
    return [*values[::-1], *[filler] * (RANK - len(values))]


def _span(sizes: Sequence[int]) -> Span:
    items = 1
    for size in sizes:
        items *= size
    return Span(items, tuple(map(Divisor.of, _digits(sizes, 1)[:-1])))


def _strided(tensor: Tensor, strides: Sequence[int]) -> Strided:
    return Strided(tensor, tuple(map(Long, _digits(strides, 0))))


def _map(work: _Map, plan: Planner) -> None:
    for tensors in _pieces(work.tensors):
        y = tensors[0]
        lanes = lanes_along(-1, *(tensors[:-1] if work.stretches else tensors))
        span = _span([*y.shape[:-1], y.shape[-1] // lanes])
        arrays = [_strided(tensor, [*tensor.strides[:-1], tensor.strides[-1] * lanes]) for tensor in tensors]
        arrays += [arrays[0]._replace(data=Null(y.dtype))] * (3 - len(arrays))
        kernel = Kernel(f"elementwise.{work.kernel}", (work.dtype, lanes, y.ndim == 1, *work.options), THREADS)
        scalars = (real(value, work.dtype) for value in work.scalars)
        launch(plan, kernel, ceil_div(span.items, THREADS * UNROLL), *arrays, span, *scalars)


def _turned_axis(y: Tensor, x: Tensor) -> int | None:
    """The axis along which `x` is adjacent, if `y` is adjacent along another and both are long enough."""
    if y.strides[-1] != 1 or x.strides[-1] == 1 or y.shape[-1] < _WORTH_TURNING:
        return None
    return next((axis for axis in range(x.ndim) if x.strides[axis] == 1 and x.shape[axis] >= _WORTH_TURNING), None)


def _transpose(work: _Map, plan: Planner) -> None:
    for tensors in _pieces(work.tensors):
        y, x = tensors[:2]
        axis = _turned_axis(y, x)
        if axis is None:
            _map(work._replace(tensors=tuple(tensors)), plan)
            continue
        order = [*(other for other in range(y.ndim - 1) if other != axis), y.ndim - 1, axis]
        y, x, most = y.permute(*order), x.permute(*order), full_lanes(y, x)
        options = (work.dtype, lanes_along(-1, x, most=most), lanes_along(-2, y, most=most), work.kernel == "scale")
        kernel = Kernel("elementwise.transpose", options, THREADS, 1, TILE * (TILE + 1) * ITEMSIZES[work.dtype])
        span = _span([*y.shape[:-2], *(ceil_div(size, TILE) for size in y.shape[-2:])])
        arrays = [_strided(t, [*t.strides[:-2], *(step * TILE for step in t.strides[-2:])]) for t in (y, x)]
        sizes, steps = (y.shape[-1], y.shape[-2]), (Long(x.strides[-2]), Long(y.strides[-1]))
        launch(plan, kernel, span.items, *arrays, span, sizes, steps, *(real(v, work.dtype) for v in work.scalars))
