"""Batch normalisation."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from ...backend import accumulator_dtype
from ...testing._case import Case, Fill, Input, named, normal, repeating, uniform
from ...testing._rows import ORDERS, row


def batch_norm(
    shape: tuple[int, ...],
    dtype: str,
    layout: str,
    *,
    fill: Fill | None = None,
    **options: Any,
) -> Case:
    """`absent` names the parameters to leave out, `narrow` gives them the data's dtype, and `vectors` a layout."""
    name = named("batch_norm", shape, dtype, layout, **options)
    options.pop("values", None)  # It only names the fill.
    kind, vectors = dtype if options.pop("narrow", False) else accumulator_dtype(dtype), options.pop("vectors", "")
    vector = partial(Input, (shape[options.get("channel_axis", 1)],), kind, vectors)
    inputs = {
        "x": Input(shape, dtype, layout, fill or normal(1, 2)),
        "running_mean": vector(normal(1)),
        "running_var": vector(uniform(0.5, 4)),
        "weight": vector(normal(0, 2)),
        "bias": vector(),
    }
    for absent in options.pop("absent", ()):
        del inputs[absent]
        options[absent] = None
    if residual := options.pop("residual", False):
        inputs["residual"] = Input(shape, dtype, layout if residual is True else residual)
    return row(name, "batch_norm", inputs, **options)


train = partial(batch_norm, training=True)


def table() -> Iterator[Case]:
    for order in ORDERS:
        for dtype in ("float32", "float16"):
            yield train((4, 40, 8, 6), dtype, order, activation="relu6")  # Whole vectors in either order.
            yield train((3, 13, 7, 7), dtype, order, residual=True, activation="relu")  # And in neither.
            yield batch_norm((2, 24, 4, 6), dtype, order, residual=True, activation="relu", in_place="residual")
            yield train((8, 16, 56, 56), dtype, order)  # A channel's sum is split.
            yield train((2, 1032, 3, 3), dtype, order, narrow=True, momentum=0.3, eps=1e-3)  # Many blocks of channels.
        yield train((2, 16, 4, 6), "bfloat16", order, residual=True, narrow=order == "last")
        yield train((3, 5, 4, 3), "float64", order, activation="relu")
        yield from _options(partial(train, dtype="float32", layout=order), order)
    yield train((2, 16, 4, 6), "float32", "last", activation="silu")
    yield train((2, 16, 4, 6), "float16", "first", activation="hardswish", residual=True)
    yield train((2, 16, 4, 6), "float32", "first", activation=("leaky_relu", 0.1), residual=True)
    yield train((2, 4, 6, 16), "float32", "", channel_axis=-1, residual=True)
    yield train((50, 24), "float32", "")
    yield train((0, 3, 5, 5), "float32", "first")
    # More rows, and more channels, than a grid's second axis can count.
    yield train((140000, 1), "float32", "", fill=repeating(0, 1))
    yield train((2, 66000, 2), "float32", "first")
    # A sum that is not split drifts.
    yield train((2**21, 2), "float32", "", fill=repeating(0.1, 0.1, 0.3, 0.3), gradients=False)


def _options(case: Any, order: str) -> Iterator[Case]:
    other = "first" if order == "last" else "last"
    # The mean of squares less the square of the mean would cancel.
    yield case((4, 8, 5, 4), fill=normal(10000, 1), values="distant")
    yield case((2, 8, 4, 4), fill=repeating(3), values="constant")
    yield case((2, 8, 1, 1))  # The fewest values that training allows.
    yield case((3, 8, 21), absent=("weight", "bias"), activation="relu")
    yield case((2, 8, 3, 4, 5), absent=("running_mean", "running_var", "bias"), accumulate=True)
    plain = partial(case, (2, 16, 4, 6))
    yield plain(training=False, activation="relu6")
    yield plain(training=False, absent=("weight",), needs=("x",))
    yield plain(needs=("x",), activation="relu")
    yield plain(needs=("weight", "bias"))
    yield plain(needs=("residual",), residual=True, activation="relu")
    yield plain(dy=other, residual=other, activation="relu", vectors="strided")
    yield plain(dy="broadcast", out=other)
    yield plain(layout=f"{order} offset", out="offset3", dy="offset2", vectors="offset")
    yield plain(layout=f"{order} sliced", out="sliced", dy="flipped", residual=True)
