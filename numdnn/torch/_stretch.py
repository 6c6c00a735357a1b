"""A stretch of untouched stock layers in an `nn.Sequential`.

No other code runs between its ends, so none can tell that activations are fused, that layers share a node of
autograd's, that weights are cast ahead, or that the norms' counters advance together at the end.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.options import current
from ._autocast import cast_together, narrow_dtype
from ._autograd import Chain, saving_hooks
from ._context import is_eager, needs_gradient, oddity, watcher
from ._repeats import learn, repeats_for
from ._serving import attempt, in_pytorch, note, translated, witness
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
        eager, dtype = is_eager(), narrow_dtype(x)
        self.may_batch, self.casts_ahead = eager and not saving_hooks(), eager and dtype is not None
        is_routine = self.may_batch and witness.seen is None and current.recorder is None
        self.repeats = repeats_for(dtype) if is_routine else None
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

    def released(self) -> Any:
        """`x`, with everything as other code may expect to find it."""
        self.count()
        self.casts = {}
        return self.settled()

    def advance(self) -> None:
        """Run the next module, and the activation after it if that can be fused."""
        module, stock = self.stretch[self.at]
        self.at += 1
        if type(module) is nn.Identity:
            return
        if self.chain is not None and not self.chain.has_room:
            self.settled()
        if self.chain is None and oddity(self.x):
            self.x = module.forward(self.released())
            return
        if stock.translate is None:
            self.x = module.forward(self.settled())
            return
        arguments = stock.arguments(module, self.x)
        if isinstance(arguments, str):
            self.x = module.forward(self.released())
            return
        self._count_later(counter_of(module, stock))
        given, key, follower = arguments, None, self.stretch[self.at][0] if self.at < len(self.stretch) else None
        if self.casts_ahead and stock.function.startswith(_CAST):
            given = arguments[0], self._cast(arguments[1]), *arguments[2:]
        activation = activation_of(follower)
        inplace = activation is not None and follower.__dict__.get("inplace", False)
        if self.repeats is not None and given[0] is self.x:
            key = id(module), stock.function, self.x.shape, self.chain is None, activation, bool(inplace)
            repeat = self.repeats.get(key)
            if repeat is not None and (result := repeat.run(given, self.chain)) is not None:
                self.at += repeat.is_fused
                self.x, self.chain = (result, None) if repeat.form is None else (result.result, result)
                return
        step: Any = translated(stock.translate, *given)
        if self.chain is not None and not (_is_link(step) and step.inputs[0] is self.x):
            is_copy = isinstance(step, str) or step.inputs[0] is not self.x
            self.settled()
            key = None
            if is_copy:  # It was made of a value with no history.
                arguments = stock.arguments(module, self.x)
                step = translated(stock.translate, arguments[0], *given[1:])
        result = step if isinstance(step, str) else self._attempt(module, step, activation, inplace, key, given)
        if isinstance(result, str):
            note(module, "PyTorch", result)
            self.released()
            result = in_pytorch(stock.theirs, *arguments)
        self.x = result

    def _count_later(self, counter: Tensor | None) -> None:
        if counter is not None and self.may_batch and id(counter) not in self.counters:
            self.counters[id(counter)] = counter
        elif counter is not None:
            counter.add_(1)

    def _cast(self, weight: Any) -> Any:
        if not self.casts:
            coming = (
                module.weight for module, stock in self.stretch[self.at - 1 :] if stock.function.startswith(_CAST)
            )
            self.casts = cast_together(itertools.filterfalse(oddity, coming))
        return self.casts.pop(id(weight), weight)

    def _attempt(self, module: nn.Module, step: Step, activation: Any, inplace: bool, key: Any, given: Any) -> Any:
        remark, activation = "", activation if step.after is None and step.op.name in ACTIVATION_AT else None
        if activation is not None:
            kind = activation if isinstance(activation, str) else activation[0]
            obstacle = _obstacle(step, kind, inplace)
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
            note(self.stretch[self.at][0], "numdnn", "fused into the layer before it")
            self.at += 1
        if self.repeats is not None and key is not None and (chain is not None or not needs_gradient(step.inputs)):
            learn(
                self.repeats, key, given, step, None if chain is None else chain.links[-1].form, activation is not None
            )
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
    if step.op.name == "linear" and step.inputs[0].requires_grad != step.inputs[1].requires_grad:
        return "whose gradient would need an operand that the model may overwrite"
    if kind in ("sigmoid", "tanh") or (kind == "elu" and inplace):
        return "whose gradient would take more memory"
    return None
