"""Of convolution and its gradients."""

from typing import NamedTuple

from ...skeletons.epilogue.geometry import Epilogue
from ...skeletons.geometry import Cut
from ...skeletons.window.geometry import Sliding, Staging

# The most products that are added one after another. Equal ones all round the same way, by up to an eighth of eps each.
LONGEST_RUN = 192
WIDTH = 3  # Of Winograd's filters, which are square.


class Filters(NamedTuple):
    """The strides of weights that are read where they lie."""

    group: int
    output: int
    input: int
    taps: tuple[int, ...]  # Each tap's offset.


class Stream(NamedTuple):
    """How some of an item's tiles fetch the next item's pixels, in place of weights."""

    period: int = 0  # One tile in so many does, or with 0 none.
    pace: int = 0  # In elements the size of a sum, for each step of that tile.
    block: int = 0  # About how far apart in `x` two blocks of pixels lie.


class Gemm(NamedTuple):
    window: Sliding
    epilogue: Epilogue
    filters: Filters
    inputs: int  # Channels per group.
    outputs: int
    group_panels: int
    pixels: Cut
    pitch: int  # Of the table: a block of pixels, in whole tiles.
    panels: Cut  # Of all groups.
    panels_outermost: bool  # Whether neighbouring items share their panels rather than their pixels.
    slab_taps: Cut  # A slab is a block of taps with a block of input channels.
    slab_inputs: Cut
    list_pitch: int  # Of the lists of live input channels, of which each tile has one for each slab.
    prefetch_step: int
    row_step: int  # From one input channel to the next in unpacked weights, in elements the size of a sum.
    fetches_y: bool  # Whether waiting for `y` would show beside the steps of a tile.
    stream: Stream


class PlanarGemm(NamedTuple):
    window: Sliding
    epilogue: Epilogue
    groups: int
    inputs: int  # Channels per group.
    outputs: Cut
    pixels: Cut  # Of one image.
    padded: bool
    weight_group: int
    weight_output: int
    weight_input: int
    weight_tap: int


class Winograd(NamedTuple):
    window: Sliding
    epilogue: Epilogue
    filters: Filters  # Of the weights as they were given.
    inputs: int
    outputs: int
    patch_rows: int  # Of one image.
    patch_columns: int
    patches: Cut
    panels: Cut
    slabs: Cut  # Of the inputs. Transformed patches are `(slab, coefficient, patch, input)`.
    plane: int  # From one coefficient of the transformed patches to the next.
    filter_plane: int
    product_plane: int
    prefetch_step: int


class WinogradFilters(NamedTuple):
    filters: Filters
    inputs: Cut
    outputs: int


class WeightGradient(NamedTuple):
    window: Sliding  # Its `y` is `dy`.
    groups: int
    inputs: int  # Channels per group.
    outputs: Cut
    panels: Cut  # Of one group's taps and inputs.
    splits: Cut  # Of the pixels.
    block: int  # The pixels that are packed at once.
    next_block: int  # About how far on in `x` the next such block lies.
    streams: bool  # Whether tiles fetch that block as they go. Otherwise the packing does, all at once.
    line: int  # The elements in a cache line.


class WinogradGradient(NamedTuple):
    window: Sliding  # Its `y` is `dy`.
    patch_rows: int  # Of one image.
    patch_columns: int
    inputs: Cut
    outputs: Cut
    splits: Cut  # Of the patches.
    block: int  # The patches that are transformed at once,
    chunk: int  # and the output channels.
    x_plane: int  # From one coefficient of the transformed patches to the next.
    dy_plane: int
    product_plane: int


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
