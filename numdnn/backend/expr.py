"""Expr: a small tree of elementwise arithmetic, which problems carry and backends compile."""

from __future__ import annotations

import ast
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .tensor import COMPUTED, FLOAT8, FLOATS, accumulator_dtype

if TYPE_CHECKING:
    from .activations import Activation

TYPES = ("bool", "int64", "float32", "float64")  # That terms are computed in. Each holds the values of those before.


class Primitive(NamedTuple):
    arity: int
    lowest: str  # Its arguments are promoted to one type, and at least to this one.
    highest: str = "float64"
    is_test: bool = False  # It gives a bool.


def _each(names: str, primitive: Primitive) -> dict[str, Primitive]:
    return dict.fromkeys(names.split(), primitive)


# Each means what NumPy's function of that name does. Integers wrap, and dividing one by 0 gives 0.
PRIMITIVES = {
    **_each("negative absolute sign", Primitive(1, "int64")),
    **_each("add subtract multiply maximum minimum floor_divide remainder fmod", Primitive(2, "int64")),
    **_each("sqrt exp expm1 log log2 log1p sin cos erf floor ceil rint trunc", Primitive(1, "float32")),
    **_each("divide power copysign arctan2", Primitive(2, "float32")),
    **_each("less less_equal equal not_equal", Primitive(2, "int64", is_test=True)),
    **_each("bitwise_and bitwise_or bitwise_xor", Primitive(2, "bool", "int64")),
    **_each("left_shift right_shift", Primitive(2, "int64", "int64")),
    "invert": Primitive(1, "bool", "int64"),
    "where": Primitive(3, "bool"),
    "named": Primitive(1, "bool"),  # Its argument. The detail keeps a number apart from others that are equal today.
    # The two functions of an activation's `formula`, which is the term's detail.
    "activate": Primitive(3, "float32"),
    "slope": Primitive(4, "float32"),
}

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIXING = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_BITS = 24  # Of a float32's significand.

_made: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_making = threading.RLock()


def type_for(dtype: str) -> str:
    """The type in which an array's elements are computed on."""
    return accumulator_dtype(dtype) if dtype in (*FLOATS, FLOAT8) else "bool" if dtype == "bool" else "int64"


