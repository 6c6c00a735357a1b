"""Matrix products."""

from __future__ import annotations

from typing import Any

from ....backend import Tensor
from ....backend.planner import scratch
from ..site import Site, rule


@rule("mm.default bmm.default mv.default dot.default")
def product(site: Site, a: Tensor, b: Tensor, bias: Any = None, residual: Any = None, out: Any = None) -> None:
    site.follow("matmul")
    site.call("matmul", (a, b, bias, residual), None, out=out)


@rule("addmm.default baddbmm.default addmv.default")
def added_product(site: Site, c: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> None:
    """With a `beta` of 0, a NaN in `c` counts for nothing."""
    y = site.result
    if alpha == beta == 1:
        spread = c.broadcast(y.shape)
        is_bias = b.ndim > 1 and not any(spread.strides[:-1])
        product(site, a, b, *((spread.view(y.shape[-1:], spread.strides[-1:]), None) if is_bias else (None, c)))
        return
    product(site, a, b, out=(sums := scratch(y.shape, y.dtype)))
    if beta:
        site.map(y, lambda p, c: p * alpha + c * beta, sums, c)
    else:
        site.map(y, lambda p: p * alpha, sums)
