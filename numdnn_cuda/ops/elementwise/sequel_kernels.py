"""How a kernel that makes a matrix passes its vectors through a Chain's Expr, in place of storing them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from ...language import Vector, convert, vector, where, zeros
from ...language.expressions import evaluate
from ...language.memory import prefetch
from ...language.tuples import digits_of, dot, each, picked, prefixed
from ...language.vectors import stretched
from .access_kernels import cursor_of, visitor
from .geometry import Ending, Finish, Strided


class Spot(NamedTuple):
    """Of a vector. Its column is a real one, even unless it is `inside`."""

    row: int
    column: int
    inside: bool


class Ender(NamedTuple):
    warn: Callable[[Ending, Spot], None]  # Bring the other operands into the cache.
    fetch: Callable[[Spot, Ending], Any]  # Load them.
    finish: Callable[[Spot, Vector, Any, Ending], Vector]  # From the link and those. Gives the sum's terms.


@cuda.jit(device=True)
def _warn_of(array: Strided, digits: Any, at: Spot) -> None:
    prefetch(array.data + (dot(digits, array.inner) + at.column), at.inside)


@functools.cache
def ender(how: Finish | None) -> Ender:
    if how is None:
        return Ender(*[NotImplemented] * 3)
    (body, link, has_sum), (starts, reads, writes) = how, visitor(how.body)
    structure, lanes, Terms = body.structure, body.lanes, vector("float32", body.lanes)
    stored = tuple(range(len(writes)))
    streams = tuple(k for k, access in enumerate(body.reads) if access.kind == "run" and not access.still)

    @cuda.jit(device=True)
    def warn(ending: Ending, at: Spot) -> None:
        each(_warn_of, (picked(ending.operands, streams),), digits_of(at.row, ending.rows.radices), at)

    @cuda.jit(device=True)
    def fetch(at: Spot, ending: Ending) -> Any:
        sources = each(starts, (ending.operands,), (at.column,))
        return each(reads, (sources,), digits_of(at.row, ending.rows.radices), at.inside)

    @cuda.jit(device=True)
    def finish(at: Spot, value: Vector, held: Any, ending: Ending) -> Vector:
        values = evaluate(structure, prefixed(convert(link, value), held), ending.numbers)
        targets = each(cursor_of, (ending.results,), (at.column,))
        each(writes, (targets, picked(values, stored)), digits_of(at.row, ending.rows.radices), at.inside)
        return where(at.inside, stretched(lanes, convert("float32", values[-1])), 0.0) if has_sum else zeros(Terms)

    return Ender(warn, fetch, finish)
