"""Convolutions and batch norms in a row, as one node of autograd's. A node costs the host more than a layer does.

Nothing else sees the values between the layers, so they need no history. The kernels are the same as without it.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._runtime.description import Pullback
from .._runtime.options import current
from ._autograd import Call, differentiable, direct_apply, gradients_of, is_eager
from ._operators import BATCH_NORM, BATCH_NORM_UPDATE, CONV, Attributes, Operator, needs_gradient, options_for
from ._shortcuts import execute

# A chain's gradients arrive together, so it ends once its weights have this many elements.
_MOST_WEIGHTS = 1 << 20
# A node unpacks all that it saved at once, which would defeat hooks that offload it. An older PyTorch cannot
# tell whether there are any.
_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda ignore_is_tracing: True)


class _Link(NamedTuple):
    call: Call
    pullback: Pullback
    names: tuple[str, ...]  # The gradients that it must give.
    first_saved: int  # Where its own begin among the chain's saved arrays. The first is its `x`.
    first_parameter: int


def is_link(operator: Operator, inputs: tuple[Any, ...], attributes: Attributes) -> bool:
    """Whether a layer can be in a chain. Double backward needs all the inputs that have gradients to be saved."""
    if operator is CONV:
        return inputs[2] is None and inputs[3] is None and attributes[-1] is None
    return (operator is BATCH_NORM_UPDATE or operator is BATCH_NORM) and inputs[-1] is None


def may_begin(inputs: tuple[Any, ...]) -> bool:
    return is_eager(inputs[0]) and needs_gradient(inputs) and not _saving_hooks(False)


class Chain:
    """Layers that have run, and that autograd does not know of yet. Only a further link may read `result`."""

    def __init__(self, x: Tensor) -> None:
        self.result, self.has_room = x, True
        self._links: list[_Link] = []
        self._saved: list[Any] = []
        self._parameters: list[Tensor] = []
        self._weights = 0

    def extend(self, operator: Operator, inputs: tuple[Any, ...], attributes: Attributes) -> Chain:
        """Run a layer whose `x` is `result`."""
        x, op, parameters = inputs[0], operator.op, self._parameters
        assert x is self.result
        options = options_for(operator.bilinear, x, current.options)
        self.result, saved = execute(options, op, inputs, attributes, True)
        names: tuple[str, ...] = ("x",) if self._links or x.requires_grad else ()
        first_parameter = len(parameters)
        for at in range(1, len(inputs)):
            if inputs[at] is not None and inputs[at].requires_grad:
                names += (op.inputs[at],)
                parameters.append(inputs[at])
        call = operator, attributes, options
        self._links.append(_Link(call, saved._pullback, names, len(self._saved), first_parameter))
        self._saved += saved._arrays
        if operator is CONV:
            self._weights += inputs[1].numel()
            self.has_room = self._weights < _MOST_WEIGHTS
        return self

    def finish(self) -> Tensor:
        """`result`, with its history.

        Autograd holds a node's `dy` until the node is done. That adds nothing to the peak of memory after a
        convolution, whose saved input is freed at once, but would after a norm. So a last norm is a node of its own.
        """
        links, saved, parameters = self._links, self._saved, self._parameters
        last = links[-1]
        if len(links) == 1 or last.call[0] is CONV:
            return _record((links, saved, self.result), saved[0], *parameters)
        earlier = links[:-1], saved[: last.first_saved], saved[last.first_saved]
        x = _record(earlier, saved[0], *parameters[: last.first_parameter])
        return _record_one(last, (x, *saved[last.first_saved + 1 :]), parameters[last.first_parameter :], self.result)


def _record_one(link: _Link, saved: Any, parameters: list[Tensor], result: Tensor) -> Tensor:
    return _record(([link._replace(first_saved=0)], saved, result), saved[0], *parameters)


class NumdnnChain(Function):
    """Its inputs are the first link's `x`, and the parameters that need gradients."""

    @staticmethod
    def forward(ctx: Any, chain: tuple[list[_Link], list[Any], Tensor], *inputs: Tensor) -> Tensor:
        ctx.links, saved, result = chain
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        saved, pull = list(ctx.saved_tensors), _gradients
        ctx.maybe_clear_saved_tensors()  # So that each link's are freed when it is done.
        if torch.is_grad_enabled():
            _restore_history(ctx.links, saved)
            pull = differentiable
        gradients: list[Tensor] = []
        for call, pullback, names, first_saved, _ in reversed(ctx.links):
            found = pull(call, pullback, names, dy, saved[first_saved:])
            del saved[first_saved:]
            dy = found.pop("x", None)
            gradients[:0] = found.values()
        return None, dy, *gradients


_record = direct_apply(NumdnnChain)


def _gradients(call: Call, pullback: Pullback, names: tuple[str, ...], dy: Tensor, saved: Any) -> dict[str, Any]:
    """A dense channels-first layer may transpose both operands of its weight's gradient, so `dx` waits for that."""
    operator, attributes, options = call
    if operator is CONV and len(names) == 2 and attributes[3] == 1 and dy.is_contiguous() and not options.algorithm:
        dweight = gradients_of(call, pullback, ("weight",), dy, saved)
        return gradients_of(call, pullback, ("x",), dy, saved) | dweight
    return gradients_of(call, pullback, names, dy, saved)


def _restore_history(links: list[_Link], saved: list[Any]) -> None:
    """Give each link's `x` a node, for `create_graph=True`."""
    for link, following in pairwise(links):
        own = saved[link.first_saved : following.first_saved]
        named = dict(zip(link.pullback.op.inputs[1:], own, strict=True))
        parameters = [named[f"the saved {name}"] for name in link.names if name != "x"]
        saved[following.first_saved] = _record_one(link, own, parameters, saved[following.first_saved].detach())
