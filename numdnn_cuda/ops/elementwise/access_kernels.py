"""How a thread of Map or Reduce reads and writes any number of arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from ...language import Vector, gather, load, registers, store, unroll, vector, zeros
from ...language.tuples import dot
from ...language.vectors import stretched
from .geometry import Access, Body, Strided

_device = cuda.jit(device=True)


class Cursor(NamedTuple):
    """A thread's part of an array."""

    data: Any
    steps: Any
    lane: int


class Visitor(NamedTuple):
    """Each is a tuple with a function for each array."""

    starts: Any  # (array, digits) gives a source.
    reads: Any  # (source, digits, inside) gives a vector as memory holds it, which takes the fewest registers.
    writes: Any  # (cursor, value, digits, inside).


@cuda.jit(device=True)
def cursor_of(array: Strided, digits: Any) -> Cursor:
    return Cursor(array.data + dot(digits, array.outer), array.inner, array.lane)


@functools.cache
def _loader(access: Access, lanes: int) -> Callable[..., Vector]:
    V, One = vector(access.dtype, lanes if access.kind == "run" else 1), vector(access.dtype)
    Lanes, is_index = registers(One, lanes), access.kind == "index"

    @cuda.jit(device=True)
    def at_once(place: Any, step: int, inside: bool) -> Vector:
        return load(V, place, inside)

    @cuda.jit(device=True)
    def by_lane(place: Any, step: int, inside: bool) -> Vector:
        values = zeros(Lanes)
        for lane in unroll(lanes):
            values[lane] = place + lane * step if is_index else load(One, place + lane * step, inside)
        return gather(values)

    return at_once if access.kind in ("run", "one") else by_lane


@functools.cache
def _reader(access: Access, lanes: int) -> tuple[Callable[..., Any], Callable[..., Vector]]:
    loaded = _loader(access._replace(still=False), lanes)
    if access.still:
        start = _device(lambda array, digits: loaded(array.data + dot(digits, array.outer), array.lane, True))
        return start, _device(lambda value, digits, inside: value)
    return cursor_of, _device(lambda at, digits, inside: loaded(at.data + dot(digits, at.steps), at.lane, inside))


@functools.cache
def writer(access: Access, lanes: int) -> Callable[..., None]:
    @cuda.jit(device=True)
    def at_once(cursor: Cursor, value: Vector, digits: Any, inside: bool) -> None:
        store(cursor.data + dot(digits, cursor.steps), stretched(lanes, value), inside)

    @cuda.jit(device=True)
    def by_lane(cursor: Cursor, value: Vector, digits: Any, inside: bool) -> None:
        place, values = cursor.data + dot(digits, cursor.steps), stretched(lanes, value)
        for lane in unroll(lanes):
            store(place + lane * cursor.lane, values[lane], inside)

    return by_lane if access.kind == "apart" else at_once


def visitor(body: Body) -> Visitor:
    readers = [_reader(access, body.lanes) for access in body.reads]
    starts, reads = (tuple(reader[side] for reader in readers) for side in (0, 1))
    return Visitor(starts, reads, tuple(writer(access, body.lanes) for access in body.writes))
