"""Of pooling."""

from typing import NamedTuple

from ...skeletons.geometry import Cut, Strides
from ...skeletons.window.geometry import Staging


class PoolAxis(NamedTuple):
    """Output `o` covers the inputs from `o * step / unit - before` on for `reach / unit`, rounded outwards."""

    inputs: int
    outputs: int
    step: int
    reach: int
    unit: int  # 1 for a fixed window, and `outputs` for an adaptive one.
    taps: int
    dilation: int
    before: int
    counted_before: int  # The padding that an average's divisor counts.
    counted_after: int


class Pool(NamedTuple):
    depth: PoolAxis
    height: PoolAxis
    width: PoolAxis
    x: Strides
    y: Strides
    indices: Strides
    channels: Cut
    pixels: Cut  # Of a row of the tensor that is written.
    next_row: int  # In `x`, from one row of windows to the next.


class PlanarPool(NamedTuple):
    staging: Staging
    depth: PoolAxis
    height: PoolAxis
    width: PoolAxis
    channels: int


class Scatter(NamedTuple):
    depth: PoolAxis
    height: PoolAxis
    width: PoolAxis
    taps: tuple[int, ...]  # For each value of a uint8 index, the offset from the window's corner.
