"""The sizes and strides that algorithms hand to kernels at run time. Strides count elements.

`encoding` reads the annotations, so they must be real types and not strings.
"""

from typing import NamedTuple

FETCH_AHEAD = 1024  # Elements of a stream: about what memory delivers in the time that it takes to answer.
SHORT_SUM = 8  # So many terms are added in float32 before a sum goes on in float64.


class Cut(NamedTuple):
    """The indices up to `size`, in `blocks` of `block`. The last block may be shorter."""

    size: int
    block: int
    blocks: int


class Strides(NamedTuple):
    batch: int
    channel: int
    depth: int
    height: int
    width: int
