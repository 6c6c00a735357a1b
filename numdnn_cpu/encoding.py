"""How a geometry reaches a kernel: as 64-bit words, one per field, with nested geometries in place.

A field that is a tuple of integers holds the distance to its items, which follow all the fields.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Iterable, Iterator
from typing import Any

CACHE_LINE = 64  # Bytes.
PADDING = -(2**63)  # In a table of offsets: a pixel outside the input.
ZERO_ELEMENTS = 512  # How many zeros stand for such a pixel.
STACK_BYTES = 64 * 1024  # Of a kernel's stack frame, for scratch that is too small to be worth a workspace.


def is_geometry(kind: Any) -> bool:
    return hasattr(kind, "_fields")


@functools.cache
def offsets(kind: type) -> dict[str, int]:
    """The word at which each field begins."""
    fields = kind.__annotations__
    return dict(zip(fields, itertools.accumulate(map(words, fields.values()), initial=0), strict=False))


def words(kind: Any) -> int:
    return sum(map(words, kind.__annotations__.values())) if is_geometry(kind) else 1


def encode(geometry: Any) -> bytes:
    fields = list(_flatten(type(geometry), geometry))
    codes, values, items = "", [], list[int]()
    for position, (kind, value) in enumerate(fields):
        codes += "d" if kind is float else "q"
        if isinstance(value, tuple):
            values.append(len(fields) + len(items) - position)
            items += value
        else:
            values.append(value)
    return struct.pack(f"{codes}{len(items)}q", *values, *items)


def number_words(numbers: Iterable[Any]) -> tuple[int, ...]:
    """The numbers of an Expr, as the items of a field. A float is the bits of a float64."""
    values = (number.detail for number in numbers)
    return tuple(
        struct.unpack("q", struct.pack("d" if isinstance(value, float) else "q", value))[0] for value in values
    )


def _flatten(kind: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    if is_geometry(kind):
        for field, part in zip(kind.__annotations__.values(), value, strict=True):
            yield from _flatten(field, part)
    else:
        yield kind, value
