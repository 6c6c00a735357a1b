"""Steps as PyTorch custom ops, for `torch.compile`. `call` spells the op, its attributes and the options.

Dynamo sees only `numdnn::call`. That comes apart below it, where the core can be asked about the tensors, into `run`
(or `update`, if it writes an input) and `backward`, or else into PyTorch's ops if the core or the device refuses.
"""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._errors import LabelError
from .._integration import Layout, backward_inputs, describe, differentiated
from .._ops import registry
from .._runtime.choosing import Offers
from .._runtime.description import Description, Op, Pullback
from .._runtime.nesting import leaves_of
from .._runtime.options import Options, current
from .._runtime.registry import device_named
from . import _autograd
from ._context import PLAIN, needs_gradient, options_for, watcher, within_threads
from ._shapes import described, empty, layout, layouts
from ._shortcuts import execute, pull
from ._steps import Attributes, Step
from ._twins import TWINS, Twin

_UPDATE_RESULTS = 4  # PyTorch cannot compile an op that both writes an input and returns a list.


def run(step: Step) -> Any:
    call = _spell((step.op.name, step.attributes, step.twin is not None, tuple(current.options)))
    results = torch.ops.numdnn.call(list(step.inputs), call)
    return results[0] if step.op.gather is None else step.op.gather(*results)


def _spell(value: Any) -> str:
    """`repr`, which also pins down any number that the compiler has made a symbol."""
    if isinstance(value, (tuple, list)):
        return "(" + "".join([_spell(entry) + "," for entry in value]) + ")"
    if value is None or isinstance(value, str):
        return repr(value)
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # It imports SymPy, which is slow.

    return repr(guard_scalar(value))


_literal = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def _listed(*results: Any) -> tuple[Any, ...]:
    return results


@functools.lru_cache(maxsize=1024)
def _read(call: str) -> tuple[Op, Attributes, Twin | None, Options]:
    """The op gives a tuple, however many results it has."""
    name, attributes, has_twin, options = ast.literal_eval(call)
    op = registry.entry(name).op
    op = op._replace(describe=functools.partial(op.describe), gather=_listed)  # Plans are kept by their `describe`.
    return op, attributes, TWINS[name] if has_twin else None, Options(*options)


def _options(call: str, x: Tensor) -> Options:
    _, _, twin, options = _read(call)
    return within_threads(options_for(twin, x, options), x)


def _call(inputs: list[Any], call: str) -> list[Tensor]:
    op, attributes, twin, options = _read(call)
    save = op.backward is not None and needs_gradient(inputs)
    try:
        if type(inputs[0]) in PLAIN and not inputs[0].is_meta and not watcher():  # The graph is being run as it is.
            return list(_autograd.run(Step(op, tuple(inputs), attributes, twin), options))
        description = described(op, layouts(inputs), attributes, save)
        if twin is not None and not inputs[0].is_meta:
            _require_kernels(call, inputs, save)
    except _autograd.REFUSALS as error:
        if options.algorithm or twin is None or isinstance(error, LabelError):
            raise
        return list(leaves_of(twin.function(*inputs, *attributes)))
    return list(NumdnnOp.apply(description, call, *inputs) if save else _launch(description, call, inputs))


def _require_kernels(call: str, inputs: list[Any], save: bool) -> None:
    """Raise unless the device can run the call and its gradient, while PyTorch's ops can still take their place."""
    (op, attributes, _, options), device = _read(call), device_named(str(inputs[0].device))
    present = tuple(entry and entry._replace(shape=tuple(map(int, entry.shape))) for entry in layouts(inputs))
    tasks = (forward := describe(op, present, attributes, save)).tasks
    if forward.pullback is not None:
        arrays: dict[Any, Any] = dict(zip(op.inputs, present, strict=True))
        arrays |= {fresh.buffer: Layout(*fresh[1:]) for fresh in forward.fresh}
        needs, _ = differentiated(op, tuple(None if x is None else x.requires_grad for x in inputs))
        given, saved = ([*map(arrays.get, buffers)] for buffers in (forward.results, forward.saved))
        op, attributes = forward.pullback
        tasks = tasks + describe(op, backward_inputs(op, given, saved), (needs, *attributes), False).tasks
    for problem, _ in tasks:
        Offers(problem, device, options.backend).first()


def _made(description: Description) -> list[Any]:
    """The buffers of the results, and then of the new arrays that are saved."""
    fresh = {entry.buffer for entry in description.fresh}
    return [buffer for buffer in dict.fromkeys((*description.results, *description.saved)) if buffer in fresh]


def _launch(description: Description, call: str, inputs: Sequence[Any]) -> Sequence[Tensor]:
    if not description.written:
        return torch.ops.numdnn.run(list(inputs), call, description.saving)
    places = [at for at, name in enumerate(_read(call)[0].inputs) if name in description.written]
    others = [None if at in places else x for at, x in enumerate(inputs)]
    arrays = torch.ops.numdnn.update(others, [inputs[at] for at in places], places, call, description.saving)
    return arrays[: len(_made(description))]


