"""Case: one call of the public interface, and its gradient, described without any array."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Fill = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]

TINY_WORK = 2_000_000  # Multiply-adds.
WORK_PER_ELEMENT = 32  # What moving an element costs an emulator, in multiply-adds.


def normal(mean: float = 0.0, deviation: float = 1.0) -> Fill:
    return lambda random, shape: random.normal(mean, deviation, shape)


def uniform(low: float, high: float) -> Fill:
    return lambda random, shape: random.uniform(low, high, shape)


def whole(low: int, high: int) -> Fill:
    """Integers from `low` to `high`, both included."""
    return lambda random, shape: random.integers(low, high + 1, shape).astype(np.float64)


def repeating(*values: float) -> Fill:
    return lambda random, shape: np.resize(np.array(values, np.float64), shape)


def scatter(random: np.random.Generator, array: np.ndarray, values: Sequence[float]) -> np.ndarray:
    """Put as many of `values` as fit at random places."""
    count = min(len(values), array.size)
    array.flat[random.choice(array.size, count, replace=False)] = values[:count]
    return array


def sprinkled(fill: Fill, values: Sequence[float]) -> Fill:
    """`fill`, with each of `values` at one random place."""

    def sprinkle(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return scatter(random, fill(random, shape), values)

    return sprinkle


class Input(NamedTuple):
    """An array argument. `_memory.arrange` lists the words of a layout."""

    shape: tuple[int, ...]
    dtype: str
    layout: str = ""
    fill: Fill = normal()
    constant: bool = False


@dataclass(frozen=True, kw_only=True, repr=False)
class Case:
    """One row of the table. Filter on `name`, `op`, `dtype` and `tiny`."""

    __module__ = "numdnn.testing"

    name: str  # "family/description", with no spaces.
    op: str  # The public function.
    inputs: Mapping[str, Input]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    precision: str = "default"
    out: str = ""  # The layout of each `out`. The memory order is the fresh result's unless this names one.
    in_place: str | None = None  # The input that is passed as `out`.
    accumulate: bool = False
    gradients: bool = True
    dy: str = ""  # The layout of `dy`, as `out`.
    dy_fill: Fill = field(default=normal())
    needs: tuple[str, ...] | None = None
    exact: bool = False  # Small integers must come out exact.
    fenced: bool = False  # On the CPU, arrays touch an unreadable page, so that a stray read ends the process.
    multiply_adds: int = 0
    calls: Callable[[Case], Any] | None = None  # Makes the calls of an op whose arguments are nested.

    @property
    def dtype(self) -> str:
        """That of the first input."""
        return next(iter(self.inputs.values())).dtype

    @property
    def tiny(self) -> bool:
        """Whether an emulator can run it in reasonable time."""
        elements = max(math.prod(entry.shape) for entry in self.inputs.values())
        return max(self.multiply_adds, elements * WORK_PER_ELEMENT) < TINY_WORK

    def __repr__(self) -> str:
        return f"<case {self.name}>"


def named(family: str, *parts: Any, **options: Any) -> str:
    """A case's name, such as `conv/2x8x9x9,float16,stride=2`."""
    words = [_word(part) for part in parts if part not in ("", None)]
    words += [
        key if value is True else f"{key}={_word(value)}" for key, value in options.items() if not callable(value)
    ]
    return f"{family}/{','.join(words)}"


def _word(value: Any, separators: str = "x:") -> str:
    if isinstance(value, tuple):
        return separators[0].join(_word(item, separators[1:]) for item in value)
    return str(value).replace(" ", "+")
