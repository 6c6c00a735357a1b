"""What stands in for the `forward` of `nn.LSTM`, `nn.GRU` and `nn.RNN`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from .._errors import ArgumentError, DeviceError
from .._integration import Call, lift
from .._ops import registry
from .._runtime.nesting import leaves_of
from . import _autograd
from ._autocast import cast, cast_bias, narrow_dtype
from ._autograd import REFUSALS
from ._context import oddity, watcher
from ._serving import excuse, note
from ._steps import Step
from ._stock import Stock, genuine
from ._twins import TWINS

State = list[Any]  # h, and in an LSTM c. None stands for zeros.

_METHODS = ("check_input", "check_forward_args", "check_hidden_size", "get_expected_hidden_size", "permute_hidden")
RECURRENT = {
    genuine(kind, "forward"): Stock(
        tuple([(name, genuine(kind, name)) for name in _METHODS]),
        tuple([(torch._VF, name, genuine(torch._VF, name)) for name in functions]),
    )
    for kind, functions in {nn.LSTM: ["lstm"], nn.GRU: ["gru"], nn.RNN: ["rnn_tanh", "rnn_relu"]}.items()
}


def _run(call: Call, inputs: tuple[Any, ...]) -> Any:
    return leaves_of(_autograd.run(Step(call.op, inputs, call.attributes, TWINS[call.op.name]), call.options))


_FUNCTIONS = {name: lift(registry.entry(name).function, _run, __name__) for name in ("lstm", "gru", "rnn")}


def recurrent(module: Any, stock: Stock, args: Any, kwargs: Any) -> Any:
    """A layer's results, or why its own `forward` must run."""
    if reason := watcher():
        return reason
    if is_dynamo_compiling():  # As PyTorch's own recurrent layers do, these run between compiled graphs.
        return torch.compiler.disable(recurrent)(module, stock, args, kwargs)
    if name := stock.patch(module):
        return f"{name} has been replaced"
    return _forward(module, *args, **kwargs)


def _forward(module: Any, input: Any, hx: Any = None) -> Any:
    has_cell, x = module.mode == "LSTM", input.data if isinstance(input, PackedSequence) else input
    given = [] if hx is None else list(hx) if has_cell and isinstance(hx, tuple | list) else [hx]
    module._update_flat_weights()
    weights, state = module._flat_weights, given or [None] * (1 + has_cell)
    if reason := next(filter(None, map(oddity, (x, *given, *weights))), None):
        return reason
    axes = x.ndim if x is input else 3
    if len(state) != 1 + has_cell or axes not in (2, 3) or any(part.ndim != axes for part in given):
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
    dtype, directions, size = narrow_dtype(x), 1 + module.bidirectional, 2 + 2 * module.bias + (module.proj_size > 0)
    flat = [(cast_bias if weight.ndim == 1 else cast)(weight, dtype) for weight in module._flat_weights]
    x, state = cast(x, dtype), [cast(part, dtype) for part in state]
    weights, (name, _, cell) = [flat[at : at + size] for at in range(0, len(flat), size)], module.mode.partition("_")
    settings = {"lengths": lengths, "bidirectional": module.bidirectional, "batch_first": batch_first}
    settings |= {"nonlinearity": cell.lower()} if cell else {}

    def layers(x: Tensor, weights: Any, state: State) -> Any:
        return _FUNCTIONS[name.lower()](x, weights, state if name == "LSTM" else state[0], **settings)

    if not (module.training and module.dropout and module.num_layers > 1):
        y, *state = layers(x, weights, state)
        return y, state
    if any(part is not None and len(part) != len(weights) for part in state):
        raise ArgumentError(f"hx must have {len(weights)} entries on its first axis, one per layer and direction")
    finals = []
    for first in range(0, len(weights), directions):
        own, x = slice(first, first + directions), torch.dropout(x, module.dropout, True) if first else x
        x, *final = layers(x, weights[own], [part if part is None else part[own] for part in state])
        finals.append(final)
    return x, [torch.cat(parts) for parts in zip(*finals, strict=True)]
