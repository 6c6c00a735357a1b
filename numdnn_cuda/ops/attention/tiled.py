"""Planning the tiled kernels of attention, which are one source for the portable and the `mma` tier."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from numdnn.backend import ITEMSIZES, Candidate, Planner, Proposals, Refusal, Tensor, Tensors, accumulator_dtype
from numdnn.backend.expr import number, operand, where
from numdnn.backend.problems.attention import Attention, AttentionBackward
from numdnn.backend.problems.elementwise import Map, Reduce, Transform, Zero

from ...arguments import Divisor
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div, round_up
from ...skeletons.contraction.fragments import BLOCK
from ...target import WARP, WIDEST
from .geometry import LEVEL, SUMMARY, Attending, Either, Repeats, Rows, Tiling, mask_dtype

_WIDTHS = (32, 48, 64, 80, 96, 128, 160, 192, 256)
_SHAPES = ((2, 4), (2, 3), (2, 2), (1, 4), (1, 3), (1, 2), (1, 1))  # A tall warp reads half as much shared memory.
_SHORT = 4 * BLOCK  # Rows that one block of short warps holds.
_FACTORIES = {"y": "attend", "dq": "gradient.queries", "dk": "gradient.keys", "dmask": "repeat.mask"}
_SPLIT_BLOCKS = 2  # For each multiprocessor, that the keys are split to reach.
_FEW_TILES, _LEAST_SPAN = 4, 2  # In tiles: what is not worth a second launch, and a block of its own.
_MASK_BLOCKS = 8  # For each multiprocessor, that the sums of a mask's gradient are split to reach.
_WHOLE_BLOCKS = {"y": 5, "dq": 4, "dmask": 3}  # Whose registers fit a multiprocessor, for the narrowest heads.


def propose(p: Either, gpu: Gpu) -> Proposals:
    p = _as_rows(p) if isinstance(p, Attention) and p.scores[3] == 1 and p.group > 1 and not p.is_banded else p
    is_half, results = p.q.itemsize == 2, ["y"] if isinstance(p, Attention) else ["dq", "dk", "dmask"]
    on_tensor_cores = "mma" if is_half or p.precision == "tf32" else "split"
    tiers = {"mma": on_tensor_cores} if gpu.target.has_mma and p.q.dtype != "float64" else {}
    if tiers and is_half and _is_one_tile(p):
        yield Candidate("attention/mma/whole", partial(_whole, p))
    for tier, arithmetic in (tiers | {"portable": "portable"}).items():
        tilings = [_tiling(p, gpu, result, arithmetic) for result in results]
        if tilings[0] and all(tilings):
            name = f"attention/{tier}/{tilings[0].rows}x{tilings[0].others}"
            build: Any = _forward if isinstance(p, Attention) else _backward
            yield Candidate(name, partial(build, p, *tilings))
        else:
            yield Refusal(f"attention/{tier}", "needs heads of up to 256, whose tiles fit shared memory")


def _as_rows(p: Attention) -> Attention:
    """The single queries of a group's heads as the rows of one, so that their keys are read once."""

    def folded(x: Tensor) -> Tensor:
        heads, rows = (p.k.shape[2], p.group) if x.shape[2] > 1 else (1, 1)
        return x.view((*x.shape[:2], heads, rows, x.shape[4]), (*x.strides[:2], rows * x.strides[2], *x.strides[2::2]))

    tensors = {name: folded(x) for name, x in p.tensors.items() if name in ("q", "mask", "y", "stats")}
    return replace(p.with_tensors(tensors), left=None, right=None)


def _least(p: Either, result: str, arithmetic: str) -> Tiling:
    """Only halves on tensor cores are quick enough to gain from a kernel for each plainer problem."""
    width = next(width for width in _WIDTHS if width >= max(p.q.shape[4], p.v.shape[4]))
    is_quick = arithmetic == "mma" and p.q.itemsize == 2
    has_rows = bool(p.mask and (p.mask.strides[3] or not is_quick))
    scales_late = is_quick and result == "y" and p.mask is None and p.scale > 0
    is_watched = p.is_banded and result != "dmask" and arithmetic != "portable"
    return Tiling(
        result, p.q.dtype, arithmetic, width, mask_dtype(p), has_rows, bool(p.dropout), scales_late, is_watched
    )


def _tiling(p: Either, gpu: Gpu, result: str, arithmetic: str) -> Tiling | None:
    """The largest that fits the registers and shared memory."""
    if max(p.q.shape[4], p.v.shape[4]) > _WIDTHS[-1]:
        return None
    least = _least(p, result, arithmetic)
    is_short = result == "dmask" or arithmetic == "portable" or p.scores[4 if result == "dk" else 3] <= _SHORT
    for slices, warps, (tall, broad) in itertools.product((1, 2, 4, 8), (4, 2), _SHAPES):
        t = least._replace(warps=warps, tall=tall, broad=broad, slices=slices)
        fits = _fits_registers(t) and t.shared_bytes <= gpu.target.shared_bytes
        if fits and t.width % (slices * BLOCK) == 0 and not (is_short and tall > 1):
            return t
    return None