def _run(inputs: list[Any], call: str, save: bool) -> list[Tensor]:
    op, attributes = _read(call)[:2]
    results = execute(_options(call, inputs[0]), op, tuple(inputs), attributes, save)
    if not save:
        return list(results)
    description = described(op, layouts(inputs), attributes, True)
    arrays = dict(zip((*description.results, *description.saved), (*results[0], *results[1]._arrays), strict=True))
    return [arrays[buffer] for buffer in _made(description)]


def _fake_run(inputs: list[Any], call: str, save: bool) -> list[Tensor]:
    op, attributes = _read(call)[:2]
    return _fakes(described(op, layouts(inputs), attributes, save), inputs[0])


def _fakes(description: Description, like: Tensor) -> list[Tensor]:
    fresh = {entry.buffer: entry for entry in description.fresh}
    return [empty(fresh[buffer], like) for buffer in _made(description)]


def _update(run: Any, others: list[Any], written: list[Tensor], places: list[int], call: str, save: bool) -> Any:
    inputs = dict(enumerate(others)) | dict(zip(places, written, strict=True))
    arrays = run(list(inputs.values()), call, save)
    return (*arrays, *[arrays[0].new_empty(0) for _ in range(_UPDATE_RESULTS - len(arrays))])


class NumdnnOp(Function):
    """Written out, because `torch.library.register_autograd` refuses an op that updates running statistics."""

    @staticmethod
    def forward(ctx: Any, description: Description, call: str, *inputs: Any) -> tuple[Tensor, ...]:
        op, attributes = _read(call)[:2]
        made = _launch(description, call, inputs)
        arrays: dict[Any, Any] = dict(zip((*op.inputs, *_made(description)), (*inputs, *made), strict=True))
        ctx.save_for_backward(*_autograd.to_save(Step(op, inputs, attributes), (*map(arrays.get, description.saved),)))
        ctx.set_materialize_grads(False)
        ctx.call, ctx.kinds = call, tuple(entry and (len(entry.shape), entry.dtype) for entry in layouts(inputs))
        ctx.geometry = [n for x in inputs if x is not None for n in (*x.shape, *x.stride())]
        return tuple(made[: len(description.results)])

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Any, ...]:
        needed, gradients = ctx.needs_input_grad[2:], {}
        if any(dy is not None for dy in given):
            tracked = tuple([kind and wanted for kind, wanted in zip(ctx.kinds, needed, strict=True)])
            needs, places = differentiated(_read(ctx.call)[0], tracked)
            request = repr((ctx.kinds, needs))
            arrays = torch.ops.numdnn.backward(list(given), list(ctx.saved_tensors), ctx.geometry, ctx.call, request)
            gradients = dict(zip(places, arrays, strict=True))
        return None, None, *[gradients.get(place) if wanted else None for place, wanted in enumerate(needed)]


def _pullback(geometry: Sequence[Any], call: str, kinds: Any) -> Pullback:
    """`geometry` has the forward inputs' sizes and strides in a row, and `kinds` each one's rank and dtype."""
    (op, attributes), numbers = _read(call)[:2], iter(geometry)
    inputs = [kind and _layout(numbers, *kind) for kind in kinds]
    pullback = described(op, tuple(inputs), attributes, True).pullback
    assert pullback is not None
    return pullback


def _layout(numbers: Any, rank: int, dtype: str) -> Any:
    return layout([*itertools.islice(numbers, rank)], [*itertools.islice(numbers, rank)], dtype)


def _backward(given: list[Any], saved: list[Any], geometry: Sequence[int], call: str, request: str) -> list[Tensor]:
    (kinds, needs), like = _literal(request), next(dy for dy in given if dy is not None)
    return pull(_options(call, like), _pullback(geometry, call, kinds), needs, given, saved)


def _fake_backward(given: list[Any], saved: list[Any], geometry: Any, call: str, request: str) -> list[Tensor]:
    (kinds, needs), like = _literal(request), next(dy for dy in given if dy is not None)
    op, attributes = _pullback(geometry, call, kinds)
    inputs = layouts(backward_inputs(op, given, saved))
    return _fakes(describe.__wrapped__(op, inputs, (needs, *attributes), False), like)


_LIBRARY = torch.library.Library("numdnn", "DEF")
_LIBRARY.define("call(Tensor?[] inputs, str call) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
_LIBRARY.impl("call", _call, "CompositeImplicitAutograd")
for _schema, _kernel, _fake in (
    ("run(Tensor?[] inputs, str call, bool save) -> Tensor[]", _run, _fake_run),
    (
        "update(Tensor?[] others, Tensor(a!)[] written, int[] places, str call, bool save)"
        f" -> ({', '.join(['Tensor'] * _UPDATE_RESULTS)})",
        functools.partial(_update, _run),
        functools.partial(_update, _fake_run),
    ),
    (
        "backward(Tensor?[] given, Tensor?[] saved, SymInt[] geometry, str call, str request) -> Tensor[]",
        _backward,
        _fake_backward,
    ),
):
    # A result's memory order follows its input's, so the compiler must keep the strides that it traced.
    _name = _LIBRARY.define(_schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _LIBRARY.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"numdnn::{_name}", _fake, lib=_LIBRARY)
