"""Of the CTC loss."""

from typing import NamedTuple


class Sequences(NamedTuple):
    steps: int
    classes: int
    blank: int
    zero_infinity: bool
    labels: int  # That `targets` has room for.
    pitch: int  # From one sequence's labels to the next's, or 0 if they lie end to end.
    step_stride: int  # Of the scores.
    item_stride: int
    result_step_stride: int  # Of their gradient.
    result_item_stride: int
