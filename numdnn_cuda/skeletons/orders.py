"""The two memory orders that kernels know images in."""

from __future__ import annotations

from typing import Any

from numdnn.backend import CHANNELS_FIRST, CHANNELS_LAST, Order, Planner, Tensor


def order_of(images: Tensor) -> Order:
    """The nearer of the two."""
    return CHANNELS_LAST if images.channels_last else CHANNELS_FIRST


def dense_like(plan: Planner, problem: Any, model: Tensor) -> Any:
    """As `plan.dense`, for all the problem's images, in the order of `model`."""
    return plan.dense(problem, **{name: order_of(model) for name, t in problem.tensors.items() if t.ndim == model.ndim})
