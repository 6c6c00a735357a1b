"""Of depthwise convolution and pooling."""

from typing import NamedTuple

from . import Cut, Strides
from .sliding import Epilogue, Sliding


class Depthwise(NamedTuple):
    window: Sliding
    epilogue: Epilogue
    channels: Cut
    pixels: Cut  # Of a row, counted from `origin`.
    origin: int


class Patches(NamedTuple):
    window: Sliding
    epilogue: Epilogue
    channels: Cut
    rows: Cut  # Of an image, counted from `top`.
    pixels: Cut  # Of a row, counted from `left`.
    top: int
    left: int
    fetches_y: bool  # Whether it is too large to be in the cache.


class Staging(NamedTuple):
    """Blocks of a plane's outputs, and the padded copy of the inputs under one."""

    window: Sliding
    rows: Cut
    columns: Cut
    staged_rows: int  # Of one depth tap and one phase.
    pitch: int  # Of a staged row.
    taps: tuple[int, ...]  # Each tap's offset among the staged pixels.
    size: int


class PlanarDepthwise(NamedTuple):
    staging: Staging
    epilogue: Epilogue
    groups: int
    multiplier: int


class DepthwiseGradient(NamedTuple):
    window: Sliding  # Its `y` is `dy`.
    channels: Cut
    segments: Cut  # Of the pixels of a row.
    splits: Cut  # Of the segments of all rows.
    fetches: bool = True  # Whether the images are too large to be in the cache.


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
