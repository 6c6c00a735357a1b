"""What a call must give: its problems solved in float64, with a tolerance for each element.

The tolerance is the output's rounding, plus c × eps × the sum of the magnitudes of its terms. eps
is the accumulator's, and c is fixed here for each class of algorithm.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .._numbers import FORMATS, rounded
from .._ops import part
from .._runtime.reference import solve
from ..backend import FLOAT8, Problem, Tensor
from ..backend.planner import Scratch
from ._memory import strided
from ._terms import Terms

DIRECT = 32  # Sums in any order, elementary functions, and tensor cores that truncate as they add.
WINOGRAD = 1024  # Its transforms multiply by up to 8 and divide by up to 24 on each axis, and then cancel.
TF32 = 2**14 + DIRECT  # Both factors of a product may be cut to 10 bits, of float32's 23.
FLOAT8_SUMS = 2**15  # Hopper's tensor cores keep 14 bits of such a sum, and are given 128 terms at a time.
EXACT = 0  # Small integers.

_UNDERFLOW = 2.0**10  # Times the smallest normal number.


def error_factor(problem: Problem, algorithms: Iterable[str], integers: bool) -> int:
    """c, for a problem that is solved by these algorithms."""
    algorithms, dtype = list(algorithms), next(iter(problem.tensors.values())).dtype
    winograd = any(name.startswith("winograd") for name in algorithms)
    if integers and not winograd:
        return EXACT
    if dtype == FLOAT8 and problem.flops and "floats" not in algorithms:
        return FLOAT8_SUMS
    if getattr(problem, "precision", "") == "tf32" and dtype == "float32":
        return TF32 * (WINOGRAD // DIRECT if winograd else 1)
    return WINOGRAD if winograd else DIRECT


class Expected(NamedTuple):
    values: np.ndarray
    tolerance: np.ndarray

    def complaint(self, actual: np.ndarray) -> str | None:
        """Where and by how much `actual` is wrong, if it is."""
        with np.errstate(all="ignore"):
            error = abs(actual - self.values)
            same = (actual == self.values) | (np.isnan(actual) & np.isnan(self.values))
            wrong = ~(same | (error <= self.tolerance) | (self.tolerance == np.inf))
            if not wrong.any():
                return None
            excess = np.where(wrong, np.nan_to_num(error / self.tolerance, nan=np.inf), 0)
        worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
        box = ", ".join(f"{axis.min()}:{axis.max() + 1}" for axis in np.nonzero(np.atleast_1d(wrong)))
        return (
            f"{wrong.sum()} of {wrong.size} elements are wrong ({np.isnan(actual[wrong]).sum()} are NaN), "
            f"all within [{box}] of shape {wrong.shape}; at {list(worst)} it is {actual[worst]:.9g} and should be "
            f"{self.values[worst]:.9g}: off by {error[worst]:.3g}, where {self.tolerance[worst]:.3g} is allowed"
        )


class Oracle:
    """Float64 shadows of a call's buffers, after its problems have run with these values of c.

    Where c is None, only the values are wanted, and no bound is worked out.
    """

    def __init__(
        self, inputs: Iterable[tuple[Tensor, np.ndarray | None]], steps: Sequence[tuple[Problem, int | None]]
    ) -> None:
        self._shadows: dict[Hashable, tuple[np.ndarray, np.ndarray, int]] = {}
        self.written: set[Hashable] = set()
        for tensor, values in inputs:
            low, high = (edge // tensor.itemsize for edge in tensor.span)
            self._shadows[tensor.buffer] = np.full(high - low, np.nan), np.zeros(high - low), -low
            if values is not None:
                self[tensor].values[...] = values
        with np.errstate(all="ignore"):
            for problem, factor in steps:
                self._run(problem, factor)

    def __getitem__(self, tensor: Tensor) -> Expected:
        if isinstance(tensor.buffer, Scratch) and tensor.buffer not in self._shadows:
            count = tensor.buffer.nbytes // tensor.itemsize
            self._shadows[tensor.buffer] = np.full(count, np.nan), np.zeros(count), 0
        *flats, origin = self._shadows[tensor.buffer]
        return Expected(*(strided(flat, tensor, origin + tensor.offset // tensor.itemsize) for flat in flats))

    def _run(self, problem: Problem, factor: int | None) -> None:
        tensors = problem.tensors
        values = {name: self[tensor].values.copy() for name, tensor in tensors.items()}
        results = solve(problem, values)
        self.written |= {tensors[name].buffer for name in results}
        if factor is None:
            for name, result in results.items():
                total = result + values[name] if getattr(problem, "accumulate", False) else result
                self[tensors[name]].values[...] = _stored(total, np.zeros(()), tensors[name].dtype).values
            return
        errors = {name: self[tensor].tolerance.copy() for name, tensor in tensors.items()}
        arithmetic = FORMATS["float64" if any(t.dtype == "float64" for t in tensors.values()) else "float32"]
        terms = Terms(values, errors, results, factor * arithmetic.eps, _UNDERFLOW * arithmetic.smallest_normal)
        family = part(problem.family, "bounds")
        bounds = getattr(family, problem.op)(problem, terms)
        for name, result in results.items():
            dtype, error = tensors[name].dtype, bounds[name]
            if getattr(problem, "accumulate", False):  # The result may be rounded first, and added by a later pass.
                staged, error = _stored(result, error, dtype)
                error = error + abs(staged - result) + terms.unit * abs(result) + terms.doubt(name)
                result = result + values[name]
            shadow = self[tensors[name]]
            shadow.values[...], shadow.tolerance[...] = _stored(result, error, dtype)
        for name, mask in (family.left_open(problem, values) if hasattr(family, "left_open") else {}).items():
            self[tensors[name]].tolerance[mask] = np.inf


def _stored(values: np.ndarray, error: np.ndarray, dtype: str) -> Expected:
    """What is known of values after they are rounded. Those that had no error must be rounded correctly."""
    if dtype not in FORMATS:
        return Expected(values, error)
    nearest = rounded(values, dtype)
    if not np.any(error):
        return Expected(nearest, np.zeros(()))
    certain = ~(np.isfinite(error) & np.isfinite(nearest)) | (error == 0)
    tolerance = error + FORMATS[dtype].spacing(abs(values) + error) / 2
    return Expected(np.where(certain, nearest, values), np.where(certain, 0.0, tolerance))