class Expr:
    """Equal trees are one object, so comparing is quick, and a term that is used twice is computed once.

    `op` is a primitive, or one of these:

    operand: the element of the problem's input number `detail`.
    number: the value `detail`. Kernels take it at run time.
    index: the element's place in the problem's shape, counted with the last axis fastest.
    cast: its argument as an array of dtype `detail` would hold it.
    together: several results.
    """

    __slots__ = ("__weakref__", "arguments", "detail", "op", "type")
    op: str
    type: str
    arguments: tuple[Expr, ...]
    detail: Any

    def __new__(cls, op: str, type: str, arguments: tuple[Expr, ...] = (), detail: Any = None) -> Expr:
        key = (op, type, arguments, repr(detail))  # As numbers, 0.0 is -0.0, and NaN is not itself.
        with _making:
            if (self := _made.get(key)) is None:
                _made[key] = self = super().__new__(cls)
                self.op, self.type, self.arguments, self.detail = op, type, arguments, detail
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """As a list, since a tree may be deeper than Python's stack."""
        places = {term: place for place, term in enumerate(self.terms())}
        return _rebuilt, ([(t.op, t.type, [places[argument] for argument in t.arguments], t.detail) for t in places],)

    @property
    def results(self) -> tuple[Expr, ...]:
        return self.arguments if self.op == "together" else (self,)

    def terms(self) -> list[Expr]:
        """Each distinct term, after its arguments."""
        done: dict[Expr, None] = {}
        pending = [self]
        while pending:
            if waiting := [argument for argument in pending[-1].arguments if argument not in done]:
                pending += reversed(waiting)
            else:
                done[pending.pop()] = None
        return list(done)

    def rewritten(self, rule: Callable[[Expr], Expr]) -> Expr:
        """With `rule` applied to each term, from the leaves up. It must keep the term's type."""
        new: dict[Expr, Expr] = {}
        for term in self.terms():
            new[term] = rule(Expr(term.op, term.type, tuple(new[argument] for argument in term.arguments), term.detail))
        return new[self]

    def given(self, operands: Mapping[int, Expr]) -> Expr:
        """With these in place of the operands of their numbers."""
        return self.rewritten(lambda term: operands.get(term.detail, term) if term.op == "operand" else term)

    def __add__(self, other: Term) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Term) -> Expr:
        return apply("subtract", self, other)

    def __mul__(self, other: Term) -> Expr:
        return apply("multiply", self, other)

    def __truediv__(self, other: Term) -> Expr:
        return apply("divide", self, other)

    def __rsub__(self, other: Term) -> Expr:
        return apply("subtract", other, self)

    def __rtruediv__(self, other: Term) -> Expr:
        return apply("divide", other, self)

    def __neg__(self) -> Expr:
        return apply("negative", self)

    def __lt__(self, other: Term) -> Expr:
        return apply("less", self, other)

    def __le__(self, other: Term) -> Expr:
        return apply("less_equal", self, other)

    def __gt__(self, other: Term) -> Expr:
        return apply("less", other, self)

    def __ge__(self, other: Term) -> Expr:
        return apply("less_equal", other, self)

    def __abs__(self) -> Expr:
        return apply("absolute", self)

    def __and__(self, other: Term) -> Expr:
        return apply("bitwise_and", self, other)

    def __or__(self, other: Term) -> Expr:
        return apply("bitwise_or", self, other)

    def __xor__(self, other: Term) -> Expr:
        return apply("bitwise_xor", self, other)

    def __invert__(self) -> Expr:
        return apply("invert", self)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        """Such as `multiply(float32[0],float32(0.25))`. A shared term is named where it first stands."""
        uses = Counter(argument for term in self.terms() for argument in term.arguments)
        names: dict[Expr, str] = {}
        words, pending = [], list[Expr | str]([self])
        while pending:
            if isinstance(term := pending.pop(), str) or term in names:
                words.append(term if isinstance(term, str) else names[term])
            elif not term.arguments:
                leaves = {"operand": f"{term.type}[{term.detail}]", "index": "index"}
                words.append(leaves.get(term.op, f"{term.type}({term.detail})"))
            else:
                head = term.detail if term.op == "cast" else f"{term.op}.{term.detail}" if term.detail else term.op
                shared = uses[term] > 1
                words.append(f"({names.setdefault(term, f't{len(names)}')}:={head}(" if shared else f"{head}(")
                listed = [part for argument in term.arguments for part in (",", argument)][1:]
                pending += ["))" if shared else ")", *reversed(listed)]
        return "".join(words)

    @staticmethod
    def parse(text: str) -> Expr:
        """The inverse of `repr`. Raises ValueError."""
        try:
            return _read(ast.parse(text, mode="eval").body, {"index": INDEX})
        except (SyntaxError, LookupError, TypeError, RecursionError) as error:
            raise ValueError(f"expected an expression: {error}") from None


Term = Expr | float  # A plain number takes the type of the terms beside it.

INDEX = Expr("index", "int64")


def operand(place: int, dtype: str) -> Expr:
    return Expr("operand", type_for(dtype), detail=place)


def number(value: float, dtype: str) -> Expr:
    kind = type_for(dtype)
    return Expr("number", kind, detail={"bool": bool, "int64": int}.get(kind, float)(value))


def cast(term: Expr, dtype: str) -> Expr:
    """Floats round to nearest even. Towards integers they are truncated, or -2**63 past int64. Integers wrap."""
    return term if dtype == term.type else Expr("cast", type_for(dtype), (term,), dtype)


def together(*results: Expr) -> Expr:
    return results[0] if len(results) == 1 else Expr("together", "", results)


