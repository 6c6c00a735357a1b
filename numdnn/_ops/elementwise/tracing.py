"""What a user's function does to its arguments, found by calling it with stand-ins.

This runs on every call, so a trace knows no dtypes and is made of plain tuples. `ufuncs` turns it into an Expr.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, NoReturn

import numpy as np

from ..._errors import ArgumentError, ArgumentTypeError, Error

# The arguments are the first values, and each step gives the next: a name, and the places of values or the `repr` of
# numbers, which unlike the numbers tells 0.0 from -0.0 and finds NaN equal to itself. The last value is the result.
Trace = tuple[tuple[Any, ...], ...]

MAX_STEPS = 500

_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "power", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "left_shift", "rshift": "right_shift",
}  # fmt: skip
_OTHERS = {
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal",
    "neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert",
}  # fmt: skip


class Element:
    """Stands for one element of an array."""

    __slots__ = ("_first", "_place", "_steps")

    def __init__(self, steps: list[tuple[Any, ...]], first: int, place: int) -> None:
        self._steps, self._first, self._place = steps, first, place

    def _step(self, name: str, *arguments: Any) -> Element:
        steps = self._steps
        if len(steps) >= MAX_STEPS:
            raise ArgumentError(f"takes more than {MAX_STEPS} steps")
        steps.append((name, *[self._spelled(argument) for argument in arguments]))
        return Element(steps, self._first, self._first + len(steps) - 1)

    def _spelled(self, value: Any) -> int | str:
        if type(value) is Element:
            if value._steps is not self._steps:
                raise ArgumentError("uses a value that it kept from another call")
            return value._place
        if type(value) not in (float, int, bool):
            value = value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
            if hasattr(value, "shape"):
                raise ArgumentTypeError("uses an array that is not one of its arguments")
            if not isinstance(value, numbers.Real):
                raise ArgumentTypeError(f"uses or returns a {type(value).__name__}, where a real number is needed")
            value = value if type(value) is bool else int(value) if isinstance(value, int) else float(value)
        if type(value) is int and not -(2**63) <= value < 2**63:
            raise ArgumentError("uses an integer beyond 64 bits")
        return repr(value)

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        if method != "__call__" or keywords:
            how = f" with {next(iter(keywords))}=" if method == "__call__" else f".{method}"
            raise ArgumentTypeError(f"cannot use np.{ufunc.__name__}{how}")
        return self.__class__.__divmod__(*arguments) if ufunc is np.divmod else self._step(ufunc.__name__, *arguments)

    def __array_function__(self, function: Any, kinds: Any, arguments: Any, keywords: Any) -> Any:
        if function is np.where and len(arguments) == 3:
            return self._step("where", *arguments)
        if function is np.clip:
            return Element.clip(*arguments, **{name.removeprefix("a_"): value for name, value in keywords.items()})
        if function in _OF_ONE and len(arguments) == 1 and not keywords:
            return self._step(_OF_ONE[function], self)
        raise ArgumentTypeError(f"cannot use np.{function.__name__} so: it has ufuncs, np.where(c, a, b) and np.clip")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return np.floor_divide(self, other), np.remainder(self, other)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        tracer = next(value for value in (self, min, max) if type(value) is Element)
        x = self if min is None else tracer._step("at_least", self, min)
        return x if max is None else tracer._step("at_most", x, max)

    def astype(self, dtype: Any) -> Element:
        return self._step(f"astype {dtype if dtype == 'bfloat16' else np.dtype(dtype)}", self)

    def __bool__(self) -> NoReturn:
        raise ArgumentTypeError(
            "branches on a value, as `if`, `while`, `and`, `or`, `not`, `min` and `max` do; "
            "use np.where, &, |, ~, np.minimum or np.maximum"
        )

    def __float__(self, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentTypeError("makes a Python number or an array of a value, as `math` does; use NumPy's ufuncs")

    __int__ = __index__ = __complex__ = __array__ = __round__ = __float__

    def __repr__(self) -> str:
        return "<an element>"


def _method(name: str, reflected: bool = False) -> Callable[..., Element]:
    if reflected:
        return lambda self, other: self._step(name, other, self)
    return lambda self, *other: self._step(name, self, *other)


_OF_ONE = {np.round: "rint", np.around: "rint", np.zeros_like: "zeros_like", np.ones_like: "ones_like"}
for _short, _name in (_OPERATORS | _OTHERS).items():
    setattr(Element, f"__{_short}__", _method(_name))
    if _short in _OPERATORS:
        setattr(Element, f"__r{_short}__", _method(_name, reflected=True))


def trace(function: Any, count: int, subject: str) -> Trace:
    """`subject` names the argument in an error."""
    if not callable(function):
        raise ArgumentTypeError(f"{subject} is a {type(function).__name__}, and must be a function")
    steps: list[tuple[Any, ...]] = []
    arguments = [Element(steps, count, place) for place in range(count)]
    try:
        result = _interpreted(function, {})(*arguments)
        if type(result) is not Element or result._place != count + len(steps) - 1 or not steps:
            arguments[0]._step("same", result)
    except Error as error:
        raise type(error)(f"{subject} {error}").with_traceback(error.__traceback__) from None
    except (TypeError, AttributeError) as error:
        raise ArgumentTypeError(f"{subject} cannot be traced on single elements: {error}") from error
    except Exception as error:
        if not type(error).__module__.startswith("numba"):
            raise
        raise ArgumentTypeError(f"{subject} calls an @njit function that is no global or local of its own") from error
    return tuple(steps)


def _interpreted(function: Any, seen: dict[int, Any]) -> Any:
    """With the Python of any @njit function in its place: itself, and those that it or its helpers name."""
    function = getattr(function, "py_func", function)
    if type(function) is not FunctionType:
        return function
    if id(function) in seen:
        return seen[id(function)]
    seen[id(function)], scope, code = function, function.__globals__, function.__code__

    def swapped(value: Any) -> Any:
        is_helper = type(value) is FunctionType or type(value).__module__.startswith("numba")
        return _interpreted(value, seen) if is_helper else value

    names = {name: new for name in code.co_names if (new := swapped(scope.get(name))) is not scope.get(name)}
    cells = function.__closure__ or ()
    closure = tuple([_cell(cell, swapped) for cell in cells])
    if names or any(new is not old for new, old in zip(closure, cells, strict=True)):
        seen[id(function)] = FunctionType(code, scope | names, None, function.__defaults__, closure)
        seen[id(function)].__kwdefaults__ = function.__kwdefaults__
    return seen[id(function)]


def _cell(cell: CellType, swapped: Callable[[Any], Any]) -> CellType:
    try:
        value = cell.cell_contents
    except ValueError:  # It is not yet assigned.
        return cell
    return cell if (new := swapped(value)) is value else CellType(new)
