"""The arguments of the CTC kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...arguments import Divisor, Long


class Scores(NamedTuple):
    data: Any
    step: Long
    item: Long


class Sequences(NamedTuple):
    scores: Scores
    targets: Any
    input_lengths: Any
    target_lengths: Any
    steps: int
    batch: Divisor
    classes: int
    blank: int
    zero_infinity: bool
    labels: int  # That `targets` has room for.
    pitch: int  # From one sequence's labels to the next's, or 0 if they lie end to end.


class Lattice(NamedTuple):
    """What the sweeps leave for the gradient. Without one, these are null."""

    states: Any  # (2, steps, labels + batch, 2): each blank and the label after it, in each direction of time.
    links: Any  # For each label, the next place that has the same class. Its bits are inverted if an earlier one has.
    spans: Any  # For each sequence: its steps, its first label, its count of them, and a spare word.
