"""Of the time loop."""

from typing import NamedTuple

from ...skeletons.geometry import Cut


class TimeLoop(NamedTuple):
    steps: int
    reverse: bool
    sequences: Cut
    units: Cut  # The hidden ones, by panels.
    threads: int  # That share the panels.
    y_step: int  # This and the next are the strides of `y` or of `dy`.
    y_sequence: int
    pitch: int  # Between the sequences' vectors that one step leaves for the next.


class Padding(NamedTuple):
    rows: Cut  # Of all steps of all sequences.
    batch: int
    features: int
