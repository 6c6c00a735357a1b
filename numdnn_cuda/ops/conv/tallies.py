"""What a `wgmma` convolution sums for a batch norm: the moments of `y`, or the two sums of the norm's gradient."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from numdnn.backend import CHANNELS_LAST, Planner, Tensor
from numdnn.backend.problems.conv import Conv, ConvBackwardInput

from ...arguments import Long
from ...skeletons.moments import in_parts
from ...skeletons.normalisation.geometry import Affine
from ...skeletons.reduction import add_parts
from ...skeletons.vectors import WIDEST


class Gate(NamedTuple):
    """The norm before a convolution, for that one's input gradient."""

    x: Any
    pitch: Long  # Of its pixels.
    affine: Affine
    parts: Any  # Dense, with two rows of channels for each.
    channels: int


def tally_of(problem: Conv | ConvBackwardInput) -> str:
    """What to compile in: nothing, "moments", or the formula of the norm's activation."""
    if isinstance(problem, Conv):
        return "moments" if problem.moments else ""
    return problem.norm_activation.formula if problem.sums else ""


def _pixels(x: Tensor) -> Tensor | None:
    return x.permute(*CHANNELS_LAST).try_reshape((x.size // x.shape[1], x.shape[1]))


def has_a_gate(problem: ConvBackwardInput) -> bool:
    """Whether a Gate can describe its norm, whose tensors are then read in vectors."""
    is_aligned = all(t.alignment == WIDEST for name, t in problem.tensors.items() if name.startswith("norm_"))
    pixels = problem.norm_x and _pixels(problem.norm_x)
    return bool(is_aligned and pixels and pixels.has_vectors(1, 2))


@contextmanager
def tallying(plan: Planner, problem: Conv | ConvBackwardInput, count: int) -> Iterator[Any]:
    """The kernel's argument, for a block that plans to fill `count` parts."""
    if isinstance(problem, Conv) and problem.moments:
        with in_parts(plan, problem.y, problem.moments, count) as parts:
            yield parts
    elif isinstance(problem, ConvBackwardInput) and (norm := problem.norm) and (sums := problem.sums):
        rows, pixels = plan.scratch((count, *sums.shape), sums.dtype), _pixels(norm.x)
        assert pixels
        affine = Affine.of(norm, norm.activation.gradient_arguments)
        yield Gate(norm.x, Long(pixels.strides[0]), affine, rows, sums.shape[1])
        add_parts(plan, rows, sums)
    else:
        yield ()
