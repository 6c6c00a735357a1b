"""What a layer of a stretch did last time, which it does again without translating if nothing has changed.

All that the translation reads is compared: PyTorch's settings choose the table, the tensors pass a shortcut's test,
and the other arguments must be the very objects that they were.
"""

from __future__ import annotations

from collections.abc import Hashable
from operator import is_
from typing import Any, NamedTuple

import torch

from .._runtime.options import current
from ._autograd import Chain, Form
from ._context import allows_tf32, options_for, within_threads
from ._shortcuts import Shortcut, known, locate, remember, run, table
from ._steps import Step

_OPS = ("conv", "linear", "batch_norm")  # Their inputs are PyTorch's first arguments, and then an absent residual.


class Repeat(NamedTuple):
    shortcut: Shortcut
    arrays: int  # How many of the arguments are tensors, or None in place of one.
    present: int
    others: tuple[Any, ...]
    form: Form | None  # If it is a link of a chain.
    is_fused: bool

    def run(self, arguments: tuple[Any, ...], chain: Chain | None) -> Any:
        """The result, or the chain that ends in it. None if the arguments are not as they were."""
        (fits, expected, call, _), arrays, present, others, form, _ = self
        inputs = (*arguments[:arrays], None)
        tensors = [tensor for tensor in inputs if tensor is not None]
        if len(tensors) != present or not all(map(is_, arguments[arrays:], others)) or not fits(*tensors):
            return None
        addresses, alignments = locate(inputs)
        if alignments != expected:
            return None
        if form is None:
            return run(call, inputs, addresses)
        result, saved = run(call, inputs, addresses)
        return (chain or Chain()).add(form, inputs, result, saved._arrays)


def repeats_for(narrow_dtype: torch.dtype | None) -> dict[Hashable, Repeat]:
    """The table for this thread's settings."""
    flags = torch.is_grad_enabled(), allows_tf32("conv"), allows_tf32("matmul"), torch._C._get_cudnn_benchmark()
    return table((current.options, narrow_dtype, torch.get_num_threads(), flags))


def learn(
    repeats: dict[Hashable, Repeat], key: Hashable, arguments: Any, step: Step, form: Form | None, is_fused: bool
) -> None:
    """Keep a step that has just run, unless its translation made copies or read something that can change in place."""
    op, given, attributes, twin, after = step
    arrays, x = len(given) - 1, given[0]
    inputs, others = (*arguments[:arrays], None), arguments[arrays:]
    if op.name not in _OPS or after is not None or locate(inputs)[0] != locate(given)[0]:
        return
    shortcut = known(within_threads(options_for(twin, x, current.options), x), op, inputs, attributes, form is not None)
    if shortcut is not None and all(map(_is_constant, others)):
        shortcut = shortcut._replace(call=shortcut.call.unwatched(writes=True))  # As PyTorch's statistics are.
        present = sum(tensor is not None for tensor in inputs)
        remember(repeats, key, Repeat(shortcut, arrays, present, others, form, is_fused))


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in (int, float, bool, str)
