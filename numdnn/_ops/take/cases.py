"""Embeddings, and gathering along other axes."""

from collections.abc import Iterator
from typing import Any

from ...backend import FLOATS
from ...backend.tensor import Shape
from ...testing._case import Case, Input, named, normal, whole
from ...testing._rows import row


def take(shape: Shape, places: Shape, dtype: str = "float32", layout: str = "", **options: Any) -> Case:
    """`index` is the dtype of the indices, and `index_layout` their layout."""
    name, size = (
        named("take", shape, f"at{named('', places)[1:]}", dtype, layout, **options),
        shape[options.get("axis", 0)],
    )
    indices = Input(places, options.pop("index", "int64"), options.pop("index_layout", ""), whole(-size, size - 1))
    x = Input(shape, dtype, layout, normal() if dtype in FLOATS else whole(0, 1 if dtype == "bool" else 100))
    return row(name, "take", {"x": x, "indices": indices}, gradients=dtype in FLOATS, **options)


def table() -> Iterator[Case]:
    yield take((11, 8), (3, 5))
    yield take(
        (3, 132), (1100,), accumulate=True
    )  # Each row has a long sum, and the indices are sorted in three steps.
    yield take((2, 9, 3), (4, 2), layout="transposed", axis=1, index_layout="transposed", out="strided", dy="broadcast")
    yield take((5, 40), (), axis=-1)
    yield take((6, 4), (0, 3))
    yield take((300, 72), (2, 50), "float16", index="int32")
    yield take((7, 5), (20,), "bfloat16", "sliced")
    yield take((7, 6), (20,), "float64")
    yield take((40,), (3, 7), "int64")
    yield take((4, 9, 5), (6,), "bool", axis=1)
