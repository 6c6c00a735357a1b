"""The values with which a case is run: its own, and those that show up a shortcut.

Nothing outside an output's receptive field may move it by more than the rounding of the values inside, and it is
NaN or infinite exactly where the definition is. An algorithm that mixes neighbours, or multiplies by zeros of its
own, passes on ordinary values and fails on the awkward ones here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .._numbers import FORMATS
from ..backend import Problem
from ._case import Case, Fill, scatter, whole

# The operands that get the awkward values. Each one's huge value swamps ordinary ones, and their product fits float32.
_HUGE = {"x": 1e20, "a": 1e20, "dy": 1e15}
_HEADROOM = 64  # For a weight or a scale to multiply a huge float16 by.


class Trial(NamedTuple):
    title: str
    fill: Callable[[str, str, Fill], Fill]  # From an operand's name, its dtype and its own fill.


def _holding(values: Sequence[float], name: str, dtype: str, fill: Fill) -> Fill:
    if name not in _HUGE or dtype not in FORMATS:
        return fill
    return lambda random, shape: scatter(random, np.array(fill(random, shape)), values)


def _uneven(name: str, dtype: str, fill: Fill) -> Fill:
    def with_patch(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """In the first image, every channel is zero over two thirds of each side."""
        array, starts = np.array(fill(random, shape)), [random.integers(size // 3 + 1) for size in shape[2:]]
        sides = (slice(start, start + size - size // 3) for start, size in zip(starts, shape[2:], strict=True))
        array[(slice(1), slice(None), *sides)[: len(shape)]] = 0
        return scatter(random, array, [min(_HUGE[name], FORMATS[dtype].largest / _HEADROOM)])

    return with_patch if name in _HUGE and dtype in FORMATS else fill


ORDINARY = Trial("", lambda name, dtype, fill: fill)
INTEGERS = Trial("with small integers", lambda name, dtype, fill: whole(-2, 2))
NON_FINITE = Trial("with NaN and infinities", partial(_holding, [math.inf, math.nan, -math.inf]))
NAN = Trial("with a NaN", partial(_holding, [math.nan]))
UNEVEN = Trial("with a huge value and a patch of zeros", _uneven)


def further_trials(case: Case, problems: Iterable[Problem]) -> list[Trial]:
    """Those after the ordinary one, for a case whose calls have these problems."""
    trials = [INTEGERS] * case.exact
    for problem in problems:
        if hasattr(problem, "window") or problem.family in ("interpolate", "matmul"):
            return [*trials, NON_FINITE, UNEVEN]
        if problem.family == "grid_sample":  # Taps that read one pixel may be one term, or give inf - inf.
            return [*trials, NAN, UNEVEN]
        if hasattr(problem, "rstd"):  # A mean that is summed about an infinity is NaN, and may be.
            return [*trials, NAN, UNEVEN]
    return trials
