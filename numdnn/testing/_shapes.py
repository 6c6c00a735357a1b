"""Cases from a file of convolution shapes."""

from __future__ import annotations

import json
import os
from typing import Any

from .._config import typed_path
from .._errors import ArgumentError
from ..backend import FLOATS
from ._case import Case
from ._rows import ORDERS, conv

_COUNTS, _LISTS = ("n", "c", "k", "groups"), ("in", "kernel", "stride", "pad", "dilation")


def shape_cases(path: str | os.PathLike[str], dtype: str = "float32") -> list[Case]:
    """A case in each memory order, with both gradients, for each convolution in a JSON file.

    The file is a list of objects with the batch `n`, input channels `c`, output channels `k` and
    `groups`, and with lists `in`, `kernel`, `stride`, `pad` and `dilation`, one entry for each axis.
    """
    if dtype not in FLOATS:
        raise ArgumentError(f"dtype={dtype!r} must be one of {', '.join(FLOATS)}")
    file = typed_path(path)
    try:
        stored = file.read_bytes()
        return [
            conv(
                f"shapes/{number}",
                (shape["n"], shape["c"], *shape["in"]),
                shape["k"],
                tuple(shape["kernel"]),
                dtype,
                order,
                stride=tuple(shape["stride"]),
                padding=tuple(shape["pad"]),
                dilation=tuple(shape["dilation"]),
                groups=shape["groups"],
                exact=False,
            )
            for number, shape in enumerate(_checked(json.loads(stored)))
            for order in ORDERS
        ]
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except KeyError as error:
        raise ArgumentError(f"{path}: a shape lacks {error}") from None
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ArgumentError(f"{path} is not a JSON list of convolution shapes: {error}") from None


def _checked(shapes: Any) -> list[dict[str, Any]]:
    if not isinstance(shapes, list) or not all(isinstance(shape, dict) for shape in shapes):
        raise TypeError("it must be a list of objects")
    for number, shape in enumerate(shapes):
        for key in (*_COUNTS, *_LISTS):
            values = [shape[key]] if key in _COUNTS else shape[key]
            if not isinstance(values, list) or not all(type(value) is int for value in values):
                kind = "an integer" if key in _COUNTS else "a list of integers"
                raise TypeError(f'"{key}" of shape {number} is {json.dumps(shape[key])}, and must be {kind}')
    return shapes
