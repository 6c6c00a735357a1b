"""`add`, `multiply` and `sum`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from ...testing._case import Case, Input, named, repeating
from ...testing._rows import ORDERS, row, unary

Shape = tuple[int, ...]


def binary(op: str, a: Shape, b: Shape, dtype: str = "float32", layout: str = "", **options: Any) -> Case:
    """`other` is the layout of `b`."""
    name = named("arithmetic", op, a or "scalar", b or "scalar", dtype, layout, **options)
    inputs = {"a": Input(a, dtype, layout), "b": Input(b, dtype, options.pop("other", ""))}
    return row(name, op, inputs, exact=True, **options)


def table() -> Iterator[Case]:
    image = (2, 16, 4, 6)
    for op in ("add", "multiply"):
        case = partial(binary, op)
        yield case((5, 1028), (5, 1028), "bfloat16")
        yield case(image, (2, 16, 1, 1), layout="last")  # A gate for each channel, along the vectors
        yield case((16, 1, 1), image, other="first")  # and across them.
        yield case((3, 1, 5), (7, 1), "float64", accumulate=True)
        yield case(image, image, layout="last offset", other="flipped", out="strided", dy="broadcast", needs=("b",))
        yield case(image, image, in_place="b", gradients=False)
        yield case((0, 3), (3,))
    yield binary("add", image, (16, 1, 1), layout="last", alpha=-0.5)
    yield binary("add", (16, 1, 1), image, alpha=3)
    yield binary("add", (), ())
    yield binary("multiply", (3, 7), (), "float16")

    total = partial(unary, "arithmetic", "sum", dtype="float32", layout="", exact=True)
    for order in ORDERS:
        for axes in ((2, 3), (0, 2, 3)):
            yield total(image, layout=order, axis=axes)
    yield total((3, 7, 5, 9), dtype="float16", axis=(-1, 1), accumulate=True)
    yield total((3, 7, 5), dtype="float64", layout="sliced flipped", axis=1, out="strided", dy="transposed")
    yield total((3, 700, 12), axis=1)
    yield total((3, 20000), axis=None)
    yield total((4, 1, 3), axis=1)
    yield total((3, 0, 2), axis=1)
    yield total((), axis=0)
    yield total((70000, 2, 2), axis=1)  # More rows than a grid's second axis can count.
    for shape, axis in (((2**21, 2), 0), ((2, 2**21), 1), ((2, 2**20, 2), 1)):  # A sum that is not split drifts.
        yield total(shape, axis=axis, fill=repeating(0.1), gradients=False, exact=False)
