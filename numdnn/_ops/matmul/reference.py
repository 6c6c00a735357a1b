"""The definition of the matrix product."""

from __future__ import annotations

import numpy as np

from ..._numbers import Values
from ..conv.reference import activate
from .problems import Matmul


def matmul(problem: Matmul, values: Values) -> Values:
    return {"y": activate(problem.activation, before_activation(values))}


def before_activation(values: Values) -> np.ndarray:
    sums = np.ascontiguousarray(values["a"]) @ np.ascontiguousarray(values["b"])
    return sums + values.get("bias", 0.0) + values.get("residual", 0.0)
