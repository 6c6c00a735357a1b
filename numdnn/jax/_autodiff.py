"""Any op as a `jax.custom_vjp`."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from .._integration import Call, backward_inputs, differentiated
from ._callback import CustomCall, Layouts, custom_call


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Tracked:
    inputs: tuple[bool | None, ...]


def _results(forward: CustomCall, arrays: dict[Hashable, Any]) -> tuple[Any, ...]:
    wide = (buffer for buffer in forward.returned if forward.layouts[buffer].dtype == "int64")
    arrays = arrays | {buffer: _integers(arrays[buffer]) for buffer in wide}
    return tuple(arrays[buffer] for buffer in forward.returned)


def _integers(pairs: Any) -> Any:
    """In JAX's default integer type."""
    wide = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
    return jax.lax.bitcast_convert_type(pairs, np.int64) if wide else pairs[..., 0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def apply(call: Call, layouts: Layouts, *inputs: Any) -> tuple[Any, ...]:
    forward = custom_call(call, layouts, False)
    return _results(forward, forward(*inputs))


def _forward(call: Call, layouts: Layouts, *primals: Any) -> tuple[Any, Any]:
    tracked = tuple([None if x is None else x.perturbed for x in primals])
    forward = custom_call(call, layouts, bool(differentiated(call.op, tracked)[0]))
    arrays = forward(*[None if x is None else x.value for x in primals])
    saved = [arrays.get(buffer) for buffer in forward.description.saved]
    return _results(forward, arrays), (_Tracked(tracked), saved)


def _backward(call: Call, layouts: Layouts, residuals: Any, cotangents: Any) -> tuple[Any, ...]:
    (tracked, saved), forward = residuals, custom_call(call, layouts, True)
    (needs, places), description = differentiated(call.op, tracked.inputs), forward.description
    given = [dy for dy in cotangents[: len(description.results)] if dy.dtype != jax.dtypes.float0]
    if not needs or all(isinstance(dy, SymbolicZero) for dy in given):
        return (None,) * len(layouts)
    assert description.pullback is not None
    op, attributes = description.pullback
    buffers = backward_inputs(op, description.results, description.saved)
    backward = custom_call(
        Call(op, (needs, *attributes), call.options), tuple(map(forward.layouts.get, buffers)), False
    )
    given = [jax.interpreters.ad.zeros_like_aval(dy.aval) if isinstance(dy, SymbolicZero) else dy for dy in given]
    arrays = backward(*backward_inputs(op, given, saved))
    gradients = dict(zip(places, [arrays[buffer] for buffer in backward.returned], strict=True))
    return tuple(map(gradients.get, range(len(layouts))))


apply.defvjp(_forward, _backward, symbolic_zeros=True)
