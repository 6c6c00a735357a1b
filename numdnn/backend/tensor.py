"""Tensor: what is known of an array before its address is."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from .._errors import ArgumentError

Shape = tuple[int, ...]
Order = tuple[int, ...]  # Axes from the outermost in memory to the innermost.

CHANNELS_FIRST: Order = (0, 1, 2, 3, 4)
CHANNELS_LAST: Order = (0, 2, 3, 4, 1)

FLOATS = ("float32", "float16", "bfloat16", "float64")
FLOAT8 = "float8_e4m3fn"  # It is only copied, converted, and read or written by the quantised ops.
ITEMSIZES = {
    "float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, FLOAT8: 1,
    "int64": 8, "int32": 4, "int8": 1, "uint8": 1, "bool": 1,
}  # fmt: skip
COMPUTED = tuple(dtype for dtype in ITEMSIZES if dtype != FLOAT8)  # The dtypes of an Expr.
MAX_ALIGNMENT = 16  # Bytes. No kernel gains from knowing more, and each class is another plan.
MAX_BYTES = 2**62  # Of one array, so that the sum of two offsets fits 64 bits.
MAX_AXES = 64  # As in NumPy.

_FLOAT32_TERMS = 256  # Equal terms all round the same way, and more of them may be off by over 32 eps.
_TEXT = re.compile(r"([a-z0-9_]+)\[([0-9,]*)\]:\[([-0-9,]*)\](?:@(1|2|4|8))?(!)?")


def accumulator_dtype(dtype: str) -> str:
    """The type in which values of `dtype` are computed on."""
    return "float64" if dtype == "float64" else "float32"


def sum_dtype(dtype: str, terms: int) -> str:
    """The type in which so many values of `dtype` may be added one after another, and not drift."""
    return "float64" if terms > _FLOAT32_TERMS else accumulator_dtype(dtype)


def alignment_of(address: int) -> int:
    """The largest power of two, up to MAX_ALIGNMENT, that divides `address`."""
    address |= MAX_ALIGNMENT
    return address & -address


def dense_strides(shape: Sequence[int], order: Order | None = None) -> Shape:
    """The strides, in elements, of an array without gaps."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


