"""Linear layers."""

from collections.abc import Iterator
from typing import Any

from ...testing import _rows as rows
from ...testing._case import Case, Input, named


def table() -> Iterator[Case]:
    def linear(shape: tuple[int, ...], outputs: int, dtype: str, layout: str = "", **options: Any) -> Case:
        name = named("linear", shape, f"to{outputs}", dtype, layout, **options)
        x, y_shape = Input(shape, dtype, layout), (*shape[:-1], outputs)
        return rows.layer(name, "linear", x, (outputs, shape[-1]), y_shape, outputs, **options)

    for dtype in ("float32", "float16"):
        yield linear((1, 1024), 1000, dtype, bias=True, constant=True)  # A classifier at batch 1.
        yield linear((40, 512), 10, dtype, bias=True)
        yield linear((3, 50, 64), 136, dtype, residual=True, activation="relu", weight="transposed")
        yield linear((33,), 17, dtype, bias=True, accumulate=True)
        yield linear((19, 24), 16, dtype, "transposed", dy="broadcast")
    yield linear((2, 3, 5, 16), 8, "bfloat16", "sliced", bias="wide")
    yield linear((7, 9), 5, "float64", bias=True)
