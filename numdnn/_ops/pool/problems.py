"""Max and average pooling, with fixed or adaptive windows.

Without a `window` the pool is adaptive: on each axis, output `o` of `m` covers the inputs from
`floor(o * n / m)` up to `ceil((o + 1) * n / m)`.

`indices` has `y`'s shape and says where each maximum was. As int64 it is the position in the
flattened `(D, H, W)` plane. As uint8, which goes only with a `window` of at most 255 taps, it is
the position in the flattened window. The first of equal maxima wins, and the last NaN; a window
of -inf names its first tap that is not padding.
"""

import math
from dataclasses import dataclass

from ...backend._rules import IMAGES, MAX_COMPACT_TAPS, require
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, Tensor
from ...backend.window import MAX_INTEGER, Window, misses_input, window_counts


@dataclass(frozen=True, kw_only=True)
class MaxPool(Problem):
    op = "max_pool"
    outputs = ("y", "indices")

    x: Tensor
    y: Tensor
    indices: Tensor | None = None
    window: Window | None = None

    def _check(self) -> None:
        _check_pool(self, self.window, "x", "y")


@dataclass(frozen=True, kw_only=True)
class MaxPoolBackward(Problem):
    """Every element of `dx` is written: the sum of the `dy` whose maximum it was."""

    op = "max_pool_backward"
    outputs = ("dx",)

    dy: Tensor
    indices: Tensor
    dx: Tensor
    window: Window | None = None

    def _check(self) -> None:
        _check_pool(self, self.window, "dx", "dy")


@dataclass(frozen=True, kw_only=True)
class AvgPool(Problem):
    """With `count_include_pad` the divisor counts padding, but not what a window overhangs beyond it."""

    op = "avg_pool"
    outputs = ("y",)

    x: Tensor
    y: Tensor
    window: Window | None = None
    count_include_pad: bool = False

    def _check(self) -> None:
        _check_pool(self, self.window, "x", "y")


@dataclass(frozen=True, kw_only=True)
class AvgPoolBackward(Problem):
    op = "avg_pool_backward"
    outputs = ("dx",)

    dy: Tensor
    dx: Tensor
    window: Window | None = None
    count_include_pad: bool = False

    def _check(self) -> None:
        _check_pool(self, self.window, "dx", "dy")


def readers(window: Window | None, x: Tensor, y: Tensor) -> int:
    """About the most outputs that read one input."""
    reaches, strides = (window.reach, window.stride) if window else (y.shape[2:], x.shape[2:])
    axes = zip(y.shape[2:], reaches, strides, strict=True)
    return math.prod(min(outputs, math.ceil(reach / stride)) for outputs, reach, stride in axes)


def _check_pool(problem: Problem, window: Window | None, x_name: str, y_name: str) -> None:
    x, y = problem.tensors[x_name], problem.tensors[y_name]
    problem._expect(x_name, IMAGES, FLOATS)
    problem._expect(y_name, (*x.shape[:2], None, None, None), [x.dtype])
    if "indices" in problem.tensors:
        compact = window is not None and window.taps <= MAX_COMPACT_TAPS
        problem._expect("indices", y.shape, ("int64", "uint8") if compact else ["int64"])
    if window is not None:
        extent, counts = x.shape[2:], y.shape[2:]
        require(min(*window.before, *window.after) >= 0, "a pool's padding cannot be negative")
        require(window.taps <= max(MAX_INTEGER, x.size), "the window has too many taps")
        fitting = [window_counts(window, extent, ceil_mode) for ceil_mode in (False, True)]
        require(counts in fitting, f"{y_name} does not have the {fitting[0]} windows of {x_name}")
        require(not misses_input(window, extent, counts), "a window has nothing but padding in it")
