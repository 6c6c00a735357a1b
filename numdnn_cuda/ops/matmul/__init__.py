"""Matrix products: which kernels to offer, and in what order.

One whose `b` has no batch is a 1×1 convolution or the weight gradient of one, and has their kernels too.
"""

from __future__ import annotations

from collections.abc import Iterable

from numdnn.backend import Candidate, Problem, Proposals, Refusal
from numdnn.backend.problems.conv import Conv
from numdnn.backend.problems.matmul import Matmul

from ...gpu import Gpu
from ...skeletons.plain import ending_plainly
from .. import conv
from . import gemm, plain, rows, wgmma

# The flops from which a product's copies with padding pay: to leave `gather` or the portable tier, and `mma.sync`.
_PADDING_FOR_MMA, _PADDING_FOR_WGMMA = 1 << 26, 1 << 33


def propose(problem: Problem, gpu: Gpu) -> Proposals:
    assert isinstance(problem, Matmul)
    yield from rows.propose(problem)
    if problem.as_convolution() is None:
        yield from wgmma.propose(problem, gpu)
        yield from ending_plainly(problem, gemm.propose(problem, gpu), plain.build)
    else:
        yield from _unbatched(problem, gpu)


def _unbatched(problem: Matmul, gpu: Gpu) -> Proposals:
    convolution = problem.as_convolution()
    assert convolution is not None
    offers = list(conv.propose(convolution, gpu))
    padded = [offer for offer in offers if _has("padded/", [offer])]
    direct = [offer for offer in offers if offer not in padded]
    split = list(gemm.propose(problem, gpu, "split")) if isinstance(convolution, Conv) else []
    if _has("mma/", direct):
        pads = _has("/wgmma/", padded) and not _has("/wgmma/", direct) and problem.flops >= _PADDING_FOR_WGMMA
    else:
        pads = problem.flops >= _PADDING_FOR_MMA
    first, then = (padded, direct) if pads else (direct, padded)
    others = [*split, *first, *then] if gemm.starves(problem, gpu) else [*first, *then, *split]
    own = list(wgmma.propose(problem, gpu))
    return [*own, *others] if pads or not wgmma.needs_copies(problem) else [*others, *own]


def _has(tier: str, offers: Iterable[Candidate | Refusal]) -> bool:
    return any(isinstance(offer, Candidate) and tier in offer.name for offer in offers)
