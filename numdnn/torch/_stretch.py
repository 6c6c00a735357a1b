"""A stretch of untouched stock layers in an `nn.Sequential`.

No other code runs between its ends, so none can tell that activations are fused, that layers share a node of
autograd's, that weights are cast ahead, or that the norms' counters advance together at the end.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from ._autocast import cast_together, narrow_dtype
from ._autograd import Chain, saving_hooks
from ._context import needs_gradient, oddity, watcher
from ._serving import attempt, in_pytorch, note, translated
from ._steps import ACTIVATION_AT, Step
from ._stock import Stock, activation_of, counter_of

Stretch = list[tuple[Any, Stock]]

_CHAINED = ("conv", "batch_norm")
_CAST = ("conv", "linear")  # How the names of the functions begin whose weights autocast narrows.


def run_stretch(stretch: Stretch, x: Any) -> Any:
    if not stretch or watcher() or oddity(x):
        for module, _ in stretch:
            x = module(x)
        return x
    run = _Run(stretch, x)
    try:
        while run.at < len(stretch):
            run.advance()
        return run.settled()
    finally:
        run.count()


class _Run:
    def __init__(self, stretch: Stretch, x: Tensor) -> None:
        self.stretch, self.at, self.x = stretch, 0, x
        # Hooks on saved tensors are other code. Nor could they offload a layer at a time from a shared node.
        self.may_batch = not is_dynamo_compiling() and not saving_hooks()
        self.casts_ahead = not is_dynamo_compiling() and narrow_dtype(x) is not None
        self.chain: Chain | None = None  # If there is one, `x` is its result, and has no history yet.
        self.casts: dict[int, Tensor] = {}
        self.counters: dict[int, Tensor] = {}

    def settled(self) -> Any:
        """`x`, fit for PyTorch's ops."""
        if self.chain is not None:
            self.x, self.chain = self.chain.finish(), None
        return self.x

    def count(self) -> None:
        if self.counters:
            torch._foreach_add_(list(self.counters.values()), 1)
            self.counters = {}

    def advance(self) -> None:
        """Run the next module, and the activation after it if that can be fused."""
        module, stock = self.stretch[self.at]
        self.at += 1
        if type(module) is nn.Identity:
            return
        arguments = None if stock.translate is None or oddity(self.x) else stock.arguments(module, self.x)
        if not isinstance(arguments, tuple):
            if stock.translate is not None:
                self.count()
            self.x = module.forward(self.settled())
            return
        self._count_later(counter_of(module, stock))
        step = self._translated(stock, arguments)
        if self.chain is not None and not (self.chain.has_room and _is_link(step) and step.inputs[0] is self.x):
            is_copy = isinstance(step, str) or step.inputs[0] is not self.x
            self.settled()
            if is_copy:  # It was made of a value with no history.
                weight = step.inputs[1] if self.casts_ahead and _is_link(step) else None
                arguments = stock.arguments(module, self.x)
                step = self._translated(stock, arguments, weight)
        result = step if isinstance(step, str) else self._attempt(module, step)
        if isinstance(result, str):
            note(module, "PyTorch", result)
            self.settled()
            result = in_pytorch(getattr(F, stock.function), *arguments)
        self.x = result

    def _count_later(self, counter: Tensor | None) -> None:
        if counter is not None and self.may_batch and id(counter) not in self.counters:
            self.counters[id(counter)] = counter
        elif counter is not None:
            counter.add_(1)

    def _translated(self, stock: Stock, arguments: tuple[Any, ...], cast: Tensor | None = None) -> Any:
        if self.casts_ahead and stock.function.startswith(_CAST):
            x, weight, *others = arguments
            if cast is None and not self.casts:
                coming = (m.weight for m, entry in self.stretch[self.at - 1 :] if entry.function.startswith(_CAST))
                self.casts = cast_together(weight for weight in coming if not oddity(weight))
            arguments = x, self.casts.pop(id(weight), weight) if cast is None else cast, *others
        return translated(stock.translate, *arguments)

    def _attempt(self, module: nn.Module, step: Step) -> Any:
        follower, activation, remark = None, None, ""
        if self.at < len(self.stretch) and step.after is None and step.op.name in ACTIVATION_AT:
            follower = self.stretch[self.at][0]
            activation = activation_of(follower)
        if activation is not None:
            kind = activation if isinstance(activation, str) else activation[0]
            obstacle = _obstacle(step, kind, getattr(follower, "inplace", False))
            remark = f"not fused with {kind}, {obstacle}" if obstacle else f"fused with {kind}"
            step, activation = (step, None) if obstacle else (step.activated(activation), activation)
        chain = self.chain
        if chain is None and self.may_batch and _is_link(step) and needs_gradient(step.inputs):
            chain = Chain()
        result = attempt(step, chain)
        if isinstance(result, str):
            return result
        note(module, "numdnn", remark)
        if activation is not None:
            note(follower, "numdnn", "fused into the layer before it")
            self.at += 1
        self.chain = chain
        return result if chain is None else chain.result


def _is_link(step: Step | str) -> bool:
    return not isinstance(step, str) and step.op.name in _CHAINED and step.after is None


def _obstacle(step: Step, kind: str, inplace: bool) -> str | None:
    """Why a fused activation's gradient would hold on to more than PyTorch's. A norm's recomputes what it needs."""
    if step.op.name.endswith("norm") or not torch.is_grad_enabled():
        return None
    if kind == "relu6" or (kind == "leaky_relu" and not inplace):
        return "whose result the model may overwrite before the gradient"
    if step.op.name == "linear" and not step.inputs[1].requires_grad:
        return "so that a frozen layer lets go of its input"
    return (
        "whose gradient would take more memory" if kind in ("sigmoid", "tanh") or (kind == "elu" and inplace) else None
    )
