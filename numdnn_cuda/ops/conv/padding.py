"""Convolution of copies whose channels are whole vectors, which is all that the tensor cores' best kernels read.

Channels that are summed over are zero in both factors, so no zero meets an infinity. Further results are dropped.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from numdnn.backend import CHANNELS_LAST, Candidate, Planner, Proposals, Refusal, Tensor
from numdnn.backend.problems.elementwise import Transform, Zero

from ...gpu import Gpu, gpu_of
from ...skeletons.blocking import round_up
from ...target import WIDEST
from .roles import FILTERS_LAST, OUTPUTS_LAST, AnyPass, Roles, build_named

_Direct = Callable[[AnyPass, Gpu], Proposals]

# Each family's flops in a microsecond. Those of a tile's empty part count too.
_RATES = {"gemm/portable": 25e6, "gather": 80e6, "gemm/mma": 300e6, "gemm/wgmma": 500e6}
_COPY_TIME, _COPY_RATE = 3.0, 0.8e6  # Microseconds for a copy's launches, and its bytes in each further one.
_NARROWEST = 32  # Side of a tile.


def propose(problem: AnyPass, gpu: Gpu, direct: _Direct) -> Proposals:
    """What `direct` proposes, and before or after that its best for the copies, if those reach a faster family."""
    offers, roles = list(direct(problem, gpu)), Roles.of(problem)
    if roles.weight.shape[0] > 1 or "moments" in problem.tensors or not (rooms := _rooms(problem)):
        return offers
    if not roles.affords(sum(room.nbytes for room in rooms.values()) - roles.weight.nbytes):
        return [*offers, Refusal("padded", "would need too much workspace for its copies")]
    names = _names(direct(problem.with_tensors(rooms), gpu))
    slow, fast = _rate(_names(offers)), _rate(names)
    if not 0 < slow < fast:
        return offers
    own = [Candidate(f"padded/{name}", partial(_build, problem, direct, name)) for name in names[:2]]
    return [*own, *offers] if _pays(problem, slow, fast) else [*offers, *own]


def _names(offers: Proposals) -> list[str]:
    return [offer.name for offer in offers if isinstance(offer, Candidate)]


def _rate(names: list[str]) -> float:
    """Of the first. It is 0 for a family that is made for few channels."""
    return next((rate for family, rate in _RATES.items() if names and names[0].startswith(family)), 0)


def _pays(problem: AnyPass, slow: float, fast: float) -> bool:
    _, weight, y, window = Roles.of(problem)
    filters, channels = weight.shape[1:3]
    each = 2 * round_up(y.size // filters, _NARROWEST) * round_up(filters, _NARROWEST)
    saved = each * window.taps * (channels / slow - round_up(channels, _NARROWEST) / fast)
    copied = (problem.tensors[name] for name in _rooms(problem))
    return saved > sum(_COPY_TIME + tensor.nbytes / _COPY_RATE for tensor in copied if not tensor.constant)


def _rooms(problem: AnyPass) -> dict[str, Tensor]:
    """Scratch for each tensor that has to grow."""
    x, weight, _, _ = Roles.of(problem)
    run, turned = WIDEST // x.itemsize, OUTPUTS_LAST if weight.strides[1] == 1 else FILTERS_LAST
    by_rank = {1: ((0,), None), x.ndim: ((1,), CHANNELS_LAST), weight.ndim: ((1, 2), turned)}
    rooms = {}
    for name, tensor in problem.tensors.items():
        axes, order = by_rank[tensor.ndim]
        shape = tuple(round_up(size, run) if axis in axes else size for axis, size in enumerate(tensor.shape))
        if shape != tensor.shape:
            rooms[name] = Planner.scratch(shape, tensor.dtype, order)
    return rooms


def padded(plan: Planner, source: Tensor, room: Tensor) -> Tensor:
    """A copy in the scratch tensor `room`, with zeros after each axis. That of a constant is kept."""

    def fill(copy: Tensor) -> None:
        for axis, size in enumerate(source.shape):
            if size < copy.shape[axis]:
                plan.run(Zero(y=copy.slice(axis, size, copy.shape[axis] - size)))
        plan.run(Transform(x=source, y=copy.view(source.shape, copy.strides)))

    return plan.pack(source, "padded", room, fill)


def _build(problem: AnyPass, direct: _Direct, name: str, plan: Planner) -> None:
    tensors, rooms, result = problem.tensors, _rooms(problem), problem.outputs[0]
    copies = {key: room if key == result else padded(plan, tensors[key], room) for key, room in rooms.items()}
    whole = replace(problem.with_tensors(copies), accumulate=problem.accumulate and result not in rooms)
    build_named(direct(whole, gpu_of(plan)), name, plan)
    if room := rooms.get(result):
        corner = room.view(tensors[result].shape, room.strides)
        plan.run(Transform(x=corner, y=tensors[result], accumulate=problem.accumulate))
