"""From the arguments of `torch.nn.functional` to a Step of the core's, or to the reason that there is none.

A call that is declined here, or refused by the core, is PyTorch's to compute or to refuse. So these functions need
only decline what the core would take and PyTorch would not. They have no effect but to make copies.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._arguments import batched, dense, flag, integer, is_channels_last, per_axis, unbatch
from ._attention import SEEDS, unsuited
from ._autocast import cast, cast_bias, narrow_dtype, widened, widened_for
from ._context import stranger_among
from ._steps import Step, step_of

Sizes = int | Sequence[int]
OutputSizes = int | Sequence[int | None]

_CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}
_FILTERS = ("linear",), ("bilinear", "bicubic"), ("trilinear",)
_SOFTPLUS_THRESHOLD = 20.0  # The core's.
_MIXED = "its tensors differ in dtype"


def conv(
    spatial: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Step | str:
    """Convolution of `([N,] C, *spatial)`."""
    stride = per_axis(stride, spatial)
    if not isinstance(padding, str) or padding == "valid":
        padding = per_axis(0 if isinstance(padding, str) else padding, spatial)
    elif stride != (1,) * spatial:
        return f"padding={padding!r} needs stride 1"
    return _convolve("conv", spatial, input, weight, bias, (stride, padding, per_axis(dilation, spatial)), groups)


def conv_layer(spatial: int, input: Tensor, weight: Tensor, *others: Any) -> Step | str:
    """The arguments of `conv`. If a padding mode follows them, the padding is as `pad` takes it."""
    if len(others) == 5:
        return conv(spatial, input, weight, *others)
    bias, stride, sides, dilation, groups, mode = others
    x = batched(input, spatial)
    if not _pads_in_order(x, mode) and not is_channels_last(weight):
        input = input.contiguous()
    window = per_axis(stride, spatial), _pairs(sides), per_axis(dilation, spatial)
    step = _convolve("conv", spatial, input, weight, bias, window, groups)
    return step if isinstance(step, str) else step._replace(attributes=(*step.attributes, mode))


def _pairs(sides: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """PyTorch lists them from the last axis backwards."""
    return tuple([(integer(sides[at - 2]), integer(sides[at - 1])) for at in range(len(sides), 0, -2)])


def _pads_in_order(x: Tensor, mode: str) -> bool:
    """Whether PyTorch's padding keeps channels last."""
    return mode == "constant" or (mode != "circular" and x.is_cpu)


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Step | str:
    """Extend the last axes, of which there may be three."""
    spatial, rank = len(pad) // 2, input.ndim
    if len(pad) % 2 or not 1 <= spatial <= min(rank, 3):
        return "numdnn pads one to three axes"
    if mode != "constant" and rank - spatial not in (1, 2):
        return f"mode={mode!r} needs one or two axes that are not padded"
    widens = mode == "replicate" or (mode == "reflect" and spatial < 3)
    x, padding = widened(input, "cpu") if widens else input, _pairs(pad)
    after: Any = None
    if rank - spatial >= 2 and rank <= 5:
        padding = ((0, 0),) * (rank - spatial - 2) + padding
        x = dense(x) if _pads_in_order(x, mode) else x.contiguous()
    elif mode == "constant" and is_channels_last(x):
        return "it pads the channels of a channels-last tensor"
    else:
        x, after = (
            x.contiguous().view(1, -1, *x.shape[-spatial:]),
            lambda y: y.view(*input.shape[:-spatial], *y.shape[2:]),
        )
    return step_of("pad", (x,), (padding, mode, 0.0 if value is None else value, 1), after)


