"""Problems that treat each element alone. Their tensors share one shape, of any rank.

An output may be exactly one of the inputs.
"""

from dataclasses import dataclass

from ...backend._rules import require
from ...backend.expr import Expr, type_for
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, ITEMSIZES, Tensor, Tensors


@dataclass(frozen=True, kw_only=True)
class Transform(Problem):
    """`y = x * scale`, or `y += x * scale`, between any strides and dtypes.

    `y` is of a float type unless this is a plain copy. The arithmetic is float32, or float64 if
    either side is, and rounds once, to nearest even. A plain copy keeps every bit.
    """

    op = "transform"
    outputs = ("y",)

    x: Tensor
    y: Tensor
    scale: float = 1.0
    accumulate: bool = False

    @property
    def is_copy(self) -> bool:
        return self.x.dtype == self.y.dtype and self.scale == 1 and not self.accumulate

    def _check(self) -> None:
        self._expect("y", self.x.shape, ITEMSIZES if self.is_copy else FLOATS)


@dataclass(frozen=True, kw_only=True)
class Zero(Problem):
    """`y = 0`, of any dtype."""

    op = "zero"
    outputs = ("y",)

    y: Tensor

    def _check(self) -> None:
        """Any tensor can be filled."""


@dataclass(frozen=True, kw_only=True)
class Map(Problem):
    """Each of `results` is one of the results of `expr`, rounded to its own dtype. Operand `k` is `inputs[k]`.

    An input is broadcast by strides of 0. All of an element's operands are read before any of its results is written.
    """

    op = "map"
    outputs = ("results",)
    since = 2

    inputs: Tensors
    results: Tensors
    expr: Expr

    def _check(self) -> None:
        _check_terms(self.expr, self.inputs, self.results)
        require(len({t.shape for t in (*self.inputs, *self.results)}) == 1, "its tensors must share one shape")


@dataclass(frozen=True, kw_only=True)
class Reduce(Problem):
    """As Map, but a result may have size 1 on some axes, and is then the sum over those. All such share one shape.

    There is at least one input. Floats are summed in a fixed order, in the type of their term or a wider one.
    """

    op = "reduce"
    outputs = ("results",)
    since = 2

    inputs: Tensors
    results: Tensors
    expr: Expr

    def _check(self) -> None:
        _check_terms(self.expr, self.inputs, self.results)
        require(len(shapes := {t.shape for t in self.inputs}) == 1, "it needs inputs, of one shape")
        require(len(sums := {t.shape for t in self.results} - shapes) == 1, "it needs sums, of one shape")
        (whole,), (summed,) = shapes, sums
        require(all(t.dtype != "bool" for t in self.results if t.shape == summed), "a sum cannot be a bool")
        kept = len(whole) == len(summed) and all(size in (1, own) for size, own in zip(summed, whole, strict=True))
        require(kept, f"{whole} cannot be summed to {summed}")


@dataclass(frozen=True, kw_only=True)
class MapEach(Problem):
    """Many Maps of one `expr`, whose tensors stand in turn. None reads what another writes.

    Each tensor is dense and has one axis. The Maps have the same dtypes, and any lengths.
    """

    op = "map_each"
    outputs = ("results",)
    since = 2

    inputs: Tensors
    results: Tensors
    expr: Expr

    def maps(self) -> list[Map]:
        writes = len(self.expr.results)
        count = len(self.results) // writes
        reads = len(self.inputs) // count
        return [
            Map(
                inputs=Tensors(self.inputs[k * reads : (k + 1) * reads]),
                results=Tensors(self.results[k * writes : (k + 1) * writes]),
                expr=self.expr,
            )
            for k in range(count)
        ]

    def _check(self) -> None:
        count, rest = divmod(len(self.results), len(self.expr.results))
        require(count and not rest and not len(self.inputs) % count, "each Map needs the same number of tensors")
        require(all(t.ndim == 1 and t.is_dense() for t in self.tensors.values()), "each tensor must be a dense vector")
        dtypes = {tuple(t.dtype for t in each.tensors.values()) for each in self.maps()}
        require(len(dtypes) == 1, "the Maps must have the same dtypes")
        for each in self.maps():
            each._check()


def _check_terms(expr: Expr, inputs: Tensors, results: Tensors) -> None:
    for term in (term for term in expr.terms() if term.op == "operand"):
        fits = term.detail < len(inputs) and type_for(inputs[term.detail].dtype) == term.type
        require(fits, f"no input is the operand {term}")
    require(len(results) == len(expr.results), f"expr has {len(expr.results)} results, not {len(results)}")
    for term, result in zip(expr.results, results, strict=True):
        alike = term.type == type_for(result.dtype) or {term.type, result.dtype} <= set(FLOATS)
        require(alike, f"a term of {term.type} needs a cast to be stored as {result.dtype}")
