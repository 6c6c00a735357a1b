"""Convolution and its gradients: which families of kernels to offer, and in what order."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from numdnn.backend import CHANNELS_LAST, IDENTITY, Candidate, Order, Planner, Problem, Proposals, Refusal
from numdnn.backend.problems.conv import Conv, ConvBackwardInput, ConvBackwardWeight

from ...gpu import Gpu, gpu_of
from ...skeletons.contraction.geometry import FEW_CHANNELS, STAGE_BYTES
from ...skeletons.contraction.tiers import refuse_mma
from ...skeletons.plain import ending_plainly
from . import bundle, depthwise, fold, gemm, halo, padding, plain, planes, scatter, strip, tf32, toeplitz, wgmma
from .roles import OUTPUTS_LAST, AnyPass, DirectPass, Proposer, Roles, build_named

_WORTH_TRANSPOSING = 320  # Multiply-adds for each element of a pointwise layer's images.
_WIDEST_WITH_MOMENTS = 5  # A wider depthwise filter leaves no registers for moments.


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    assert isinstance(problem, AnyPass)
    offers = ending_plainly(problem, _tiled(problem, gpu), plain.build)
    return _giving_moments(problem, offers) if isinstance(problem, Conv) and problem.moments else offers


def _giving_moments(problem: Conv, offers: Proposals) -> Proposals:
    """The candidates that give moments. They are not worth a slower convolution."""
    is_bare = problem.activation == IDENTITY and not (problem.scales or problem.residual)

    def gives_them(name: str) -> bool:
        if name.startswith("depthwise/nhwc"):
            return problem.window.size[2] <= _WIDEST_WITH_MOMENTS
        return "/wgmma/" in name and problem.x.itemsize == 2

    candidates = [offer for offer in offers if isinstance(offer, Candidate)]
    if is_bare and candidates and gives_them(candidates[0].name):
        return [candidate for candidate in candidates if gives_them(candidate.name)]
    return [Refusal("moments", "needs wgmma on halves or a small channels-last depthwise, and no epilogue but a bias")]


def _tiled(problem: AnyPass, gpu: Gpu) -> Proposals:
    if toeplitz.beats_patches(problem, gpu):
        yield from _unbundled(problem, gpu)
        yield from depthwise.propose(problem, gpu)
        return
    yield from depthwise.propose(problem, gpu)
    groups, filters, channels = Roles.of(problem).weight.shape[:3]
    if groups > 1 and min(filters, channels) >= FEW_CHANNELS:
        yield from halo.propose(problem, gpu, bundle.propose(problem, gpu, _unbundled))
    else:
        yield from padding.propose(problem, gpu, _unbundled)


def _unbundled(problem: AnyPass, gpu: Gpu, members: int = 1) -> Proposals:
    """With several `members`, each block of the weight is a bundle of so many groups."""
    direct = partial(_on_tensor_cores, members=members) if members > 1 else _direct
    offers = _by_phase(problem, gpu, direct) if isinstance(problem, ConvBackwardInput) else direct(problem, gpu)
    if members > 1:
        return offers
    if isinstance(problem, ConvBackwardInput):
        offers = wgmma.merge_phases(problem, gpu, offers)
    return scatter.propose(problem, gpu, offers)


def _direct(problem: DirectPass, gpu: Gpu) -> Proposals:
    roles = Roles.of(problem)
    groups, filters, channels = roles.weight.shape[:3]
    if groups > 1 and min(filters, channels) < FEW_CHANNELS:
        yield from toeplitz.propose(problem, gpu, strip.propose(problem))
        yield from gemm.propose_portable(problem, gpu)
        return
    yield from gemm.propose_gathering(problem, gpu, _in_runs(problem, gpu))
    yield from gemm.propose_portable(problem, gpu)
    if roles.weight.size == roles.window.taps:
        yield from strip.propose(problem)


def _in_runs(problem: DirectPass, gpu: Gpu) -> Proposals:
    """The algorithms that read 16 bytes at a time, if need be from copies."""
    roles = Roles.of(problem)
    yield from fold.propose(problem, gpu, _on_tensor_cores)
    if isinstance(problem, ConvBackwardWeight) and roles.is_pointwise and roles.is_head:
        swapped = replace(problem, x=problem.dy, dy=problem.x, dweight=problem.dweight.permute(0, 2, 1, 3, 4, 5))
        yield from fold.propose(swapped, gpu, _on_tensor_cores)  # A head's few filters fold as an image's channels do.
    yield from planes.propose(problem, gpu)
    yield from _on_tensor_cores(problem, gpu)


def _on_tensor_cores(problem: DirectPass, gpu: Gpu, members: int = 1) -> Proposals:
    roles, newest = Roles.of(problem), tf32 if problem.x.dtype == "float32" else wgmma
    tiers = [list(newest.propose(problem, gpu, members)), list(gemm.propose_mma(problem, gpu, members))]
    filters, channels = roles.weight.shape[1:3]
    # Only the older tier packs several narrow taps into one stage, or reads channels-first data where it lies.
    is_narrow = roles.window.taps > 1 and channels * problem.x.itemsize < STAGE_BYTES // 2 and filters <= 64
    is_narrow &= not any("/patch/" in offer.name for offer in tiers[0][:1])
    is_shallow = filters * channels < _WORTH_TRANSPOSING * (filters + channels)
    for tier in reversed(tiers) if is_narrow or (is_shallow and gemm.runs_along_pixels(roles)) else tiers:
        yield from tier


def _by_phase(problem: ConvBackwardInput, gpu: Gpu, direct: Proposer) -> Proposals:
    """The forward algorithms that serve every phase, as ranked for the phase with the most work."""
    orders = _shared_copies(problem, gpu)
    copies: dict[str, Any] = {
        name: Planner.scratch(t.shape, t.dtype, orders[name]) for name, t in problem.tensors.items() if name in orders
    }
    phases = [phase for phase in replace(problem, **copies).phases() if isinstance(phase, Conv)]
    if not phases:
        yield Candidate("fill", partial(_run_phases, problem, {}, direct, "fill"))
        return
    offers = [list(direct(phase, gpu)) for phase in sorted(phases, key=lambda phase: -phase.flops)]
    common = set.intersection(*({offer.name for offer in each if isinstance(offer, Candidate)} for each in offers))
    for offer in offers[0]:
        if isinstance(offer, Refusal):
            yield offer
        elif offer.name in common:
            yield Candidate(offer.name, partial(_run_phases, problem, orders, direct, offer.name))


def _shared_copies(problem: ConvBackwardInput, gpu: Gpu) -> dict[str, Order]:
    """The copies that tensor cores would need for each phase, to be made once for all."""
    groups, filters, channels = problem.weight.shape[:3]
    is_tf32 = tf32.takes(problem.dy.dtype, problem.precision, gpu) and groups == 1 and filters % 4 == 0
    if not is_tf32 and refuse_mma(problem.dy.dtype, problem.precision, filters, gpu):
        return {}
    is_worth = max(problem.window.stride) > 1 and channels % 8 == 0
    orders = {name: CHANNELS_LAST for name in ("dy", "dx") if is_worth and not problem.tensors[name].channels_last}
    usable = problem.weight.strides[1 : 2 if is_tf32 else 3]  # `wgmma` transposes only halves.
    return orders if 1 in usable else {**orders, "weight": OUTPUTS_LAST}


def _run_phases(
    problem: ConvBackwardInput, orders: dict[str, Order], direct: Proposer, name: str, plan: Planner
) -> None:
    with plan.staged(problem, **orders) as staged:
        for phase in staged.phases():
            if isinstance(phase, Conv):
                build_named(direct(phase, gpu_of(plan)), name, plan)
            else:
                plan.run(phase)
