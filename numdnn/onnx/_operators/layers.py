"""Convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numdnn

from ..._errors import UnsupportedError
from ..._graph.builder import power
from ...backend import FLOATS, Tensor, accumulator_dtype
from .._lowering import Origin, lowering
from .._patterns import pattern
from .._table import operator
from .._values import channels_last, computed, converted, origin_of, require, reshaped, scalar
from .indexing import counting
from .movement import sides_of
from .reductions import REDUCTIONS

Sizes = tuple[int, ...]

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return max(before, 0), total - max(before, 0)


def window(
    x: Tensor, kernel: Sizes, auto_pad: str = "NOTSET", pads: Sizes = (), strides: Sizes = (), dilations: Sizes = ()
) -> dict[str, Any]:
    """The stride, dilation and padding, as numdnn takes them."""
    rank = x.ndim - 2
    if rank > 3:
        raise UnsupportedError(f"numdnn takes up to 3 spatial axes, and its input has {rank}")
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads if pads and auto_pad in ("NOTSET", "") else (0, 0) * rank
    padding = tuple(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad.startswith("SAME"):
        sides = zip(x.shape[2:], kernel, strides, dilations, strict=True)
        totals = (max((-(-n // step) - 1) * step + (taps - 1) * gap + 1 - n, 0) for n, taps, step, gap in sides)
        padding = tuple(_halves(total, auto_pad) for total in totals)
    return {"stride": strides, "dilation": dilations, "padding": padding}


def _kernel(weight: Tensor, stated: Sizes) -> Sizes:
    require(stated in ((), weight.shape[2:]), f"kernel_shape={stated} is not that of its weight, {weight.shape}")
    return weight.shape[2:]


def ordered_for(x: Tensor, weight: Tensor) -> Tensor:
    """A depthwise convolution takes its input as it comes."""
    return x if weight.shape[1:2] == (1,) else channels_last(x)


@operator(auto_pad=AUTO_PADS)
def Conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    geometry = window(x, _kernel(weight, kernel_shape), auto_pad, pads, strides, dilations)
    return numdnn.conv(ordered_for(x, weight), weight, bias, groups=group, **geometry)


@pattern("Conv(padded := Pad(x))")
def _padded_conv(node: Origin, padded: Tensor, x: Tensor) -> Tensor | None:
    """TensorFlow's "same" is exported so."""
    pad, own = origin_of(padded, "Pad"), node.attributes
    assert pad is not None
    given = dict(zip(("pads", "value", "axes"), pad.inputs[1:], strict=False)) | dict(pad.attributes)
    is_plain = given.get("mode", "constant") == "constant" and scalar(given.get("value")) in (None, 0)
    befores, afters = zip(*sides_of(x, given["pads"], given.get("axes")), strict=True)
    if not is_plain or any(befores[:2] + afters[:2]) or min(befores + afters) < 0 or not x.size:
        return None
    if own.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    extra = befores[2:] + afters[2:]
    pads = tuple(map(sum, zip(extra, own.get("pads") or (0,) * len(extra), strict=True)))
    return Conv(x, *node.inputs[1:], **{**own, "pads": pads})


@operator(auto_pad=AUTO_PADS)
def ConvTranspose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    extent, kernel = x.shape[2:], _kernel(weight, kernel_shape)
    strides, dilations, padding = window(x, kernel, auto_pad, pads, strides, dilations).values()
    extras = output_padding or (0,) * len(extent)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(extent) :] or [n * step for n, step in zip(extent, strides, strict=True)]
        sides = zip(extent, strides, kernel, dilations, extras, wanted, strict=True)
        totals = ((n - 1) * step + (taps - 1) * gap + 1 + extra - size for n, step, taps, gap, extra, size in sides)
        padding = tuple(_halves(total, auto_pad) for total in totals)
    ends = [after - extra for (_, after), extra in zip(padding, extras, strict=True)]
    return numdnn.conv_transpose(
        ordered_for(x, weight),
        weight,
        bias,
        stride=strides,
        padding=tuple((before, max(end, 0)) for (before, _), end in zip(padding, ends, strict=True)),
        output_padding=tuple(max(-end, 0) for end in ends),
        dilation=dilations,
        groups=group,
    )


def _pool_window(x: Tensor, kernel: Sizes, *others: Any) -> dict[str, Any]:
    geometry = window(x, kernel, *others)
    for taps, gap, (before, after) in zip(kernel, geometry["dilation"], geometry["padding"], strict=True):
        if before == after > ((taps - 1) * gap + 1) // 2:
            raise UnsupportedError("numdnn pads a pool by at most half of its window")
    return geometry


@operator(auto_pad=AUTO_PADS, storage_order=[0])
def MaxPool(
    x: Tensor,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes = (),
) -> Sequence[Tensor]:
    geometry = _pool_window(x, kernel_shape, auto_pad, pads, strides, dilations) | {"ceil_mode": bool(ceil_mode)}
    real = x if x.dtype in FLOATS else converted(x, "float32")
    if not any(lowering().outputs[1:]):
        return [converted(numdnn.max_pool(real, kernel_shape, **geometry), x.dtype)]
    y, places = numdnn.max_pool(real, kernel_shape, return_indices=True, **geometry)
    planes = reshaped(counting(math.prod(x.shape[:2])), (*x.shape[:2], *[1] * len(kernel_shape)))
    return converted(y, x.dtype), computed(lambda place, plane: place + plane * math.prod(x.shape[2:]), places, planes)


@operator(auto_pad=AUTO_PADS, dilations=[1])
def AveragePool(
    x: Tensor,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    stride, _, padding = _pool_window(x, kernel_shape, auto_pad, pads, strides).values()
    flags: dict[str, Any] = {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
    return numdnn.avg_pool(x, kernel_shape, stride=stride, padding=padding, **flags)


def _one_pixel(x: Tensor) -> Sizes:
    require(x.ndim >= 2, f"its input has the shape {x.shape}")
    return (*x.shape[:2], *[1] * (x.ndim - 2))


@operator()
def GlobalAveragePool(x: Tensor) -> Tensor:
    return numdnn.adaptive_avg_pool(x, 1) if 3 <= x.ndim <= 5 else REDUCTIONS["Mean"](x, _one_pixel(x))


@operator()
def GlobalMaxPool(x: Tensor) -> Tensor:
    return (
        numdnn.adaptive_max_pool(x, 1) if 3 <= x.ndim <= 5 else converted(REDUCTIONS["Max"](x, _one_pixel(x)), x.dtype)
    )


@pattern("ReduceMean(x)")
def _global_mean(node: Origin, x: Tensor) -> Tensor | None:
    """As PyTorch exports a global pool."""
    is_global = x.ndim in (4, 5) and x.size and x.dtype in FLOATS and node.value.shape == _one_pixel(x)
    return GlobalAveragePool(x) if is_global else None


@operator()
def LRN(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    """The channels are the width of an average pool."""
    squared = computed(lambda x: x * x, x, dtype=accumulator_dtype(x.dtype))
    squares = reshaped(squared, (*x.shape[:2], math.prod(x.shape[2:]))).permute(0, 2, 1)
    means = numdnn.avg_pool(squares, size, stride=1, padding=(((size - 1) // 2, size // 2),)).permute(0, 2, 1)
    return computed(lambda x, mean: x / power(mean * alpha + bias, beta), x, reshaped(means, x.shape))
