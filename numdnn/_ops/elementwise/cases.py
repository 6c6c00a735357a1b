"""Activations, and changes of memory order and dtype."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..._runtime.calling import execute
from ..._runtime.description import Description, Op
from ...backend import FLOATS, Tensor, Tensors
from ...backend.activations import KINDS
from ...backend.expr import operand
from ...testing._calls import Arrays, Call, Operands
from ...testing._case import Case, Input, named, normal, repeating, sprinkled, whole
from ...testing._rows import conv, row, unary
from .problems import MapEach

activation = partial(unary, "activation", "activation")

# Every corner of a piecewise function, and sizes at which an exponential overflows or vanishes.
_CORNERS = (0.0, -0.0, 3, -3, 6, 14, -14, 20, 21, -20, 100, -100, 1e4, -1e4, 1e-4, -1e-4, 1e-20, math.nan)
# Ties between neighbours in bfloat16 and in float16, overflow, and float16's subnormals.
_ROUNDING = (
    1 + 2**-8, 1 + 3 * 2**-8, 1 + 3 * 2**-9, 1 + 2**-11, 1 + 3 * 2**-11, 65519, 65520, -1e30,
    2**-24, 2**-25, 3 * 2**-25, math.inf, -math.inf, math.nan,
)  # fmt: skip


def transform(shape: tuple[int, ...], source: str, layout: str = "", to: str | None = None, **options: Any) -> Case:
    name = named("transform", shape, source, to and f"to-{to}", layout, **options)
    options.pop("values", None)  # It only names the fill.
    x = Input(shape, source, layout, options.pop("fill", normal() if source in FLOATS else whole(0, 127)))
    return row(name, "transform", {"x": x}, dtype=to, **{"gradients": source in FLOATS} | options)


def table() -> Iterator[Case]:
    yield from _activations()
    yield from _transforms()
    yield from _batches()
    yield from _functions()


def _activations() -> Iterator[Case]:
    corners = sprinkled(normal(0, 3), _CORNERS)
    for kind in (*KINDS, ("leaky_relu", -0.5), ("elu", 0.3)):
        yield activation((3, 347), "float32", "", kind=kind, fill=corners)  # 1041 ends inside a vector.
    for dtype, kinds in (("float16", "relu silu"), ("bfloat16", "relu6 gelu"), ("float64", "relu gelu mish elu")):
        for kind in kinds.split():
            yield activation((3, 347), dtype, "", kind=kind, fill=corners)
    relu = partial(activation, kind="relu")
    yield relu((2, 4), "float32", "", fill=repeating(math.inf, -math.inf, math.nan, 1))
    yield relu((2, 8, 5, 6), "float32", "last", in_place="x", dy="first")
    yield relu((2, 8, 5, 6), "float32", "last sliced", out="first", dy="broadcast")
    yield relu((2, 8, 5, 6), "float16", "flipped", out="strided", accumulate=True)
    for offset in range(1, 8):  # Contiguous is not aligned.
        yield relu((70,), "float16", f"offset{offset}", out=f"offset{8 - offset}")
    yield relu((), "float32", "")
    yield relu((0, 3), "float32", "")
    yield relu((1_000_003,), "float32", "")  # Enough for every thread.


def _transforms() -> Iterator[Case]:
    for dtype in ("float32", "float16"):
        # Several tiles of a transposition with a tail on both axes, whole tiles, and three channels.
        for shape in ((2, 70, 9, 15), (1, 64, 8, 8), (2, 3, 17, 19)):
            yield transform(shape, dtype, "first", order="channels_last")
            yield transform(shape, dtype, "last", order="channels_first")
    for half in ("float16", "bfloat16"):
        yield transform((5, 41), "float32", to=half, fill=sprinkled(normal(), _ROUNDING))
        yield transform((2, 9, 5, 7), half, "first", to="float32", order="channels_last", scale=0.3, accumulate=True)
    yield transform((5, 41), "float64", to="float32", scale=-2.5)
    yield transform((5, 41), "float16", to="bfloat16")
    # Rounding to float32 on the way would make a tie of this.
    yield transform((9,), "float64", to="float16", fill=repeating(1 + 2**-11 + 2**-30, 0.1))
    for to in ("float32", "float16"):  # A photograph.
        photograph: dict[str, Any] = {"order": "channels_first", "channel_axis": -1, "fill": whole(0, 255)}
        yield transform((1, 17, 19, 3), "uint8", to=to, scale=1 / 255, **photograph)
    yield transform((4, 33), "int8", to="float32", fill=whole(-128, 127))
    for dtype in ("uint8", "int32", "int64"):
        yield transform((2, 5, 6, 7), dtype, "last", order="channels_first")
    yield transform((2, 3, 2, 3, 2, 3, 2), "float32", "transposed", out="first")  # No two axes merge.
    yield transform((3, 8, 5), "float32", "sliced flipped", out="strided", dy="broadcast")
    yield transform((3, 8, 5), "float32", "broadcast", out="offset", scale=2.0)
    yield transform((3, 50), "float32", scale=0.5, in_place="x")
    yield transform((70000, 2, 3), "float32", "first", order="channels_last")  # More images than a grid axis counts.
    yield transform((), "float32", to="float16")


def _batches() -> Iterator[Case]:
    """The graph casts all of a model's weights at once, which no function does."""
    for lengths in ((1, 7, 4096, 33, 9001), (5,) * 150):
        inputs = {f"x{place}": Input((length,), "float32") for place, length in enumerate(lengths)}
        yield row(
            named("transform", f"each-of-{len(lengths)}"), "transform", inputs, gradients=False, calls=_batch_calls
        )


