"""Of softmax."""

from typing import NamedTuple

from ...skeletons.geometry import Cut


class Softmaxes(NamedTuple):
    outer: Cut
    reduced: int
    inner: Cut
    log: bool
