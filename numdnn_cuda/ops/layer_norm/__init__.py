"""Layer and RMS normalisation."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from numdnn.backend import Candidate, Planner, Problem, Proposals, Refusal
from numdnn.backend.problems.layer_norm import LayerNorm, LayerNormBackward

from ...arguments import Divisor, Long, Null, optional, real
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.reduction import Reduction, add_parts
from ...skeletons.sweep.geometry import LARGEST_TEAM
from ...skeletons.vectors import packs_tightly, wide_bytes
from ...target import WARP
from ..elementwise.sequel import Sequel, add_up
from ..group_norm import Layout
from .geometry import Gradients, Rows

_TEAMS = (8, 16, 32, 64, 128, 256, 512, LARGEST_TEAM)
_BLOCK = 128  # Threads, where a team is no more than a warp. Forward, a larger team is a block.
_BACKWARD_BLOCK = 256  # Each leaves a row of sums, so they are few.
_PIECE_TEAM = 128
_BACKWARD_THREADS = 512  # On a multiprocessor, which leaves each 128 registers.
_CHAINED_THREADS = 384  # Likewise in a Chain: 168.
_FEWEST_ROUNDS = 4  # Of a team in the gradient. With fewer, its sums would be a fair share of the data.


class _Tiling(NamedTuple):
    lanes: int
    team: int
    chunks: int
    pieces: int
    threads: int
    resident: int
    sequel: Sequel | None

    @property
    def teams(self) -> int:
        return self.threads // self.team

    def kernel(self, factory: str, dtype: str, phase: str, resident: int = 1) -> Kernel:
        shared = (2 * WARP if factory == "forward" else self.threads * self.lanes * self.chunks) * wide_bytes(dtype)
        how = self.sequel and self.sequel.finish(self.lanes)
        options = (dtype, self.lanes, self.team, self.chunks, self.threads, phase, how)
        return Kernel(f"layer_norm.{factory}", options, self.threads, resident, shared)


def propose(problem: Problem, gpu: Gpu, sequel: Sequel | None = None) -> Proposals:
    assert isinstance(problem, LayerNorm | LayerNormBackward)
    length, dtype, is_forward = problem.x.shape[1], problem.x.dtype, isinstance(problem, LayerNorm)
    moved = map(problem.tensors.get, ("x", "y", "dy", "dx", "weight", "bias"))
    lanes = Reduction.of((1, length, 1), *moved).lanes
    build = partial(_forward, problem) if isinstance(problem, LayerNorm) else partial(_backward, problem)
    chunks = 4 if is_forward else min(16 // lanes, 4)  # A gradient keeps four values for each column.
    largest = LARGEST_TEAM if is_forward and packs_tightly(gpu) else _BACKWARD_THREADS
    helds = (3, 4) if chunks == 4 and lanes > 1 else (chunks,)  # Many lengths are three times a power of two.
    shapes = [(_TEAMS[0], 2), *((team, held) for team in _TEAMS if team <= largest for held in helds)]
    shapes += [(largest, 2 * chunks)] if largest == LARGEST_TEAM and lanes == 4 else []
    team, held = next(((team, held) for team, held in shapes if length <= team * held * lanes), (0, 0))
    if sequel and (not 0 < team <= _BACKWARD_BLOCK or lanes < 4 or dtype == "float64" or (is_forward and sequel.total)):
        yield Refusal("layer_norm/rows", "chains need short rows of vectors in float32, and forward they take no sum")
        return
    if team:
        tiling = _Tiling(lanes, team, held, 1, *_block(team, is_forward, sequel is not None, gpu), sequel)
        yield Candidate(f"layer_norm/rows/{team}x{held}", partial(build, tiling))
    if team in (0, LARGEST_TEAM):
        pieces, resident = ceil_div(length, _PIECE_TEAM * chunks * lanes), _BACKWARD_THREADS // _PIECE_TEAM
        tiling = _Tiling(lanes, _PIECE_TEAM, chunks, pieces, _PIECE_TEAM, resident, None)
        yield Candidate("layer_norm/pieces", partial(build, tiling))


def _block(team: int, is_forward: bool, is_chained: bool, gpu: Gpu) -> tuple[int, int]:
    """Its threads, and for a gradient how many blocks share a multiprocessor."""
    if is_forward:
        return team if team > WARP else _BLOCK, 1
    if is_chained:
        return _CHAINED_THREADS // team * team, 1
    threads = max(team, _BACKWARD_BLOCK)
    return threads, _BACKWARD_THREADS // threads if team > WARP or packs_tightly(gpu) else 1


def _rows(p: LayerNorm | LayerNormBackward, tiling: _Tiling) -> Rows:
    (count, length), mean = p.x.shape, optional(p.mean, p.rstd.dtype)
    return Rows(count, Long(length), Divisor.of(tiling.pieces), mean, p.rstd, real(1 / length, p.x.dtype))


def _forward(p: LayerNorm, tiling: _Tiling, plan: Planner) -> None:
    (count, length), dtype = p.x.shape, p.x.dtype
    if tiling.pieces > 1:
        planes = p.x.reshape(count, 1, 1, 1, length)
        Layout.of(plan, 1, planes).statistics(plan, planes, p.mean, p.rstd, p.eps)
    kind = (p.weight or p.bias or p.x).dtype
    arrays = p.x, optional(p.weight, kind), optional(p.bias, kind), Null(dtype) if tiling.sequel else p.y
    is_lean = dtype != "float64" and tiling.team > 2 * WARP and packs_tightly(gpu_of(plan))  # It fits 64 registers.
    resident = LARGEST_TEAM // tiling.threads if is_lean and not tiling.sequel else 1
    kernel = tiling.kernel("forward", dtype, "map" if tiling.pieces > 1 else "whole", resident)
    blocks, scalars = ceil_div(count, tiling.teams) * tiling.pieces, (real(p.eps, dtype), gpu_of(plan).multiprocessors)
    launch(
        plan, kernel, blocks, *arrays, _rows(p, tiling), *scalars, tiling.sequel.ending(None) if tiling.sequel else ()
    )


def _backward(p: LayerNormBackward, tiling: _Tiling, plan: Planner) -> None:
    (count, length), dtype, wide = p.x.shape, p.x.dtype, p.rstd.dtype
    resident, sequel = tiling.resident, tiling.sequel
    room = max(resident * gpu_of(plan).multiprocessors // tiling.pieces, 1)
    rounds = max(ceil_div(count, room * tiling.teams), _FEWEST_ROUNDS)
    ranks = ceil_div(count, rounds * tiling.teams)
    totals = p.dweight, p.dbias, sequel and sequel.total
    parts = [total and plan.scratch((ranks, length), wide) for total in totals]
    ending, dx = (sequel.ending(parts[2]), None) if sequel else ((), p.dx)
    out = Gradients(optional(dx, dtype), optional(parts[0], wide), optional(parts[1], wide), ranks * tiling.teams)

    def run(phase: str, sums: Any) -> None:
        kernel, weight = tiling.kernel("backward", dtype, phase, resident), optional(p.weight, dtype)
        launch(plan, kernel, ranks * tiling.pieces, p.dy, p.x, weight, sums, out, _rows(p, tiling), ending)

    if tiling.pieces == 1:
        run("whole", Null(wide))
    else:
        by_piece, sums = plan.scratch((tiling.pieces, count, 2), wide), plan.scratch((count, 2), wide)
        run("reduce", by_piece)
        add_parts(plan, by_piece, sums)
        run("map", sums)
    add_up(plan, zip(parts, totals, strict=True))
