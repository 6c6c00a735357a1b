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
from ...skeletons.contraction.stack_geometry import Stack
from ...skeletons.contraction.stacks import as_stack, into_stack
from ...skeletons.sweep.geometry import ceil_div
from ...tensor_map import PANEL
from . import tiled
from .geometry import SUMMARY, Attending, Either, Rows, mask_dtype
from .wgmma_geometry import ROWS, WARPS, Duet, Flow

_THREADS = 384  # Two warpgroups that multiply, and one that gives them its registers and copies.
_RUN = 8  # Halves in 16 bytes.
_FACTORIES = {"y": "attend", "dq": "gradient.queries", "dk": "gradient.keys"}
_STAGES = ((2, 6), (2, 5), (2, 4), (2, 3), (1, 4), (1, 3))  # Of the own rows, and of the others.


def propose(p: Either, gpu: Gpu) -> Proposals:
    if reason := _refuse(p, gpu):
        yield Refusal("attention/wgmma", reason)
    elif isinstance(p, Attention):
        yield Candidate(f"attention/wgmma/{ROWS}x{_duet(p, gpu, 'y').others}", partial(_forward, p))
    else:
        yield Candidate(f"attention/wgmma/{ROWS}x{_duet(p, gpu, 'dq').others}", partial(_backward, p))


def _refuse(p: Either, gpu: Gpu) -> str:
    widest = (256 if isinstance(p, Attention) else 128) // (2 if p.mask or p.dropout else 1)  # By its registers.
    if not gpu.target.has_wgmma:
        return "needs sm_90a"
    if p.q.itemsize != 2:
        return "needs float16 or bfloat16"
    if any(size % _RUN or not 0 < size <= widest for size in (p.q.shape[4], p.v.shape[4])):
        return f"needs heads of up to {widest}, in multiples of {_RUN}"
    if p.scores[3] <= PANEL or not p.scores[4]:
        return f"needs keys, and more than {PANEL} queries"
    if p.mask and p.scores[4] > 1 and not p.mask.strides[4]:
        return "needs a mask that differs from key to key"
    if math.prod(p.scores[:3]) * ceil_div(max(p.scores[3:]), ROWS) > MAX_COUNT:
        return "needs a count of tiles that fits 32 bits"
    return ""


def _duet(p: Either, gpu: Gpu, result: str) -> Duet:
    """The largest tile of the others that a thread has registers for, and then the most stages that fit."""
    width, is_lean = ceil_div(max(p.q.shape[4], p.v.shape[4]), PANEL) * PANEL, not (p.mask or p.dropout)
    is_broad = width <= (PANEL if p.mask else 2 * PANEL) if result == "y" else width == PANEL and is_lean
    scales_late = result == "y" and p.mask is None and p.scale > 0
    options = (result, p.q.dtype, width, mask_dtype(p), bool(p.dropout), scales_late, PANEL * (1 + is_broad))
    return next(t for stages in _STAGES if (t := Duet(*options, *stages)).passing.end <= gpu.target.shared_bytes)


def _sweep(
    plan: Planner, p: Either, result: str, arrays: list[list[Tensor]], careful: tuple[Any, ...], *extra: Any
) -> None:
    """`arrays` are the own ones, the passing ones and the results. `careful` are the `mma` kernel's arguments."""
    gpu, g, rows = gpu_of(plan), Attending.of(p), arrays[0][0]
    t, tiles = _duet(p, gpu, result), ceil_div(rows.shape[3], ROWS)
    jobs = math.prod(rows.shape[:3]) * tiles
    run = 2 if p.is_banded and jobs > gpu.multiprocessors else 1
    blocks = min(ceil_div(jobs, run), gpu.multiprocessors)
    doubts = plan.scratch((blocks, WARPS), "uint8") if p.is_banded else Null("uint8")
    heights = zip(arrays, (PANEL, t.others, PANEL), strict=True)
    own, passing, results = (tuple(Stack.of(array, height) for array in some) for some, height in heights)
    kernel = Kernel(f"attention.wgmma.{_FACTORIES[result]}", (t,), _THREADS, 1, t.passing.end)
    launch(plan, kernel, blocks, g, Flow(own, passing, results, jobs, Divisor.of(tiles), run, doubts), *extra)
    if p.is_banded:
        redo, count, arguments = tiled.sweep_of(tiled.on_tensor_cores(p, gpu, result), rows, g, *careful)
        launch(plan, redo._replace(factory="attention.again.sweep"), count, doubts, blocks, arguments)


def _in_stacks(plan: Planner, problem: Any, exits: ExitStack) -> Any:
    p = exits.enter_context(tiled.in_runs(plan, problem))
    names = [name for name in ("q", "k", "v", "y", "dy", "dq", "dk", "dv") if name in p.tensors]
    return p.with_tensors(
        {
            name: exits.enter_context(into_stack(plan, p.tensors[name]))
            if p.writes(name)
            else as_stack(plan, p.tensors[name])
            for name in names
        }
    )


def _forward(problem: Attention, plan: Planner) -> None:
    with ExitStack() as exits:
        p = _in_stacks(plan, problem, exits)
        _sweep(plan, p, "y", [[p.q], [p.k, p.v], [p.y]], ())


def _backward(problem: AttentionBackward, plan: Planner) -> None:
    with ExitStack() as exits:
        p = _in_stacks(plan, problem, exits)
        dq, dk, dv = (dx or plan.scratch(x.shape, x.dtype) for dx, x in ((p.dq, p.q), (p.dk, p.k), (p.dv, p.v)))
        # The last tile of queries may reach past the last head's.
        summaries = plan.scratch((math.prod(p.scores[:4]) + ROWS, SUMMARY), "float32")
        dy, of_q, of_k, of_v = (Rows.of(tensor, tensor.dtype) for tensor in (p.dy, dq, dk, dv))
        _sweep(plan, p, "dq", [[p.q, p.dy, p.y], [p.k, p.v], [dq]], (dy, summaries, of_q), summaries)
        if p.dk or p.dv:
            _sweep(plan, p, "dk", [[p.k, p.v], [p.q, p.dy], [dk, dv]], (dy, summaries, of_k, of_v), summaries)
        if p.dmask:
            t = tiled.on_tensor_cores(p, gpu_of(plan), "dmask")
            tiled.mask_gradient(plan, t, p, Attending.of(p), dy, summaries)
