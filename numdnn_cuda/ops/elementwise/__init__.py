"""Map, Reduce and MapEach, and the copies and conversions that are Maps too."""

from __future__ import annotations

from functools import partial

from numdnn.backend import FLOAT8, FLOATS, Candidate, Planner, Problem, Proposals, Refusal, Tensor, expr
from numdnn.backend.problems.elementwise import Map, MapEach, Reduce, Transform, Zero
from numdnn.backend.problems.quantized import ROUNDER, Quantize, Rescale

from ...gpu import Gpu
from ...skeletons.vectors import as_bits
from .geometry import TILE
from .map import plan_each, plan_map
from .reduce import plan_reduce
from .transpose import plan_transpose, turned
from .work import Work


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    work = _work_of(problem)
    if not work.fits_parameters():
        yield Refusal(problem.op, "its arrays and numbers are too many for one kernel's parameters")
    elif isinstance(problem, Reduce):
        yield Candidate("reduce/teams", partial(plan_reduce, problem, work))
    elif isinstance(problem, MapEach):
        yield Candidate("map/each", partial(plan_each, problem))
    elif (copy := _as_transform(problem)) and (views := turned(copy.y, copy.x)):
        yield Candidate(f"transpose/{TILE}x{TILE}", partial(plan_transpose, copy, *views))
    else:
        yield Candidate("map/strided", partial(plan_map, work))


def fill(plan: Planner, y: Tensor, value: int) -> None:
    plan_map(Work.of(expr.number(value, y.dtype), (), (y,)), plan)


def _as_transform(problem: Problem) -> Transform | None:
    """A Map that only copies or rounds one operand is a Transform."""
    if not isinstance(problem, Map):
        return problem if isinstance(problem, Transform) else None
    term, y = problem.expr, problem.results[0]
    term = term.arguments[0] if term.op == "cast" and term.detail == y.dtype else term
    if term.op != "operand":
        return None
    x = problem.inputs[term.detail]
    return Transform(x=x, y=y) if x.dtype == y.dtype or {x.dtype, y.dtype} <= set(FLOATS) else None


def _work_of(problem: Problem) -> Work:
    match problem:
        case Map() | Reduce():
            return Work.of(problem.expr, problem.inputs, problem.results)
        case MapEach():
            reads = len(problem.inputs) * len(problem.expr.results) // len(problem.results)
            return Work.of(problem.expr, problem.inputs[:reads], problem.results[: len(problem.expr.results)])
        case Zero(y=y):
            return Work.of(expr.number(0, as_bits(y).dtype), (), (as_bits(y),))
        case Transform(x=x, y=y) if problem.is_copy:
            return Work.of(expr.operand(0, as_bits(x).dtype), (as_bits(x),), (as_bits(y),))
        case Transform(x=x, y=y):
            wide = "float64" if "float64" in (x.dtype, y.dtype) else "float32"
            scaled = expr.operand(0, x.dtype) * expr.number(problem.scale, wide)
            return Work.of(scaled + expr.operand(1, y.dtype) if problem.accumulate else scaled, (x, y), (y,))
    assert isinstance(problem, Rescale)
    return _rescaling(problem)


def _rescaling(problem: Rescale) -> Work:
    """It stores floats as bytes, which saturates."""
    inputs = [tensor for tensor in (problem.x, problem.scales, problem.zero_points) if tensor is not None]
    x, *arrays = (expr.cast(expr.operand(place, tensor.dtype), "float32") for place, tensor in enumerate(inputs))
    scale, zero_point = expr.number(problem.scale, "float32"), expr.number(problem.zero_point, "float32")
    scale, zero_point = arrays[0] * scale if arrays else scale, arrays[1] + zero_point if arrays[1:] else zero_point
    if not isinstance(problem, Quantize):
        return Work.of((x - zero_point) * scale, inputs, (problem.y,))
    if problem.y.dtype == FLOAT8:
        return Work.of(x / scale, inputs, (problem.y,))
    steps = expr.where(expr.apply("not_equal", x / scale, x / scale), 0.0, x / scale)
    # The zero point is added after rounding, since an odd one would send ties the other way.
    return Work.of((steps + ROUNDER) - (ROUNDER - zero_point), inputs, (problem.y,))
