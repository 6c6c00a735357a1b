"""What stands in for the `forward` of `nn.LSTM`, `nn.GRU` and `nn.RNN`."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.compiler import is_compiling
from torch.nn.utils.rnn import PackedSequence

from .._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from .._ops.recurrent import functions as ops
from .._runtime.nesting import leaves_of
from .._runtime.options import Options, changed, current
from .._runtime.saved import Saved
from ._autocast import narrowed_recurrent
from ._operators import options_for

State = list[Any]  # h, and in an LSTM c. None stands for zeros.

_CELLS: dict[str, tuple[str, dict[str, Any]]] = {
    "LSTM": ("lstm", {}),
    "GRU": ("gru", {}),
    "RNN_TANH": ("rnn", {"nonlinearity": "tanh"}),
    "RNN_RELU": ("rnn", {"nonlinearity": "relu"}),
}


class _Layers(NamedTuple):
    """One call of the core, apart from its tensors."""

    op: str
    settings: dict[str, Any]
    entry: int  # The parameters of one layer in one direction.
    options: Options

    @property
    def states(self) -> int:
        return 2 if self.op == "lstm" else 1

    def nested(self, state: Any) -> Any:
        return tuple(state) if self.op == "lstm" else state[0]

    def run(self, x: Tensor, lengths: Tensor | None, tensors: Any, save: bool = False) -> Any:
        """`tensors` are the state and then the parameters."""
        weights = [tensors[first : first + self.entry] for first in range(self.states, len(tensors), self.entry)]
        state = self.nested(tensors[: self.states])
        with changed(**self.options._asdict()):
            return getattr(ops, self.op)(x, weights, state, lengths=lengths, save=save, **self.settings)


def recurrent(module: Any, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
    if is_compiling():  # As PyTorch's own recurrent layers do, these run between compiled graphs.
        return torch.compiler.disable(_forward)(module, input, hx)
    return _forward(module, input, hx)


def _forward(module: Any, input: Any, hx: Any) -> tuple[Any, Any]:
    has_cell = module.mode == "LSTM"
    state = _state(hx, has_cell)
    if isinstance(input, PackedSequence):
        output, state = _packed(module, input, state)
    elif input.dim() == 2:
        y, state = _stack(module, input.unsqueeze(1), None, [s if s is None else s.unsqueeze(1) for s in state], False)
        output, state = y.squeeze(1), [part.squeeze(1) for part in state]
    elif input.dim() == 3:
        output, state = _stack(module, input, None, state, module.batch_first)
    else:
        raise ArgumentError(f"input has shape {tuple(input.shape)}; it must have two axes, or three with a batch")
    return output, tuple(state) if has_cell else state[0]


def _state(hx: Any, has_cell: bool) -> State:
    if hx is None:
        return [None] * (1 + has_cell)
    state = list(hx) if has_cell and isinstance(hx, tuple | list) else [hx]
    if len(state) != 1 + has_cell or not all(part is None or isinstance(part, Tensor) for part in state):
        raise ArgumentTypeError(f"hx is a {type(hx).__name__}, and must be a {'pair (h, c)' if has_cell else 'tensor'}")
    return state


def _packed(module: Any, sequences: PackedSequence, state: State) -> tuple[Any, State]:
    """The core takes padded sequences, here from the longest to the shortest."""
    data, batch_sizes, ranking, inverse = sequences
    taken = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
    lengths, rows = taken.sum(0).to(data.device), taken.flatten().nonzero()[:, 0].to(data.device)
    for part in state:
        if part is not None and part.shape[1:2] != lengths.shape:
            raise ArgumentError(f"hx has shape {tuple(part.shape)}, and there are {len(lengths)} sequences")
    x = data.new_zeros(taken.numel(), *data.shape[1:]).index_copy_(0, rows, data).unflatten(0, taken.shape)
    y, state = _stack(module, x, lengths, _permuted(state, ranking), False)
    output = PackedSequence(y.flatten(0, 1).index_select(0, rows), batch_sizes, ranking, inverse)
    return output, _permuted(state, inverse)


def _permuted(state: State, indices: Tensor | None) -> State:
    return [part if part is None or indices is None else part.index_select(1, indices) for part in state]


def _stack(module: Any, x: Tensor, lengths: Tensor | None, state: State, batch_first: bool) -> tuple[Any, State]:
    """One call for all the layers, unless dropout comes between them."""
    x, weights, state = narrowed_recurrent(x, module.all_weights, state)
    (op, settings), options = _CELLS[module.mode], options_for("rnn", x, current.options)
    settings = {"bidirectional": module.bidirectional, "batch_first": batch_first, **settings}
    layers = _Layers(op, settings, len(weights[0]), options)
    if not (module.training and module.dropout and module.num_layers > 1):
        y, *state = _run(layers, x, lengths, [*state, *itertools.chain(*weights)])
        return y, state
    if any(part is not None and len(part) != len(weights) for part in state):
        raise ArgumentError(f"hx must have {len(weights)} entries on its first axis, one per layer and direction")
    directions, finals = 1 + module.bidirectional, []
    for first in range(0, len(weights), directions):
        own = slice(first, first + directions)
        tensors = [*(part if part is None else part[own] for part in state), *itertools.chain(*weights[own])]
        x, *final = _run(layers, torch.dropout(x, module.dropout, True) if first else x, lengths, tensors)
        finals.append(final)
    return x, [torch.cat(parts) for parts in zip(*finals, strict=True)]


def _run(layers: _Layers, x: Tensor, lengths: Tensor | None, tensors: list[Any]) -> Any:
    """`y`, and then the parts of the state."""
    if is_compiling() or x.is_meta or torch._C._is_tracing():
        raise UnsupportedError(f"{layers.op}: a converted recurrent layer needs real tensors, and cannot be traced")
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        raise UnsupportedError(f"{layers.op}: numdnn.torch supports neither torch.func nor forward-mode autograd")
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in (x, *tensors)):
        return NumdnnRecurrent.apply(layers, x, lengths, *tensors)
    return leaves_of(layers.run(x, lengths, tensors))


class NumdnnRecurrent(Function):
    @staticmethod
    def forward(ctx: Any, layers: _Layers, x: Tensor, lengths: Tensor | None, *tensors: Any) -> tuple[Any, ...]:
        results, saved = layers.run(x, lengths, tensors, save=True)
        ctx.save_for_backward(*saved._arrays)
        ctx.layers, ctx.pullback = layers, saved._pullback
        ctx.set_materialize_grads(False)
        return tuple(leaves_of(results))

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad
        if all(gradient is None for gradient in given):
            return (None,) * len(needed)
        pull = _Final.apply if torch.is_grad_enabled() else _pull
        dx, *others = pull(ctx.layers, ctx.pullback, (needed[1], *needed[3:]), *given, *ctx.saved_tensors)
        return None, dx, None, *others


def _pull(layers: _Layers, pullback: Any, needed: tuple[bool, ...], dy: Any, *tensors: Any) -> tuple[Any, ...]:
    """The gradients of `x`, the state and the parameters. `tensors` are those of the final state, then the saved."""
    count = layers.states
    groups = {"x": needed[:1], "state": needed[1 : 1 + count], "weights": needed[1 + count :]}
    needs = tuple([name for name, flags in groups.items() if any(flags)])
    with changed(**layers.options._asdict()):
        gradients = getattr(ops, f"{layers.op}_backward")(
            (dy, layers.nested(tensors[:count])), Saved(pullback, tensors[count:]), needs
        )
    parts = (leaves_of(getattr(gradients, name)) if name in needs else [None] * len(groups[name]) for name in groups)
    return tuple(itertools.chain(*parts))


class _Final(Function):
    """Gradients that may be used, but not differentiated."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
        return _pull(*arguments)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise UnsupportedError("numdnn.torch has no double backward for recurrent layers")
