"""The least time that a machine allows a problem, and the error that a dtype allows its result."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._ops.conv.problems import Conv, ConvBackwardWeight
from ..backend import Problem

# Bounds on |result - reference| / |reference| for one layer, and for the logits of a whole network.
LAYER_TOLERANCES = {"float32": 1e-4, "tf32": 2e-3, "float16": 2e-3, "bfloat16": 8e-3, "int8": 1e-3}
LAYER_TOLERANCES["float8_e4m3fn"] = 2e-2  # A result near a tie may be off by a step, which is an eighth of it.
NETWORK_TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}


class Limits(NamedTuple):
    """The rates of a large copy, counting bytes read and written, and of a large matrix product."""

    bytes_per_second: float
    flops_per_second: float

    def seconds(self, problem: Problem) -> float:
        return max(least_bytes(problem) / self.bytes_per_second, problem.flops / self.flops_per_second)

    def best_with(self, other: Limits) -> Limits:
        """No one library reaches the peak on every machine."""
        return Limits(*map(max, self, other))


class Probe(NamedTuple):
    """The sizes at which limits are measured: past the caches, and enough to fill the device."""

    copied_bytes: int
    matrix_side: int

    def limits(self, copy_seconds: float, product_seconds: float) -> Limits:
        return Limits(2 * self.copied_bytes / copy_seconds, 2 * self.matrix_side**3 / product_seconds)


def probe_for(device: str) -> Probe:
    return Probe(1 << 27, 768) if device == "cpu" else Probe(1 << 28, 4096)


def least_bytes(problem: Problem) -> float:
    """The bytes that must move. A filter smaller than its stride never reads the pixels that it skips."""
    if not isinstance(problem, Conv | ConvBackwardWeight):
        return problem.bytes_moved
    window = problem.window
    read = math.prod(min(size / stride, 1) for size, stride in zip(window.size, window.stride, strict=True))
    return problem.bytes_moved - (1 - read) * problem.x.nbytes
