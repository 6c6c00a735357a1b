"""Saved: what `save=True` returns for the backward call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._errors import ArgumentError
from .description import Pullback

Stamp = tuple[int, Callable[[Any], object], object]  # A saved array's place, a reader of its version, and that version.


class Saved:
    """Opaque. It refers to the arrays that the gradient needs, which must not change until then."""

    __slots__ = ("_arrays", "_pullback", "_stamps")

    def __init__(self, pullback: Pullback, arrays: tuple[Any, ...], stamps: Sequence[Stamp] = ()) -> None:
        self._pullback, self._arrays, self._stamps = pullback, arrays, stamps

    def __repr__(self) -> str:
        return f"<saved for numdnn.{self._pullback.op.name}>"


def unchanged(saved: Saved) -> tuple[Any, ...]:
    """Its arrays, unless one is known to have been written since."""
    arrays = saved._arrays
    for place, version, then in saved._stamps:
        if version(arrays[place]) != then:
            raise ArgumentError(
                f"{saved._pullback.op.name}: a saved array of shape {tuple(arrays[place].shape)} has been modified "
                "in place since the forward call, itself or through a view of its memory; modify a copy instead"
            )
    return arrays
