"""Softmax, log-softmax and their gradients."""

from __future__ import annotations

from functools import partial

from numdnn.backend import Candidate, Planner, Problem, Proposals
from numdnn.backend.problems.softmax import CrossEntropy, Softmax, SoftmaxBackward

from ...arguments import Long
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.reduction import THREADS, Reduction
from ...skeletons.vectors import packs_tightly, wide_bytes
from ...target import WARP

# (threads that share a row, vectors that each holds), by the length that they cover.
_TEAMS = ((8, 2), (32, 2), (32, 4), (128, 4), (256, 4), (512, 4), (1024, 4))
_LONG_ROW_THREADS = 512
_FEW_CLASSES = 2048  # For which a warp is enough.


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    if isinstance(problem, CrossEntropy):
        team = WARP if problem.x.shape[1] <= _FEW_CLASSES else THREADS
        yield Candidate(f"cross_entropy/{team}", partial(_cross_entropy, problem, team))
        return
    assert isinstance(problem, Softmax | SoftmaxBackward)
    outer, length, inner = problem.y.shape
    tensors = problem.tensors.values()
    if inner > 1:
        view = Reduction.of((outer * length, inner, 1), *tensors)
        yield Candidate("softmax/columns", partial(_passes, problem, view, outer, THREADS))
        return
    view = Reduction.of((1, outer, length), *tensors) if length > 1 else Reduction(problem.y.dtype, 1, outer, 1, 1)
    teams = [*_TEAMS, *[(1024, 8)] * (view.lanes == 4 and packs_tightly(gpu))]
    for team, chunks in teams if isinstance(problem, Softmax) else _TEAMS[:-1]:  # A gradient holds two rows.
        if length <= team * chunks * view.lanes:
            yield Candidate(f"softmax/rows/{team}x{chunks}", partial(_rows, problem, view.lanes, team, chunks))
            break
    yield Candidate("softmax/passes", partial(_passes, problem, view, 1, _LONG_ROW_THREADS))


def _rows(problem: Softmax | SoftmaxBackward, lanes: int, team: int, chunks: int, plan: Planner) -> None:
    (count, length, _), dtype, threads = problem.y.shape, problem.y.dtype, max(team, 128)
    options = (dtype, lanes, team, chunks, threads, isinstance(problem, SoftmaxBackward))
    is_lean = isinstance(problem, Softmax) and dtype != "float64" and team > 128  # It fits 64 registers.
    kernel = Kernel("softmax.rows", options, threads, 1024 // threads if is_lean else 1, threads * wide_bytes(dtype))
    scalars = Long(count), length, problem.log, *[gpu_of(plan).multiprocessors] * isinstance(problem, Softmax)
    launch(plan, kernel, ceil_div(count, threads // team), *problem.tensors.values(), *scalars)


def _passes(problem: Softmax | SoftmaxBackward, view: Reduction, parts: int, threads: int, plan: Planner) -> None:
    items = view.in_parts(parts, 32)
    kernel = view.kernel("softmax.passes", isinstance(problem, SoftmaxBackward), threads=threads)
    launch(plan, kernel, items.sweep.blocks, *problem.tensors.values(), items, problem.log)


def _cross_entropy(problem: CrossEntropy, team: int, plan: Planner) -> None:
    x, (rows, classes) = problem.x, problem.x.shape
    kernel = Kernel(
        "softmax.entropy.cross_entropy", (x.dtype, team, THREADS), THREADS, 1, THREADS * wide_bytes(x.dtype)
    )
    sizes = Long(rows), classes, Long(x.strides[0])
    launch(plan, kernel, ceil_div(rows, THREADS // team), *problem.tensors.values(), *sizes)
