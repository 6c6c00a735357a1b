"""What stands in for the `forward` of `nn.LSTM`, `nn.GRU` and `nn.RNN`."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import numdnn

from .._errors import DeviceError, OutOfMemoryError
from .._runtime.nesting import leaves_of
from .._runtime.options import Options, changed, current
from .._runtime.saved import Saved
from ._autocast import cast, cast_bias, narrow_dtype
from ._autograd import REFUSALS, needs_pytorch, stand_in
from ._context import needs_gradient, oddity, options_for, watcher, within_threads
from ._serving import excuse, note
from ._shortcuts import NoRoomError
from ._stock import Stock, genuine

State = list[Any]  # h, and in an LSTM c. None stands for zeros.

_METHODS = ("check_input", "check_forward_args", "check_hidden_size", "get_expected_hidden_size", "permute_hidden")
RECURRENT = {
    genuine(kind, "forward"): Stock(
        tuple([(name, genuine(kind, name)) for name in _METHODS]),
        tuple([(torch._VF, name, genuine(torch._VF, name)) for name in functions]),
    )
    for kind, functions in {nn.LSTM: ["lstm"], nn.GRU: ["gru"], nn.RNN: ["rnn_tanh", "rnn_relu"]}.items()
}


class _Layers(NamedTuple):
    """One call of the core, apart from its tensors. Those are the state, and then the parameters."""

    mode: str  # As the module's, but in lower case.
    bidirectional: bool
    batch_first: bool
    entry: int  # The parameters of one layer in one direction.
    options: Options

    @property
    def states(self) -> int:
        return 2 if self.mode == "lstm" else 1

    def nested(self, state: Any) -> Any:
        return tuple(state) if self.mode == "lstm" else state[0]

    def call(self, suffix: str, like: Tensor, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            with changed(**within_threads(self.options, like)._asdict()):
                return getattr(numdnn, self.mode.partition("_")[0] + suffix)(*arguments, **keywords)
        except OutOfMemoryError as error:
            raise NoRoomError(*error.args) from None

    def run(self, x: Tensor, lengths: Tensor | None, tensors: Any, save: bool = False) -> Any:
        weights = [tensors[first : first + self.entry] for first in range(self.states, len(tensors), self.entry)]
        settings = {"bidirectional": self.bidirectional, "batch_first": self.batch_first, "lengths": lengths}
        cell = {"nonlinearity": self.mode[4:]} if self.mode.startswith("rnn") else {}
        return self.call("", x, x, weights, self.nested(tensors[: self.states]), save=save, **settings, **cell)

    def twin(self, x: Tensor, lengths: Tensor | None, tensors: Any) -> list[Tensor]:
        """As `run`, in PyTorch's ops. cuDNN's would have no second derivative."""
        weights = [tensor.to(x.dtype) for tensor in tensors[self.states :]]
        entries = len(weights) // self.entry
        zeros = x.new_zeros(entries, x.shape[not self.batch_first], weights[1].shape[1])
        state = self.nested([zeros if part is None else part for part in tensors[: self.states]])
        arguments = state, weights, self.entry == 4, entries // (1 + self.bidirectional), 0.0, True, self.bidirectional
        enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            if lengths is None:
                return list(getattr(torch, self.mode)(x, *arguments, self.batch_first))
            packed = pack_padded_sequence(x, lengths.cpu())
            y, *final = getattr(torch, self.mode)(packed.data, packed.batch_sizes, *arguments)
            return [pad_packed_sequence(PackedSequence(y, packed.batch_sizes))[0], *final]
        finally:
            torch.backends.cudnn.enabled = enabled


def recurrent(module: Any, stock: Stock, args: Any, kwargs: Any) -> Any:
    """A layer's results, or why its own `forward` must run."""
    if reason := watcher():
        return reason
    if is_dynamo_compiling():  # As PyTorch's own recurrent layers do, these run between compiled graphs.
        return torch.compiler.disable(recurrent)(module, stock, args, kwargs)
    if name := stock.patch(module):
        return f"{name} has been replaced"
    return "numdnn has no LSTM with a proj_size" if module.proj_size else _forward(module, *args, **kwargs)


def _forward(module: Any, input: Any, hx: Any = None) -> Any:
    has_cell, x = module.mode == "LSTM", input.data if isinstance(input, PackedSequence) else input
    given = [] if hx is None else list(hx) if has_cell and isinstance(hx, tuple | list) else [hx]
    module._update_flat_weights()
    weights, state = module._flat_weights, given or [None] * (1 + has_cell)
    if reason := next(filter(None, map(oddity, (x, *given, *weights))), None):
        return reason
    if (
        len(state) != 1 + has_cell
        or x.ndim not in (2, 3)
        or any(part.ndim != max(x.ndim, 3 * (x is not input)) for part in given)
    ):
        return "its input or state has the wrong form"
    if x.shape[-1] != module.input_size or (narrow_dtype(x) is None and any(w.dtype is not x.dtype for w in weights)):
        return "its input does not match its parameters"
    try:
        if x is not input:
            output, state = _packed(module, input, state)
        elif x.ndim == 2:
            y, state = _stack(module, x.unsqueeze(1), None, [s if s is None else s.unsqueeze(1) for s in state], False)
            output, state = y.squeeze(1), [part.squeeze(1) for part in state]
        else:
            output, state = _stack(module, x, None, state, module.batch_first)
    except (*REFUSALS, DeviceError) as error:
        return excuse(error, x)
    note(module, "numdnn")
    return output, tuple(state) if has_cell else state[0]


