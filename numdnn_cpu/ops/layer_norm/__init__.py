"""Layer and RMS normalisation."""

from __future__ import annotations

from functools import partial

from numdnn.backend import Candidate, Planner, Problem, Proposals
from numdnn.backend.problems.layer_norm import LayerNorm, LayerNormBackward

from ...device import CpuDevice
from ...launch import Absent, Work, launch, variant_of
from ...skeletons.blocking import ITEM_ELEMENTS, channel_vector, cut
from ...skeletons.geometry import FETCH_AHEAD
from ...skeletons.reduction import add_up
from .geometry import RowNorm

_VECTORS = 2
_PARTS = 32  # Of the parameters' gradients, if that leaves each a reasonable number of rows:
_FEWEST_ROWS, _MOST_ROWS = 16, 256  # With fewer the parts are a fair share of the data, and with more they drift.


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    if isinstance(problem, LayerNorm):
        yield Candidate("layer_norm/rows", partial(_forward, problem))
    elif isinstance(problem, LayerNormBackward):
        yield Candidate("layer_norm/rows", partial(_backward, problem))


def _forward(p: LayerNorm, plan: Planner) -> None:
    (count, length), dtype = p.x.shape, p.rstd.dtype
    g = RowNorm(cut(count, ITEM_ELEMENTS // length), length, max(length, FETCH_AHEAD), p.eps)
    parameters = [channel_vector(plan, vector, p.x) for vector in (p.weight, p.bias)]
    options, work = (variant_of(plan).shape(1, _VECTORS, dtype), dtype), Work(g.rows.blocks, p.bytes_moved)
    launch(plan, "layer_norm.forward", options, work, g, [p.x, *parameters, p.y, p.mean or Absent(dtype), p.rstd])


def _backward(p: LayerNormBackward, plan: Planner) -> None:
    (count, length), dtype = p.x.shape, p.rstd.dtype
    rows = cut(count, min(max(count // _PARTS, _FEWEST_ROWS), _MOST_ROWS))
    totals = p.dweight, p.dbias
    parts = [total and plan.scratch((rows.blocks, length), dtype) for total in totals]
    inputs = [p.dy, p.x, channel_vector(plan, p.weight, p.x), p.mean or Absent(dtype), p.rstd]
    launch(
        plan,
        "layer_norm.backward",
        (variant_of(plan).shape(1, _VECTORS, dtype), dtype),
        Work(rows.blocks, p.bytes_moved),
        RowNorm(rows, length, max(length, FETCH_AHEAD), 0.0),
        [*inputs, p.dx or Absent(p.x.dtype), *(part or Absent(dtype) for part in parts)],
    )
    for part, total in zip(parts, totals, strict=True):
        if part is not None and total is not None:
            add_up(plan, part, total)