def apply(op: str, *arguments: Term, detail: str | None = None) -> Expr:
    """A primitive of these, promoted to one type. Raises TypeError if it does not take that type."""
    arity, lowest, highest, is_test = PRIMITIVES[op]
    conditions, values = (arguments[:1], arguments[1:]) if op == "where" else ((), arguments)
    kind = max(lowest, *map(_type_of, values), key=TYPES.index)
    if len(arguments) != arity or TYPES.index(kind) > TYPES.index(highest):
        raise TypeError(f"{op} cannot take {', '.join(map(_type_of, arguments))}")
    promoted = (*(_as(term, "bool") for term in conditions), *(_as(term, kind) for term in values))
    return Expr(op, "bool" if is_test else kind, promoted, detail)


def where(condition: Term, chosen: Term, other: Term) -> Expr:
    return apply("where", condition, chosen, other)


def activated(activation: Activation, x: Expr) -> Expr:
    if activation.function:
        return activation.function.given({0: x})
    return apply("activate", x, *activation.arguments, detail=activation.formula)


def sloped(activation: Activation, dy: Expr, x: Expr) -> Expr:
    """`dy` times the slope of a built-in activation at `x`."""
    return apply("slope", dy, x, *activation.gradient_arguments, detail=activation.formula)


def separated(expr: Expr, first: int) -> tuple[Expr, tuple[Expr, ...]]:
    """The structure, which is a kernel's key, and the numbers that are its operands from `first` on.

    Each use of a number is an operand, so the structure is the same when two numbers happen to be equal.
    """
    numbers: list[Expr] = []
    new: dict[Expr, Expr] = {}

    def used(term: Expr) -> Expr:
        if term.op != "number":
            return new[term]
        numbers.append(term)
        return operand(first + len(numbers) - 1, term.type)

    for term in expr.terms():
        new[term] = Expr(term.op, term.type, tuple(map(used, term.arguments)), term.detail)
    return used(expr), tuple(numbers)


def uniform(seed: Expr) -> Expr:
    """A float32 from 0 up to 1, by SplitMix64 of an int64 seed and the element's index."""
    bits = seed + (INDEX + 1) * _GOLDEN
    for shift, factor in _MIXING:
        high = apply("bitwise_and", apply("right_shift", bits, shift), (1 << 64 - shift) - 1)
        bits = apply("bitwise_xor", bits, high) * factor
    return apply("bitwise_and", apply("right_shift", bits, 64 - _BITS), (1 << _BITS) - 1) * 2.0**-_BITS


def _rebuilt(rows: list[tuple[str, str, list[int], Any]]) -> Expr:
    terms: list[Expr] = []
    for op, kind, places, detail in rows:
        terms.append(Expr(op, kind, tuple(terms[place] for place in places), detail))
    return terms[-1]


def _type_of(term: Term) -> str:
    if isinstance(term, Expr):
        return term.type
    return "bool" if isinstance(term, bool) else "int64" if isinstance(term, int) else "float32"


def _as(term: Term, kind: str) -> Expr:
    return cast(term, kind) if isinstance(term, Expr) else number(term, kind)


def _read(node: ast.expr, names: dict[str, Expr]) -> Expr:
    match node:
        case ast.Name(name):
            return names[name]
        case ast.NamedExpr(ast.Name(name), value):
            return names.setdefault(name, _read(value, names))
        case ast.Subscript(ast.Name(kind), ast.Constant(int(place))) if kind in TYPES:
            return operand(place, kind)
        case ast.Call(ast.Name(kind), [value]) if kind in COMPUTED:
            if (literal := ast.unparse(value)).lstrip("-") in ("inf", "nan"):
                return number(float(literal), kind)
            if isinstance(value, ast.Constant | ast.UnaryOp):
                return number(ast.literal_eval(value), kind)
            return cast(_read(value, names), kind)
        case ast.Call(ast.Name("together"), values):
            return together(*(_read(value, names) for value in values))
        case ast.Call(function, values):
            op, _, detail = ast.unparse(function).partition(".")
            return apply(op, *(_read(value, names) for value in values), detail=detail or None)
    raise ValueError(f"{ast.unparse(node)} is no term")
