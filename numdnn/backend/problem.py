"""Problem: one validated piece of work, as dispatch, logs, tests and benchmarks all see it."""

from __future__ import annotations

import math
import typing
from collections.abc import Collection, Iterator, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, ClassVar, Self

from .. import _ops
from .._errors import ArgumentError
from ._rules import Pattern, require
from .activations import KINDS, Activation
from .expr import Expr
from .tensor import Tensor, Tensors, is_addressable, overlaps_itself

PRECISIONS = ("default", "strict", "tf32")

_KINDS: dict[str, type[Problem]] = {}
_NESTED = "|"  # Stands for the spaces of a problem that is a field of another.


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Frozen, hashable, printable and parseable. Its tensors are never empty.

    A field added in a later release has a default that means "as before", and names the contract's next revision:
    `field(default=0, metadata={"since": 2})`. A problem added to a released family sets `since` likewise.
    """

    op: ClassVar[str]
    outputs: ClassVar[tuple[str, ...]]  # The tensors that it writes.
    since: ClassVar[int] = 1

    def __init_subclass__(cls) -> None:
        if "op" in vars(cls):
            _KINDS[cls.op] = cls

    @property
    def family(self) -> str:
        """The name of its module in `numdnn.backend.problems`. Backends name their modules alike."""
        return family_of(type(self))

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By field. Those in a tuple are `field.0`, `field.1` and so on."""
        found = {}
        for name, value in self.used_fields():
            if isinstance(value, Tensor):
                found[name] = value
            elif isinstance(value, Tensors):
                found |= {f"{name}.{place}": tensor for place, tensor in enumerate(value)}
        return found

    def writes(self, name: str) -> bool:
        """Whether one of `tensors` is an output."""
        return name.partition(".")[0] in self.outputs

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        """With these in place of the `tensors` of the same names."""
        changes: dict[str, Any] = {name: tensor for name, tensor in tensors.items() if "." not in name}
        for name in {name.partition(".")[0] for name in tensors.keys() - changes.keys()}:
            changes[name] = Tensors(tensors.get(f"{name}.{at}", old) for at, old in enumerate(getattr(self, name)))
        return replace(self, **changes)

    @property
    def flops(self) -> int:
        """Multiplications and additions by the textbook formula; 0 where memory alone sets the limit."""
        return 0

    @property
    def bytes_moved(self) -> int:
        """The traffic of reading or writing each tensor once."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def used_fields(self) -> Iterator[tuple[str, Any]]:
        """The fields that differ from their defaults."""
        for entry in fields(self):
            value = getattr(self, entry.name)
            if entry.default is MISSING or value != entry.default:
                yield entry.name, value

    def without_function(self) -> tuple[Problem, Problem] | None:
        """If its activation is a function: the problem without that, and the Map that then finishes the work.

        :meta private:
        """
        return None

    def restatements(self) -> list[Any]:
        """The same work as problems of other kinds, the most apt first, for backends and records that lack this one.

        :meta private:
        """
        return []

    def ranges(self) -> dict[str, tuple[int, int]]:
        """The least and the greatest value of each tensor of indices. On the host, the core checks them.

        :meta private:
        """
        return {}

    def __str__(self) -> str:
        return " ".join([self.op, *(f"{name}={value}".replace(" ", _NESTED) for name, value in self.used_fields())])

    @staticmethod
    def parse(text: str) -> Problem:
        """The inverse of `str`. Each tensor lies in a buffer named after its field.

        A line may have been edited, and kernels trust their problems, so one whose parts disagree is refused.
        """
        op, *words = text.split() or [""]
        kind = problem_kinds().get(op)
        if kind is None:
            raise ArgumentError(f"unknown problem {op!r}; known: {', '.join(sorted(_KINDS))}")
        hints, values = typing.get_type_hints(kind), {}
        for word in words:
            name, _, written = word.partition("=")
            if name not in {entry.name for entry in fields(kind)}:
                raise ArgumentError(f"problem {op} has no field {name!r}")
            if name in values:
                raise ArgumentError(f"problem {op} has {name} twice")
            try:
                values[name] = _parse_value(hints[name], written)
            except ValueError as error:
                raise ArgumentError(f"cannot read {word!r}: {error}") from None
        missing = [entry.name for entry in fields(kind) if entry.default is MISSING and entry.name not in values]
        if missing:
            raise ArgumentError(f"problem {op} lacks {', '.join(missing)}")
        problem = kind(**values)
        problem = problem.with_tensors({name: replace(t, buffer=name) for name, t in problem.tensors.items()})
        try:
            for name, value in (dict(problem.used_fields()) | problem.tensors).items():
                _check_field(name, value, problem.writes(name), op in ("conv", "matmul"))
            problem._check()
        except ValueError as error:
            raise ArgumentError(f"problem {op} is inconsistent: {error}") from None
        return problem

    def _check(self) -> None:
        """Raise ValueError unless the fields agree as the class says. Only `parse` needs it: an op builds them so."""
        raise NotImplementedError

    def _expect(self, names: str, shape: Pattern | None, dtypes: Collection[str], dense: bool = False) -> None:
        """Those of the named tensors that are present must have this shape, if it is given, and one of these dtypes."""
        for name in names.split():
            if (tensor := getattr(self, name)) is None:
                continue
            if shape is not None:
                agree = all(size in (None, own) for size, own in zip(shape, tensor.shape, strict=False))
                wanted = ",".join("any" if size is None else str(size) for size in shape)
                require(agree and tensor.ndim == len(shape), f"{name}={tensor} must have the shape [{wanted}]")
            require(tensor.dtype in dtypes, f"{name}={tensor} must be {' or '.join(dict.fromkeys(dtypes))}")
            require(not dense or tensor.is_dense(), f"{name}={tensor} must be dense")


def family_of(kind: type[Problem]) -> str:
    return kind.__module__.removesuffix(".problems").rpartition(".")[2]


def fields_of(kind: type[Problem], revision: float = math.inf) -> str:
    """The fields that a problem has in a revision of the contract, as `Backend.understands` lists them."""
    return " ".join(entry.name for entry in fields(kind) if max(kind.since, entry.metadata.get("since", 1)) <= revision)


def kind_of(op: str) -> type[Problem]:
    """As `problem_kinds()[op]`, but it imports nothing for a problem that has been seen."""
    return _KINDS.get(op) or problem_kinds()[op]


def problem_kinds() -> dict[str, type[Problem]]:
    """Every kind of problem, by its `op`."""
    for family in _ops.families("problems"):
        _ops.part(family, "problems")
    return _KINDS


def _check_field(name: str, value: Any, written: bool, takes_function: bool) -> None:
    if isinstance(expr := value.function if isinstance(value, Activation) else value, Expr):
        formulas = {term.detail for term in expr.terms() if term.op in ("activate", "slope")}
        require(formulas <= {Activation(kind).formula for kind in KINDS}, f"{name} has an unknown activation")
    if isinstance(value, Tensor):
        require(value.size and is_addressable(value), f"{name}={value} is empty, or too large to address")
        require(value.alignment >= value.itemsize, f"{name}={value} is not aligned to its elements")
        require(not (written and overlaps_itself(value)), f"{name}={value} is written, and overlaps itself")
    elif isinstance(value, Activation) and value.function:
        require(takes_function, f"{name} cannot be a function")
    elif name == "value":
        require(not math.isnan(value), f"{name}={value} must be a number")
    elif isinstance(value, float | Activation):
        require(
            math.isfinite(value.parameter if isinstance(value, Activation) else value), f"{name}={value} must be finite"
        )
    require(name != "precision" or value in PRECISIONS, f"{name}={value} must be one of {', '.join(PRECISIONS)}")
    require(name != "eps" or value >= 0, f"{name}={value} must not be negative")


def _parse_value(hint: Any, text: str) -> Any:
    kind = next((option for option in typing.get_args(hint) if option is not type(None)), hint)
    if kind is bool:
        if text not in ("True", "False"):
            raise ValueError("expected True or False")
        return text == "True"
    value = getattr(kind, "parse", kind)(text.replace(_NESTED, " ") if kind is Problem else text)
    if kind is Activation and Activation.parse(str(value)) != value:
        raise ValueError("expected a number, and only after an activation that takes one")
    return value
