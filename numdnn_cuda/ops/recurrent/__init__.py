"""The time loop of a recurrent layer, as one launch of a resident grid."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from numdnn.backend import Candidate, Planner, Problem, Proposals, Tensor, accumulator_dtype
from numdnn.backend.problems.elementwise import Zero
from numdnn.backend.problems.recurrent import GATES, ClearPadding, Recur, RecurBackward

from ...arguments import Long, optional
from ...gpu import Gpu, gpu_of, launch, launch_resident
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.vectors import wide_bytes
from ...target import WARP, WIDEST
from .geometry import LAP, SEQUENCES, TEAM, UNITS, Backward, Forward, Loop, Product, Series


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    if isinstance(problem, ClearPadding):
        yield Candidate("clear_padding", partial(_clear_padding, problem))
        return
    assert isinstance(problem, Recur | RecurBackward)
    weight, sequences, across = problem.weight, _extent(problem)[1], _across(problem)
    run, units = WIDEST // weight.itemsize, math.gcd(*(_extent(phase)[2] for phase in problem.phases()))
    tensor_cores = gpu.target.has_mma and weight.itemsize == 2 and units % run == 0
    lanes = run if tensor_cores else min(run, 4) if units % min(run, 4) == 0 else 1
    # More bands spread the sequences over more multiprocessors. More teams take those that are left over.
    tiles = ceil_div(ceil_div(sequences, SEQUENCES), max(gpu.multiprocessors // across, 1))
    teams = 1 if tiles == 1 or weight.itemsize == 8 else 4 if tensor_cores and tiles > 2 else 2
    gates = GATES[problem.cell] if isinstance(problem, Recur) else 1
    product = Product(weight.dtype, gates, lanes, tensor_cores, True, teams)
    fits = across <= gpu.multiprocessors and _shared_bytes(product, _depth(problem)) <= gpu.target.shared_bytes
    for resident in (True, False) if fits and problem.projection is None else (False,):
        name = f"recur/{'mma' if tensor_cores else 'portable'}/{'resident' if resident else 'streamed'}"
        polls = resident and tensor_cores and tiles <= teams  # With more tiles, a step is too long for it to matter.
        yield Candidate(name, partial(_build, problem, product._replace(resident=resident, polls=polls)))


def _extent(problem: Recur | RecurBackward) -> tuple[int, ...]:
    """Steps, sequences and units."""
    return (problem.y if isinstance(problem, Recur) else problem.previous).shape


def _across(problem: Recur | RecurBackward) -> int:
    """Tiles of units."""
    return max(ceil_div(_extent(phase)[2], UNITS) for phase in problem.phases())


def _depth(problem: Recur | RecurBackward) -> int:
    return problem.weight.shape[1 if isinstance(problem, Recur) else 0]


def _pitch(product: Product, depth: int) -> int:
    """Neighbouring rows of the weight start half the banks apart."""
    line = 8 * WIDEST // product.itemsize
    return depth + (line // 2 - depth) % line


def _shared_bytes(product: Product, depth: int) -> int:
    weights = product.gates * UNITS * _pitch(product, depth) * product.itemsize if product.resident else 0
    return product.sums * wide_bytes(product.dtype) + weights


def _series(tensor: Tensor | None, dtype: str) -> Series:
    return Series(optional(tensor, dtype), *map(Long, tensor.strides[:2] if tensor else (0, 0)))


def _arguments(problem: Recur | RecurBackward, product: Product, arrivals: Tensor, plan: Planner) -> tuple[Any, Loop]:
    """Of one phase."""
    (steps, sequences, units), depth, dtype = _extent(problem), _depth(problem), product.dtype
    is_forward = isinstance(problem, Recur)
    weight = problem.weight if is_forward else problem.weight.permute(1, 0)
    if not (weight.is_dense() and weight.has_vectors(1, product.lanes)):
        weight = plan.copy(weight)
    exchange = plan.scratch((min(product.slots, steps + 1), sequences, depth), dtype)
    if product.polls:
        plan.run(Zero(y=exchange.slice(0, 0, min(LAP, steps + 1))))
    loop = Loop(
        steps,
        sequences,
        units,
        depth,
        problem.reverse,
        0,
        optional(problem.lengths, "int32"),
        weight,
        _pitch(product, depth),
        exchange,
        plan.scratch((sequences, units, 2), accumulator_dtype(dtype)),
        arrivals,
    )
    kind: Any = Forward if is_forward else Backward
    given = {name: getattr(problem, name) for name in kind._fields}
    return kind(*((_series if name in ("y", "dy") else optional)(t, dtype) for name, t in given.items())), loop


def _build(problem: Recur | RecurBackward, product: Product, plan: Planner) -> None:
    phases, across, gpu = problem.phases(), _across(problem), gpu_of(plan)
    bands = min(ceil_div(_extent(problem)[1], product.teams * SEQUENCES), max(gpu.multiprocessors // across, 1))
    arrivals = plan.scratch((bands * WARP,), "int32")  # A cache line for each counter.
    arguments = [_arguments(phase, product, arrivals, plan) for phase in phases]
    plan.run(Zero(y=arrivals))
    factory = "recurrent.forward" if isinstance(problem, Recur) else "recurrent.backward"

    def grid(room: int) -> tuple[Kernel, int, tuple[Any, ...]]:
        """Any width of band gives the same bits. A block keeps its weights only if it has one tile of units."""
        band = min(across, room) or 1
        fitted = product._replace(resident=product.resident and band == across)
        # Every size of resident weight asks for all the shared memory, and so is the same kernel.
        shared = gpu.target.shared_bytes if fitted.resident else _shared_bytes(fitted, _depth(problem))
        options = tuple((p.cell, fitted._replace(gates=min(product.gates, GATES[p.cell]))) for p in phases)
        kernel = Kernel(factory, options, product.teams * TEAM, 1, shared, cooperative=room > 0)
        given = tuple(each for arrays, loop in arguments for each in (arrays, loop._replace(band=band)))
        return kernel, band * min(bands, room // band or bands), given

    launch_resident(plan, grid)


def _clear_padding(problem: ClearPadding, plan: Planner) -> None:
    steps, sequences, features = problem.y.shape
    kernel = Kernel("recurrent.clear_padding", (accumulator_dtype(problem.y.dtype), TEAM), TEAM)
    launch(plan, kernel, steps * sequences, problem.y, problem.lengths, sequences, features)
