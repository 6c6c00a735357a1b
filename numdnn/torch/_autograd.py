"""Steps under eager autograd. This goes round PyTorch's dispatcher, which costs more than a small kernel.

A node costs the host more than a layer does, so convolutions and batch norms in a row share one. Nothing else sees
the values between them, which therefore need no history. The kernels are the same either way.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from .._runtime.description import Op, Pullback
from .._runtime.options import Options
from ._context import PLAIN, needs_gradient, options_for, watcher, within_threads
from ._shortcuts import execute, pull
from ._steps import NO_TRAITS, TRAITS, Attributes, Inputs, Step

REFUSALS = (ArgumentError, ArgumentTypeError, UnsupportedError)

# A chain's gradients arrive together, so it ends once its weights have this many elements.
_MOST_WEIGHTS = 1 << 20


def run(step: Step, options: Options) -> Any:
    """The core's results for a step, with their history."""
    x = step.inputs[0]
    if needs_gradient(step.inputs):
        return Chain().extend(step, options).finish()
    options = options_for(TRAITS.get(step.op.name, NO_TRAITS).tf32, x, options)
    return execute(within_threads(options, x), step.op, step.inputs, step.attributes)


def saving_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def to_save(step: Step, arrays: Inputs) -> Inputs:
    """The core's saved arrays, but for those that a model may overwrite because PyTorch would not have kept them."""
    if step.op.name == "activation" and step.attributes[0] != "relu":
        return step.inputs
    if step.op.name == "linear" and step.attributes[0] is None and not step.inputs[1].requires_grad:
        return (None, *arrays[1:])
    return arrays


class _Link(NamedTuple):
    op: Op
    attributes: Attributes
    options: Options
    pullback: Pullback
    names: tuple[str, ...]  # The gradients that it must give.
    first_saved: int  # Where its own begin among the node's saved arrays.
    shape: torch.Size  # Of `x`.
    unsaved: dict[str, Any]  # Its other inputs, such as a bias, which are small and which only the twin needs.


class Chain:
    """Steps that have run, and that autograd does not know of yet. Only a further step may read `result`."""

    def __init__(self) -> None:
        self.result: Any = None
        self.has_room = True
        self._links: list[_Link] = []
        self._saved: list[Any] = []
        self._tracked: list[Tensor] = []  # The inputs that need gradients.
        self._weights = 0

    def extend(self, step: Step, options: Options) -> Chain:
        """Run a step, whose `x` is `result` unless it is the first."""
        op, inputs, attributes, _ = step
        x, traits = inputs[0], TRAITS.get(op.name, NO_TRAITS)
        options = options_for(traits.tf32, x, options)
        self.result, saved = execute(within_threads(options, x), op, inputs, attributes, True)
        names, unsaved, kept = op.inputs[:1] if self._links else (), {}, saved._pullback.op.inputs
        for name, tensor in zip(op.inputs, inputs, strict=True):
            if tensor is not None and tensor.requires_grad:
                names += (name,)
                self._tracked.append(tensor)
            if tensor is not None and name != "x" and traits.twin and f"the saved {name}" not in kept:
                unsaved[name] = tensor
        self._links.append(_Link(op, attributes, options, saved._pullback, names, len(self._saved), x.shape, unsaved))
        self._saved += to_save(step, saved._arrays)
        if traits.saves_x:
            self._saved.append(x)
        if op.name == "conv":
            self._weights += inputs[1].numel()
            self.has_room = self._weights < _MOST_WEIGHTS
        return self

    def finish(self) -> Any:
        """`result`, with its history.

        Autograd holds a node's `dy` until the node is done. That adds nothing to the peak of memory after a
        convolution, whose saved input is freed at once, but would after a norm. So a last norm is a node of its own.
        """
        links, saved, tracked, last = self._links, self._saved, self._tracked, self._links[-1]
        if len(links) == 1 or last.op.name == "conv":
            return _record((links, saved, self.result), *tracked)
        earlier, (x, *own) = len(tracked) + 1 - len(last.names), saved[last.first_saved :]
        x = _record((links[:-1], saved[: last.first_saved], x), *tracked[:earlier])
        return _record(([last._replace(first_saved=0)], (x, *own), self.result), x, *tracked[earlier:])


