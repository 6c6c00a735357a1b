"""The calls of a recurrent case, whose arguments, results and gradients are nested.

Its inputs are named `x`, `lengths`, `h0`, `c0`, and `w_ih0`, `w_hh0`, `b_ih0`, `b_hh0`, `w_ih1` and so on.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numdnn

from ..._runtime.nesting import leaves_of
from ..._runtime.saved import Saved
from ...testing._calls import Arrays, Call, Operands
from ...testing._case import Case
from ...testing._memory import Operand
from .stack import fields_of


def recurrent_calls(case: Case, results_used: tuple[str, ...]) -> Iterator[Call]:
    """Forward, saving, and backward from the gradients of `results_used`, which are among y, h and c."""
    make, adapter = Operands(case), _Adapter(case)
    inputs = make.inputs()
    results = Call("", adapter.forward, inputs).results
    operands = inputs | make.outs({"y": results["y"]} if case.in_place else results)
    yield Call(case.op, adapter.forward, operands)
    if not case.gradients:
        return

    saving = Call(f"{case.op}, saving", adapter.saving, operands)
    # The gradient starts from the oracle's saved arrays, so that it neither needs nor blames the forward kernels.
    oracle = saving.oracle((None,) * len(saving.problems))
    names = {t.buffer: name for name, t in saving.arguments.items()}
    gradients = {f"d{name}": make.gradient_of(results[name]) for name in results_used if name in results}
    for name, tensor in saving.results.items():
        if name.startswith("saved"):
            like = operands[names[tensor.buffer]].tensor if tensor.buffer in names else tensor
            gradients[name] = Operand.holding(like, oracle[tensor].values)
    yield saving
    yield Call(
        f"{case.op}_backward", adapter.backward, gradients | make.outs(Call("", adapter.backward, gradients).results)
    )


class _Adapter:
    """The op and its gradient as functions of named arrays. An array named as a result is its `out`."""

    _initial: Any
    _final: Any
    _saved: Saved

    def __init__(self, case: Case) -> None:
        self._case, count = case, sum(name.startswith("w_hh") for name in case.inputs)
        self._weights = [
            tuple(f"{field}{index}" for field in fields_of(4 + ("w_hr0" in case.inputs))) for index in range(count)
        ]
        self._initial, self._final = (("h0", "c0"), ("h", "c")) if case.op == "lstm" else ("h0", "h")

    def forward(self, arrays: Arrays) -> Arrays:
        return _by_name(("y", self._final), self._call(arrays, save=False))

    def saving(self, arrays: Arrays) -> Arrays:
        results, self._saved = self._call(arrays, save=True)
        return _by_name((("y", self._final), self._saved_names()), (results, self._saved._arrays))

    def backward(self, arrays: Arrays) -> Arrays:
        case, names = self._case, ("x", self._weights, self._initial)
        saved = Saved(self._saved._pullback, _nested(arrays, self._saved_names()))
        out = _nested(arrays, names, "d") if any(f"d{name}" in arrays for name in leaves_of(names)) else None
        gradients = getattr(numdnn, f"{case.op}_backward")(
            _nested(arrays, ("y", self._final), "d"), saved, case.needs, out=out, accumulate=bool(out) & case.accumulate
        )
        return {f"d{name}": gradient for name, gradient in _by_name(names, gradients).items()}

    def _call(self, arrays: Arrays, save: bool) -> Any:
        case, settings = self._case, {"lengths": arrays.get("lengths"), "save": save}
        if "y" in arrays:
            settings["out"] = _nested(arrays, ("y", self._initial if case.in_place else self._final))
            settings["accumulate"] = case.accumulate
        return getattr(numdnn, case.op)(
            *_nested(arrays, ("x", self._weights, self._initial)), **case.attributes, **settings
        )

    def _saved_names(self) -> tuple[str, ...]:
        return tuple(f"saved[{index}]" for index in range(len(self._saved._arrays)))


def _nested(arrays: Arrays, names: Any, prefix: str = "") -> Any:
    if isinstance(names, str):
        return arrays.get(prefix + names)
    return tuple(_nested(arrays, part, prefix) for part in names)


def _by_name(names: Any, nest: Any) -> dict[str, Any]:
    if nest is None or isinstance(names, str):
        return {} if nest is None else {names: nest}
    return {name: array for pair in zip(names, nest, strict=True) for name, array in _by_name(*pair).items()}
