"""What the calls of the batch, group and layer norms share."""

from __future__ import annotations

from typing import Any

from .._runtime.description import Description
from ..backend import Tensor, accumulator_dtype
from ..backend.planner import scratch
from .arguments import check_matches
from .elementwise.problems import Zero
from .gradients import Form, gradient, wanted


def new_statistics(call: Description, x: Tensor, *shape: int) -> Tensor:
    """One array with a row for each statistic, which outlives a call that saves."""
    return (call.kept if call.saving else scratch)(shape, accumulator_dtype(x.dtype))


def split(statistics: Tensor, names: tuple[str, ...] = ("mean", "rstd")) -> dict[str, Any]:
    """Its rows, by the names of the problem's fields."""
    count, *shape = statistics.shape
    return {name: statistics.slice(0, row, 1).reshape(*shape) for row, name in enumerate(names[:count])}


def norm_gradients(call: Description, dy: Tensor, needs: Any, x: Form, **others: Form | None) -> list[Any]:
    """Declare the gradients. Without data those of the parameters are zero, and there is nothing left to solve."""
    check_matches(dy, x.shape, x.dtype)
    gradients = [gradient(call, form) for form in wanted(needs, x=x, **others)]
    for tensor in filter(None, () if dy.size else gradients):
        call.run(Zero(y=tensor))
    return gradients
