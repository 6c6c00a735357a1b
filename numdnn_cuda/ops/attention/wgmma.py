"""Planning attention on Hopper's copy engine and `wgmma`."""

from __future__ import annotations

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

from numdnn.backend import Candidate, Planner, Proposals, Refusal, Tensor
from numdnn.backend.problems.attention import Attention, AttentionBackward

from ...arguments import MAX_COUNT, Divisor, Null
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.fragments import RUN
from ...skeletons.contraction.stack_geometry import Stack
from ...skeletons.contraction.stacks import as_stack, into_stack
from ...tensor_map import PANEL
from . import tiled
from .geometry import LEVEL, Attending, Either, Rows
from .wgmma_geometry import WARPS, Crew, Flow, Order

_WIDTHS = (48, 64, 80, 96, 128, 192, 256)
_FACTORIES = {"y": "attend", "dq": "gradient.queries", "dk": "gradient.keys"}
_STAGES = ((3, 4), (2, 4), (2, 3), (2, 2), (1, 3), (1, 2))  # Of the own rows, and of the others.
_CACHED_BYTES = 32 << 20  # Passing rows that the second-level cache holds.
_CROWDED_ROUND = 1.75  # The time of four warpgroups' jobs, in that of two's.


def propose(p: Either, gpu: Gpu) -> Proposals:
    if reason := _refuse(p, gpu):
        yield Refusal("attention/wgmma", reason)
        return
    crews = [_crew(p, gpu, result) for result in (["y"] if isinstance(p, Attention) else ["dq", "dk"])]
    build: Any = _forward if isinstance(p, Attention) else _backward
    yield Candidate(f"attention/wgmma/{crews[0].rows}x{crews[0].others}", partial(build, p, *crews))


def _refuse(p: Either, gpu: Gpu) -> str:
    widest = 256 if isinstance(p, Attention) else 128  # By its registers.
    if not gpu.target.has_wgmma:
        return "needs sm_90a"
    if p.q.itemsize != 2 or (p.mask and p.mask.itemsize > 2):
        return "needs float16 or bfloat16, and no wider mask"
    if any(size % RUN or not 0 < size <= widest for size in (p.q.shape[4], p.v.shape[4])):
        return f"needs heads of up to {widest}, in multiples of {RUN}"
    if p.scores[3] <= PANEL or not p.scores[4]:
        return f"needs keys, and more than {PANEL} queries"
    if math.prod(p.scores[:3]) * ceil_div(max(p.scores[3:]), PANEL) > MAX_COUNT:
        return "needs a count of tiles that fits 32 bits"
    return ""


def _shape(p: Either, gpu: Gpu, result: str, width: int) -> tuple[int, int, bool, bool]:
    """A Crew's groups, others, takes_turns and overlaps."""
    if result == "dq":
        return (2, 128, False, not p.mask) if width <= PANEL else (2, 64, False, True)
    if result == "dk":
        return (2, 128, True, False) if width <= PANEL else (2, 64, False, False)

    def rounds(groups: int) -> int:
        return ceil_div(math.prod(p.scores[:3]) * ceil_div(p.scores[3], groups * PANEL), gpu.multiprocessors)

    if width <= PANEL and not p.dropout and _CROWDED_ROUND * rounds(4) < rounds(2):
        return (4, 64, False, True) if p.mask else (4, 80, False, False)
    return 2, 128 if width <= 128 else 64, True, True


def _crew(p: Either, gpu: Gpu, result: str) -> Crew:
    """With the most stages that fit."""
    width = next(width for width in _WIDTHS if width >= max(p.q.shape[4], p.v.shape[4]))
    scales_late = result == "y" and p.mask is None and p.scale > 0
    traits = result, p.q.dtype, width, bool(p.mask), bool(p.mask and p.mask.strides[3]), bool(p.dropout), scales_late
    crews = (Crew(*traits, *_shape(p, gpu, result, width), *stages) for stages in _STAGES)
    return next(t for t in crews if t.shared_bytes <= gpu.target.shared_bytes)


def _order(p: Either, t: Crew, gpu: Gpu, own: Tensor, passing: Tensor) -> tuple[Order, int]:
    """With the number of blocks."""
    heads, tiles, most = math.prod(own.shape[:3]), ceil_div(own.shape[3], t.rows), gpu.multiprocessors
    is_uneven = p.is_banded and heads * tiles > most
    is_sorted = is_uneven and 2 * passing.size * passing.itemsize <= _CACHED_BYTES
    is_paired = is_uneven and not is_sorted
    order = Order(heads * tiles, tiles, Divisor.of(heads if is_sorted else tiles), is_sorted, is_paired)
    return order, min(ceil_div(order.jobs, 1 + is_paired), most)


