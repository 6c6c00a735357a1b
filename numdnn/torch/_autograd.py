"""Steps under eager autograd. This goes round PyTorch's dispatcher, which costs more than a small kernel.

A node costs the host more than a layer does, so convolutions and batch norms in a row share one. Nothing else sees
the values between them, which therefore need no history. The kernels are the same either way.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from .._integration import differentiated
from .._runtime.description import Op, Pullback
from .._runtime.nesting import leaves_of
from .._runtime.options import Options
from ._context import PLAIN, needs_gradient, options_for, watcher, within_threads
from ._shortcuts import execute, pull
from ._steps import Attributes, Inputs, Step
from ._twins import Twin

REFUSALS = (ArgumentError, ArgumentTypeError, UnsupportedError)

# A chain's gradients arrive together, so it ends once its weights have this many elements.
_MOST_WEIGHTS = 1 << 20


def run(step: Step, options: Options) -> Any:
    """The core's results for a step, with their history."""
    op, inputs, attributes, twin, _ = step
    if op.backward is not None and needs_gradient(inputs):
        results = Chain().extend(step, options).finish()
        return results if op.gather is None else op.gather(*results)
    return execute(within_threads(options_for(twin, inputs[0], options), inputs[0]), op, inputs, attributes)


def saving_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def to_save(step: Step, arrays: Inputs) -> Inputs:
    """The core's saved arrays, but for those that a model may overwrite because PyTorch would not have kept them."""
    if step.op.name == "activation" and step.attributes[0] != "relu":
        return step.inputs
    if step.op.name in ("linear", "matmul") and step.attributes[0] is None:  # Each serves only the other's gradient.
        x, weight = step.inputs[:2]
        unwatched = not x.requires_grad and type(weight) in PLAIN
        return arrays[0] if weight.requires_grad else None, weight.data if unwatched else weight, None
    return arrays


class Form(NamedTuple):
    """What is the same about a link each time that it runs."""

    op: Op
    attributes: Attributes
    twin: Twin | None
    options: Options
    pullback: Pullback
    tracked: tuple[bool | None, ...]  # Whether each input needs a gradient. None for an absent one.
    shape: torch.Size  # Of `x`.
    unsaved: list[int]  # The other inputs, such as a bias, which are small and which only the twin needs.
    weights: int
    wanted: list[Any]  # What its first backward pass found out, for the later ones.


class _Link(NamedTuple):
    form: Form
    first_saved: int  # Where its own begin among the node's saved arrays.
    unsaved: list[Any]


@functools.cache
def _unsaved(inputs: tuple[str, ...], saved: tuple[str, ...]) -> list[int]:
    return [at for at, name in enumerate(inputs) if at and f"the saved {name}" not in saved]


class Chain:
    """Steps that have run, and that autograd does not know of yet. Only a further step may read `result`."""

    def __init__(self) -> None:
        self.result: Any = None
        self.has_room = True
        self.links: list[_Link] = []
        self._saved: list[Any] = []
        self._tracked: list[Tensor] = []  # The inputs that need gradients.
        self._weights = 0

    def extend(self, step: Step, options: Options) -> Chain:
        """Run a step, whose `x` is `result` unless it is the first."""
        op, inputs, attributes, twin, _ = step
        x, options = inputs[0], options_for(twin, inputs[0], options)
        result, saved = execute(within_threads(options, x), op, inputs, attributes, True)
        tracked = [None if tensor is None else tensor.requires_grad for tensor in inputs]
        tracked[0] = tracked[0] or bool(self.links)
        pullback, arrays, unsaved = saved._pullback, to_save(step, saved._arrays), []
        if twin and twin.saves_inputs:
            arrays = (*arrays, *inputs)
        elif twin:
            unsaved = _unsaved(op.inputs, pullback.op.inputs)
        weights = inputs[1].numel() if op.name == "conv" else 0
        form = Form(op, attributes, twin, options, pullback, (*tracked,), x.shape, unsaved, weights, [])
        return self.add(form, inputs, result if op.gather is None else tuple(leaves_of(result)), arrays)

    def add(self, form: Form, inputs: Inputs, result: Any, saved: Inputs) -> Chain:
        """Take in a step that has run."""
        tracked = itertools.compress(inputs, form.tracked)
        if self.links:
            next(tracked)
        self._tracked += tracked
        self.links.append(_Link(form, len(self._saved), [inputs[at] for at in form.unsaved]))
        self._saved += saved
        self._weights += form.weights
        self.result, self.has_room = result, self._weights < _MOST_WEIGHTS
        return self

    def finish(self) -> Any:
        """`result`, with its history.

        Autograd holds a node's `dy` until the node is done. That adds nothing to the peak of memory after a
        convolution, whose saved input is freed at once, but would after a norm. So a last norm is a node of its own.
        """
        links, saved, tracked, last = self.links, self._saved, self._tracked, self.links[-1]
        if len(links) == 1 or last.form.op.name == "conv":
            return _record((links, saved, self.result), *tracked)
        earlier, (x, *own) = len(tracked) + 1 - last.form.tracked.count(True), saved[last.first_saved :]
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
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        present = [dy for dy in given if dy is not None]
        if not present:
            return (None,) * len(ctx.needs_input_grad)
        links, saved = ctx.links, list(ctx.saved_tensors)
        if any(map(needs_pytorch, present)) and (links[0].form.twin or torch.is_grad_enabled()):
            return None, *_recomputed(links, saved, given)
        ctx.maybe_clear_saved_tensors()  # So that each link's are freed when it is done.
        gradients: list[Tensor] = []
        for link in reversed(links):
            if link is not links[-1]:
                given = (gradients.pop(0),)
            try:
                gradients[:0] = _gradients(link.form, saved[link.first_saved :], given, len(links) > 1)
            except REFUSALS:  # As of a gradient that is batched, or that is zeros with no memory.
                if link.form.options.algorithm or link.form.twin is None:
                    raise
                gradients[:0] = _recomputed([link], saved, given)
            del saved[link.first_saved :]
        return None, *gradients


