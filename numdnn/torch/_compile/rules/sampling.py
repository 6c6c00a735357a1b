"""Ops that pick or blend pixels: padding, upsampling and `grid_sample`."""

from __future__ import annotations

from typing import Any

from ....backend import Tensor
from ..._sampling import is_unsettled
from ..decompositions import UPSAMPLING
from ..site import Site, require, rule

_PADS = [f"{kind}_pad{spatial}d" for kind in ("reflection", "replication") for spatial in (1, 2, 3)]


def _batched(x: Tensor, spatial: int) -> Tensor:
    return x if x.ndim == spatial + 2 else x.broadcast((1, *x.shape))


def _pad(site: Site, x: Tensor, sides: list[int]) -> tuple[Any, ...]:
    mode = "reflect" if "reflection" in str(site.node.target) else "replicate"
    padding = tuple(zip(sides[::2], sides[1::2], strict=True))[::-1]
    return "pad", (_batched(x, len(padding)),), padding, mode, 0.0, 1


@rule(" ".join(f"{name}.default" for name in _PADS))
def pad(site: Site, x: Tensor, sides: list[int]) -> None:
    site.call(*_pad(site, x, sides), out=_batched(site.result, len(sides) // 2))


@rule(" ".join(f"{name}_backward.default" for name in _PADS))
def pad_backward(site: Site, dy: Tensor, x: Tensor, sides: list[int]) -> None:
    dy, dx = (_batched(tensor, len(sides) // 2) for tensor in (dy, site.result))
    site.pull(*_pad(site, x, sides), dy=dy, saved=(), x=dx)


def _interpolate(site: Site, x: Tensor, y: Tensor, *others: Any) -> tuple[Any, ...]:
    """`others` are `align_corners` unless it is nearest, and a scale for each axis."""
    name, blends = str(site.node.target), len(others) > x.ndim - 2
    mode = "cubic" if "cubic" in name else "linear" if blends else "nearest"
    aligned, scales = blends and others[0], others[blends:]
    options, axes = (mode, aligned, "_aa" in name, 1), list(zip(x.shape[2:], y.shape[2:], scales, strict=True))
    if aligned or all(scale is None or inputs * scale == outputs for inputs, outputs, scale in axes):
        return "interpolate", (x,), y.shape[2:], None, *options
    unsettled = any(scale is None or is_unsettled(inputs, scale, not blends) for inputs, _, scale in axes)
    require(not unsettled, "PyTorch's kernels differ on whether its scale_factor counts at these sizes")
    return "interpolate", (x,), None, scales, *options


@rule(" ".join(f"{name}.default" for name in UPSAMPLING))
def upsample(site: Site, x: Tensor, _: Any, *others: Any) -> None:
    site.call(*_interpolate(site, x, site.result, *others))


@rule(" ".join(f"{name}_backward.default" for name in UPSAMPLING))
def upsample_backward(site: Site, dy: Tensor, _: Any, __: Any, *others: Any) -> None:
    site.pull(*_interpolate(site, site.result, dy, *others), dy=dy, saved=(), x=site.result)


def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding_mode: int, aligned: bool) -> tuple[Any, ...]:
    modes = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding_mode]
    return "grid_sample", (x, grid), *modes, aligned, 1


@rule("grid_sampler_2d.default grid_sampler_3d.default")
def grid_sample(site: Site, *arguments: Any) -> None:
    site.call(*_grid_sample(*arguments))


@rule("grid_sampler_2d_backward.default grid_sampler_3d_backward.default")
def grid_sample_backward(site: Site, dy: Tensor, x: Tensor, grid: Tensor, *others: Any) -> None:
    site.pull(*_grid_sample(x, grid, *others[:3]), dy=dy, saved=(x, grid), x=site.wanted(0), grid=site.wanted(1))


@rule("cudnn_grid_sampler.default")
def cudnn_grid_sample(site: Site, x: Tensor, grid: Tensor) -> None:
    grid_sample(site, x, grid, 0, 0, True)


@rule("cudnn_grid_sampler_backward.default")
def cudnn_grid_sample_backward(site: Site, x: Tensor, grid: Tensor, dy: Tensor) -> None:
    grid_sample_backward(site, dy, x, grid, 0, 0, True)
