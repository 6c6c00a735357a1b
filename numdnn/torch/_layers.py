"""From the arguments of `torch.nn.functional` to a Step of the core's, or to the reason that there is none.

A call that is declined here, or refused by the core, is PyTorch's to compute or to refuse. So these functions need
only decline what the core would take and PyTorch would not. They have no effect but to make copies.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments import MIXED, Sizes, batched, dense, flag, integer, is_channels_last, per_axis, unbatch
from ._attention import SEEDS, unsuited
from ._autocast import cast, cast_bias, narrow_dtype, widened
from ._context import stranger_among
from ._steps import Step, step_of

_CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}
_SOFTPLUS_THRESHOLD = 20.0  # The core's.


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
        return (x, weight, bias) if bias is None or bias.dtype is x.dtype else MIXED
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
