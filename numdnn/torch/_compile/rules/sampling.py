"""Ops that pick or blend pixels: padding."""

from __future__ import annotations

from typing import Any

from ....backend import Tensor
from ..site import Site, rule

_PADS = [f"{kind}_pad{spatial}d" for kind in ("reflection", "replication") for spatial in (1, 2, 3)]


def _batched(x: Tensor, spatial: int) -> Tensor:
    return x if x.ndim == spatial + 2 else x.broadcast((1, *x.shape))


def _pad(site: Site, x: Tensor, sides: list[int]) -> tuple[Any, ...]:
    mode = "reflect" if "reflection" in str(site.node.target) else "replicate"
    padding = tuple(zip(sides[::2], sides[1::2], strict=True))[::-1]
    return "pad", (_batched(x, len(padding)),), padding, mode, 0.0, 1


@rule(" ".join(f"{name}.default" for name in _PADS))
def pad(site: Site, x: Tensor, sides: list[int]) -> None:
    results, site.results = site.results, [_batched(site.result, len(sides) // 2)]
    site.call(*_pad(site, x, sides))
    site.results = results


@rule(" ".join(f"{name}_backward.default" for name in _PADS))
def pad_backward(site: Site, dy: Tensor, x: Tensor, sides: list[int]) -> None:
    dy, dx = (_batched(tensor, len(sides) // 2) for tensor in (dy, site.result))
    site.pull(*_pad(site, x, sides), dy=dy, saved=(), x=dx)
