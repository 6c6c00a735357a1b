"""Any op as a JAX primitive, so that `vmap` can fold its axis into the batch before anything is differentiated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._arrays.library import dtype_name
from .._errors import ArgumentTypeError
from .._integration import Invocation, Layout
from ..backend.tensor import dense_strides
from ._autodiff import Site, apply
from ._callback import custom_call
from ._sharding import split, splits_like, splits_of, typed_like, varying_alike

_SAMPLED = ("x", "residual")  # The inputs that have the batch axis.
_ANY_LEADING_AXES = ("activation", "linear", "softmax", "log_softmax")
_ONE_BATCH_AXIS = ("conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")

_OP = Primitive("numdnn")
_OP.multiple_results = True


def run(call: Invocation, inputs: Sequence[Any]) -> Any:
    """An op's results, followed by the new values of the inputs that the core would update in place."""
    y, *others = _bind(call, [_argument(call, name, x) for name, x in zip(call.op.inputs, inputs, strict=True)])
    return (y, *map(jax.lax.stop_gradient, others)) if others else y


def _argument(call: Invocation, name: str, x: Any) -> Any:
    if isinstance(x, np.ndarray):  # As everywhere in JAX.
        return jax.numpy.asarray(x)
    if x is not None and not isinstance(x, jax.Array):
        raise ArgumentTypeError(f"{call.op.name}: {name} is a {type(x).__name__}, and must be a JAX or NumPy array")
    return x


def _bind(call: Invocation, inputs: Sequence[Any]) -> Sequence[Any]:
    layouts = tuple(
        None if x is None else Layout(x.shape, dense_strides(x.shape), dtype_name(x.dtype, f"the dtype of {name}"))
        for name, x in zip(call.op.inputs, inputs, strict=True)
    )
    custom_call(call, layouts, False)  # It validates.
    present = [x for x in inputs if x is not None]
    results = _OP.bind(*varying_alike([split(x) for x in present], present), site=Site(call, layouts))
    return [split(y, splits_like(y, inputs[0]) if y.ndim == inputs[0].ndim else ()) for y in results]


def _spread(site: Site, operands: Sequence[Any]) -> list[Any]:
    """A value for each of the op's inputs, from those for the present ones."""
    present = iter(operands)
    return [layout and next(present) for layout in site.layouts]


def _evaluate(*operands: Any, site: Site) -> list[Any]:
    return list(apply(site, *_spread(site, operands)))


def _shapes(*operands: Any, site: Site) -> list[Any]:
    forward = custom_call(site.call, site.layouts, False)
    layouts = [forward.layouts[buffer] for buffer in (*forward.description.results, *forward.description.written)]
    index = jax.dtypes.canonicalize_dtype(np.int64)
    return [typed_like(operands[0], shape, index if dtype == "int64" else dtype) for shape, _, dtype in layouts]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, site: Site) -> Any:
    """That of the `custom_vjp`, which JAX can transpose but not evaluate."""
    moving = [at for at, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: Any) -> list[Any]:
        moved = dict(zip(moving, values, strict=True))
        return _evaluate(*[moved.get(at, primal) for at, primal in enumerate(primals)], site=site)

    results, changes = jax.jvp(of_moving, [primals[at] for at in moving], [tangents[at] for at in moving])
    return results, [changes[0], *[ad.Zero(jax.typeof(other).to_tangent_aval()) for other in results[1:]]]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, site: Site) -> Any:
    splits = next(splits_of(x)[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    results = [split(y, [splits]) for y in _mapped([split(x) for x in operands], axes, site)]
    return results, [0] * len(results)


def _mapped(operands: Sequence[Any], axes: Sequence[int | None], site: Site) -> list[Any]:
    """The results, with the mapped axis first."""
    call, name = site.call, site.call.op.name
    mapped = [key for key, axis in zip(call.op.inputs, _spread(site, axes), strict=True) if axis is not None]
    merges = name in _ONE_BATCH_AXIS or (name == "batch_norm" and not call.attributes[0])
    if not set(mapped) <= set(_SAMPLED) or not (merges or name in _ANY_LEADING_AXES):
        return jax.vmap(lambda *given: _evaluate(*given, site=site), tuple(axes))(*operands)  # A loop.

    count = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    inputs = _spread(site, operands)
    for at, (key, x, axis) in enumerate(zip(call.op.inputs, inputs, _spread(site, axes), strict=True)):
        if key in _SAMPLED and x is not None:
            x = jax.lax.broadcast(x, (count,)) if axis is None else jax.numpy.moveaxis(x, axis, 0)
            inputs[at] = jax.lax.collapse(x, 0, 2) if merges else x
    if name.endswith("softmax") and call.attributes[0] >= 0:
        call = call._replace(attributes=(call.attributes[0] + 1, *call.attributes[1:]))
    shapes = _shapes(jax.typeof(operands[0]), site=site)
    return [y.reshape(count, *one.shape) for y, one in zip(_bind(call, inputs), shapes, strict=True)]


_OP.def_impl(_evaluate)
_OP.def_abstract_eval(_shapes)
mlir.register_lowering(_OP, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_OP] = _jvp
batching.primitive_batchers[_OP] = _batch
