"""The cases of `concat`, and their calls, whose inputs are one argument."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numdnn

from ...backend.tensor import Shape
from ...testing._calls import Arrays, Call, Operands
from ...testing._case import Case, Input, named
from ...testing._rows import ORDERS, row


def concat(shapes: tuple[Shape, ...], dtype: str = "float32", layout: str = "", **options: Any) -> Case:
    inputs = {f"x{index}": Input(shape, dtype, layout) for index, shape in enumerate(shapes)}
    return row(
        named("arithmetic", "concat", *shapes, dtype, layout, **options),
        "concat",
        inputs,
        calls=concat_calls,
        **options,
    )


def table() -> Iterator[Case]:
    for order in ORDERS:  # The second array starts at an odd channel, and the third is empty.
        yield concat(((2, 5, 4, 6), (2, 16, 4, 6), (2, 0, 4, 6)), layout=order, axis=1, accumulate=order == "last")
    yield concat(((3, 7), (3, 1)), layout="flipped", axis=-1, out="strided", dy="broadcast")


def concat_calls(case: Case) -> Iterator[Call]:
    """Forward and backward. Nothing is saved but sizes."""
    saved: Any = None

    def settings(out: Any) -> dict[str, Any]:
        return {"out": out, "accumulate": case.accumulate and out is not None}

    def forward(arrays: Arrays) -> Arrays:
        nonlocal saved
        parts = [arrays[name] for name in case.inputs]
        y, saved = numdnn.concat(parts, **case.attributes, **settings(arrays.get("y")), save=True)
        return {"y": y}

    def backward(arrays: Arrays) -> Arrays:
        names = [f"d{name}" for name in case.inputs]
        out = tuple(arrays[name] for name in names if name in arrays) or None
        return dict(zip(names, numdnn.concat_backward(arrays["dy"], saved, **settings(out)).arrays, strict=True))

    make = Operands(case)
    inputs = make.inputs()
    results = Call("", forward, inputs).results
    yield Call("concat", forward, inputs | make.outs(results))
    gradient = {"dy": make.gradient_of(results["y"])}
    yield Call("concat_backward", backward, gradient | make.outs(Call("", backward, gradient).results))
