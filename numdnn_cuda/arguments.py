"""What a kernel can be passed. Its parameters take their types from the values at its launch.

A Tensor arrives as a pointer, an int as int32, and a tuple, named or not, as one of the same form.
`as_numba_would` turns the arguments of an ordinary kernel into these.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numdnn import ArgumentError, ArgumentTypeError, UnsupportedError
from numdnn.backend import Expr, Tensor

from .tensor_map import TensorMap

Signature = tuple[Any, ...]  # The arguments with each leaf replaced by its type's name.

INT32_MAX = 2**31 - 1
MAX_COUNT = 2**31 - 2**24  # A loop's last round, or a tile's last row, reaches past its count and must not wrap.
PARAMETER_WORDS = 512  # A kernel's parameters have 4 KB.


def check_counts(*counts: int) -> None:
    """For the int32 arguments of a kernel, and for what it works out from them in 32 bits."""
    for count in counts:
        if abs(count) > MAX_COUNT:
            raise UnsupportedError(f"a size or count of {count} is beyond this CUDA kernel's 32-bit indices")


class Long(int):
    """An int64: a stride or a count of elements."""


def narrow(stride: int) -> int:
    """A stride as int32, which is cheaper to multiply by. The rare one that does not fit compiles another kernel."""
    return stride if abs(stride) <= MAX_COUNT else Long(stride)


class Single(float):
    """A float32. A plain float is a float64."""


def real(value: float, dtype: str) -> float:
    """A scalar for a kernel on data of `dtype`."""
    return float(value) if dtype == "float64" else Single(value)


def passed(number: Expr) -> Any:
    """One of the numbers that `separated` takes out of an Expr."""
    return {"bool": bool, "int64": Long, "float32": Single, "float64": float}[number.type](number.detail)


@dataclass(frozen=True)
class Table:
    """Addresses or int64 that are passed by value, and that a kernel can index at run time, with `entry`."""

    items: tuple[Tensor, ...] | tuple[int, ...]


@dataclass(frozen=True)
class Null:
    """A null pointer, for an array that is absent."""

    dtype: str


def optional(tensor: Tensor | None, dtype: str) -> Any:
    return Null(dtype) if tensor is None else tensor


class Divisor(NamedTuple):
    """A run-time divisor with what `divmod` needs to divide an int32 by multiplying."""

    value: int
    magic: int
    shift: int

    @classmethod
    def of(cls, value: int) -> Any:
        shift = (value - 1).bit_length()
        magic = (2**32 * (2**shift - value)) // value + 1
        return cls(value, magic - 2**32 * (magic > INT32_MAX), shift)

    def __rdivmod__(self, number: int) -> tuple[int, int]:
        """What a kernel's `divmod(number, divisor)` computes."""
        quotient = ((number * (self.magic % 2**32) >> 32) + number) >> self.shift
        return quotient, number - quotient * self.value


class Box(int):
    """A count of blocks or of threads that lie along several axes."""

    axes: tuple[int, int, int]

    @classmethod
    def of(cls, x: int, y: int = 1, z: int = 1) -> Box:
        box = cls(x * y * z)
        box.axes = x, y, z
        return box


def axes_of(count: int) -> tuple[int, int, int]:
    return count.axes if isinstance(count, Box) else (count, 1, 1)


class Array(NamedTuple):
    """A Tensor that arrives as an array."""

    data: Tensor
    shape: tuple[Long, ...]
    strides: tuple[Long, ...]


class Absent(NamedTuple):
    """It arrives as None."""


def as_numba_would(value: Any) -> Any:
    """An argument with the type that stock Numba gives it. A Tensor stands for an array."""
    if isinstance(value, Tensor):
        return Array(value, tuple(map(Long, value.shape)), tuple(map(Long, value.strides)))
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(as_numba_would, value))
    if value is None:
        return Absent()
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ArgumentError(f"a kernel's argument of {value} does not fit 64 bits")
    for given, kind in _SCALARS:
        if isinstance(value, given):
            return kind(value)
    raise ArgumentTypeError(
        f"a kernel takes Tensors, None, bool, int, float, numpy.int32, numpy.float32 and tuples of them, "
        f"not {type(value).__name__}"
    )


_SCALARS: Any = ((bool | np.bool, bool), (int | np.int64, Long), (np.int32, int), (float, float), (np.float32, Single))


def leaves(nest: Any) -> Iterator[Any]:
    if isinstance(nest, tuple):
        for item in nest:
            yield from leaves(item)
    else:
        yield nest


def items_of(argument: Any) -> tuple[Any, ...]:
    return argument.items if isinstance(argument, Table) else (argument,)


def tensors_among(arguments: list[Any]) -> list[Tensor]:
    """The tensors whose addresses a launch takes: those passed as pointers, then those behind maps."""
    maps = [argument.tensor for argument in arguments if isinstance(argument, TensorMap)]
    return [*(item for argument in arguments for item in items_of(argument) if isinstance(item, Tensor)), *maps]


def signature_of(value: Any) -> Any:
    if isinstance(value, Divisor):
        value = value._replace(magic=0)  # It is no count, and may be any int32.
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(signature_of, value))
    if isinstance(value, Tensor | Null):
        return f"{value.dtype}*"
    if isinstance(value, Table):
        return f"table{len(value.items)}"
    if type(value) is int:
        check_counts(value)
    names = {bool: "bool", int: "int32", Long: "int64", Single: "float32", float: "float64", TensorMap: "map"}
    return names[type(value)]
