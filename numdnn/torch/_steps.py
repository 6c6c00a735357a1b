"""A Step is one call of a core op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._ops import registry
from .._runtime.description import Op
from ._twins import TWINS, Twin

Inputs = tuple[Any, ...]  # A tensor or None for each of `Op.inputs`.
Attributes = tuple[Any, ...]  # As `Op.describe` takes them.


class Step(NamedTuple):
    op: Op
    inputs: Inputs
    attributes: Attributes
    twin: Twin | None = None  # If it stands for a call of PyTorch's.
    after: Callable[[Any], Any] | None = None  # Gives the result the form that PyTorch's has.

    def activated(self, activation: Any) -> Step:
        at = ACTIVATION_AT[self.op.name]
        return Step(self.op, self.inputs, (*self.attributes[:at], activation, *self.attributes[at + 1 :]), self.twin)


ACTIVATION_AT = {"conv": 5, "linear": 0, "batch_norm": 3, "group_norm": 2}  # Which attribute is a fused activation.
OPS = {name: entry.op for name, entry in registry.entries().items()}

_WITH_INDICES = {name: OPS[name]._replace(gather=lambda *both: both) for name in ("max_pool", "adaptive_max_pool")}


def step_of(name: str, inputs: Inputs, attributes: Attributes, after: Any = None, indices: bool = False) -> Step:
    """The step for a call of PyTorch's. Its attributes have one entry for each spatial axis."""
    return Step((_WITH_INDICES if indices else OPS)[name], inputs, attributes, TWINS[name], after)
