"""Matrix products. Those without a batch mostly share the kernels of linear layers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...backend import accumulator_dtype
from ...backend.activations import CLAMPS
from ...backend.tensor import Shape
from ...testing._case import Case, Input, named, normal
from ...testing._rows import row

# Each matrix transposed, heads that lie side by side, and both.
_ORDERS = {"swapped": "permuted1", "heads": "permuted2", "keys": "permuted4"}


def matmul(a: Shape, b: Shape, dtype: str = "float32", left: str = "", right: str = "", **options: Any) -> Case:
    """`left` and `right` are the operands' layouts. `bias` may be "wide", and `residual` is a shape."""
    name = named("matmul", a, left, b, right, dtype, **options)
    depth, columns = a[-1], b[-1] if len(b) > 1 else 1
    fill, is_constant = normal(0, 2 / math.sqrt(depth or 1)), options.pop("constant", False)
    inputs = {
        "a": Input(a, dtype, _ORDERS.get(left, left)),
        "b": Input(b, dtype, _ORDERS.get(right, right), fill, is_constant),
    }
    if bias := options.pop("bias", False):
        inputs["bias"] = Input((columns,), accumulator_dtype(dtype) if bias == "wide" else dtype, constant=is_constant)
    if (residual := options.pop("residual", None)) is not None:
        inputs["residual"] = Input(residual, dtype)
    options["out"] = _ORDERS.get(out := options.get("out", ""), out)
    work = math.prod(np.broadcast_shapes(a[:-2], b[:-2])) * math.prod(a[-2:]) * columns
    return row(name, "matmul", inputs, multiply_adds=work, exact=options.get("activation", "relu") in CLAMPS, **options)


def table() -> Iterator[Case]:
    yield matmul((3, 7, 5), (3, 5, 9), bias=True, residual=(7, 1))
    yield matmul((2, 3, 13, 200), (3, 200, 70), "float32", "", "swapped", activation="relu", accumulate=True)
    yield matmul(
        (2, 1, 2, 1, 3, 4), (3, 1, 2, 4, 2), "float32", "flipped", "strided", out="strided"
    )  # Four batch axes.
    yield matmul((9, 11), (4, 11, 6), "float32", "swapped", out="swapped", dy="broadcast")
    yield matmul((2, 1, 0), (2, 0, 2))  # An empty sum is zero.
    yield matmul((5, 0), (0, 3), bias=True, residual=(5, 3), activation="relu", accumulate=True)
    yield matmul((0, 4, 3), (3, 2))
    yield matmul((6,), (2, 6, 5))
    yield matmul((3, 37, 40), (40,), bias=True)
    yield matmul((300,), (300,), residual=())
    yield matmul((3, 3100), (3100, 19), "float32", "", "swapped", bias=True, gradients=False)  # A few rows.
    yield matmul((3, 1610), (1610, 70), bias=True, accumulate=True, gradients=False)
    yield matmul((6, 600), (600, 30), bias=True, residual=(6, 30), in_place="residual", gradients=False)  # Few tiles.
    yield matmul((2, 4, 6), (2, 6, 3), "float64", bias=True, activation="relu", accumulate=True)
    yield matmul((2, 3, 40, 32), (2, 3, 32, 24), "float16", "heads", "keys", out="heads")
    yield matmul((2, 21, 35), (2, 35, 19), "bfloat16", bias="wide", residual=(2, 21, 19))  # No multiple of 8.
    yield matmul((70, 45), (45, 51), "float16", "", "swapped", bias=True)
    yield matmul((1, 512), (512, 77), "float16", "", "swapped", constant=True, gradients=False)
    yield matmul((2, 20, 24), (2, 24, 16), precision="tf32", gradients=False)
