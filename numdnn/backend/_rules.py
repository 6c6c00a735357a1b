"""What the problems' checks of their own fields share, with each other and with the ops."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from .expr import operand
from .tensor import FLOATS, ITEMSIZES, Tensor, accumulator_dtype
from .window import Window, window_counts

if TYPE_CHECKING:
    from .activations import Activation
    from .problem import Problem

Pattern = tuple[int | None, ...]  # A shape, in which None is any size.

IMAGES: Pattern = (None,) * 5
MAX_COMPACT_TAPS = 255  # Up to here, the index of a pool's maximum may be one byte.
REALS = ("float32", "float16", "bfloat16")  # What bytes are quantised from.
SCALES = 2.0**-126, 2.0**126  # Each has a reciprocal in float32.


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_function(activation: Activation, dtype: str) -> None:
    """Of a product on data of `dtype`, whose activation may be a function."""
    if function := activation.function:
        x = operand(0, dtype)
        leaves = {term for term in function.terms() if term.op in ("operand", "index")}
        require(leaves <= {x} and function.type == x.type, f"the activation must be a {x.type} function of {x}")


def or_wider(dtype: str) -> tuple[str, str]:
    """What a bias or a norm's parameter may be, beside data of `dtype`."""
    return dtype, accumulator_dtype(dtype)


def check_geometry(problem: Problem, window: Window, x: str, weight: str, y: str) -> None:
    """The shapes of the three tensors of a convolution, whose fields have these names."""
    tensors = problem.tensors
    problem._expect(weight, (None, None, None, *window.size), ITEMSIZES)
    groups, outputs, inputs = tensors[weight].shape[:3]
    problem._expect(x, (None, groups * inputs, None, None, None), ITEMSIZES)
    problem._expect(y, (tensors[x].shape[0], groups * outputs, None, None, None), ITEMSIZES)
    could_be_phase = problem.op == "conv" and max(window.stride) == 1
    require(could_be_phase or min(*window.before, *window.after) >= 0, "its padding cannot be negative")
    # With `output_padding`, a transposed convolution leaves the last windows out.
    counts = window_counts(window, tensors[x].shape[2:])
    require(all(map(operator.le, tensors[y].shape[2:], counts)), f"{y} is larger than the {counts} windows of {x}")


def check_moments(problem: Problem, images: Tensor) -> None:
    problem._expect("moments", (2, images.shape[1]), [accumulator_dtype(images.dtype)])
    moments = problem.tensors.get("moments")
    require(not moments or moments.slice(0, 0, 1).is_dense(), "each row of moments must be dense")


def check_norm(problem: Problem, shape: Pattern, statistics: Pattern, dense: bool = False) -> None:
    """Any norm, or its gradient. The data have `shape`, and the parameters run along its axis 1."""
    tensors, x = problem.tensors, problem.tensors["x"]
    data = [name for name in ("y", "residual", "dy", "dx", "dresidual") if name in tensors]
    vectors = tensors.keys() - {"x", "mean", "rstd", "moments", *data}
    problem._expect("x", shape, FLOATS, dense)
    problem._expect(" ".join(data), x.shape, [x.dtype], dense)
    problem._expect(" ".join(sorted(vectors)), x.shape[1:2], or_wider(x.dtype), dense=True)
    problem._expect("mean rstd", statistics, [accumulator_dtype(x.dtype)], dense=True)
