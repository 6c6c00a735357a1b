"""A problem, and the Map or Reduce that takes its result before that reaches memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from ...backend._rules import require
from ...backend.expr import Expr, operand
from ...backend.planner import scratch
from ...backend.problem import Problem
from ...backend.tensor import Tensor, Tensors
from ..elementwise.problems import Map, Reduce

LINKS = {"matmul": "y", "layer_norm": "y", "layer_norm_backward": "dx"}  # The result that each problem can pass on.

_FIRST = "first."


@dataclass(frozen=True, kw_only=True)
class Chain(Problem):
    """`first`, and then `expr`, whose operand 0 is the matrix that `LINKS` names, rounded to its dtype.

    That matrix is never stored. The operands after it are `inputs`. Those and `results` have its shape, with the rows
    split into any axes. One result at most may be the sum of each column instead. Among `tensors`, those of `first`
    are `first.x` and so on.
    """

    op = "chain"
    outputs = ("results",)
    since = 2

    first: Problem
    inputs: Tensors
    results: Tensors
    expr: Expr

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the inputs, and of the results that are no sums."""
        shapes = (tensor.shape for tensor in (*self.inputs, *self.results) if tensor.size == self.link.size)
        return next(shapes, self.link.shape)

    @property
    def link(self) -> Tensor:
        """It gives only a shape and a dtype."""
        return self.first.tensors[LINKS[self.first.op]]

    @property
    def then(self) -> Map | Reduce:
        """Its first input is new scratch, which stands for the link."""
        kind = Map if all(result.shape == self.shape for result in self.results) else Reduce
        inputs = Tensors([scratch(self.shape, self.link.dtype), *self.inputs])
        return kind(inputs=inputs, results=self.results, expr=self.expr)

    @property
    def tensors(self) -> dict[str, Tensor]:
        own = {_FIRST + name: t for name, t in self.first.tensors.items() if name != LINKS.get(self.first.op)}
        return own | super().tensors

    def writes(self, name: str) -> bool:
        return self.first.writes(name.removeprefix(_FIRST)) if name.startswith(_FIRST) else super().writes(name)

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        inner = {name.removeprefix(_FIRST): t for name, t in tensors.items() if name.startswith(_FIRST)}
        outer = super().with_tensors({name: t for name, t in tensors.items() if not name.startswith(_FIRST)})
        return replace(outer, first=self.first.with_tensors(inner))

    @property
    def flops(self) -> int:
        return self.first.flops

    def _check(self) -> None:
        require(LINKS.get(self.first.op) in self.first.tensors, f"first must be one of {', '.join(LINKS)}")
        self.first._check()
        link = self.link
        require(link.ndim == 2 and link.is_dense(), f"{link} must be a dense matrix")
        require(not getattr(self.first, "accumulate", False), "first cannot accumulate")
        require(len(self.shape) > 1 and self.shape[-1] == link.shape[1], f"its tensors need the columns of {link}")
        require(operand(0, link.dtype) in self.expr.terms(), "expr must use operand 0")
        self.then._check()
        sums = [result.shape for result in self.results if result.shape != self.shape]
        require(sums in ([], [(1,) * (len(self.shape) - 1) + link.shape[1:]]), "it can have one sum, of each column")