def _packed(module: Any, sequences: PackedSequence, state: State) -> tuple[Any, State]:
    """The core takes padded sequences, here from the longest to the shortest."""
    data, batch_sizes, ranking, inverse = sequences
    taken = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
    lengths, rows = taken.sum(0).to(data.device), taken.flatten().nonzero()[:, 0].to(data.device)
    x = data.new_zeros(taken.numel(), *data.shape[1:]).index_copy_(0, rows, data).unflatten(0, taken.shape)
    y, state = _stack(module, x, lengths, _permuted(state, ranking), False)
    output = PackedSequence(y.flatten(0, 1).index_select(0, rows), batch_sizes, ranking, inverse)
    return output, _permuted(state, inverse)


def _permuted(state: State, indices: Tensor | None) -> State:
    return [part if part is None or indices is None else part.index_select(1, indices) for part in state]


def _stack(module: Any, x: Tensor, lengths: Tensor | None, state: State, batch_first: bool) -> tuple[Any, State]:
    """One call for all the layers, unless dropout comes between them."""
    dtype, directions = narrow_dtype(x), 1 + module.bidirectional
    weights = [(cast_bias if weight.ndim == 1 else cast)(weight, dtype) for weight in module._flat_weights]
    x, state = cast(x, dtype), [cast(part, dtype) for part in state]
    options = options_for("rnn", x, current.options)
    layers = _Layers(module.mode.lower(), module.bidirectional, batch_first, 4 if module.bias else 2, options)
    if not (module.training and module.dropout and module.num_layers > 1):
        y, *state = _run(layers, x, lengths, [*state, *weights])
        return y, state
    entries, finals = len(weights) // layers.entry, []
    if any(part is not None and len(part) != entries for part in state):
        raise numdnn.ArgumentError(f"hx must have {entries} entries on its first axis, one per layer and direction")
    for first in range(0, entries, directions):
        tensors = [part if part is None else part[first : first + directions] for part in state]
        tensors += weights[first * layers.entry : (first + directions) * layers.entry]
        x, *final = _run(layers, torch.dropout(x, module.dropout, True) if first else x, lengths, tensors)
        finals.append(final)
    return x, [torch.cat(parts) for parts in zip(*finals, strict=True)]


def _run(layers: _Layers, x: Tensor, lengths: Tensor | None, tensors: list[Any]) -> Any:
    """`y`, and then the parts of the state."""
    if needs_gradient((x, *tensors)):
        return NumdnnRecurrent.apply(layers, lengths, x, *tensors)
    return leaves_of(layers.run(x, lengths, tensors))


class NumdnnRecurrent(Function):
    @staticmethod
    def forward(ctx: Any, layers: _Layers, lengths: Tensor | None, x: Tensor, *tensors: Any) -> tuple[Any, ...]:
        results, saved = layers.run(x, lengths, tensors, save=True)
        ctx.save_for_backward(lengths, x, *tensors, *saved._arrays)
        ctx.layers, ctx.pullback = layers, saved._pullback
        ctx.set_materialize_grads(False)
        return tuple(leaves_of(results))

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        needed, present = ctx.needs_input_grad[2:], [gradient for gradient in given if gradient is not None]
        if not present:
            return (None,) * len(ctx.needs_input_grad)
        lengths, *saved = ctx.saved_tensors
        if not any(map(needs_pytorch, present)):
            try:
                return None, None, *_pull(ctx.layers, Saved(ctx.pullback, (*saved[len(needed) :],)), needed, given)
            except REFUSALS:
                if ctx.layers.options.algorithm:
                    raise
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(present[0].device.type, enabled=False):
            inputs = [stand_in(x) if need else x for x, need in zip(saved, needed, strict=False)]
            results = zip(ctx.layers.twin(inputs[0], lengths, inputs[1:]), given, strict=True)
            ys, tracked = [y for y, dy in results if dy is not None], list(itertools.compress(inputs, needed))
            gradients = iter(torch.autograd.grad(ys, tracked, present, create_graph=differentiable, allow_unused=True))
        return None, None, *[next(gradients) if need else None for need in needed]


def _pull(layers: _Layers, saved: Saved, needed: tuple[bool, ...], given: Any) -> tuple[Any, ...]:
    """The gradients of `x`, the state and the parameters, from those of `y` and the final state."""
    groups = {"x": needed[:1], "state": needed[1 : 1 + layers.states], "weights": needed[1 + layers.states :]}
    needs, like = tuple([name for name, flags in groups.items() if any(flags)]), next(g for g in given if g is not None)
    gradients = layers.call("_backward", like, (given[0], layers.nested(given[1:])), saved, needs)
    parts = (leaves_of(getattr(gradients, name)) if name in needs else [None] * len(groups[name]) for name in groups)
    return tuple(itertools.chain(*parts))
