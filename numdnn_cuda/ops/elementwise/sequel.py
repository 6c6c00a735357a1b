"""Sequel: the elementwise part of a Chain, as the kernels of its first problem take it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from numdnn.backend import Expr, Planner, Tensor, Tensors, expr
from numdnn.backend.problems.chain import Chain
from numdnn.backend.problems.elementwise import Map, Reduce

from ...arguments import Long, Null
from .geometry import Ending, Finish, Span, steps_of
from .work import Work, is_index, strided

_MOST_ARRAYS, _MOST_AXES = 8, 6  # More would leave the first problem too few registers.
_DEPTH, _BYTES = 4, 128  # The most vectors of an array, and bytes of all, that a thread has under way.


class Sequel(NamedTuple):
    work: Work  # Operand 0 of its structure is the link, which is not among its operands.
    link: str  # Its dtype.
    total: Tensor | None  # The columns' sums, which are the structure's last result, and not among the work's.
    lanes: int  # The most that its arrays allow.

    @classmethod
    def of(cls, problem: Chain) -> Sequel | None:
        then, shape = problem.then, problem.shape
        results, terms = zip(
            *sorted(zip(then.results, then.expr.results, strict=True), key=lambda r: r[0].shape != shape), strict=True
        )
        work = Work.of(expr.together(*terms), then.inputs, results)
        total = None if results[-1].shape == shape else results[-1]
        place, lanes = next(k for k, t in enumerate(work.operands) if t is then.inputs[0]), work.full_lanes()
        is_light = len(work.tensors) <= _MOST_ARRAYS and len(shape) <= _MOST_AXES and work.fits_parameters()
        has_runs = all(t.has_vectors(-1, lanes) or not t.strides[-1] for t in work.tensors if not is_index(t))
        is_single = all(term.type != "float64" for term in then.expr.terms()) and lanes >= 4
        if not (is_light and has_runs and is_single) or (total and terms[-1].type != "float32"):
            return None

        def leading(term: Expr) -> Expr:
            is_moved = term.op == "operand" and term.detail <= place
            return expr.operand((term.detail + 1) % (place + 1), term.type) if is_moved else term

        operands = work.operands[:place] + work.operands[place + 1 :]
        work = Work(work.structure.rewritten(leading), work.numbers, operands, work.results)
        return cls(work, problem.link.dtype, total and total.reshape(total.size), lanes)

    def finish(self, lanes: int) -> Finish:
        body = self.work.body(lanes, range(len(self.work.shape) - 1), _BYTES, _DEPTH)
        return Finish(body._replace(writes=body.writes[: self._stored]), self.link, self.total is not None)

    def ending(self, parts: Tensor | None) -> Ending:
        work, rank = self.work, len(self.work.shape) - 1
        operands, results = (
            tuple(strided(t, (Long(t.strides[-1]),), steps_of(t.strides[:-1], rank)) for t in tensors)
            for tensors in (work.operands, work.results[: self._stored])
        )
        return Ending(operands, results, work.numbers, Span.of(work.shape[:-1], rank), parts or Null("float32"))

    @property
    def _stored(self) -> int:
        return len(self.work.results) - (self.total is not None)


def add_up(plan: Planner, sums: Iterable[tuple[Tensor | None, Tensor | None]]) -> None:
    """Sum the rows of each matrix of parts into its vector, all in one problem. The absent ones are left out."""
    if pairs := [(parts, total.reshape(1, total.size)) for parts, total in sums if parts and total]:
        inputs, results = map(Tensors, zip(*pairs, strict=True))
        terms = expr.together(*(expr.operand(place, parts.dtype) for place, parts in enumerate(inputs)))
        plan.run((Reduce if inputs[0].shape[0] > 1 else Map)(inputs=inputs, results=results, expr=terms))
