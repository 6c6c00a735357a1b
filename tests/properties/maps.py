"""Generated cases of the ops that have no filter: pools, norms, softmax, and tensor and elementwise ops."""

import math

from hypothesis import assume

from numdnn._ops.arithmetic import cases as arithmetic
from numdnn._ops.concat import cases as joins
from numdnn._ops.ctc_loss import cases as alignments
from numdnn._ops.elementwise import cases as elementwise
from numdnn._ops.group_norm import cases as groups
from numdnn._ops.layer_norm import cases as rows
from numdnn._ops.norm import cases as batches
from numdnn.backend.activations import CLAMPS, KINDS
from numdnn.testing._case import normal
from numdnn.testing._rows import unary

from .drawing import FINITE, ORDERS

ANY = (*FINITE, "nan", "inf")
EXTREME = (*ANY, "extreme", "extreme")
# An infinity makes a mean infinite or NaN, by the order of the sum.
NORMALISED = {"x": (*FINITE, "distant", "nan"), "weight": (*FINITE, "nan"), "bias": ANY, "dy": (*FINITE, "nan")}


def _image(draw, least=1):
    """An `(N, C, *spatial)` shape."""
    return draw.shape(2 + draw.pick(2, 2, 1, 3, least), empty=[0])


def _arranged(draw, shape):
    """The caller's shape, layout and `channel_axis` for such an image."""
    if draw.flag(6):
        return (shape[0], *shape[2:], shape[1]), "", {"channel_axis": -1}
    return shape, draw.pick(*ORDERS), {}


def _any(draw, least=0):
    """A shape of any rank, of which any axis may be empty."""
    rank = draw.between(least, 5)
    return draw.shape(rank, empty=range(rank))


