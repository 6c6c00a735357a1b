"""Planning the launch that adds up a result's float32 terms, and applies the epilogue."""

from __future__ import annotations

from collections.abc import Sequence

from numdnn.backend import IDENTITY, Planner, Tensor
from numdnn.backend.problems.conv import Conv, ConvBackwardInput

from ...arguments import Divisor, Long, check_counts
from ...gpu import launch
from ...kernel import Kernel
from ...skeletons.blocking import ceil_div
from ...skeletons.epilogue.geometry import Epilogue
from .terms_geometry import CHANNELS, THREADS, Collection, Reach


def collect(plan: Planner, terms: Tensor, axes: Sequence[Reach], problem: Conv | ConvBackwardInput) -> None:
    """`terms` are those of the first tap. The problem's bias is dense, and its residual lies as its result does."""
    y, activation = problem.tensors[problem.outputs[0]], getattr(problem, "activation", IDENTITY)
    epilogue, residual = Epilogue.of(y.dtype, problem), getattr(problem, "residual", None)
    is_bare = activation == IDENTITY and not (problem.bias or epilogue.is_scaled or epilogue.adds)
    in_runs = all(tensor.has_vectors(1, CHANNELS) for tensor in (terms, y, residual or y))
    lanes = CHANNELS if in_runs and not any(axis.tap_step % CHANNELS for axis in axes) else 1
    batch, channels, depth, height, width = y.shape
    vectors, (by_image, by_channel) = ceil_div(channels, CHANNELS), map(Long, terms.strides[:2])
    sizes = (vectors, width, height, depth, 1) if terms.channels_last else (1, width, height, depth, vectors)
    check_counts(items := batch * vectors * depth * height * width)
    radices, steps = tuple(map(Divisor.of, sizes)), tuple(map(Long, y.strides))
    geometry = Collection(items, radices, tuple(axes), channels, by_image, by_channel, steps)
    kernel = Kernel("conv.terms.collect", (y.dtype, lanes, activation.formula), THREADS)
    launch(plan, kernel, ceil_div(items, THREADS), terms, y, geometry, epilogue, is_bare)


def of_parts(first: Tensor, count: int) -> list[Reach]:
    """For dense parts that follow each other. They are taps of the last axis, which all reach the same output."""
    axes = zip((1, 1, count), first.shape[2:], first.strides[2:], strict=True)
    return [Reach(Divisor.of(1), 0, 0, taps, size, Long(first.size), Long(step)) for taps, size, step in axes]