@dataclass(frozen=True, slots=True)
class Tensor:
    """A strided view of a named buffer.

    Strides count elements and may be negative or zero. An axis of size 1 always has stride 0, so
    that equal layouts compare equal. `buffer` and `offset` (bytes) say where the first element
    will be; they take no part in comparison. The methods return views of the same buffer.
    """

    shape: Shape
    strides: Shape
    dtype: str
    alignment: int = MAX_ALIGNMENT  # Of the first element's address, in bytes.
    constant: bool = False  # The values never change, so packed forms may be kept.
    buffer: Hashable = field(default=None, compare=False)
    offset: int = field(default=0, compare=False)

    def __post_init__(self) -> None:
        strides = tuple(0 if size == 1 else step for size, step in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that hold the elements, as a half-open range relative to the first element."""
        if not self.size:
            return 0, 0
        reaches = [(size - 1) * step * self.itemsize for size, step in zip(self.shape, self.strides, strict=True)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + self.itemsize

    @property
    def order(self) -> Order:
        """The axes by falling stride. Those of stride 0 keep their place."""
        moving = [axis for axis, step in enumerate(self.strides) if step]
        ranked = iter(sorted(moving, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(ranked) if step else axis for axis, step in enumerate(self.strides))

    @property
    def channels_last(self) -> bool:
        """Whether axis 1 moves faster than every spatial axis, or is the only one that moves."""
        if self.shape[1] == 1:
            return False
        if all(size == 1 for size in self.shape[2:]):
            return True
        return self.strides[1] != 0 and all(abs(self.strides[1]) < abs(s) for s in self.strides[2:] if s)

    def is_dense(self, order: Order | None = None) -> bool:
        """Whether the elements lie in `order` (by default, as the axes are given) without gaps."""
        dense = dense_strides(self.shape, order)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, dense, strict=True))

    def has_vectors(self, axis: int, lanes: int) -> bool:
        """Whether `axis` divides into runs of `lanes` adjacent elements, each aligned to its size."""
        others = (step for other, step in enumerate(self.strides) if other != axis % self.ndim)
        return lanes == 1 or (
            self.strides[axis] == 1
            and self.shape[axis] % lanes == 0
            and self.alignment >= min(lanes * self.itemsize, MAX_ALIGNMENT)
            and all(step % lanes == 0 for step in others)
        )

    def view(self, shape: Sequence[int], strides: Sequence[int], start: int = 0) -> Tensor:
        """Any view of the buffer, beginning `start` elements after this one. Nothing is checked."""
        shift = start * self.itemsize
        alignment = min(self.alignment, alignment_of(shift))
        return replace(
            self, shape=tuple(shape), strides=tuple(strides), alignment=alignment, offset=self.offset + shift
        )

    def permute(self, *axes: int) -> Tensor:
        return self.view([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> Tensor:
        """`count` indices of `axis` from `start` on. `step` may be negative."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.view(shape, strides, start * self.strides[axis] if count else 0)

    def broadcast(self, shape: Sequence[int]) -> Tensor:
        """Stretch the axes of size 1 to `shape`, adding leading axes as needed."""
        return self.view(shape, (0,) * (len(shape) - self.ndim) + self.strides)

    def try_reshape(self, shape: Sequence[int]) -> Tensor | None:
        """The same elements, read in the same sequence, as `shape`; None if that takes a copy."""
        if not self.size:
            return self.view(shape, dense_strides(shape))
        (runs,) = coalesce(self)
        pending = list(zip(runs.shape, runs.strides, strict=True))
        strides, left, step = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, step = pending.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return self.view(shape, strides[::-1])

    def reshape(self, *shape: int) -> Tensor:
        """Like `try_reshape`, where a view is known to exist."""
        view = self.try_reshape(shape)
        if view is None:
            raise ArgumentError(f"shape {self.shape} with strides {self.strides} cannot be viewed as {shape}")
        return view

    def __str__(self) -> str:
        shape, strides = (",".join(map(str, values)) for values in (self.shape, self.strides))
        alignment = "" if self.alignment == MAX_ALIGNMENT else f"@{self.alignment}"
        return f"{self.dtype}[{shape}]:[{strides}]{alignment}{'!' if self.constant else ''}"

    @classmethod
    def parse(cls, text: str) -> Tensor:
        """The inverse of `str`: `dtype[shape]:[strides]`, then `@alignment` and `!` (constant) if they apply."""
        match = _TEXT.fullmatch(text)
        if match is None or match[1] not in ITEMSIZES:
            raise ValueError("expected dtype[shape]:[strides]")
        shape, strides = (tuple(map(int, part.split(","))) if part else () for part in (match[2], match[3]))
        if len(shape) != len(strides):
            raise ValueError("shape and strides differ in length")
        return cls(shape, strides, match[1], int(match[4] or MAX_ALIGNMENT), bool(match[5]))


class Tensors(tuple[Tensor, ...]):
    """Any number of tensors, in one field of a problem."""

    def __str__(self) -> str:
        return ";".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Tensors:
        return cls(map(Tensor.parse, filter(None, text.split(";"))))


def is_addressable(tensor: Tensor) -> bool:
    """Whether its axes, and its offsets with or without gaps, are within the limits. An empty axis hides nothing."""
    (low, high), dense = tensor.span, math.prod(filter(None, tensor.shape)) * tensor.itemsize
    return tensor.ndim <= MAX_AXES and max(dense, high - low) <= MAX_BYTES


def overlaps_itself(tensor: Tensor) -> bool:
    """False when each axis steps past all the faster ones, as in any sliced or transposed dense array."""
    reach = 0
    for step, size in sorted(zip(map(abs, tensor.strides), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return tensor.size > 0
        reach += step * (size - 1)
    return False


def coalesce(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Tensors of one shape, with neighbouring axes merged where all allow it. At least one axis stays."""
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis, size in enumerate(tensors[0].shape):
        if size == 1:
            continue
        strides = [tensor.strides[axis] for tensor in tensors]
        if steps and steps[-1] == [step * size for step in strides]:
            sizes[-1], steps[-1] = sizes[-1] * size, strides
        else:
            sizes.append(size)
            steps.append(strides)
    return tuple(t.view(sizes or [1], [axis[i] for axis in steps] or [0]) for i, t in enumerate(tensors))
