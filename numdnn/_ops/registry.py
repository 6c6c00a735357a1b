"""The registry of ops, from which `numdnn` and the frameworks' packages take their functions, and tests their lists."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._runtime.description import Op, argument_of
from . import families, part
from .gradients import backward_function

Function = Callable[..., Any]


class Entry(NamedTuple):
    """A public function, and its Op. Where that depends on the arguments, it is the Op of a small call."""

    function: Function
    op: Op
    backward: Function | None

    @property
    def arrays(self) -> tuple[str, ...]:
        """The function's arguments that take arrays, alone or nested in lists and tuples."""
        return tuple(dict.fromkeys(map(argument_of, self.op.inputs)))

    @property
    def gradients(self) -> tuple[str, ...]:
        """Those of them that have gradients."""
        return tuple(dict.fromkeys(map(argument_of, self.op.gradients)))


_entries: dict[str, Entry] = {}
_functions: dict[str, Function] = {}


def register(function: Function, op: Op, backward: Function | None = None, note: str = "") -> None:
    """Publish an op. If it has a gradient, `<op>_backward` is `backward`, or the usual one with `note` in its text."""
    backward = backward or (op.backward and backward_function(op, note))
    _entries[op.name] = Entry(function, op, backward)
    _functions.update({public.__name__: public for public in (function, backward) if public})


def function(name: str) -> Function | None:
    """An op's function or its `_backward`. Families are imported until one has it, first those that it names."""
    for family in sorted(families("functions"), key=lambda family: -len(family) * (family in name)):
        if name not in _functions:
            part(family, "functions")
    return _functions.get(name)


def entry(name: str) -> Entry:
    function(name)
    return _entries[name]


def entries() -> dict[str, Entry]:
    """Every op, by name."""
    for family in families("functions"):
        part(family, "functions")
    return dict(sorted(_entries.items()))


def names() -> list[str]:
    """Those of all the functions."""
    entries()
    return sorted(_functions)
