"""Convolution with narrow groups, which would leave most of a tensor core's tile empty.

Neighbouring groups are bundled into one, whose weight has theirs on its diagonal and zeros elsewhere.
The products mend the sums in which those zeros meet a NaN or an infinity.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from numdnn.backend import Candidate, Planner, Proposals, Tensor
from numdnn.backend.problems.conv import ConvBackwardWeight
from numdnn.backend.problems.elementwise import Transform, Zero

from ...gpu import Gpu, gpu_of
from ...target import WIDEST
from ...tensor_map import PANEL
from .roles import FILTERS_LAST, AnyPass, Roles, build_named

_Bundler = Callable[[AnyPass, Gpu, int], Proposals]  # The last is the groups in each block of the weight.

_OFFERED = 3  # Of each tier's tiles.
_MOST_CHANNELS = 512  # In a bundle.


class _Tier(NamedTuple):
    name: str
    fills: Callable[[int, int], bool]  # Whether a group's filters and channels fill its tiles.
    # A bundle with more channels wastes too many products to be the first guess. The second is for the weight gradient.
    widest: tuple[int, int]


_TIERS = (
    _Tier("gemm/wgmma", lambda filters, channels: filters % PANEL == channels % PANEL == 0, (2 * PANEL, 3 * PANEL)),
    _Tier("gemm/mma", lambda filters, channels: max(filters, channels) > 16, (48, 48)),
)


def propose(problem: AnyPass, gpu: Gpu, unbundled: _Bundler) -> Proposals:
    """The `unbundled` candidates, with each tier's bundles ahead of them or behind."""
    behind: list[Candidate] = []
    for tier in _TIERS:
        if (wide := _bundled(Roles.of(problem).weight, tier)) is not None:
            offers = islice(_offers(problem, wide, tier, gpu, unbundled), _OFFERED)
            if max(wide.shape[1:3]) <= tier.widest[isinstance(problem, ConvBackwardWeight)]:
                yield from offers
            else:
                behind += offers
    yield from unbundled(problem, gpu, 1)
    yield from behind


def _bundled(weight: Tensor, tier: _Tier) -> Tensor | None:
    """A scratch weight for the smallest bundles that fill the tier's tiles. None if single groups do."""
    (groups, filters, channels, *size), run = weight.shape, WIDEST // weight.itemsize
    for members in range(1, _MOST_CHANNELS // max(filters, channels) + 1):
        sides = members * filters, members * channels
        if groups % members == sides[0] % run == sides[1] % run == 0 and (members == groups or tier.fills(*sides)):
            shape = (groups // members, *sides, *size)
            return Planner.scratch(shape, weight.dtype, FILTERS_LAST) if members > 1 else None
    return None


def _offers(problem: AnyPass, wide: Tensor, tier: _Tier, gpu: Gpu, unbundled: _Bundler) -> Iterator[Candidate]:
    for offer in _in_bundles(problem, wide, gpu, unbundled):
        if isinstance(offer, Candidate) and offer.name.startswith(tier.name):
            yield Candidate(offer.name.replace("gemm", "bundle"), partial(_build, problem, tier, offer.name, unbundled))


def _in_bundles(problem: AnyPass, wide: Tensor, gpu: Gpu, unbundled: _Bundler) -> Proposals:
    if isinstance(problem, ConvBackwardWeight):  # All that is off the diagonal is dropped.
        return unbundled(replace(problem, dweight=wide, accumulate=False), gpu, 1)
    return unbundled(replace(problem, weight=wide), gpu, problem.weight.shape[0] // wide.shape[0])


def _diagonal(wide: Tensor, weight: Tensor) -> Tensor:
    """Where `weight` lies in `wide`, with an axis for the bundles and one for their members."""
    (groups, filters, channels, *size), (apart, down, across, *steps) = weight.shape, wide.strides
    shape = (wide.shape[0], groups // wide.shape[0], filters, channels, *size)
    return wide.view(shape, (apart, filters * down + channels * across, down, across, *steps))


def _build(problem: AnyPass, tier: _Tier, name: str, unbundled: _Bundler, plan: Planner) -> None:
    weight = Roles.of(problem).weight
    wide = _bundled(weight, tier)
    assert wide is not None
    members = weight.reshape(*_diagonal(wide, weight).shape)

    def fill(packed: Tensor) -> None:
        plan.run(Zero(y=packed))
        plan.run(Transform(x=members, y=_diagonal(packed, weight)))

    if not isinstance(problem, ConvBackwardWeight):
        wide = plan.pack(weight, "bundle", wide, fill)
    build_named(_in_bundles(problem, wide, gpu_of(plan), unbundled), name, plan)
    if isinstance(problem, ConvBackwardWeight):
        plan.run(Transform(x=_diagonal(wide, weight), y=members, accumulate=problem.accumulate))
