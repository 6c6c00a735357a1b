"""Where kernels leave their shares of the moments."""

from __future__ import annotations

from typing import Any, NamedTuple


class Parts(NamedTuple):
    """Three dense arrays, each with a row of channels for every part."""

    counts: Any
    means: Any
    squares: Any  # The sums of the squared deviations from those means.
    channels: int
