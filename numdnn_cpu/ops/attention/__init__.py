"""Attention, in blocks whose scores stay in the cache."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from numdnn.backend import Candidate, Planner, Problem, Proposals, Tensor, Tensors, accumulator_dtype
from numdnn.backend.expr import operand
from numdnn.backend.problems.attention import Attention, AttentionBackward
from numdnn.backend.problems.elementwise import Map, Reduce, Zero

from ...device import CpuDevice
from ...launch import Absent, Private, Work, launch, threads_of, variant_of
from ...skeletons.blocking import ceil_div, cut, cut_into, round_up
from ...skeletons.geometry import Cut
from .geometry import KEYS, VECTORS, Gradients, Heads, Steps

Either = Attention | AttentionBackward

_ITEMS_PER_THREAD = 8
_ITEMS = 16  # For a gradient, whose sums are split alike for any number of threads.
_BLOCKS_PER_PART = 8  # Of queries, at least. A part writes sums for all the keys.
_MASK_COPIES = 1 << 22  # Elements, beyond which a mask's gradient is not split further.


def propose(problem: Problem, device: CpuDevice) -> Proposals:
    yield Candidate("attention/blocks", partial(_forward if isinstance(problem, Attention) else _backward, problem))


def _rows_adjacent(plan: Planner, problem: Any) -> AbstractContextManager[Any]:
    apart = [
        name for name, t in problem.tensors.items() if "mask" not in name and t.shape[-1] > 1 and t.strides[-1] != 1
    ]
    return plan.staged(problem, **dict.fromkeys(apart))


def _steps(tensor: Tensor | None) -> Steps:
    return Steps(*tensor.strides[-5:]) if tensor else Steps(0, 0, 0, 0, 0)


def _heads(p: Either, plan: Planner, wanted: int, least: int) -> Heads:
    """For about `wanted` items, with `least` blocks of queries in each."""
    lanes, (left, right) = variant_of(plan).lanes(p.q.dtype), p.band
    (queries, size), value_size = p.q.shape[3:], p.v.shape[4]
    blocks = ceil_div(queries, VECTORS * lanes)
    parts = min(ceil_div(wanted, math.prod(p.k.shape[:3])), p.group * blocks // least)
    outer, inner, key_heads = (cut(count, 1) for count in p.k.shape[:3])
    fields = (
        *(outer, inner, key_heads, cut_into(p.group * blocks, parts), p.group, Cut(queries, VECTORS * lanes, blocks)),
        *(p.k.shape[3], size, value_size, round_up(size, lanes), round_up(value_size, lanes)),
        *(left, right, p.is_banded, p.scale, p.threshold, p.boost, p.seed_offset, p.unguarded, bool(p.mask)),
        *(queries == p.group == 1, _steps(p.q), _steps(p.k), _steps(p.v), _steps(p.mask), _steps(p.y)),
    )
    return Heads._make(fields)


def _launch(plan: Planner, p: Either, g: Heads, geometry: Any, rooms: tuple[int, int], *results: list[Any]) -> None:
    """`rooms` are the rows of scratch for a block of queries, and the rows of keys with their values."""
    dtype, variant = accumulator_dtype(p.q.dtype), variant_of(plan)
    masks: list[Any] = [Absent(kind) for kind in (p.q.dtype, dtype, "uint8")]
    if p.mask is not None:
        place = (p.q.dtype, dtype, "bool").index(p.mask.dtype)
        masks[place] = replace(p.mask, dtype=masks[place].dtype)
    name, arrays = "attention.forward", [p.q, p.k, p.v, p.seed or Absent("int64"), p.y, p.stats or Absent(dtype)]
    if isinstance(p, AttentionBackward):
        name, arrays = "attention.gradient.backward", [*arrays, p.dy]
    scratch = Private(rooms[0] * g.queries.block, dtype), Private(rooms[1] * (g.pitch + g.value_pitch), dtype)
    work = Work(math.prod(axis.blocks for axis in (g.outer, g.inner, g.key_heads, g.parts)), p.bytes_moved, p.flops)
    options: Any = tuple(variant.shape(*tile, dtype) for tile in variant.tiles), dtype
    options += (p.q.dtype == dtype,) * isinstance(p, Attention)
    launch(plan, name, options, work, geometry, [arrays, masks, *results, *scratch])


def _forward(problem: Any, plan: Planner) -> None:
    with _rows_adjacent(plan, problem) as p:
        g = _heads(p, plan, _ITEMS_PER_THREAD * threads_of(plan) if threads_of(plan) > 1 else 1, 1)
        _launch(plan, p, g, g, (KEYS + 1 + g.size + g.value_size, g.keys))


def _backward(problem: Any, plan: Planner) -> None:
    with _rows_adjacent(plan, problem) as p:
        g, wide = _heads(p, plan, 1 if p.dmask else _ITEMS, _BLOCKS_PER_PART), accumulator_dtype(p.q.dtype)
        dk, dv, dmask, parts = p.dk, p.dv, None, g.parts.blocks
        if parts > 1:
            dk, dv = (tensor and plan.scratch((parts, *tensor.shape), wide) for tensor in (dk, dv))
        if p.dmask:
            g, dmask = _sharing_mask(plan, g, p.dmask, wide)
        dk_part, dv_part = (tensor.strides[0] if tensor and parts > 1 else 0 for tensor in (dk, dv))
        has_heads = bool(p.dmask and p.dmask.shape[2] > 1)
        d = Gradients(g, _steps(p.dy), _steps(p.dq), _steps(dk), _steps(dv), dk_part, dv_part, _steps(dmask), has_heads)
        rooms = 2 * KEYS + 2 * g.size + g.value_size, g.queries.block + 2 * g.keys
        results = [tensor or Absent(p.q.dtype) for tensor in (p.dq, dk, dv)]
        _launch(plan, p, g, d, rooms, [*results, dmask or Absent(wide)])
        for sums, result in ((dk, p.dk), (dv, p.dv), (dmask, p.dmask)):
            if sums and sums is not result:
                result = result.broadcast((1,) * (sums.ndim - result.ndim) + result.shape)
                kind = Map if sums.shape == result.shape else Reduce
                plan.run(kind(inputs=Tensors([sums]), results=Tensors([result]), expr=operand(0, wide)))


def _sharing_mask(plan: Planner, g: Heads, dmask: Tensor, dtype: str) -> tuple[Heads, Tensor]:
    """Heads that add to one element are in one item, or else have a copy of it each. The copies start as zeros."""
    copies = min(ceil_div(_ITEMS, math.prod(dmask.shape[:3])), max(_MASK_COPIES // dmask.size, 1))
    axes, shape = [g.outer, g.inner, g.key_heads], list(dmask.shape)
    for place, axis in enumerate(axes):
        if shape[place] == 1:
            axes[place] = cut_into(axis.size, copies)
            shape[place], copies = axes[place].blocks, copies // axes[place].blocks
    sums = plan.scratch(shape, dtype, (0, 1, 2, 4, 3))
    plan.run(Zero(y=sums))
    return g._replace(outer=axes[0], inner=axes[1], key_heads=axes[2]), sums
