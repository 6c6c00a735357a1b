"""Arrays on any device, with exact strides and offsets, and with guard memory around and inside them."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from operator import mul
from string import digits
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._arrays.array import Array, wrap
from .._numbers import encode, rounded, storage
from .._ops.memory import asarray, copy, synchronize
from ..backend import Order, Tensor
from ..backend.tensor import MAX_ALIGNMENT, dense_strides

_GUARD_BYTES = 4096  # On each side.
_POISON = 0xFF  # In every byte, this is a NaN of each float type.
_ALIGNMENT = 64
_FACTORS = {"strided": 2, "flipped": -1, "broadcast": 0}  # Of a stride.
_NO_ACCESS = 0  # PROT_NONE.

_libc = ctypes.CDLL(None, use_errno=True)


def arrange(shape: Sequence[int], dtype: str, layout: str, order: Order | None = None) -> Tensor:
    """The strides, and the offset from an aligned address, that the words of `layout` describe.

    first, last, transposed: axis 1 is second or innermost in memory, or all the axes are reversed.
    permuted1, permuted2, ...: that permutation of the axes. Without one of these four words, the order is `order`.
    sliced: a part of an array that is 8 longer on axis 1, as one input of a concatenation is.
    strided: every other element of the innermost axis.
    gapped: a part of an array that is 1 longer on every axis.
    flipped: every stride is negative.
    broadcast: every stride is zero.
    gapped5, flipped5, broadcast5, ...: only the axes whose bits are set in the number.
    offset, offset2, ...: the start is 1, 2, ... elements past an aligned address.
    ending: the last element in memory ends at an aligned address.
    """
    axes, room, steps, start = tuple(range(len(shape))), list(shape), [1] * len(shape), 0
    orders = {"first": axes, "last": (*axes[:1], *axes[2:], *axes[1:2]), "transposed": axes[::-1]}
    for word in layout.split():
        kind = word.rstrip(digits)
        number = int(word.removeprefix(kind) or -1)
        chosen = [number >> axis & 1 for axis in axes]
        if kind in orders:
            order = orders[kind]
        elif kind == "permuted":
            order = list(permutations(axes))[number % math.factorial(len(axes))]
        elif kind == "sliced":
            room = [size + 8 * (axis == min(1, len(room) - 1)) for axis, size in enumerate(room)]
        elif kind == "gapped":
            room = [size + bit for size, bit in zip(room, chosen, strict=True)]
        elif kind == "offset":
            start = abs(number)
        elif kind != "ending":
            steps = [step * _FACTORS[kind] ** bit for step, bit in zip(steps, chosen, strict=True)]
    tensor = Tensor(tuple(shape), tuple(map(mul, steps, dense_strides(room, order))), dtype)
    if "ending" in layout:
        start = -tensor.span[1] % _ALIGNMENT // tensor.itemsize
    return tensor.view(shape, tensor.strides, start)


def strided(flat: np.ndarray, tensor: Tensor, start: int) -> np.ndarray:
    """The elements of `tensor`, whose first is `flat[start]`."""
    return as_strided(flat[start:], tensor.shape, [step * flat.itemsize for step in tensor.strides])


class Operand(NamedTuple):
    """What to place on a device. Without values, it is left full of NaN."""

    tensor: Tensor
    values: np.ndarray | None = None

    @classmethod
    def holding(cls, tensor: Tensor, values: np.ndarray) -> Operand:
        """The values as `tensor` can hold them: rounded, and repeated along a broadcast axis."""
        kept = values[tuple(slice(None if step else 1) for step in tensor.strides)]
        return cls(tensor, np.broadcast_to(rounded(kept, tensor.dtype), tensor.shape))


class Placed:
    """An operand in a buffer of its own, in which all other memory is poisoned.

    With a `fence`, "before" or "after", the guard memory on that side gives way to a page that cannot be
    read. It is as near as the operand's alignment allows: flush, or less than 16 bytes away.
    """

    def __init__(self, operand: Operand, device: str, fence: str | None = None) -> None:
        self._tensor = tensor = replace(operand.tensor, constant=False)
        low, high = tensor.span
        lead = -low + (low + tensor.offset) % (MAX_ALIGNMENT if fence else _ALIGNMENT)
        lead += _GUARD_BYTES * (fence != "before")
        trail = -(lead + high) % MAX_ALIGNMENT + _GUARD_BYTES * (fence != "after")
        self._start = lead // tensor.itemsize
        self._before = _poisoned(lead + high + trail, tensor.dtype)
        if operand.values is not None:
            strided(self._before, tensor, self._start)[...] = encode(operand.values, tensor.dtype)
        nbytes = self._before.nbytes
        self._host = (fenced(nbytes, fence) if fence else _poisoned(nbytes, "uint8")).view(self._before.dtype)
        self._host[:] = self._before
        self._buffer = whole = asarray(_as_array(self._host, tensor.dtype), device)
        if operand.tensor.constant:  # Where it lies: the copy that `constant` makes has another layout.
            synchronize(device)
            whole = wrap(whole._tensor, whole._address, whole.device, whole._owner, writable=False, packs={})
        self.array: Array = whole._viewed_as(whole._tensor.view(tensor.shape, tensor.strides, self._start))

    def inspect(self, written: bool) -> tuple[np.ndarray, str | None]:
        """The stored elements, and a complaint if memory has changed that should not have."""
        if self._buffer.device != "cpu":
            copy(self._buffer, _as_array(self._host, self._tensor.dtype))
        bits = f"u{self._tensor.itemsize}"
        changed = self._host.view(bits) != self._before.view(bits)
        if written:
            strided(changed, self._tensor, self._start)[...] = False
        complaint = None
        if len(places := np.flatnonzero(changed) - self._start):
            what = "around it" if written else "in or around this input"
            complaint = f"{len(places)} elements {what} changed, at offsets {places[0]} to {places[-1]} from its first"
        return strided(self._host, self._tensor, self._start), complaint


def download(array: Array) -> np.ndarray:
    """The stored elements of a dense Array."""
    flat = _poisoned(max(array._tensor.nbytes, array._tensor.itemsize), array.dtype)
    host = _as_array(flat, array.dtype)
    if array.device == "cpu":
        flat = np.asarray(wrap(Tensor((flat.nbytes,), (1,), "uint8"), array._address, "cpu", array)).view(flat.dtype)
    else:
        copy(array, host._viewed_as(host._tensor.view(array.shape, array.strides)))
    return strided(flat, array._tensor, 0)


def fenced(nbytes: int, side: str) -> np.ndarray:
    """Poisoned bytes, with a page just "before" or "after" them that ends the process if it is touched."""
    page = mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, nbytes + -nbytes % page + page, mmap.MAP_PRIVATE), np.uint8)
    fence, memory = (
        (pages[:page], pages[page:][:nbytes]) if side == "before" else (pages[-page:], pages[:-page][-nbytes:])
    )
    if _libc.mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(page), _NO_ACCESS):
        raise OSError(ctypes.get_errno(), "mprotect failed")
    memory[:] = _POISON
    return memory


def _poisoned(nbytes: int, dtype: str) -> np.ndarray:
    memory = np.full(nbytes + _ALIGNMENT, _POISON, np.uint8)
    skip = -memory.ctypes.data % _ALIGNMENT
    return memory[skip : skip + nbytes].view(storage(dtype))


def _as_array(flat: np.ndarray, dtype: str) -> Array:
    return wrap(Tensor(flat.shape, (1,), dtype), flat.ctypes.data, "cpu", flat)