# `Numdnn.apply`, without its preparing of the arguments for torch.func, which the callers have ruled out.
_record = vars(torch._C._FunctionBase)["apply"].__get__(None, Numdnn)


def needs_pytorch(dy: Any) -> bool:
    """Whether a gradient must be made of PyTorch's ops, to be differentiated again or to be watched."""
    return torch.is_grad_enabled() or type(dy) not in PLAIN or watcher() is not None


def _gradients(form: Form, saved: list[Any], given: Sequence[Any], is_chained: bool) -> list[Any]:
    op, attributes, _, options, pullback, tracked = form[:6]
    dy = given[0] if given[0] is not None else next(gradient for gradient in given if gradient is not None)
    if not form.wanted:
        needs, places = differentiated(op, tracked)
        order = [places.index(place) if place in places else None for place, wanted in enumerate(tracked) if wanted]
        form.wanted[:] = needs, order, _saved_count(pullback.op.inputs)
    needs, order, count = form.wanted
    options, saved = within_threads(options, dy), saved[:count]
    # A dense channels-first layer may transpose both operands of its weight's gradient, so `dx` waits for that.
    waits = is_chained and op.name == "conv" and needs == ("x", "weight") and attributes[3::2] == (1, None)
    if waits and dy.is_contiguous() and not options.algorithm:
        dweight = pull(options, pullback, ("weight",), given, saved)
        gradients = pull(options, pullback, ("x",), given, saved) + dweight
    else:
        gradients = pull(options, pullback, needs, given, saved)
    found = [None if at is None else gradients[at] for at in order]
    if op.name in ("conv", "conv_transpose") and tracked[1]:
        _match_strides(found[1 if tracked[0] else 0], saved[1])
    return found


@functools.cache
def _saved_count(inputs: tuple[str, ...]) -> int:
    return sum(name.startswith("the saved ") for name in inputs)


def _match_strides(gradient: Any, weight: Tensor) -> None:
    """DistributedDataParallel and fused optimizers compare the strides of axes of size 1 too."""
    ours, theirs = gradient.stride(), weight.stride()
    if ours != theirs:
        shape = weight.shape
        for size, a, b in zip(shape, ours, theirs, strict=True):
            if a != b and size != 1:
                return
        gradient.as_strided_(shape, theirs)


def _recomputed(links: list[_Link], saved: list[Any], given: Sequence[Any]) -> Sequence[Any]:
    """The gradients of some links, from PyTorch's ops on their saved inputs."""
    first, differentiable, dy = links[0].form, torch.is_grad_enabled(), next(dy for dy in given if dy is not None)
    if first.twin is None:
        raise UnsupportedError(f"numdnn.torch.functional.{first.op.name} has no second derivative")
    with torch.autocast(dy.device.type, enabled=False):
        if first.twin.slope is not None:
            return [first.twin.slope(dy, *saved, *first.attributes)]
        with torch.enable_grad():
            x, variables = _inputs(links[0], saved)[0], []
            if x is None:  # The gradient does not depend on it.
                x = torch.zeros(first.shape, dtype=dy.dtype, device=dy.device, requires_grad=True)
            for link in links:
                inputs = [x, *_inputs(link, saved)[1:]]
                for at in range(link is not links[0], len(inputs)):
                    if link.form.tracked[at]:  # A view keeps the history, and does not call the tensor's hooks.
                        own = inputs[at]
                        inputs[at] = own.view_as(own) if own.requires_grad else own.detach().requires_grad_()
                        variables.append(inputs[at])
                assert link.form.twin is not None
                x = link.form.twin.function(*inputs, *link.form.attributes)
        pairs = [pair for pair in zip(leaves_of(x), given, strict=True) if pair[1] is not None]
        ys, dys = zip(*pairs, strict=True)
        return torch.autograd.grad(ys, variables, dys, create_graph=differentiable, allow_unused=True)


def _inputs(link: _Link, saved: list[Any]) -> list[Any]:
    """A link's inputs again, with copies of any running statistics."""
    form, inputs = link.form, link.form.op.inputs
    if form.twin and form.twin.saves_inputs:
        return saved[-len(inputs) :]
    names = [name.removeprefix("the saved ") for name in form.pullback.op.inputs[1:]]
    known = {inputs[at]: x.clone() for at, x in zip(form.unsaved, link.unsaved, strict=True) if x is not None}
    return list(map((known | dict(zip(names, saved[link.first_saved :], strict=False))).get, inputs))
