"""The workspaces that a replay keeps between its runs."""

from __future__ import annotations

from typing import Any

from ..backend import Device

STREAMS = 32  # No driver says when a stream has gone, so only the latest ones keep theirs. PyTorch's pool has 32.


class Spares:
    """A workspace is reused only on the stream whose kernels last used it, which runs them in turn."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lists: dict[int, list[tuple[Any, int]]] = {}

    def of(self, stream: int) -> list[tuple[Any, int]] | None:
        """A list with a kept workspace, if one is free, and to which it goes back. A graph needs its own."""
        if self._device.is_capturing(stream):
            return None
        identity = self._device.stream_identity(stream)
        if identity not in self._lists and len(self._lists) >= STREAMS:
            self._lists.pop(next(iter(self._lists.copy())), None)
        return self._lists.setdefault(identity, [])
