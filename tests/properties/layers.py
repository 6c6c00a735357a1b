"""Generated convolutions, linear layers and recurrent layers, in floats and in bytes."""

import math
from dataclasses import replace

import numpy as np
from hypothesis import assume

from numdnn._ops.matmul import cases as products
from numdnn._ops.quantized import cases as quantized
from numdnn._ops.recurrent import cases as recurrent
from numdnn._ops.take import cases as lookups
from numdnn.backend.problems.quantized import RANGES
from numdnn.testing import _rows as rows
from numdnn.testing._case import Input, named, normal, repeating

from .drawing import FINITE, LONG, ORDERS, thinned

ANY = (*FINITE, "nan", "inf")
KINDS = ("dense", "grouped", "depthwise", "mobile")
GRADIENTS = ("x", "weight", "bias", "residual")


def _channels(draw, kind):
    """Groups, and the inputs and outputs of each."""
    many = draw.thorough and draw.flag(16)  # Enough to be cut into blocks.
    if kind == "mobile":
        return 8 * draw.pick(*((65, 66, 130) if many else (2, 1, 3, 4, 6))), 1, 1
    if kind == "depthwise":
        return draw.size(1025 if many else 72), 1, draw.pick(1, 1, 1, 1, 2, 3)
    if kind == "grouped":
        return draw.pick(2, 3, 4, 8), draw.size(17), draw.size(17)
    if many:
        return 1, *(draw.pick(*LONG[:6]), draw.size(17))[:: draw.pick(1, -1)]
    inputs = 3 if draw.flag(8) else draw.size(129)  # Colours have a copy of their own.
    return 1, inputs, draw.size(min(129, 2500 // inputs))


def _axis(draw, longest, square, transposed):
    """The input's size, and the filter's size, stride, dilation, padding and output padding."""
    size, stride = square or (draw.pick(1, 2, 3, 3, 4, 5), draw.pick(1, 1, 2, 3))
    dilation = 1 if square else draw.pick(1, 1, 2, 3)
    padding = (size // 2,) * 2 if draw.flag() else draw.each(2, 0, 0, 1, 2, 4)
    reach, n = (size - 1) * dilation + 1, draw.between(1, longest)
    if transposed:
        n = max(n, 1 - (reach - sum(padding) - 1) // stride)
        return n, size, stride, dilation, padding, draw.between(0, max(stride, dilation) - 1)
    return max(n, reach - sum(padding)), size, stride, dilation, padding, 0


def _any_layer(draw, kind):
    """The channels, and for each axis its longest size and, if they are settled, the filter's size and stride."""
    (groups, inputs, outputs), rank = _channels(draw, kind), draw.pick(2, 2, 2, 1, 3)
    # These have algorithms of their own.
    common = [(3, 1), (3, 1), (1, 1), (3, 2), (1, 2)] + [(5, 1), (5, 2), (7, 1), (7, 2)] * (kind == "depthwise")
    square = draw.pick(*common) if rank < 3 and draw.flag() else None
    if kind == "mobile":
        rank, square = 2, draw.pick((3, 1), (3, 2))
    pixels = max(min(400, 5000 // (groups * max(inputs, outputs))), 12)
    pixels *= 8 if draw.thorough and draw.flag(25) else 1
    root = pixels ** (1 / rank)
    longest = [max(round(root * scale), 1) for scale in draw.pick((1, 1, 1), (1, 0.3, 3))[-rank:]]
    return (groups, inputs, outputs), [(n, square) for n in longest]


def _rare_layer(draw, kind):
    """Likewise, for the algorithms that chance would hardly reach."""
    if kind == "grouped":  # A GPU's `halo`.
        width, square = draw.pick(4, 8, 16, 32), draw.pick((3, 1), (3, 2))
        return (draw.pick(2, 4, 6), width, width), [(9, square), (draw.pick(9, 40), square)]
    if kind == "depthwise":  # A GPU's `toeplitz`.
        heights = draw.pick([], [(40, (3, 1))], [(40, (19, 1))])
        return (draw.size(3), 1, 1), [*heights, (70 if heights else 300, (draw.pick(9, 31), 1))]
    return (1, draw.size(17), draw.size(17)), [(24, (3, 1))] * 2  # The pixels that Winograd's weight gradient needs.


def _convolution(draw, kind, transposed=False):
    """The arguments of `rows.conv` that decide its sizes."""
    rare = draw.thorough and kind != "mobile" and draw.flag(4)
    (groups, inputs, outputs), axes = (_rare_layer if rare else _any_layer)(draw, kind)
    extent, sizes, *geometry, extra = zip(*(_axis(draw, *axis, transposed) for axis in axes), strict=True)
    options = dict(zip(("stride", "dilation", "padding"), geometry, strict=True), groups=groups)
    if draw.flag(8):
        options["padding"] = "same"
    elif transposed:
        options["output_padding"] = extra
    layout = draw.pick(*ORDERS)
    if draw.flag(6):
        layout, options["channel_axis"] = "", -1
    batch = 0 if draw.flag(40) else draw.between(1, 3)
    return (batch, groups * inputs, *extent), groups * outputs, sizes, layout, options


def _epilogue(draw, dtype):
    return {"bias": draw.pick(False, True, "wide"), "residual": draw.flag(3)} | draw.activation(dtype)


def _precision(draw):
    return draw.pick("default", "default", "default", "strict", "tf32")


def _is_padded(options):
    return options["padding"] == "same" or any(map(any, options["padding"]))


def _factors(case, special):
    """The reference is float64 itself. Over many equal products it drifts further than a float64 kernel may."""
    if case.dtype != "float64":
        return special
    return {name: tuple(kind for kind in kinds if kind != "constant") for name, kinds in special.items()}


def conv(draw, kind="dense"):
    (*sizes, layout, options), dtype = _convolution(draw, kind), draw.dtype()
    options |= _epilogue(draw, dtype) | {"precision": _precision(draw), "weight": draw.pick(*ORDERS)}
    case = rows.conv(kind, *sizes, dtype, layout, **options)
    # Whether padding times a NaN is NaN depends on the algorithm, so what multiplies padding stays finite.
    # A NaN in the result reaches `dy` through the slope of any activation but a clamp.
    forward = FINITE if _is_padded(options) and not case.exact else ANY
    dy = FINITE if _is_padded(options) else ANY
    special = _factors(case, {"x": forward, "weight": FINITE, "bias": forward, "residual": forward, "dy": dy})
    return draw.varied(case, special, needs=GRADIENTS, in_place=["residual"], constants=("weight", "bias"))


def grouped(draw):
    return conv(draw, "grouped")


def depthwise(draw):
    return conv(draw, "depthwise")


def mobile(draw):
    """Depthwise, 3×3, and of whole vectors of channels."""
    return conv(draw, "mobile")


def conv_transpose(draw):
    *sizes, layout, options = _convolution(draw, draw.pick(*KINDS), transposed=True)
    options |= {"bias": draw.pick(False, True, "wide"), "precision": _precision(draw)}
    case = rows.conv("transposed", *sizes, draw.dtype(), layout, op="conv_transpose", **options)
    special = _factors(case, {"x": FINITE if _is_padded(options) else ANY, "weight": FINITE, "bias": ANY, "dy": ANY})
    return draw.varied(case, special, needs=GRADIENTS[:3], constants=("weight",))


def conv_gradient(draw):
    """`conv_backward_input` and `conv_backward_weight`, which take a shape where the others take `saved`."""
    *sizes, layout, options = _convolution(draw, draw.pick(*KINDS))
    op = draw.pick("conv_backward_input", "conv_backward_weight")
    case = rows.conv(op, *sizes, draw.dtype(), layout, residual=True, gradients=False, **options)
    x, weight, dy = case.inputs.values()
    if op == "conv_backward_input":
        inputs, shape, special = {"dy": dy, "weight": weight}, {"input_shape": x.shape}, {"dy": ANY}
    else:
        inputs, shape, special = {"dy": dy, "x": x}, {"weight_shape": weight.shape}, {"x": ANY}
    return draw.varied(replace(case, op=op, inputs=inputs, attributes=case.attributes | shape), special)


def linear(draw):
    shape, dtype = draw.shape(draw.between(1, 4)), draw.dtype()
    outputs = draw.size(min(4000 // shape[-1], 6000 // math.prod(shape[:-1])))
    options = _epilogue(draw, dtype) | {"precision": _precision(draw), "weight": draw.pick("", "transposed")}
    name, shapes = (
        named("linear", shape, f"to{outputs}", dtype, **options),
        ((outputs, shape[-1]), (*shape[:-1], outputs)),
    )
    x = Input(shape, dtype)
    if draw.flag():  # A kernel may skip zeros, but not their products with an infinite weight.
        name, x = f"{name},x=sparse", x._replace(fill=thinned(normal()))
    case = rows.layer(name, "linear", x, *shapes, outputs, **options)
    special = _factors(case, dict.fromkeys((*GRADIENTS, "dy"), ANY))
    return draw.varied(case, special, needs=GRADIENTS, in_place=["residual"], constants=("weight", "bias"))


def matmul(draw):
    batch = draw.each(draw.between(0, 3), 1, 2, 3)
    rows, depth = draw.shape(2, 4000 // math.prod(batch), empty=(0, 1))
    columns = draw.size(4000 // math.prod(batch) // max(rows, depth, 1))
    left, right = ([size if not draw.flag(4) else 1 for size in batch[draw.pick(0, 0, 1) :]] for _ in range(2))
    a, b = (*left, rows, depth), (*right, depth, columns)
    shape, dtype = (*np.broadcast_shapes(a[:-2], b[:-2]), rows, columns), draw.dtype()
    options = {"bias": draw.flag(), "precision": _precision(draw)} | draw.activation(dtype)
    options |= {"residual": draw.pick(shape, shape, shape[1:])} if draw.flag(3) else {}
    case = products.matmul(a, b, dtype, *draw.each(2, "", "swapped"), **options)
    special = _factors(case, {"a": ANY, "b": ("ties", "zeros", "sparse", "inf"), "dy": ANY})
    in_place = ["residual"] * (options.get("residual") == shape)
    return draw.varied(case, special, needs=("a", "b", "bias", "residual"), in_place=in_place, constants=("b",))


def take(draw):
    shape = draw.shape(draw.between(1, 3), 600)
    axis = draw.between(0, len(shape) - 1)
    places = draw.shape(draw.between(0, 2), max(6000 * shape[axis] // math.prod(shape), 30))
    case = lookups.take(shape, places, draw.dtype(), axis=axis, index=draw.pick("int64", "int32"))
    return draw.varied(case, {"x": ANY, "dy": FINITE})


def _scales(draw, dtype):
    options = {"bias": draw.flag()} | draw.activation(dtype)
    options |= {"scales": draw.pick("powers", "one", "any"), "values": draw.pick("usual", "usual", "small", "extreme")}
    if dtype not in RANGES:
        options["values"] = draw.pick("usual", "small", "positive", "nan")
        return options | ({"y_scale": draw.pick(2**-7, 0.03)} if draw.flag() else {})
    options["x_zero_point"] = draw.pick(0, 3, *RANGES[dtype])
    if draw.flag():
        options |= {"y_scale": draw.pick(2**-5, 2.0, 0.03), "y_zero_point": draw.pick(0, 7, *RANGES[dtype])}
    return options


def _bytes(draw):
    return *RANGES, *["float8_e4m3fn"] * draw.thorough


def quantized_layer(draw):
    dtype = draw.pick(*_bytes(draw))
    scales = _scales(draw, dtype)
    if draw.flag(4):
        shape = draw.shape(draw.between(1, 3))
        case = quantized.linear(shape, draw.size(4000 // max(shape[-1], math.prod(shape[:-1]))), dtype, **scales)
    else:
        *sizes, layout, options = _convolution(draw, draw.pick("dense", *KINDS))
        case = quantized.conv(*sizes, dtype, layout, **options, **scales)
        assume(math.prod(case.inputs["weight"].shape[1:]) <= 2**16)  # A longer filter is refused.
    return draw.varied(case, constants=("weight", "bias"), accumulates="y_scale" not in scales)


def quantize(draw):
    shape, byte = draw.shape(draw.between(0, 4), empty=()), draw.pick(*_bytes(draw))
    real = draw.dtype("float16", "bfloat16")
    options = {"zero_point": draw.pick(0, 3, *RANGES[byte]) if byte in RANGES else 0}
    if shape and draw.flag():
        options["axis"] = draw.between(-len(shape), len(shape) - 1)
        if byte in RANGES:
            options["zero_point"] = draw.pick(options["zero_point"], "int32", *["int64", byte][: 2 * draw.thorough])
    else:
        options["scale"] = draw.pick(1.0, 0.03, 0.25, 7.0)
    if draw.flag():
        return draw.varied(quantized.rescale("dequantize", shape, byte, real, draw.pick(*ORDERS), **options))
    case = quantized.rescale("quantize", shape, real, byte, draw.pick(*ORDERS), fill=normal(0, 20), **options)
    return draw.varied(case, {"x": (*ANY, "extreme")}, accumulates=False)


def recurrent_layer(draw):
    cell = draw.pick("lstm", "gru", *["tanh", "relu"][: 1 + draw.thorough])
    steps, hidden = draw.between(1, 4), draw.size(72 if draw.flag(4) else 17)
    batch = 0 if draw.flag(40) else draw.size(300 // hidden)
    options = dict.fromkeys(draw.subset("batch_first", "wide"), True)
    options |= {"layers": 1 + draw.flag(6), "bidirectional": draw.flag(3), "used": draw.subset("y", "h", "c")}
    options["used"] += ("y",) * (options["used"] in ((), ("c",)))
    options["absent"] = draw.subset("h0", "c0", "b_ih", "b_hh")
    if draw.flag():
        options["lengths"] = draw.pick("int64", "int32")
    case = recurrent.recurrent(cell, steps, batch, draw.size(33), hidden, draw.dtype(), **options)
    if "lengths" in options and draw.flag():
        lengths = draw.each(3, *range(steps + 1))
        changes = {"x": normal(), "lengths": repeating(*lengths)}
        inputs = case.inputs | {name: case.inputs[name]._replace(fill=fill) for name, fill in changes.items()}
        case = replace(case, name=f"{case.name},of={lengths}", inputs=inputs)
    special = dict.fromkeys(("x", "h0", "c0", "dy"), (*FINITE, "nan"))
    return draw.varied(case, special, needs=("x", "weights", "state"), in_place=["state"], constants=("w_",))
