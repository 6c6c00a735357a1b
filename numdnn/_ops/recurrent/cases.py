"""Recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ...backend import accumulator_dtype
from ...testing._case import Case, Fill, Input, named, normal, repeating, uniform
from ...testing._rows import row
from .calls import recurrent_calls
from .problems import GATES


def recurrent(cell: str, steps: int, batch: int, features: int, hidden: int, dtype: str, **options: Any) -> Case:
    """`lengths` is their dtype, and `layout` that of every array. `absent` names the inputs to leave out.

    `used` names the results that have a gradient, and `wide` gives the biases the accumulator's dtype.
    `projected` is PyTorch's `proj_size`.
    """
    name = named("recurrent", cell, (steps, batch, features), f"to{hidden}", dtype, **options)
    layout, constant, absent = options.pop("layout", ""), options.pop("constant", False), options.pop("absent", ())
    layers, directions = options.pop("layers", 1), 1 + options.get("bidirectional", False)
    rows, bound, batch_first = GATES[cell] * hidden, 1 / math.sqrt(hidden), options.get("batch_first", False)
    projects, width = "projected" in options, options.pop("projected", hidden)
    lengths = np.resize([steps, 1, steps - 1, 0, min(2, steps)] if "lengths" in options else [steps], batch)
    shape = (batch, steps, features) if batch_first else (steps, batch, features)
    inputs = {"x": Input(shape, dtype, layout, _padded_with_nan(lengths, batch_first))}
    if "lengths" in options:
        inputs["lengths"] = Input((batch,), options.pop("lengths"), layout, repeating(*lengths))
    for state in ("h0", "c0") if cell == "lstm" else ("h0",):
        inputs[state] = Input(
            (layers * directions, batch, width if state == "h0" else hidden), dtype, layout, uniform(-1, 1)
        )
    bias = Input((rows,), accumulator_dtype(dtype) if options.pop("wide", False) else dtype, layout, uniform(-1, 1))
    for index in range(layers * directions):
        columns = features if index < directions else directions * width
        inputs[f"w_ih{index}"] = Input((rows, columns), dtype, layout, normal(0, 1 / math.sqrt(columns)), constant)
        inputs[f"w_hh{index}"] = Input((rows, width), dtype, layout, uniform(-bound, bound), constant)
        if projects:
            inputs[f"w_hr{index}"] = Input((width, hidden), dtype, layout, uniform(-bound, bound), constant)
        inputs |= {f"b_ih{index}": bias, f"b_hh{index}": bias}
    options["calls"] = partial(recurrent_calls, results_used=options.pop("used", ("y", "h", "c")))
    return row(
        name,
        cell if cell in ("lstm", "gru") else "rnn",
        {key: entry for key, entry in inputs.items() if not key.startswith(absent)},
        multiply_adds=layers * directions * steps * batch * rows * (features + hidden),
        **({} if cell in ("lstm", "gru") else {"nonlinearity": cell}),
        **options,
    )


def _padded_with_nan(lengths: np.ndarray, batch_first: bool) -> Fill:
    def fill(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        padding = np.arange(shape[batch_first])[:, None] >= lengths
        return np.where((padding.T if batch_first else padding)[..., None], np.nan, random.normal(size=shape))

    return fill


def table() -> Iterator[Case]:
    for cell in ("lstm", "gru"):
        for dtype in ("float32", "float16"):
            case = partial(recurrent, cell, dtype=dtype)
            yield case(6, 5, 7, 13, lengths="int64", bidirectional=True)  # Nothing is a whole vector.
            yield case(5, 40, 16, 64, lengths="int64", bidirectional=True)  # Several tiles of sequences.
            yield case(4, 5, 8, 24, absent=("h0", "c0", "b_"), used=("y",))
            yield case(3, 8, 16, 272)  # Enough units to share among threads, or blocks.
        yield recurrent(cell, 4, 5, 6, 9, "float32", layers=2, bidirectional=True, batch_first=True, lengths="int64")
    lstm = partial(recurrent, "lstm", 4, 5, 8, 16, "float32")
    yield recurrent("lstm", 5, 5, 6, 45, "float32", projected=7, layers=2, bidirectional=True, lengths="int64")
    yield recurrent("lstm", 3, 40, 8, 48, "float16", projected=24, lengths="int64", absent=("h0", "b_"))
    yield recurrent("lstm", 2, 3, 5, 3, "float32", projected=9, in_place="state", used=("h",), needs=("state",))
    yield lstm(in_place="state", layers=3)
    yield lstm(accumulate=True, bidirectional=True, absent=("b_ih", "c0"))
    yield lstm(layout="offset", out="offset3", dy="offset2", lengths="int64", used=("h",))
    yield lstm(layout="transposed strided", out="transposed", dy="flipped", lengths="int64")
    yield lstm(constant=True, out="sliced", dy="sliced", needs=("x",))
    yield lstm(precision="tf32", needs=("state",), used=("c",))
    yield recurrent("lstm", 40, 1, 8, 80, "float32", bidirectional=True)  # One long sequence.
    yield recurrent("lstm", 8, 1, 16, 128, "float16", wide=True, in_place="state")
    yield recurrent("lstm", 1, 70, 4, 8, "float32", dy="broadcast", needs=("weights",))
    yield recurrent("lstm", 3, 5, 1, 1, "float32", bidirectional=True, lengths="int64")
    yield recurrent("lstm", 3, 0, 4, 8, "float32")
    yield recurrent("lstm", 27, 5, 8, 8, "bfloat16", lengths="int32")  # A GPU's ring of 24 states comes round.
    yield recurrent("gru", 4, 5, 3, 7, "float64", bidirectional=True, lengths="int64")
    yield recurrent("tanh", 5, 5, 6, 19, "float32", layers=2, lengths="int32", bidirectional=True)
    yield recurrent("relu", 5, 40, 8, 48, "float16", lengths="int64", absent=("b_hh",))
