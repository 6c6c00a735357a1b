"""The CTC loss."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ...testing._case import Case, Input, named, repeating, whole
from ...testing._rows import row


def _scores(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    logits = random.normal(0, 2, shape)
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def ctc(classes: int, steps: tuple[int, ...], labels: tuple[int, ...], dtype: str = "float32", **options: Any) -> Case:
    """`steps` and `labels` are each sequence's. With `joined` the targets lie end to end, and `kind` is their dtype."""
    name, batch = named("ctc_loss", classes, steps, labels, dtype, **options), len(steps)
    kind, layout = options.pop("kind", "int64"), options.pop("layout", "")
    shape = (sum(labels),) if options.pop("joined", False) else (batch, max(labels, default=1))
    inputs = {
        "log_probs": Input((max(steps, default=1), batch, classes), dtype, layout, _scores),
        "targets": Input(shape, kind, layout, whole(0, classes - 2) if "blank" in options else whole(1, classes - 1)),
        "input_lengths": Input((batch,), kind, layout, repeating(*steps)),
        "target_lengths": Input((batch,), kind, layout, repeating(*labels)),
    }
    return row(name, "ctc_loss", inputs, **options)


def table() -> Iterator[Case]:
    yield ctc(6, (9, 7, 8, 3), (5, 2, 0, 1), fenced=True)
    yield ctc(3, (40, 33, 1), (17, 16, 1), joined=True, blank=2, accumulate=True)  # Labels repeat.
    yield ctc(150, (5, 4), (2, 4), layout="sliced", out="strided", dy="broadcast")
    yield ctc(5, (6, 5), (3, 2), layout="transposed")
    short = partial(ctc, 2, (4, 2, 4, 0, 0), (3, 4, 2, 0, 1))  # One label twice needs a blank between.
    yield short()
    yield short(zero_infinity=True)
    yield ctc(4, (3, 2), (0, 0))
    yield ctc(4, (), ())
    yield ctc(9, (210, 150), (135, 7), joined=True)  # More labels than the smallest block has threads.
    yield ctc(40, (600,), (520,))  # Several for each thread.
    yield ctc(7, (8, 6), (3, 2), "float16", kind="int32")
    yield ctc(7, (8, 6), (3, 2), "bfloat16")
    yield ctc(7, (8, 6), (3, 2), "float64")
