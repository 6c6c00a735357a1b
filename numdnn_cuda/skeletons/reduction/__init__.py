"""Planning on the reduce-then-map skeleton, and the sums that other algorithms end with."""

from __future__ import annotations

from typing import Any, NamedTuple

from numdnn.backend import Planner, Tensor, accumulator_dtype

from ...arguments import Divisor, Long, check_counts, real
from ...gpu import gpu_of, launch
from ...kernel import Kernel
from ...target import WARP
from ..blocking import ceil_div
from ..sweep.geometry import DEPTH, Items, Sweep, width_for
from ..vectors import full_lanes, wide_bytes

THREADS = 256
RESIDENT = 4


class Reduction(NamedTuple):
    """A dense `(outer, channels, inner)` view of some arrays, and the vectors that they allow."""

    dtype: str
    outer: int
    channels: int
    inner: int
    lanes: int

    @classmethod
    def of(cls, shape: tuple[int, int, int], *tensors: Tensor | None) -> Reduction:
        """The first tensor is the data. The others are read or written in vectors too."""
        present = [tensor for tensor in tensors if tensor is not None]
        length, full = shape[1] if shape[2] == 1 else shape[2], full_lanes(present[0])
        fitting = (
            lanes
            for lanes in ((full, 4) if full == 8 else (full,))
            if length % lanes == 0 and all(t.alignment >= min(lanes * t.itemsize, 16) for t in present)
        )
        return cls(present[0].dtype, *shape, next(fitting, 1))

    @property
    def across(self) -> bool:
        """Whether vectors run along the channels."""
        return self.inner == 1

    @property
    def vectors(self) -> int:
        return self.channels // self.lanes if self.across else self.channels

    @property
    def length(self) -> int:
        """Of the items of one channel."""
        return self.outer if self.across else self.outer * self.inner // self.lanes

    def width(self, widest: int) -> int:
        return width_for(self.vectors, widest) if self.across else 1

    def split(self, blocks: int) -> Items:
        """In as many parts as keep `blocks` blocks busy."""
        return self._items(Sweep.filling(self.vectors, self.length, self.width(WARP), THREADS, blocks, DEPTH))

    def in_parts(self, parts: int, widest: int) -> Items:
        return self._items(Sweep.of(self.vectors, self.length, self.width(widest), self.length // parts))

    def _items(self, sweep: Sweep) -> Items:
        check_counts(self.channels)
        inner = Divisor.of(1 if self.across else self.inner // self.lanes)
        return Items(sweep, inner, Long(self.channels * self.inner), Long(self.inner))

    def kernel(self, factory: str, *options: Any, threads: int = THREADS, resident: int = 1) -> Kernel:
        shared = threads * (self.lanes if self.across else 1) * wide_bytes(self.dtype)
        return Kernel(factory, (self.dtype, self.lanes, self.across, threads, *options), threads, resident, shared)


def by_channel(x: Tensor) -> tuple[int, int, int]:
    """The three sizes of a dense `(N, C, D, H, W)` tensor."""
    batch, channels = x.shape[:2]
    pixels = x.size // (batch * channels)
    return (batch * pixels, channels, 1) if x.channels_last else (batch, channels, pixels)


def sum_in_parts(
    plan: Planner, x: Tensor, y: Tensor, shape: tuple[int, int, int], divisor: int = 1, accumulate: bool = False
) -> None:
    """One launch. The dense `y` has a row of channels for each equal part of the items."""
    view, parts = Reduction.of(shape, x, *([y] if shape[2] == 1 else [])), y.size // shape[1]
    # Narrower blocks are higher, so that few rows of many channels, and many rows of few, both spread out.
    widest = max(2, min(32, THREADS * DEPTH // (1 << (view.length // parts - 1).bit_length())))
    items = view.in_parts(parts, widest)
    launch(plan, view.kernel("reduction.total"), items.sweep.blocks, x, y, items, real(divisor, x.dtype), accumulate)


def add_parts(plan: Planner, parts: Tensor, total: Tensor, accumulate: bool = False) -> None:
    """Sum the rows of `parts` into the dense `total`, in a fixed order."""
    shape = rows, length, _ = parts.size // total.size, total.size, 1
    lanes = Reduction.of(shape, parts, total).lanes
    if rows > 2 * DEPTH and length < THREADS * lanes * gpu_of(plan).multiprocessors:
        sum_in_parts(plan, parts, total, shape, accumulate=accumulate)
        return
    kernel = Kernel("reduction.stack", (parts.dtype, lanes, THREADS), THREADS)
    launch(plan, kernel, ceil_div(length, THREADS * lanes), parts, total, rows, Long(length), accumulate)


def sum_channels(plan: Planner, x: Tensor, y: Tensor, shape: tuple[int, int, int], divisor: int = 1) -> None:
    """`y[c]` is the sum of channel `c`, over `divisor`. A long one is summed in parts first."""
    view = Reduction.of(shape, x)
    items = view.split(RESIDENT * gpu_of(plan).multiprocessors)
    if items.sweep.parts > 1 and ceil_div(view.length * view.width(2), THREADS) > 2 * DEPTH:
        parts = plan.scratch((items.sweep.parts, view.channels), accumulator_dtype(x.dtype))
        launch(plan, view.kernel("reduction.total"), items.sweep.blocks, x, parts, items, real(1, x.dtype), False)
        x, shape = parts, (items.sweep.parts, view.channels, 1)
    sum_in_parts(plan, x, y, shape, divisor)