def conv_transpose(
    spatial: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Step | str:
    """Transposed convolution of `([N,] C, *spatial)`."""
    window = tuple([per_axis(value, spatial) for value in (stride, padding, output_padding, dilation)])
    return _convolve("conv_transpose", spatial, input, weight, bias, window, groups)


def _narrowed(x: Tensor, weight: Tensor, bias: Any) -> tuple[Tensor, Tensor, Any] | str:
    if reason := stranger_among((weight, bias)):
        return reason
    if (dtype := narrow_dtype(x)) is None:
        return (x, weight, bias) if bias is None or bias.dtype is x.dtype else _MIXED
    return cast(x, dtype), cast(weight, dtype), cast_bias(bias, dtype)


def _convolve(
    name: str, spatial: int, input: Tensor, weight: Tensor, bias: Any, window: Any, groups: int
) -> Step | str:
    """The result is channels-last if the input or the weight is, and in one dimension never."""
    tensors = _narrowed(batched(input, spatial), weight, bias)
    if isinstance(tensors, str):
        return tensors
    (x, weight, bias), epilogue = tensors, (None,) if name == "conv" else ()
    after: Any = None if input.ndim == x.ndim else unbatch
    channel_axis = 1
    if is_channels_last(x) or (spatial > 1 and is_channels_last(weight)):
        x = x.contiguous(memory_format=_CHANNELS_LAST[spatial])
        if x.is_contiguous() and (x.shape[1] == 1 or name != "conv" or window[1] != (0,) * spatial):
            # Both orders fit this input, and the core then follows the order of the axes.
            x, channel_axis = x.movedim(1, -1), -1
            after = _channels_first if after is None else lambda y: unbatch(_channels_first(y))
    else:
        x = x.contiguous()
    return step_of(name, (x, weight, bias, *epilogue), (*window, integer(groups), channel_axis, *epilogue), after)


def _channels_first(y: Tensor) -> Tensor:
    return y.movedim(-1, 1)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Step | str:
    """`input @ weight.T + bias`."""
    tensors = _narrowed(input, weight, bias)
    if isinstance(tensors, str):
        return tensors
    return step_of("linear", (tensors[0].contiguous(), *tensors[1:], None), (None,))


def matmul(input: Tensor, other: Tensor) -> Step | str:
    """`input @ other`, as `torch.matmul`."""
    tensors = _narrowed(input, other, None)
    return tensors if isinstance(tensors, str) else step_of("matmul", (*tensors, None), (None,))


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Step | str:
    """The rows of `weight` at the indices in `input`."""
    if max_norm is not None or flag(scale_grad_by_freq) or flag(sparse):
        return "it has a max_norm, or its gradient is scaled or sparse"
    if weight.ndim != 2 or (padding_idx is not None and not -len(weight) <= integer(padding_idx) < len(weight)):
        return f"weight has shape {tuple(weight.shape)}, and padding_idx={padding_idx}"
    frozen = -1 if padding_idx is None else integer(padding_idx) % len(weight)
    return stranger_among([input]) or step_of("take", (weight, input), (0, False, frozen))


def _unfit(x: Tensor, parameters: Any, eps: float, may_widen: bool) -> str | None:
    """What is wrong with a norm's arguments. With `may_widen` its parameters may all be float32 beside half inputs."""
    dtype = None
    for parameter in parameters:
        if parameter is not None:
            if parameter.dtype is not (dtype or parameter.dtype):
                return _MIXED
            dtype = parameter.dtype
    if dtype is not None and dtype is not x.dtype and not may_widen:
        return _MIXED
    return None if eps > 0 else f"eps={eps!r} is not positive"


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Step | str:
    """Normalise each channel. Training updates the running statistics in place."""
    mean, variance = running_mean, running_var
    parameters = mean, variance, weight, bias
    if reason := stranger_among(parameters) or _unfit(input, parameters, eps, True):
        return reason
    if mean is not None and variance is not None:
        if mean.requires_grad or variance.requires_grad:
            return "its running statistics require a gradient"
        if training and not is_dynamo_compiling():  # PyTorch does not count their update as a change.
            mean, variance = mean.data, variance.data
    inputs = dense(input), mean, variance, weight, bias, None
    return step_of("batch_norm", inputs, (flag(training), momentum, eps, None, 1))


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Step | str:
    """Normalise each group of channels of each item."""
    if reason := stranger_among((weight, bias)):
        return reason
    x, weight, bias = widened_for("group_norm", input, weight, bias)
    x = x.contiguous() if x.is_cuda else dense(x)
    if x.numel() == num_groups:
        return "each group has only one value"
    step = step_of("group_norm", (x, weight, bias), (integer(num_groups), eps, None, 1))
    return _unfit(x, (weight, bias), eps, x.is_cpu) or step


def instance_norm(
    input: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, own_statistics: bool, momentum: float, eps: float
) -> Step | str:
    if mean is not None or variance is not None or not own_statistics:
        return "numdnn has no instance norm with running statistics"
    if input.numel() == input.shape[0] * input.shape[1]:
        return "each channel has only one value"
    step = step_of("group_norm", (input.contiguous(), weight, bias), (input.shape[1], eps, None, 1))
    return stranger_among((weight, bias)) or _unfit(input, (weight, bias), eps, True) or step


def _row_norm(name: str, x: Tensor, shape: Any, parameters: Any, eps: Any) -> Step | str:
    if reason := stranger_among(parameters):
        return reason
    x, *parameters = widened_for(name, x, *parameters)
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None and name == "rms_norm" else eps
    step = step_of(name, (x.contiguous(), *parameters), (tuple([integer(n) for n in shape]), eps, None))
    return _unfit(x, parameters, eps, x.is_cpu or name == "rms_norm") or step


def layer_norm(
    input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Step | str:
    """Normalise over the last axes."""
    return _row_norm("layer_norm", input, normalized_shape, (weight, bias), eps)


def rms_norm(
    input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None
) -> Step | str:
    """Divide by the root mean square over the last axes."""
    return _row_norm("rms_norm", input, normalized_shape, (weight,), eps)


def _pool(name: str, spatial: int, input: Tensor, attributes: Any, indices: bool = False) -> Step:
    x = batched(input, spatial)
    if spatial == 3 and not (name == "max_pool" and indices):
        x = widened(x, "cpu")
    return step_of(name, (dense(x),), attributes, None if input.ndim == x.ndim else unbatch, indices)


def _window(spatial: int, size: Any, stride: Any, padding: Any, dilation: Any) -> list[tuple[int, ...]]:
    stride = size if isinstance(stride, (tuple, list)) and not stride else stride
    return [per_axis(value, spatial) for value in (size, size if stride is None else stride, padding, dilation)]


def max_pool(
    spatial: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Step | str:
    """The maximum of each window of `([N,] C, *spatial)`, and its position if asked for."""
    window = _window(spatial, kernel_size, stride, padding, dilation)
    if any(2 * pad > size for size, pad in zip(window[0], window[2], strict=True)):
        return f"padding={padding!r} is more than half of kernel_size"
    return _pool("max_pool", spatial, input, (flag(return_indices), 1, *window, flag(ceil_mode)), return_indices)


def avg_pool(
    spatial: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Step | str:
    """The mean of each window of `([N,] C, *spatial)`."""
    window = _window(spatial, kernel_size, stride, padding, 1)
    if divisor_override is not None:
        return "numdnn has no divisor_override"
    if spatial == 3 and any(n < size for n, size in zip(input.shape[-3:], window[0], strict=True)):
        return "the input is smaller than kernel_size"
    return _pool("avg_pool", spatial, input, (flag(count_include_pad), 1, *window, flag(ceil_mode)))


def _output_size(size: Any, spatial: int) -> tuple[Any, ...]:
    if not isinstance(size, (tuple, list)):
        return per_axis(size, spatial)
    return tuple([None if n is None and spatial > 1 else integer(n) for n in size])


def adaptive_max_pool(spatial: int, input: Tensor, output_size: OutputSizes, return_indices: bool = False) -> Step:
    """Max pooling of `([N,] C, *spatial)` down to `output_size`."""
    attributes = flag(return_indices), 1, _output_size(output_size, spatial)
    return _pool("adaptive_max_pool", spatial, input, attributes, return_indices)


def adaptive_avg_pool(spatial: int, input: Tensor, output_size: OutputSizes) -> Step:
    """Average pooling of `([N,] C, *spatial)` down to `output_size`."""
    return _pool("adaptive_avg_pool", spatial, input, (1, _output_size(output_size, spatial)))


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Step | str:
    """Resample the spatial axes."""
    spatial, is_nearest = input.ndim - 2, mode == "nearest"
    if not 1 <= spatial <= 3 or mode not in ("nearest", *_FILTERS[spatial - 1]):
        return f"numdnn has no mode {mode!r} for {input.ndim} axes"
    if flag(antialias) and (spatial != 2 or is_nearest):
        return "antialias needs the mode 'bilinear' or 'bicubic'"
    if size is not None and (scale_factor is not None or recompute_scale_factor):
        return "size excludes scale_factor and recompute_scale_factor"
    if align_corners is not None and (is_nearest or type(align_corners) is not bool):
        return f"align_corners={align_corners!r} does not suit mode {mode!r}"
    scales = None
    if size is None:
        factors: Any = scale_factor if isinstance(scale_factor, (tuple, list)) else (scale_factor,) * spatial
        pairs = list(zip(input.shape[2:], factors, strict=True))
        if not (recompute_scale_factor or align_corners) and any(factor % 1 and n * factor % 1 for n, factor in pairs):
            if any(is_unsettled(n, factor, is_nearest) for n, factor in pairs):
                return f"PyTorch's kernels differ on whether scale_factor={scale_factor!r} counts at these sizes"
            scales = tuple([float(factor) for factor in factors])
        size = [torch.sym_int(n * factor) if factor % 1 else n * int(factor) for n, factor in pairs]
    (x,) = widened_for("upsample_nearest2d" if is_nearest else "upsample_bilinear2d", input)
    sizes = tuple([integer(n) for n in size]) if isinstance(size, (tuple, list)) else per_axis(size, spatial)
    mode = "nearest" if is_nearest else "cubic" if mode == "bicubic" else "linear"
    attributes = None if scales else sizes, scales, mode, bool(align_corners), antialias, 1
    return step_of("interpolate", (dense(x),), attributes)


def is_unsettled(size: int, factor: float, is_nearest: bool) -> bool:
    """Some of PyTorch's kernels drop the fraction of a factor that keeps a size, or that doubles it in "nearest"."""
    return size < size * factor < size + 1 or (is_nearest and 2 * size < size * factor < 2 * size + 1)


def softmax(
    log: bool, input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Step | str:
    """`exp(x) / sum(exp(x))` along `dim`, or its logarithm."""
    if dim is None:
        return "it has no dim"
    if dtype is not None and not isinstance(dtype, torch.dtype):
        return f"dtype={dtype!r} is not a torch.dtype"
    x = widened(input, "cuda") if dtype is None else input.to(dtype)
    return step_of("log_softmax" if log else "softmax", (x.contiguous(),), (integer(dim), log))


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Step | str:
    """`dropout(softmax(scale * query @ key.mT + attn_mask)) @ value`."""
    tensors = query, key, value, attn_mask
    if reason := stranger_among(tensors) or unsuited(*tensors, is_causal, enable_gqa):
        return reason
    seed = torch.randint(SEEDS, (1,), device=query.device) if dropout_p else None
    inputs = *[cast(tensor, narrow_dtype(query)) for tensor in tensors], seed
    return step_of("attention", inputs, (is_causal, scale, None, dropout_p, None, False))


def in_place(kind: Any, input: Tensor, inplace: bool = False) -> Step:
    """An activation, which may overwrite its input."""
    overwrites_saved = inplace and kind != "relu" and input.requires_grad and torch.is_grad_enabled()
    x = input.clone() if overwrites_saved else input
    return step_of("activation", (x,), (kind,), (lambda y: input.copy_(y)) if inplace else None)


def activation(kind: str, input: Tensor) -> Step:
    """An activation."""
    return in_place(kind, input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Step:
    """`x` if it is positive, else `negative_slope * x`."""
    return in_place(("leaky_relu", negative_slope), input, inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Step:
    """`x` if it is positive, else `alpha * (exp(x) - 1)`."""
    return in_place(("elu", alpha), input, inplace)


def gelu(input: Tensor, approximate: str = "none") -> Step | str:
    """`x` times the normal distribution function of `x`."""
    if approximate not in ("none", "tanh"):
        return f'approximate={approximate!r} must be "none" or "tanh"'
    return in_place("gelu" if approximate == "none" else "gelu_tanh", input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Step | str:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` passes `threshold`."""
    if beta != 1 or threshold != _SOFTPLUS_THRESHOLD:
        return "numdnn's softplus has only the default beta and threshold"
    return in_place("softplus", widened(input, "cuda"))