def _sweep(plan: Planner, p: Either, t: Crew, arrays: list[list[Tensor]], summaries: Any, doubts: Any) -> int:
    """`arrays` are the own ones, the passing ones and the results. It gives the number of warpgroups."""
    order, blocks = _order(p, t, gpu_of(plan), arrays[0][0], arrays[1][0])
    heights = zip(arrays, (PANEL, t.others, PANEL), strict=True)
    own, passing, results = (tuple(Stack.of(array, height) for array in some) for some, height in heights)
    if p.mask:
        (*heads, rows, columns), strides = p.mask.shape, p.mask.strides
        stored = (*heads, rows if strides[3] else 1, columns if strides[4] else LEVEL)
        passing += (Stack.of(p.mask.view(stored, (*strides[:4], 1)), t.mask_rows),)
    kernel = Kernel(f"attention.wgmma.{_FACTORIES[t.result]}", (t,), t.threads, 1, t.shared_bytes)
    launch(plan, kernel, blocks, Attending.of(p), Flow(own, passing, results, order, summaries, doubts))
    return blocks * t.groups


def _doubts(plan: Planner, p: Either, *crews: Crew) -> Any:
    groups = gpu_of(plan).multiprocessors * sum(t.groups for t in crews)
    return plan.scratch((groups, WARPS), "uint8") if p.is_banded else Null("uint8")


def _again(plan: Planner, p: Either, doubts: Any, groups: int, **tasks: Any) -> None:
    """Each task is named by its result, and has the arrays of the `mma` tier's kernel."""
    if not p.is_banded:
        return
    gpu = gpu_of(plan)
    tilings = tuple(tiled.carefully(p, gpu, result) for result in tasks)
    jobs = (tiled.jobs_of(t, p.k if t.result == "dk" else p.q) for t in tilings)
    kernel = Kernel("attention.again.sweep", tilings, tilings[0].threads, 1, max(t.shared_bytes for t in tilings))
    work = tuple(zip(jobs, tasks.values(), strict=True))
    launch(plan, kernel, gpu.multiprocessors, Attending.of(p), doubts, groups, work)


def _in_stacks(plan: Planner, problem: Any, exits: ExitStack) -> Any:
    p = exits.enter_context(tiled.in_runs(plan, problem, adds=True))
    names = [name for name in ("q", "k", "v", "y", "dy", "dq", "dk", "dv") if name in p.tensors]
    stacks = {
        name: exits.enter_context(into_stack(plan, p.tensors[name]))
        if p.writes(name)
        else as_stack(plan, p.tensors[name])
        for name in names
    }
    return p.with_tensors(stacks)


def _forward(problem: Attention, t: Crew, plan: Planner) -> None:
    with ExitStack() as exits:
        p, doubts = _in_stacks(plan, problem, exits), _doubts(plan, problem, t)
        groups = _sweep(plan, p, t, [[p.q], [p.k, p.v], [p.y]], Null("float32"), doubts)
        _again(plan, p, doubts, groups, y=Rows.of(p.y, p.y.dtype))


def _backward(problem: AttentionBackward, of_queries: Crew, of_keys: Crew, plan: Planner) -> None:
    with ExitStack() as exits:
        p, doubts = _in_stacks(plan, problem, exits), _doubts(plan, problem, of_queries, of_keys)
        dq, dk, dv = (dx or plan.scratch(x.shape, x.dtype) for dx, x in ((p.dq, p.q), (p.dk, p.k), (p.dv, p.v)))
        summaries = tiled.room_for_summaries(plan, p, of_keys.others)  # The last tile reaches past the last head.
        groups = _sweep(plan, p, of_queries, [[p.q, p.dy, p.y], [p.k, p.v], [dq]], summaries, doubts)
        if p.dk or p.dv:
            further = doubts.slice(0, groups, doubts.shape[0] - groups) if p.is_banded else doubts
            groups += _sweep(plan, p, of_keys, [[p.k, p.v], [p.q, p.dy], [dk, dv]], summaries, further)
        dy, of_q, of_k, of_v = (Rows.of(tensor, p.q.dtype) for tensor in (p.dy, p.dq, p.dk, p.dv))
        unread = tiled.room_for_summaries(plan, p)  # The keys' jobs may come before the queries' are done.
        _again(plan, p, doubts, groups, dq=(dy, unread, of_q), dk=(dy, summaries, of_k, of_v))
        if p.dmask:
            tiled.mask_gradient(plan, tiled.on_tensor_cores(p, gpu_of(plan), "dmask"), p, dy, summaries)