class Numdnn(Function):
    """A chain's node. Profiles and `grad_fn` show this name."""

    @staticmethod
    def forward(ctx: Any, chain: tuple[list[_Link], Sequence[Any], Any], *tracked: Tensor) -> Any:
        ctx.links, saved, result = chain
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Any, *_: Any) -> tuple[Any, ...]:
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        links, saved = ctx.links, list(ctx.saved_tensors)
        if needs_pytorch(dy):
            return None, *_recomputed(links, saved, dy)
        ctx.maybe_clear_saved_tensors()  # So that each link's are freed when it is done.
        gradients: list[Tensor] = []
        for link in reversed(links):
            if link is not links[-1]:
                dy = gradients.pop(0)
            try:
                gradients[:0] = _gradients(link, saved[link.first_saved :], dy, len(links) > 1)
            except REFUSALS:  # As of a gradient that is batched, or that is zeros with no memory.
                if link.options.algorithm or link.op.name not in TRAITS:
                    raise
                gradients[:0] = _recomputed([link], saved, dy)
            del saved[link.first_saved :]
        return None, *gradients


# `Numdnn.apply`, without its preparing of the arguments for torch.func, which the callers have ruled out.
_record = vars(torch._C._FunctionBase)["apply"].__get__(None, Numdnn)


def needs_pytorch(dy: Any) -> bool:
    """Whether a gradient must be made of PyTorch's ops, to be differentiated again or to be watched."""
    return torch.is_grad_enabled() or type(dy) not in PLAIN or watcher() is not None


def _gradients(link: _Link, saved: list[Any], dy: Tensor, is_chained: bool) -> list[Tensor]:
    op, attributes, options, pullback, names = link[:5]
    options, saved = within_threads(options, dy), saved[: len(pullback.op.inputs) - 1]
    # A dense channels-first layer may transpose both operands of its weight's gradient, so `dx` waits for that.
    waits = is_chained and op.name == "conv" and names == ("x", "weight") and attributes[3::2] == (1, None)
    if waits and dy.is_contiguous() and not options.algorithm:
        dweight = pull(options, pullback, ("weight",), dy, saved).weight
        gradients = [pull(options, pullback, ("x",), dy, saved).x, dweight]
    else:
        found = pull(options, pullback, names, dy, saved)
        gradients = [getattr(found, name) for name in names]
    if op.name.startswith("conv") and "weight" in names:
        _match_strides(gradients[names.index("weight")], saved[1])
    return gradients


def _match_strides(gradient: Tensor, weight: Tensor) -> None:
    """DistributedDataParallel and fused optimizers compare the strides of axes of size 1 too."""
    ours, theirs = gradient.stride(), weight.stride()
    if ours != theirs:
        shape = weight.shape
        for size, a, b in zip(shape, ours, theirs, strict=True):
            if a != b and size != 1:
                return
        gradient.as_strided_(shape, theirs)


def _recomputed(links: list[_Link], saved: list[Any], dy: Tensor) -> Sequence[Any]:
    """The gradients of some links, from PyTorch's ops on their saved inputs."""
    first, differentiable = links[0], torch.is_grad_enabled()
    traits = TRAITS.get(first.op.name, NO_TRAITS)
    if traits.twin is None:
        raise UnsupportedError(f"numdnn.torch.{first.op.name} has only a plain first derivative")
    with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
        if traits.slope is not None:
            dx = traits.slope(dy, *saved, *first.attributes)
            return [dx if differentiable else dx.detach()]
        x, tracked = saved[-1] if traits.saves_x else _saved_inputs(first, saved).get("x"), []
        if x is None:  # The gradient does not depend on it.
            x = torch.zeros(first.shape, dtype=dy.dtype, device=dy.device, requires_grad=True)
        for link in links:
            given = _saved_inputs(link, saved) | dict(_copies(link.unsaved)) | {"x": x}
            for name in link.names[link is not first :]:
                given[name] = stand_in(given[name])
                tracked.append(given[name])
            twin: Any = TRAITS[link.op.name].twin
            x = twin(*map(given.get, link.op.inputs), *link.attributes)
        return torch.autograd.grad(x[0] if isinstance(x, tuple) else x, tracked, dy, create_graph=differentiable)


def _saved_inputs(link: _Link, saved: list[Any]) -> dict[str, Any]:
    names = [name.removeprefix("the saved ") for name in link.pullback.op.inputs[1:]]
    return dict(zip(names, saved[link.first_saved :], strict=False))


def _copies(unsaved: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """So that no running statistics move."""
    return ((name, tensor.clone()) for name, tensor in unsaved.items())


def stand_in(x: Tensor) -> Tensor:
    """`x` as a value of its own to differentiate by, which keeps its history and does not call its hooks."""
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
