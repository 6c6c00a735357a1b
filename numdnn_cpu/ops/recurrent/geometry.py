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
    depth: int  # Of the vectors that it multiplies.
    pitch: int  # Between those of the sequences.


class Phases(NamedTuple):
    """The two products of a step, or its one product twice."""

    first: TimeLoop
    second: TimeLoop
    items: int  # Of a round.


class Padding(NamedTuple):
    rows: Cut  # Of all steps of all sequences.
    batch: int
    features: int
