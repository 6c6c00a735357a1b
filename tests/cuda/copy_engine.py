"""A tensor map for the emulator, made from what the driver would be asked to encode."""

import ctypes
import math

import numpy as np

_ITEMSIZES, _TF32 = {0: 1, 6: 2, 7: 4, 9: 2, 11: 4}, 11
_ROW_BYTES = {1: 32, 2: 64, 3: 128}


class EncodedMap:
    """It stands in for the driver, too. Axes run from the innermost, and a box is an array of bytes."""

    version = math.inf

    def __init__(self, layout, address):
        layout.encode(self, 0, address)

    def call(self, name, target, dtype, rank, address, sizes, strides, *rest):
        *shape, steps, _, swizzle, _, _ = rest
        self.rank, self.has_windows, self.is_tf32 = rank, name.endswith("Im2col"), dtype == _TF32
        self.item, self.row_bytes = np.dtype(f"u{_ITEMSIZES[dtype]}"), _ROW_BYTES[swizzle]
        self.sizes, self.steps = sizes[:rank], steps[1 : rank - 1]
        if self.has_windows:
            self.low, self.high, *self.box = shape
        else:
            self.box = shape[0][:rank]
            assert max(self.box) <= 256
        assert all(value % 16 == 0 and 0 < value < 2**40 for value in strides[: rank - 1]) and address.value % 16 == 0
        assert self.box[0] * self.item.itemsize == self.row_bytes and rank <= 5 and min(self.sizes) > 0
        self.nbytes = math.prod(self.box) * self.item.itemsize
        self.strides = [1, *(stride // self.item.itemsize for stride in strides[: rank - 1])]
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        self.memory = np.frombuffer(
            (ctypes.c_char * (span * self.item.itemsize)).from_address(address.value), self.item
        )

    def coordinates(self, corner, tap):
        assert corner[0] * self.item.itemsize % 16 == 0
        if not self.has_windows:
            ranges = [start + np.arange(size) for start, size in zip(corner, self.box, strict=True)]
            return np.ix_(*ranges[::-1])[::-1]
        axes = list(zip(self.sizes[1:-1], self.low, self.high, self.steps, corner[1:-1], tap, strict=False))
        coordinates, carry = [corner[0] + np.arange(self.box[0])], np.arange(self.box[1])[:, None]
        for size, low, high, step, start, offset in axes:
            assert low <= start < size + high and (start - low) % step == 0
            carry, position = np.divmod(carry + (start - low) // step, (size + high - low - 1) // step + 1)
            coordinates.append(low + position * step + offset)
        return [*coordinates, corner[-1] + carry]

    def elements(self, corner, tap):
        """Which of a box's lie in the array, and where those do."""
        inside, offsets = True, 0
        for index, size, stride in zip(self.coordinates(corner, tap), self.sizes, self.strides, strict=True):
            inside, offsets = inside & (index >= 0) & (index < size), offsets + index * stride
        return inside.ravel(), offsets[inside]

    def read(self, corner, tap):
        inside, offsets = self.elements(corner, tap)
        box = np.zeros(inside.size, self.item)
        box[inside] = self.memory[offsets]
        if self.is_tf32:
            box = np.where(np.isfinite(box.view(np.float32)), box + 0x1000 & 0xFFFFE000, box)
        return box.view(np.uint8)

    def write(self, corner, box):
        assert min(corner) >= 0
        inside, offsets = self.elements(corner, (0, 0, 0))
        self.memory[offsets] = box.view(self.item)[inside]
