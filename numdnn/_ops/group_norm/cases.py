"""Group normalisation."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from ...testing._case import Case, Input, named, normal, repeating
from ...testing._rows import ORDERS, parameters, row


def group_norm(shape: tuple[int, ...], groups: int, dtype: str, layout: str, **options: Any) -> Case:
    name = named("group_norm", shape, f"in{groups}", dtype, layout, **options)
    options.pop("values", None)  # It only names the fill.
    x = Input(shape, dtype, layout, options.pop("fill", normal(1, 2)))
    vectors = parameters((shape[options.get("channel_axis", 1)],), dtype, ("weight", "bias"), options)
    return row(name, "group_norm", {"x": x, **vectors}, num_groups=groups, **options)


def table() -> Iterator[Case]:
    for order, other in zip(ORDERS, ORDERS[::-1], strict=True):
        case = partial(group_norm, dtype="float32", layout=order)
        yield case((3, 24, 8, 6), 4, activation="relu6")  # A vector of channels lies across two groups.
        yield case((2, 4, 68, 70), 2, eps=1e-3)  # A channel's sum is split, and its last part is short.
        yield case((2, 1032, 2, 2), 1, absent=("bias",))  # Many blocks of channels in one group.
        yield case((3, 8, 20), 8, absent=("weight", "bias"), activation="relu", accumulate=True)  # Instance norm.
        yield case((2, 8, 3, 4, 5), 2, needs=("x",), dy=other, out=other, vectors="strided")
        yield case((2, 8, 4, 4), 2, needs=("weight", "bias"), dy="broadcast", layout=f"{order} sliced")
        # The mean of squares less the square of the mean would cancel.
        yield case((4, 8, 5, 4), 4, fill=normal(10000, 1), values="distant")
        yield case((2, 8, 4, 4), 2, fill=repeating(3), values="constant")
        yield group_norm((2, 48, 8, 7), 8, "bfloat16", order, activation="silu", narrow=order == "last")
    yield group_norm((3, 15, 7, 7), 3, "float16", "first offset", out="offset3", dy="offset2", vectors="offset")
    yield group_norm((3, 5, 4, 9), 3, "float64", "", channel_axis=-1, activation="relu")
    yield group_norm((50, 24), 3, "float32", "")
    yield group_norm((0, 4, 5, 5), 2, "float32", "first")
    yield group_norm((70000, 4), 1, "float32", "")  # More items than a grid's second axis can count.
    # A sum that is not split drifts.
    yield group_norm((1, 2, 2**21), 1, "float32", "", fill=repeating(0.1, 0.1, 0.3, 0.3), gradients=False)