def _batch_calls(case: Case) -> Iterator[Call]:
    def describe(call: Description, *inputs: Tensor) -> None:
        results = Tensors(call.result(x.shape, "bfloat16") for x in inputs)
        call.run(MapEach(inputs=Tensors(inputs), results=results, expr=operand(0, "float32")))

    op, names = Op("transform", describe, tuple(case.inputs), lambda *ys: ys), [f"{name}.y" for name in case.inputs]

    def function(arrays: Arrays) -> Arrays:
        out = tuple(arrays[name] for name in names if name in arrays) or None
        return dict(zip(names, execute(op, tuple(arrays[name] for name in case.inputs), (), out), strict=True))

    make = Operands(case)
    inputs = make.inputs()
    yield Call("transform", function, inputs | make.outs(Call("", function, inputs).results))


def _gated(x: Any, gate: Any) -> Any:
    return x * np.tanh(gate) + 0.5 * np.maximum(x, gate)


def _masked(x: Any, mask: Any, count: Any) -> Any:
    return np.where(mask & (count % 3 > 0), np.log1p(x * x) * count, np.clip(x, -0.5, 1))


def _hashed(a: Any, b: Any) -> Any:
    return (a * 31 + b // 7) ^ (a >> 2)


def _wavy(x: Any, y: Any) -> Any:
    return np.sin(x) * abs(y) ** 1.5 + np.arctan2(x, y)


def _leaning(x: Any) -> Any:
    return 0.75 * np.maximum(x, 0.2 * x) - 0.4


def function(python: Any, *inputs: Input, **options: Any) -> Case:
    words = (word for entry in inputs for word in (entry.shape or "scalar", entry.dtype, entry.layout))
    name = named("elementwise", python.__name__.strip("_"), *words, **options)
    return row(name, "elementwise", {f"x{at}": entry for at, entry in enumerate(inputs)}, function=python, **options)


def _functions() -> Iterator[Case]:
    image, single = (2, 16, 3, 5), partial(Input, dtype="float32")
    yield function(_gated, single(image), single(image))
    yield function(_gated, single(image, layout="last"), single((2, 16, 1, 1)), accumulate=True)
    yield function(_gated, single((7, 1)), single((3, 1, 5)), out="strided", dy="transposed")
    yield function(_gated, single((5, 1028), layout="flipped"), single(()), needs=("arrays[1]",))
    yield function(_gated, single(image), single(image), in_place="x1", gradients=False)
    yield function(_gated, single((0, 3)), single((3,)))
    yield function(_gated, Input((3, 347), "bfloat16"), Input((347,), "bfloat16"))
    flags, counts = Input((3, 1), "bool", fill=whole(0, 1)), Input((347,), "int32", fill=whole(-9, 9))
    yield function(_masked, Input((3, 347), "float16"), flags, counts)
    yield function(_hashed, Input((3, 347), "int64", fill=whole(-(2**40), 2**40)), counts, gradients=False)
    yield function(np.less, single((3, 347)), counts, gradients=False)
    yield function(_wavy, Input((3, 347), "float64", fill=normal(0, 20)), Input((347,), "float64"))
    for shape, outputs, size, groups in (((2, 16, 9, 11), 24, 3, 1), ((2, 16, 7, 9), 16, 3, 16)):
        options: dict[str, Any] = {"padding": 1, "groups": groups, "bias": True, "activation": _leaning}
        yield conv("conv", shape, outputs, size, values="function", residual=groups == 1, gradients=False, **options)