def _is_one_tile(p: Either) -> bool:
    """Whether a head is, and has keys of its own. In a band, sums that are not finite would need care."""
    is_small = max(*p.scores[3:], p.q.shape[4], p.v.shape[4]) <= _SHORT
    return is_small and p.scores[3] > BLOCK and p.group == 1 and not p.is_banded


def _fits_registers(t: Tiling) -> bool:
    """Of a thread's 255, some hold addresses and factors. Those are wider for all but halves on tensor cores."""
    taken = t.registers + 32 * t.drops + 16 * bool(t.mask)
    if t.arithmetic == "mma" and t.own.run == 8:
        return taken <= 192
    return taken <= 144 and t.tall * t.broad * t.own_shelves <= 4


def on_tensor_cores(p: Either, gpu: Gpu, result: str) -> Tiling:
    """For halves, on a GPU with room for any head."""
    t = _tiling(p, gpu, result, "mma")
    assert t
    return t


def carefully(p: Either, gpu: Gpu, result: str) -> Tiling:
    return on_tensor_cores(p, gpu, result).careful._replace(tall=1, scales_late=False)


def _kernel(t: Tiling) -> Kernel:
    is_lean = t.arithmetic == "mma" and t.own.run == 8 and not t.drops
    resident = 4 if is_lean and t.registers <= 48 else 3 if is_lean and t.registers <= 96 else 1
    return Kernel(f"attention.{_FACTORIES[t.result]}", (t,), t.threads, resident, t.shared_bytes)


def jobs_of(t: Tiling, own: Tensor) -> tuple[int, Divisor]:
    """Their number, and the tiles in a head."""
    tiles = ceil_div(own.shape[3], t.rows)
    return math.prod(own.shape[:3]) * tiles * t.slices, Divisor.of(tiles)


def _sweep(plan: Planner, t: Tiling, own: Tensor, g: Attending, *arguments: Any) -> None:
    jobs, tiles = jobs_of(t, own)
    launch(plan, _kernel(t), jobs, g, tiles, *arguments)


def _padded(plan: Planner, tensor: Tensor, size: int, dtype: str) -> tuple[Tensor, Tensor]:
    """Rows of that size from it, without their repeats, and room for those in whole runs."""
    shape = [count if step else 1 for count, step in zip(tensor.shape[:4], tensor.strides, strict=False)]
    run = WIDEST // ITEMSIZES[dtype]
    return tensor.view((*shape, size), tensor.strides), plan.scratch((*shape, round_up(size, run)), dtype)


