"""Occupancy: which bytes of a workspace are taken during which steps."""

from __future__ import annotations

import bisect
from collections import defaultdict

Edges = list[int]  # Of the taken ranges in order: start, end, start, end. Ranges that touch are one.


class Occupancy:
    """A binary tree over the steps. A claim visits a few nodes on each level, however many buffers are alive."""

    def __init__(self, steps: int) -> None:
        self._leaves = 1 << steps.bit_length()  # Node n has the children 2n and 2n + 1.
        self._throughout: dict[int, Edges] = defaultdict(list)  # Taken during all of a node's steps.
        self._sometime: dict[int, Edges] = defaultdict(list)  # Taken during any of them.

    def claim(self, first: int, last: int, nbytes: int) -> int:
        """Take the lowest range that is free from step `first` to `last`, and return its start."""
        low, high, nodes = first + self._leaves, last + 1 + self._leaves, []
        while low < high:
            nodes += [low] * (low & 1) + [high - 1] * (high & 1)
            low, high = (low + 1) // 2, high // 2
        above = {node >> levels for node in nodes for levels in range(1, node.bit_length())}
        taken = [*(self._sometime[node] for node in nodes), *(self._throughout[node] for node in above)]
        start = 0
        for low, high in sorted(pair for edges in taken for pair in zip(edges[::2], edges[1::2], strict=True)):
            if start + nbytes <= low:
                break
            start = max(start, high)
        for edges in (
            *(self._throughout[node] for node in nodes),
            *(self._sometime[node] for node in (*nodes, *above)),
        ):
            left, right = bisect.bisect_left(edges, start), bisect.bisect_right(edges, start + nbytes)
            edges[left:right] = [start] * (1 - left % 2) + [start + nbytes] * (1 - right % 2)
        return start
