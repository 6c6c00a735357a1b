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
from .._integration import Call, Layout
from ..backend.tensor import dense_strides
from ._autodiff import apply
from ._callback import Layouts, custom_call
from ._sharding import split, splits_like, splits_of, typed_like, varying_alike

_OP = Primitive("numdnn")
_OP.multiple_results = True


def run(call: Call, inputs: Sequence[Any]) -> Any:
    """An op's results, followed by the new values of the inputs that the core would update in place."""
    op = call.op
    arrays = _bind(call, [_argument(call, name, x) for name, x in zip(op.inputs, inputs, strict=True)])
    count = len(arrays) - sum(inputs[op.inputs.index(name)] is not None for name in op.state)
    result = arrays[0] if op.gather is None else op.gather(*arrays[:count])
    return (result, *map(jax.lax.stop_gradient, arrays[count:])) if arrays[count:] else result


def _argument(call: Call, name: str, x: Any) -> Any:
    if isinstance(x, np.ndarray):  # As everywhere in JAX.
        return jax.numpy.asarray(x)
    if x is not None and not isinstance(x, jax.Array):
        raise ArgumentTypeError(f"{call.op.name}: {name} is a {type(x).__name__}, and must be a JAX or NumPy array")
    return x


def _bind(call: Call, inputs: Sequence[Any]) -> Sequence[Any]:
    layouts = tuple(
        None if x is None else Layout(x.shape, dense_strides(x.shape), dtype_name(x.dtype, f"the dtype of {name}"))
        for name, x in zip(call.op.inputs, inputs, strict=True)
    )
    dtypes = {layout.dtype for layout in custom_call(call, layouts, False).layouts.values()}  # It validates.
    if "float64" in dtypes and jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise ArgumentTypeError(f"{call.op.name}: JAX has no float64 unless jax_enable_x64 is set")
    present = [x for x in inputs if x is not None]
    results = _OP.bind(*varying_alike([split(x) for x in present], present), call=call, layouts=layouts)
    return [split(y, splits_like(y, inputs[0]) if y.ndim == inputs[0].ndim else ()) for y in results]


def _spread(layouts: Layouts, operands: Sequence[Any]) -> list[Any]:
    """A value for each of the op's inputs, from those for the present ones."""
    present = iter(operands)
    return [layout and next(present) for layout in layouts]


def _evaluate(*operands: Any, call: Call, layouts: Layouts) -> list[Any]:
    return list(apply(call, layouts, *_spread(layouts, operands)))


def _shapes(*operands: Any, call: Call, layouts: Layouts) -> list[Any]:
    forward = custom_call(call, layouts, False)
    results = map(forward.layouts.__getitem__, forward.returned)
    return [typed_like(operands[0], shape, jax.dtypes.canonicalize_dtype(dtype)) for shape, _, dtype in results]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call, layouts: Layouts) -> Any:
    """That of the `custom_vjp`, which JAX can transpose but not evaluate."""
    moving = [at for at, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: Any) -> list[Any]:
        moved = dict(zip(moving, values, strict=True))
        return _evaluate(*[moved.get(at, primal) for at, primal in enumerate(primals)], call=call, layouts=layouts)

    results, changes = jax.jvp(of_moving, [primals[at] for at in moving], [tangents[at] for at in moving])
    count = len(custom_call(call, layouts, False).description.results)
    return results, [
        change if at < count and change.dtype != jax.dtypes.float0 else ad.Zero(jax.typeof(y).to_tangent_aval())
        for at, (y, change) in enumerate(zip(results, changes, strict=True))
    ]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, call: Call, layouts: Layouts) -> Any:
    splits = next(splits_of(x)[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    results = [split(y, [splits]) for y in _mapped([split(x) for x in operands], axes, call, layouts)]
    return results, [0] * len(results)


def _mapped(operands: Sequence[Any], axes: Sequence[int | None], call: Call, layouts: Layouts) -> list[Any]:
    """The results, with the mapped axis first. If the op has said how it takes samples, they come from one call."""
    forward = custom_call(call, layouts, False)
    samples, stacking = forward.description.samples, forward.description.stacking
    inputs = dict(zip(call.op.inputs, _spread(layouts, operands), strict=True))
    mapped = {name: axis for name, axis in zip(inputs, _spread(layouts, axes), strict=True) if axis is not None}
    if not mapped.keys() <= samples:
        return jax.vmap(lambda *given: _evaluate(*given, call=call, layouts=layouts), tuple(axes))(*operands)  # A loop.

    count = next(inputs[name].shape[axis] for name, axis in mapped.items())
    rank = max(len(forward.layouts[name].shape) for name in samples)
    for name in map(str, samples):
        x, shape = inputs[name], forward.layouts[name].shape
        x = jax.numpy.moveaxis(x, mapped[name], 0) if name in mapped else jax.lax.broadcast(x, (count,))
        inputs[name] = (
            jax.lax.collapse(x, 0, 2) if stacking is None else x.reshape(count, *(1,) * (rank - len(shape)), *shape)
        )
    results = _bind(call if stacking is None else call._replace(attributes=stacking), [*inputs.values()])
    return [y.reshape(count, *forward.layouts[name].shape) for y, name in zip(results, forward.returned, strict=True)]


_OP.def_impl(_evaluate)
_OP.def_abstract_eval(_shapes)
mlir.register_lowering(_OP, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_OP] = _jvp
batching.primitive_batchers[_OP] = _batch
