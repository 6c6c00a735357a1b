"""As `_layers`, for the pools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._arguments import Sizes, batched, dense, flag, integer, per_axis, unbatch
from ._autocast import widened
from ._steps import Step, step_of

OutputSizes = int | Sequence[int | None]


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
