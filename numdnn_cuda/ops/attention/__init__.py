"""Attention and its gradients."""

from __future__ import annotations

import math
from functools import partial

from numdnn.backend import Candidate, Planner, Problem, Proposals
from numdnn.backend.problems.attention import Attention, AttentionBackward

from ...gpu import Gpu, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...target import WARP
from . import tiled, wgmma
from .geometry import Attending, Either, Repeats, Rows, mask_dtype


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    assert isinstance(problem, Attention | AttentionBackward)
    yield from wgmma.propose(problem, gpu)
    yield from tiled.propose(problem, gpu)
    yield Candidate("attention/rows", partial(_rows, problem))


def _rows(p: Either, plan: Planner) -> None:
    g, dtype = Attending.of(p), p.q.dtype

    def run(name: str, warps: int, *arguments: object) -> None:
        launch(plan, Kernel(f"attention.rows.{name}", (dtype, mask_dtype(p)), WARP), warps, g, *arguments)

    queries, keys = (math.prod(tensor.shape[:4]) for tensor in (p.q, p.k))
    if isinstance(p, Attention):
        run("attend", queries * ceil_div(g.value_size, WARP))
        return
    dy, dq, dk, dv, dmask = (Rows.of(tensor, dtype) for tensor in (p.dy, p.dq, p.dk, p.dv, p.dmask))
    if p.dq:
        run("queries", queries * ceil_div(g.size, WARP), dy, dq)
    if p.dk or p.dv:
        run("keys", keys * ceil_div(max(g.size, g.value_size), WARP), dy, dk, dv)
    if p.dmask:
        run("mask", p.dmask.size, Repeats.of(p.dmask.shape, p.scores, 0, p.dmask), dy, dmask)
