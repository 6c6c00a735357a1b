"""Map and MapEach: an Expr of each element. Memory bounds the speed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import cuda, int32, int64

from ...language.expressions import evaluate
from ...language.tuples import digits_of, dot, each, entry, pointer_to
from .access_kernels import Cursor, cursor_of, visitor
from .geometry import THREADS, Body, Bound, Span


def _mapper(body: Body) -> Callable[..., None]:
    """Makes `visit(sources, targets, numbers, gap, left)`, for the vectors `k` of a thread for which `k * gap < left`.

    All are loaded before any is stored, so a result may be an operand.
    """
    (_, reads, writes), structure, turns = visitor(body), body.structure, tuple(range(body.depth))

    @cuda.jit(device=True)
    def fetch(k: int, sources: Any, gap: int, left: int) -> Any:
        return each(reads, (sources,), (k,), k * gap < left)

    @cuda.jit(device=True)
    def finish(k: int, operands: Any, targets: Any, numbers: Any, gap: int, left: int) -> None:
        if k * gap < left:
            each(writes, (targets, evaluate(structure, operands, numbers)), (k,), True)

    @cuda.jit(device=True)
    def visit(sources: Any, targets: Any, numbers: Any, gap: int, left: int) -> None:
        each(finish, (turns, each(fetch, (turns,), sources, gap, left)), targets, numbers, gap, left)

    return visit


def strided(body: Body) -> Callable[..., None]:
    """A thread finds its place, and takes a few vectors along one axis. What is broadcast along it is read once."""
    starts, visit = visitor(body).starts, _mapper(body)

    @cuda.jit
    def kernel(operands: Any, results: Any, numbers: Any, span: Span, bound: Bound) -> None:
        item = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        digits = digits_of(item, span.radices)
        left = bound.size - dot(digits, bound.steps)
        if item < span.items and left > 0:
            visit(each(starts, (operands,), digits), each(cursor_of, (results,), digits), numbers, bound.gap, left)

    return kernel


def many(body: Body, most: int) -> Callable[..., None]:
    """A block searches a table for its Map, and takes a chunk of it: in vectors, and what is left element by element.

    `addresses` has each Map's operands and results in turn. `extents` has a word for each of `most` Maps: its first
    block in the high half, and below that its length, and last a bit that says whether it is aligned.
    """
    lanes, chunk, rounds = body.lanes, THREADS * body.depth * body.lanes, (most - 1).bit_length()
    in_vectors, singly = _mapper(body), _mapper(body._replace(lanes=1, depth=1))
    reads, writes = ([access.dtype for access in accesses] for accesses in (body.reads, body.writes))
    dtypes = [*reads, *writes]
    operands, results = (
        (tuple(places), tuple(dtypes[place] for place in places))
        for places in (range(len(reads)), range(len(reads), len(dtypes)))
    )
    width = len(dtypes)

    @cuda.jit(device=True)
    def cursor(place: int, dtype: str, addresses: Any, number: int, start: int) -> Cursor:
        data = pointer_to(dtype, entry(addresses, number * width + place))
        return Cursor(data + start, (int64(THREADS * lanes),), int64(1))

    @cuda.jit
    def kernel(addresses: Any, extents: Any, numbers: Any) -> None:
        number = 0
        for bit in range(rounds):
            further = min(number + (1 << rounds - 1 - bit), most - 1)
            if entry(extents, further) >> 32 <= cuda.blockIdx.x:
                number = further
        extent = entry(extents, number)
        first, length = (cuda.blockIdx.x - int32(extent >> 32)) * chunk, int32(extent) >> 1
        whole = length // lanes * lanes if extent & 1 else 0
        start = first + cuda.threadIdx.x * lanes
        sources = each(cursor, operands, addresses, number, start)
        targets = each(cursor, results, addresses, number, start)
        in_vectors(sources, targets, numbers, THREADS * lanes, whole - start)
        for start in range(max(first, whole) + cuda.threadIdx.x, min(first + chunk, length), THREADS):
            singly(
                each(cursor, operands, addresses, number, start),
                each(cursor, results, addresses, number, start),
                numbers,
                1,
                1,
            )

    return kernel
