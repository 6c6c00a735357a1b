"""Of attention."""

from typing import NamedTuple

from ...skeletons.geometry import Cut

KEYS = 96  # In a block. Their scores for a block of queries stay in the first-level cache.
VECTORS = 4  # Of queries in a block.


class Steps(NamedTuple):
    """The strides of an array."""

    outer: int
    inner: int
    head: int
    row: int
    column: int


class Heads(NamedTuple):
    """An item has a block of each of the first three axes, and a block of the rows of each group of heads."""

    outer: Cut
    inner: Cut
    key_heads: Cut
    parts: Cut  # Of the blocks of queries that a key head serves, head after head.
    group: int
    queries: Cut
    keys: int
    size: int
    value_size: int
    pitch: int  # The sizes in whole vectors.
    value_pitch: int
    left: int
    right: int
    is_banded: bool
    scale: float
    threshold: int
    boost: float
    seed_offset: int
    unguarded: bool
    has_mask: bool
    is_read_once: bool  # Each key and value, by a single query, so that a copy would not pay.
    q: Steps
    k: Steps
    v: Steps
    mask: Steps
    y: Steps


class Gradients(NamedTuple):
    heads: Heads
    dy: Steps
    dq: Steps
    dk: Steps
    dv: Steps
    dk_part: int  # The step from one part's sum to the next.
    dv_part: int
    dmask: Steps  # Its rows are adjacent. Where it is summed, each block of `Heads` has a copy.
    mask_has_heads: bool
