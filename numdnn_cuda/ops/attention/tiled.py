"""Planning the tiled kernels of attention, which are one source for the portable and the `mma` tier."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from numdnn.backend import Candidate, Planner, Proposals, Refusal, Tensor, Tensors, accumulator_dtype
from numdnn.backend.expr import operand
from numdnn.backend.problems.attention import Attention, AttentionBackward
from numdnn.backend.problems.elementwise import Reduce, Transform, Zero

from ...arguments import Divisor
from ...gpu import Gpu, gpu_of, launch
from ...kernel import Kernel
from ...skeletons.sweep.geometry import ceil_div
from .geometry import BLOCK, RUN, SUMMARY, Attending, Either, Repeats, Rows, Tiling, mask_dtype

_WIDTHS = (32, 48, 64, 80, 96, 128, 160, 192, 256)
_SHAPES = ((2, 4), (2, 3), (2, 2), (1, 4), (1, 3), (1, 2), (1, 1))  # A tall warp reads half as much shared memory.
_SHORT = 4 * BLOCK  # Rows that one block of short warps holds.
_FACTORIES = {"y": "attend", "dq": "gradient.queries", "dk": "gradient.keys", "dmask": "gradient.mask"}
_BLOCKS_PER_MULTIPROCESSOR = 8  # That a mask's gradient is split to reach.


def propose(p: Either, gpu: Gpu) -> Proposals:
    is_half, results = p.q.itemsize == 2, ["y"] if isinstance(p, Attention) else ["dq", "dk", "dmask"]
    on_tensor_cores = "mma" if is_half or p.precision == "tf32" else "split"
    tiers = {"mma": on_tensor_cores} if gpu.target.has_mma and p.q.dtype != "float64" else {}
    for tier, arithmetic in (tiers | {"portable": "portable"}).items():
        tilings = [_tiling(p, gpu, result, arithmetic) for result in results]
        if p.mask and p.scores[4] > 1 and not p.mask.strides[4]:
            yield Refusal(f"attention/{tier}", "needs a mask that differs from key to key")
        elif tilings[0] and all(tilings):
            name = f"attention/{tier}/{tilings[0].rows}x{tilings[0].others}"
            build: Any = _forward if isinstance(p, Attention) else _backward
            yield Candidate(name, partial(build, p, *tilings))
        else:
            yield Refusal(f"attention/{tier}", "needs heads of up to 256, whose tiles fit shared memory")


def _tiling(p: Either, gpu: Gpu, result: str, arithmetic: str) -> Tiling | None:
    """The largest that fits the registers and shared memory."""
    width = next((width for width in _WIDTHS if width >= max(p.q.shape[4], p.v.shape[4])), None)
    if width is None:
        return None
    has_rows = bool(p.mask and p.mask.strides[3])
    scales_late = result == "y" and p.mask is None and p.scale > 0
    traits = mask_dtype(p), has_rows, bool(p.dropout), scales_late, p.is_banded and result != "dmask"
    least = Tiling(result, p.q.dtype, arithmetic, width, *traits)
    is_short = result == "dmask" or arithmetic == "portable" or p.scores[4 if result == "dk" else 3] <= _SHORT
    for slices, warps, (tall, broad) in itertools.product((1, 2, 4, 8), (4, 2), _SHAPES):
        t = least._replace(warps=warps, tall=tall, broad=broad, slices=slices)
        fits = _fits_registers(t) and t.shared_bytes <= gpu.target.shared_bytes
        if fits and width % (slices * BLOCK) == 0 and not (is_short and tall > 1):
            return t
    return None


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


def _kernel(t: Tiling) -> Kernel:
    is_lean = t.arithmetic == "mma" and t.own.run == 8 and not t.drops
    resident = 4 if is_lean and t.registers <= 48 else 3 if is_lean and t.registers <= 96 else 1
    return Kernel(f"attention.{_FACTORIES[t.result]}", (t,), t.threads, resident, t.shared_bytes)


def sweep_of(t: Tiling, own: Tensor, g: Attending, *arguments: Any) -> tuple[Kernel, int, tuple[Any, ...]]:
    tiles = ceil_div(own.shape[3], t.rows)
    return _kernel(t), math.prod(own.shape[:3]) * tiles * t.slices, (g, Divisor.of(tiles), *arguments)


def _sweep(plan: Planner, t: Tiling, own: Tensor, g: Attending, *arguments: Any) -> None:
    kernel, blocks, arguments = sweep_of(t, own, g, *arguments)
    launch(plan, kernel, blocks, *arguments)


@contextmanager
def in_runs(plan: Planner, p: Any) -> Iterator[Any]:
    """The problem with rows that are whole runs of 16 bytes. Any other tensor has a copy, padded with zeros."""
    changes, copies = {}, []
    for name, tensor in p.tensors.items():
        run = RUN // tensor.itemsize
        if name in ("seed", "stats", "dmask") or tensor.has_vectors(-1, run):
            continue
        shape = [size if step else 1 for size, step in zip(tensor.shape[:4], tensor.strides, strict=False)]
        size = tensor.shape[4]
        padded = plan.scratch((*shape, ceil_div(size, run) * run), tensor.dtype)
        given, inside = tensor.view((*shape, size), tensor.strides), padded.slice(4, 0, size)
        if p.writes(name):
            copies.append(Transform(x=inside, y=given))
        else:
            if size % run:
                plan.run(Zero(y=padded))
            plan.run(Transform(x=given, y=inside))
        changes[name] = inside.broadcast(tensor.shape)
    yield replace(p, **changes)
    for copy in copies:
        plan.run(copy)


def _forward(problem: Attention, t: Tiling, plan: Planner) -> None:
    with in_runs(plan, problem) as p:
        _sweep(plan, t, p.q, Attending.of(p))


def _backward(problem: AttentionBackward, of_queries: Tiling, of_keys: Tiling, of_mask: Tiling, plan: Planner) -> None:
    with in_runs(plan, problem) as p:
        g, dtype = Attending.of(p), p.q.dtype
        dy, dq, dk, dv = (Rows.of(tensor, dtype) for tensor in (p.dy, p.dq, p.dk, p.dv))
        summaries = plan.scratch((*p.scores[:4], SUMMARY), accumulator_dtype(dtype))
        _sweep(plan, of_queries, p.q, g, dy, summaries, dq)
        if p.dk or p.dv:
            _sweep(plan, of_keys, p.k, g, dy, summaries, dk, dv)
        if p.dmask:
            mask_gradient(plan, of_mask, p, g, dy, summaries)


def mask_gradient(plan: Planner, t: Tiling, p: Any, g: Attending, dy: Rows, summaries: Tensor) -> None:
    """Where the mask repeats over the queries, the kernel leaves a tile's rows to be summed."""
    dmask, (*heads, queries, keys) = p.dmask, p.scores
    tiles = (*heads, ceil_div(queries, t.rows), ceil_div(keys, t.others))
    owners = math.prod(count for count, size in zip(tiles, dmask.shape, strict=True) if size > 1)
    terms = math.prod(tiles) // owners
    run = ceil_div(terms, ceil_div(_BLOCKS_PER_MULTIPROCESSOR * gpu_of(plan).multiprocessors, owners))
    rows = queries if dmask.shape[3] > 1 else min(queries, t.rows)
    shape, whole = (ceil_div(terms, run), *dmask.shape[:3], rows, keys), dmask.broadcast((1, *dmask.shape))
    sums = whole if shape == whole.shape else plan.scratch(shape, summaries.dtype)
    launch(
        plan,
        _kernel(t),
        owners * shape[0],
        g,
        Repeats.of(dmask, tiles, run, sums),
        dy,
        summaries,
        Rows.of(sums, p.q.dtype),
    )
    if sums is not whole:
        plan.run(Reduce(inputs=Tensors([sums]), results=Tensors([whole]), expr=operand(0, sums.dtype)))