def _mask_in_runs(plan: Planner, mask: Tensor, dtype: str) -> Tensor:
    """Nothing counts past the last key, so a copy's padding may be anything."""
    if dtype == mask.dtype and mask.has_vectors(-1, WIDEST // mask.itemsize) and min(mask.strides) >= 0:
        return mask
    varies, term = bool(mask.strides[4]), operand(0, mask.dtype)
    given, room = _padded(plan, mask, mask.shape[4] if varies else LEVEL, dtype)
    expr = term if dtype == mask.dtype else where(term, number(0, dtype), number(-math.inf, dtype))
    plan.run(Map(inputs=Tensors([given]), results=Tensors([room.slice(4, 0, given.shape[4])]), expr=expr))
    return room.view(mask.shape, (*room.strides[:4], int(varies)))


@contextmanager
def in_runs(plan: Planner, p: Any, adds: bool = False) -> Iterator[Any]:
    """The problem with rows that are whole runs of 16 bytes. Any other tensor has a copy, padded with zeros.

    If it `adds`, a boolean mask becomes 0 and -inf.
    """
    changes, copies = {"mask": p.mask and _mask_in_runs(plan, p.mask, p.q.dtype if adds else p.mask.dtype)}, []
    for name, tensor in p.tensors.items():
        if name in ("seed", "stats", "mask", "dmask") or tensor.has_vectors(-1, WIDEST // tensor.itemsize):
            continue
        given, room = _padded(plan, tensor, tensor.shape[4], tensor.dtype)
        inside = room.slice(4, 0, tensor.shape[4])
        if p.writes(name):
            copies.append(Transform(x=inside, y=given))
        else:
            if room.shape != inside.shape:
                plan.run(Zero(y=room))
            plan.run(Transform(x=given, y=inside))
        changes[name] = inside.broadcast(tensor.shape)
    yield replace(p, **changes)
    for copy in copies:
        plan.run(copy)


def room_for_summaries(plan: Planner, p: Either, spare: int = 0) -> Tensor:
    """Each head has whole blocks of queries."""
    queries = math.prod(p.scores[:3]) * round_up(p.scores[3], BLOCK) + spare
    return plan.scratch((queries, SUMMARY), accumulator_dtype(p.q.dtype))


def _forward(problem: Attention, t: Tiling, plan: Planner) -> None:
    with in_runs(plan, problem) as p:
        room = _SPLIT_BLOCKS * gpu_of(plan).multiprocessors
        tiles = ceil_div(p.scores[4], t.others)
        span = max(ceil_div(tiles, min(max(room // jobs_of(t, p.q)[0], 1), WARP)), _LEAST_SPAN)
        if tiles <= max(span, _FEW_TILES) or p.scores[0] > 1 or p.is_banded or p.dropout:
            _sweep(plan, t, p.q, Attending.of(p))
        else:
            _in_parts(plan, t, p, span * t.others)


def _in_parts(plan: Planner, t: Tiling, p: Attention, span: int) -> None:
    """Where the queries would leave most of the card idle, each `span` of keys has blocks of its own."""
    parts, dtype, size = ceil_div(p.scores[4], span), p.q.dtype, p.y.shape[4]
    inputs = {name: x.broadcast((parts, *x.shape[1:])) for name, x in (("q", p.q), ("k", p.k), ("v", p.v))}
    y = plan.scratch((parts, *p.scores[1:4], round_up(size, t.own.run)), dtype).slice(4, 0, size)
    stats = plan.scratch((parts, *p.scores[1:4], 2), accumulator_dtype(dtype))
    split = replace(p.with_tensors(inputs | {"y": y, "stats": stats}), unguarded=False)
    _sweep(plan, t, split.q, Attending.of(split)._replace(span=span))
    warps, arrays = math.prod(p.scores[:4]) * ceil_div(size, WARP), (Rows.of(x, x.dtype) for x in (y, stats))
    launch(plan, Kernel("attention.rows.merge", (dtype,), WARP), warps, Attending.of(p), parts, *arrays)


def _backward(problem: AttentionBackward, of_queries: Tiling, of_keys: Tiling, of_mask: Tiling, plan: Planner) -> None:
    with in_runs(plan, problem) as p:
        g, dtype = Attending.of(p), p.q.dtype
        dy, dq, dk, dv = (Rows.of(tensor, dtype) for tensor in (p.dy, p.dq, p.dk, p.dv))
        summaries = room_for_summaries(plan, p)
        _sweep(plan, of_queries, p.q, g, dy, summaries, dq)
        if p.dk or p.dv:
            _sweep(plan, of_keys, p.k, g, dy, summaries, dk, dv)
        if p.dmask:
            mask_gradient(plan, of_mask, p, dy, summaries)


def _whole(problem: Either, plan: Planner) -> None:
    name, result = (
        ("attend", "y") if isinstance(problem, Attention) else ("gradients", "dmask" if problem.dmask else "dq")
    )
    t = _least(problem, result, "mma")._replace(broad=_SHORT // BLOCK, is_whole=True)
    resident = _WHOLE_BLOCKS[result] - (t.width > _WIDTHS[0]) - t.drops
    kernel = Kernel(f"attention.whole.{name}", (t,), t.threads, resident, t.shared_bytes)
    with in_runs(plan, problem) as p:
        arrays = (p.y,) if result == "y" else (p.dy, p.dq, p.dk, p.dv)
        _repeat(plan, kernel, resident, p, *(Rows.of(tensor, t.dtype) for tensor in arrays))


def mask_gradient(plan: Planner, t: Tiling, p: Any, dy: Rows, summaries: Tensor) -> None:
    _repeat(plan, _kernel(t), _MASK_BLOCKS, p, dy, summaries)


def _repeat(plan: Planner, kernel: Kernel, blocks: int, p: Any, *arrays: Any) -> None:
    """Launch about so many blocks for each multiprocessor, which own tiles of the mask.

    Where it repeats within a tile, they leave that tile of its gradient to be summed.
    """
    (t,), (*heads, queries, keys), shape = kernel.options, p.scores, p.mask.shape if p.mask else p.scores
    tiles = (*heads, ceil_div(queries, t.rows), ceil_div(keys, t.others))
    owners = math.prod(count for count, size in zip(tiles, shape, strict=True) if size > 1)
    terms, room = math.prod(tiles) // owners, blocks * gpu_of(plan).multiprocessors
    run = ceil_div(terms, max(room // owners, 1))
    sides = (
        size if size > 1 else min(most)
        for size, *most in zip(shape[3:], (queries, keys), (t.rows, t.others), strict=True)
    )
    parts = (ceil_div(terms, run), *shape[:3], *sides)
    whole = p.dmask.broadcast((1, *shape)) if "dmask" in p.tensors else None
    sums = whole if whole and parts == whole.shape else plan.scratch(parts, accumulator_dtype(t.dtype))
    dmask = Rows.of(whole and sums, sums.dtype)
    launch(plan, kernel, owners * parts[0], Attending.of(p), Repeats.of(shape, tiles, run, sums), dmask, arrays)
    if whole and sums is not whole:
        plan.run(Reduce(inputs=Tensors([sums]), results=Tensors([whole]), expr=operand(0, sums.dtype)))
