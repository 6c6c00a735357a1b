"""The calls that make up a case: forward, forward while saving, and backward."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import numdnn

from .._arrays.array import wrap
from .._numbers import FORMATS
from .._runtime.nesting import leaves_of
from .._runtime.saved import Saved
from ..backend import Problem, Tensor
from ._case import Case, Fill, normal
from ._memory import Operand, Placed, arrange
from ._oracle import Oracle
from ._trials import ORDINARY, Trial

Arrays = Mapping[str, Any]


class Call:
    """A function of named arrays, which returns its results by name, and the operands to give it."""

    def __init__(self, title: str, function: Callable[[Arrays], Arrays], operands: Mapping[str, Operand]) -> None:
        self.title, self.function, self.operands = title, function, operands
        self.arguments: dict[str, Tensor] = {}  # Where each lies in the problems.
        self.results: dict[str, Tensor] = {}
        self.problems: list[Problem] = numdnn.capture(self._record, *map(_stand_in, operands.values()))._problems
        self._oracles: dict[tuple[int | None, ...], Oracle] = {}

    def _record(self, *placeholders: Any) -> None:
        arrays = dict(zip(self.operands, placeholders, strict=True))
        self.arguments = {name: array._tensor for name, array in arrays.items()}
        self.results = {name: array._tensor for name, array in self.function(arrays).items()}

    def oracle(self, factors: tuple[int | None, ...]) -> Oracle:
        """The right answers, with this c for each problem."""
        if factors not in self._oracles:
            inputs = [(self.arguments[name], operand.values) for name, operand in self.operands.items()]
            self._oracles[factors] = Oracle(inputs, list(zip(self.problems, factors, strict=True)))
        return self._oracles[factors]

    def place(self, device: str, earlier: Mapping[str, Placed], fence: str | None) -> dict[str, Placed]:
        """The operands in new memory. Constants stay, so that a later call meets their packed forms."""
        kept = {name: placed for name, placed in earlier.items() if self.operands[name].tensor.constant}
        return {name: kept.get(name) or Placed(operand, device, fence) for name, operand in self.operands.items()}


def _stand_in(operand: Operand) -> numdnn.Array:
    """An Array with the operand's layout and no memory, which is all that a capture looks at."""
    tensor = operand.tensor
    packs: Any = {} if tensor.constant else None
    return wrap(replace(tensor, offset=0), tensor.offset, "cpu", None, packs is None, packs)


class Operands:
    """Makes the operands of a case, the same in every run."""

    def __init__(self, case: Case, trial: Trial = ORDINARY) -> None:
        self._case, self._trial = case, trial
        self._random = np.random.default_rng(zlib.crc32(case.name.encode()))

    def inputs(self) -> dict[str, Operand]:
        return {
            name: self._filled(name, replace(arrange(shape, dtype, layout), constant=is_constant), fill)
            for name, (shape, dtype, layout, fill, is_constant) in self._case.inputs.items()
        }

    def outs(self, results: Mapping[str, Tensor]) -> dict[str, Operand]:
        tensors = {name: arrange(t.shape, t.dtype, self._case.out, t.order) for name, t in results.items()}
        return {
            name: self._filled(name, t, normal()) if self._case.accumulate and t.dtype in FORMATS else Operand(t)
            for name, t in tensors.items()
        }

    def gradient_of(self, y: Tensor) -> Operand:
        return self._filled("dy", arrange(y.shape, y.dtype, self._case.dy, y.order), self._case.dy_fill)

    def _filled(self, name: str, tensor: Tensor, fill: Fill) -> Operand:
        values = self._trial.fill(name, tensor.dtype, fill)(self._random, tensor.shape)
        return Operand.holding(tensor, np.asarray(values))


def calls_of(case: Case, trial: Trial = ORDINARY) -> Iterator[Call]:
    if case.calls is not None:
        yield from case.calls(case)
        return
    make = Operands(case, trial)
    inputs = make.inputs()
    results = Call("", _Forward(case), inputs).results
    operands = inputs | ({} if case.in_place else make.outs(results))
    plain = Call(case.op, _Forward(case, tuple(results)), operands)
    yield plain
    if not case.gradients:
        return

    forward = _Forward(case, tuple(results), save=True)
    saving = Call(f"{case.op}, saving", forward, operands)
    saved, y = forward.saved, results["y"]
    if saving.problems != plain.problems:
        yield saving
    # The gradient starts from the oracle's saved arrays, so that it neither needs nor blames the forward kernels.
    oracle = saving.oracle((None,) * len(saving.problems))
    names = {t.buffer: name for name, t in saving.arguments.items()}
    operands = {"dy": make.gradient_of(y)}
    for index, tensor in enumerate(array if array is None else array._tensor for array in saved._arrays):
        if tensor is not None:
            like = saving.operands[names[tensor.buffer]].tensor if tensor.buffer in names else tensor
            operands[f"saved[{index}]"] = Operand.holding(like, oracle[tensor].values)
    backward = partial(_backward, case, saved)
    yield Call(f"{case.op}_backward", backward, operands | make.outs(Call("", backward, operands).results))


class _Forward:
    """Calls the op, with the arrays of these names as `out`."""

    saved: Saved

    def __init__(self, case: Case, outs: tuple[str, ...] = (), save: bool = False) -> None:
        self._case, self._save = case, save
        self._outs = (case.in_place,) if outs and case.in_place else outs

    def __call__(self, arrays: Arrays) -> Arrays:
        case, settings = self._case, dict(self._case.attributes)
        if self._outs:
            settings |= {"out": tuple(arrays[name] for name in self._outs), "accumulate": case.accumulate}
        if self._save:
            settings["save"] = True
        inputs, op = {name: arrays[name] for name in case.inputs}, getattr(numdnn, case.op)
        if "function" in settings:  # The arrays follow it, and have no names.
            results = op(settings.pop("function"), *inputs.values(), **settings)
        else:
            results = op(**inputs, **settings)
        kept = {}
        if self._save:
            results, self.saved = results
            kept = {f"saved[{index}]": array for index, array in enumerate(self.saved._arrays) if array is not None}
        return dict(zip(("y", "indices"), leaves_of(results), strict=False)) | kept


def _backward(case: Case, like: Saved, arrays: Arrays) -> Arrays:
    saved = Saved(like._pullback, tuple(arrays.get(f"saved[{index}]") for index in range(len(like._arrays))))
    names = [f"d{field}" for field in like._pullback.op.fields]
    given = any(name in arrays for name in names)
    settings = {"out": tuple(map(arrays.get, names)), "accumulate": case.accumulate} if given else {}
    gradients = getattr(numdnn, f"{case.op}_backward")(arrays["dy"], saved, case.needs, **settings)
    return {name: gradient for name, gradient in zip(names, gradients, strict=True) if gradient is not None}
