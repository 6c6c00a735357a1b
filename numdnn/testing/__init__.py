"""The conformance suite: a table of calls, checked against the float64 reference on any device or backend.

for case in numdnn.testing.cases("conv/*"):
    numdnn.testing.verify(case, "cuda")
"""

from ._case import Case
from ._runner import Outcome, run, verify
from ._shapes import shape_cases
from ._table import cases

__all__ = ["Case", "Outcome", "cases", "run", "shape_cases", "verify"]