def _window(draw, n, dilates, square):
    """The input's size, and the window's size, stride, padding and dilation."""
    size, stride = square or (draw.pick(1, 2, 3, 4, 5, 7), draw.between(1, 4))
    dilation = draw.pick(1, 1, 2, 3) if dilates and not square else 1
    before = draw.between(0, size // 2)
    padding = before, draw.pick(before, before, 0, size // 2)
    return max(n, dilation, (size - 1) * dilation + 1 - sum(padding)), size, stride, padding, dilation


def pool(draw):
    op, (batch, channels, *extent) = draw.pick("max_pool", "avg_pool"), _image(draw)
    square = draw.pick(None, None, (2, 2), (3, 2), (3, 1))
    extent, *window = zip(*(_window(draw, n, op == "max_pool", square) for n in extent), strict=True)
    shape, layout, options = _arranged(draw, (batch, min(channels, 1 + 6000 // math.prod(extent)), *extent))
    options |= zip(("kernel_size", "stride", "padding", "dilation"), window, strict=True)
    if op == "avg_pool":
        del options["dilation"]
    options |= {"ceil_mode": draw.flag(3), "return_indices" if op == "max_pool" else "count_include_pad": draw.flag()}
    return _pool(draw, unary("pool", op, shape, draw.dtype(), layout, **options))


def adaptive_pool(draw):
    op, image = draw.pick("adaptive_avg_pool", "adaptive_max_pool"), _image(draw)
    shape, layout, options = _arranged(draw, image)
    sizes = 1 if draw.flag(4) else tuple(draw.between(1, n + 2) for n in image[2:])
    options |= {"return_indices": draw.flag()} if "max" in op else {}
    return _pool(draw, unary("pool", op, shape, draw.dtype(), layout, output_size=sizes, **options))


def _pool(draw, case):
    special = {"x": EXTREME if "max" in case.op else ANY, "dy": ANY}
    return draw.varied(case, special, accumulates=not case.attributes.get("return_indices"))


def interpolate(draw):
    image = draw.shape(draw.between(3, 5), 1200, empty=[0])
    shape, layout, options = _arranged(draw, image)
    size = tuple(draw.pick(n, 2 * n, draw.between(1, 2 * n + 3)) for n in image[2:])
    if not draw.flag(3):
        options |= {"mode": draw.pick("linear", "cubic"), "align_corners": draw.flag(), "antialias": draw.flag(3)}
    scales = tuple((m + draw.pick(0.1, 0.5, 0.9)) / n for m, n in zip(size, image[2:], strict=True))
    options |= {"scale_factor": scales} if draw.flag(4) else {"size": size}
    # Whether a tap of weight 0 is read is left open.
    special = dict.fromkeys(("x", "dy"), FINITE if "mode" in options else ANY)
    return draw.varied(unary("interpolate", "interpolate", shape, draw.dtype(), layout, **options), special)


def ctc_loss(draw):
    steps = tuple(draw.between(1, 40) for _ in range(draw.between(1, 4)))
    labels = tuple(draw.between(0, 2 * count // 3 + 1) for count in steps)
    options = {"joined": draw.flag(), "zero_infinity": draw.flag()} | ({"blank": 2} if draw.flag(3) else {})
    case = draw.varied(alignments.ctc(draw.between(3, 40), steps, labels, **options), {"dy": FINITE})
    assume(not (options["joined"] and "broadcast" in case.inputs["target_lengths"].layout))  # They would not add up.
    return case


def _norm_options(draw, *parameters):
    options = {"absent": draw.subset(*parameters) if draw.flag() else (), "eps": draw.pick(1e-5, 1e-2)}
    return options | {"narrow": draw.flag(3)}


def batch_norm(draw):
    image, dtype, training = _image(draw, least=0), draw.dtype(), not draw.flag(3)
    if math.prod(image) == image[1]:  # Training needs two values.
        image = (2, *image[1:])
    shape, layout, options = _arranged(draw, image)
    options |= _norm_options(draw, "weight", "bias") | {"training": training, "momentum": draw.pick(0.1, 1.0, 0.0)}
    options["absent"] += ("running_mean", "running_var") * (training and draw.flag(4))
    options |= {"residual": draw.flag(3)} | draw.activation(dtype)
    return draw.varied(
        batches.batch_norm(shape, dtype, layout, **options),
        NORMALISED | {"residual": ANY},
        needs=("x", "weight", "bias", "residual"),
        in_place=["residual"],
        written=("running_mean", "running_var"),
    )


def group_norm(draw):
    image, dtype = _image(draw, least=0), draw.dtype()
    count = draw.pick(*(count for count in range(1, image[1] + 1) if image[1] % count == 0))
    shape, layout, options = _arranged(draw, image)
    options |= _norm_options(draw, "weight", "bias") | draw.activation(dtype)
    case = groups.group_norm(shape, count, dtype, layout, **options)
    return draw.varied(case, NORMALISED, needs=("x", "weight", "bias"))


def layer_norm(draw):
    op, shape = draw.pick("layer_norm", "rms_norm"), _any(draw, least=1)
    parameters = ("weight", "bias") if op == "layer_norm" else ("weight",)
    start = len(shape) - draw.between(1, len(shape))
    stop = draw.between(start + 1, len(shape)) if draw.flag(3) else len(shape)
    options = _norm_options(draw, *parameters) | {"normalized_shape": shape[start:stop], "axis": start}
    case = rows.norm(op, shape, draw.dtype(), draw.pick("", "", "last"), **options)
    return draw.varied(case, NORMALISED, needs=("x", *parameters))


def softmax(draw):
    op, shape = draw.pick("softmax", "log_softmax"), _any(draw)
    axis = draw.between(-len(shape), len(shape) - 1) if shape and draw.flag() else -1
    case = unary("softmax", op, shape, draw.dtype(), draw.pick(*ORDERS), axis=axis, fill=normal(0, 4))
    return draw.varied(case, {"x": (*ANY, "distant"), "dy": (*FINITE, "nan")})


def activation(draw):
    kind, shape = draw.pick(*KINDS, ("leaky_relu", -0.5), ("elu", 0.3)), _any(draw)
    gradients = not draw.flag(4)  # Most of them need `x`.
    case = elementwise.activation(
        shape, draw.dtype(), draw.pick(*ORDERS), kind=kind, fill=normal(0, 3), gradients=gradients
    )
    return draw.varied(case, {"x": EXTREME, "dy": (*FINITE, "nan")}, in_place=["x"] * (kind in CLAMPS or not gradients))


def transform(draw):
    shape, layout = _any(draw), draw.pick(*ORDERS)
    if len(shape) > 1 and draw.flag(3):  # Colours have a copy of their own.
        shape = (shape[0], 3, *shape[2:]) if len(shape) > 2 else (3, shape[1])
    source = draw.pick(draw.dtype(), "float16", "uint8", *["float32", "int8", "int32", "int64"][: 4 * draw.thorough])
    to, options = draw.pick(None, draw.dtype()), {}
    if draw.flag(3) and (draw.thorough or to):
        options["scale"] = draw.pick(0.5, -2.5, 1 / 255)
    if len(shape) > 1 and draw.flag():
        options |= {"order": draw.pick("channels_first", "channels_last"), "channel_axis": draw.pick(1, -1)}
    case, is_float = elementwise.transform(shape, source, layout, to, **options), "float" in source
    special = dict.fromkeys(("x", "dy"), ANY if "scale" in options else EXTREME) if is_float else {}
    return draw.varied(case, special, in_place=["x"] * (is_float and not to), accumulates=is_float or bool(to))


def binary(draw):
    op, shape = draw.pick("add", "multiply"), _any(draw)

    def operand():
        kept = shape[draw.between(0, len(shape)) :]
        return tuple(draw.pick(size, 1) for size in kept)

    a, b = (operand() if draw.flag() else shape for _ in "ab")
    options = {"alpha": draw.pick(1.0, -0.5, 3)} if op == "add" else {"gradients": not draw.flag(4)}
    case = arithmetic.binary(op, a, b, draw.dtype(), draw.pick(*ORDERS), other=draw.pick(*ORDERS), **options)
    may_alias = op == "add" or not case.gradients
    in_place = [name for name, own in (("a", a), ("b", b)) if own == shape and may_alias]
    return draw.varied(case, dict.fromkeys(("a", "b", "dy"), ANY), needs=("a", "b"), in_place=in_place)


def total(draw):
    shape = _any(draw)
    axis = draw.subset(*range(-len(shape), 0)) or None
    case = unary("arithmetic", "sum", shape, draw.dtype(), draw.pick(*ORDERS), axis=axis, exact=True)
    return draw.varied(case, {"x": ANY, "dy": ANY})


def concat(draw):
    shape = draw.shape(draw.between(1, 5), 1000)
    axis = draw.between(0, len(shape) - 1)
    sizes = shape[axis], *draw.each(draw.between(0, 3), 1, 0, 2, 3, 8, shape[axis])
    shapes = tuple((*shape[:axis], size, *shape[axis + 1 :]) for size in sizes)
    case = joins.concat(shapes, draw.dtype(), draw.pick(*ORDERS), axis=axis - draw.pick(0, len(shape)))
    return draw.varied(case, dict.fromkeys(("x0", "x1", "dy"), ANY))
