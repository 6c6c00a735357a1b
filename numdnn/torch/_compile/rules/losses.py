"""Cross-entropy and the CTC loss."""

from __future__ import annotations

from typing import Any

import torch

from ....backend import Tensor
from ....backend.expr import INDEX, apply, where
from ....backend.planner import scratch
from ....backend.problems.softmax import CrossEntropy
from ..._library import _read
from ..fused import CROSS_ENTROPY
from ..site import Site, require, rule

_MEAN = 1  # Among ATen's reductions.


@rule(CROSS_ENTROPY)
def cross_entropy(site: Site, x: Tensor, target: Tensor) -> None:
    loss, largest, logarithm = site.results
    x = x if x.strides[1] == 1 else site.dense(x)
    site.run(CrossEntropy(x=x, indices=site.dense(target), loss=loss, largest=largest, logarithm=logarithm))


@rule("nll_loss_backward.default")
def nll_loss_backward(site: Site, dy: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, *others: Any) -> None:
    """PyTorch's decomposition scatters into zeros, and this is one pass."""
    reduction, ignored, total = others
    require(target.dtype == "int64", "its target is not int64")
    classes = site.map(scratch(x.shape[-1:], "int64"), lambda: INDEX)

    def slope(dy: Any, target: Any, classes: Any, total: Any, weight: Any = 1) -> Any:
        is_target = apply("equal", classes, target) & apply("not_equal", target, ignored)
        return where(is_target, -weight * (dy / total if reduction == _MEAN else dy), 0)

    columns = (vector.reshape(*vector.shape, 1) for vector in (dy, target))
    site.map(site.result, slope, *columns, classes, total, *filter(None, [weight]))


def _ctc_attributes(call: str) -> tuple[Any, ...]:
    """ATen's CTC loss cannot be traced, so it comes as the custom ops that `numdnn.torch.functional` makes."""
    op, attributes = _read(call)[:2]
    require(op.name == "ctc_loss", "numdnn runs it apart from the graph")
    return attributes


@rule(torch.ops.numdnn.run.default)
def ctc_loss(site: Site, inputs: Any, call: str, _: bool) -> None:
    site.call("ctc_loss", inputs, *_ctc_attributes(call))


@rule(torch.ops.numdnn.backward.default)
def ctc_loss_backward(site: Site, given: Any, saved: Any, _: Any, call: str, __: str) -> None:
    site.pull("ctc_loss", saved, *_ctc_attributes(call), dy=given[0], saved=saved, log_probs=site.result)
