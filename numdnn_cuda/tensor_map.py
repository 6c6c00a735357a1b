"""TensorMap: how Hopper's copy engine (TMA) sees an array."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

from numdnn.backend import Tensor

MAP_BYTES, MAP_ALIGNMENT = 128, 64
PANEL = 64  # Halves in a box's innermost run: one 128-byte swizzled row.

_DATA_TYPES = {"int8": 0, "uint8": 0, "float8_e4m3fn": 0, "float16": 6, "bfloat16": 9, "float32": 7}
_TF32 = 11
_SWIZZLES = {64: 2, 128: 3}  # By the bytes in a row.
_NO_INTERLEAVE, _PROMOTE_128, _FILL_ZEROS = 0, 2, 0


@dataclass(frozen=True)
class TensorMap:
    """Boxes of `run` adjacent elements by `rows`, swizzled in shared memory. What lies outside reads as zero.

    The tensor's axes run from the outermost to the innermost. Without `corners`, the rows of a box
    follow `axis`. With them the tensor is (N, H, W, C) or (N, D, H, W, C), and the rows are consecutive window
    positions (im2col), which move by `steps` between the image's corners shifted by `corners`.
    """

    tensor: Tensor
    rows: int
    corners: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # (low, high), each for every spatial axis.
    steps: tuple[int, ...] = ()
    run: int = PANEL
    axis: int = 0
    width: int = 1  # Of a box along the axis before the innermost, unless that is `axis`.
    rounds: bool = False  # Loads round float32 to TF32.

    def encode(self, driver: Any, target: int, address: int) -> None:
        """Have the driver write the map's bytes at `target`."""
        tensor, rank = self.tensor, self.tensor.ndim
        sizes = (ctypes.c_uint64 * rank)(*tensor.shape[::-1])
        # An axis of size 1 has stride 0 here, and the driver wants a positive one.
        strides = (ctypes.c_uint64 * rank)(*(step * tensor.itemsize or 16 for step in tensor.strides[-2::-1]))
        kind = _TF32 if self.rounds else _DATA_TYPES[tensor.dtype]
        head = (ctypes.c_void_p(target), kind, rank, ctypes.c_void_p(address), sizes, strides)
        tail = (_NO_INTERLEAVE, _SWIZZLES[self.run * tensor.itemsize], _PROMOTE_128, _FILL_ZEROS)
        integers = ctypes.c_int32 * 5
        if self.corners is None:
            sides = {rank - 2: self.width, self.axis: self.rows, rank - 1: self.run}
            box = integers(*(sides.get(axis, 1) for axis in reversed(range(rank))))
            driver.call("cuTensorMapEncodeTiled", *head, box, integers(*[1] * rank), *tail)
            return
        low, high = (integers(*corner[::-1]) for corner in self.corners)
        steps = integers(1, *self.steps[::-1], 1)
        driver.call("cuTensorMapEncodeIm2col", *head, low, high, self.run, self.rows, steps, *tail)
        if driver.version <= 13010 and tensor.span[1] < 128 << 10:
            # These drivers set a flag that makes im2col loads from small tensors fault.
            ctypes.c_uint64.from_address(target + 8).value &= ~(1 << 21)
