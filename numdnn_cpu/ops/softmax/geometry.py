"""Of softmax."""

from typing import NamedTuple

from ...skeletons.geometry import Cut


class Softmaxes(NamedTuple):
    outer: Cut
    reduced: int
    inner: Cut
    log: bool


class Logits(NamedTuple):
    rows: Cut
    pitch: int
    classes: int
