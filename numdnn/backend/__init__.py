"""The contract between the core and its backends. docs/backends.md explains it.

A backend imports the names below, `numdnn.backend.problems.*` and the errors, and nothing else of numdnn.
This package's other modules are private.

Only `__all__` is kept from release to release, less the members that are marked `:meta private:`. The other names
serve the compilers of numdnn's own backends, which are released with it.
"""

from . import expr as expr
from . import problems as problems
from ._closures import first_like as first_like
from ._sources import kernel_key as kernel_key
from ._sources import source_digest
from .activations import IDENTITY, Activation, Formula, formula
from .cache import Recipe as Recipe
from .cache import machine_code
from .contract import ENTRY_POINT_GROUP, Backend, Candidate, Device, Memory, Proposals, Refusal
from .elementary import Arithmetic, Elementary
from .evaluator import evaluate
from .expr import Expr, separated
from .families import Families
from .plan import Launch, Plan, Step
from .planner import Planner
from .problem import Problem
from .tensor import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    FLOAT8,
    FLOATS,
    ITEMSIZES,
    Order,
    Tensor,
    Tensors,
    accumulator_dtype,
    coalesce,
    sum_dtype,
)
from .window import Window

__all__ = [
    "CHANNELS_FIRST", "CHANNELS_LAST", "ENTRY_POINT_GROUP", "FLOAT8", "FLOATS", "IDENTITY", "ITEMSIZES",
    "Activation", "Arithmetic", "Backend", "Candidate", "Device", "Elementary", "Expr", "Families", "Formula",
    "Launch", "Memory", "Order", "Plan", "Planner", "Problem", "Proposals", "Refusal", "Step", "Tensor", "Tensors",
    "Window", "accumulator_dtype", "coalesce", "evaluate", "expr", "formula", "machine_code", "separated",
    "source_digest", "sum_dtype",
]  # fmt: skip
