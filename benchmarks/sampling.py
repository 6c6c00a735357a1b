"""Padding, resizing, sampling and the CTC loss, as numdnn and PyTorch each run them. `operations` explains the form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

import numdnn
from benchmarks.operations import Call, Shape

aten = torch.ops.aten

_JITTER = 1.5  # Pixels by which a grid's points stray from their own.


def _ours(op: str, kind: str, dy: Any, *arrays: Any, **options: Any) -> Call:
    forward, gradient = getattr(numdnn, op), getattr(numdnn, f"{op}_backward")
    if kind == "forward":
        return lambda: (forward(*arrays, **options),)
    _, saved = forward(*arrays, **options, save=True)
    return lambda: tuple(gradient(dy, saved))


@dataclass(frozen=True)
class Padding:
    mode: str  # "reflect" or "replicate".
    channels: int
    side: int

    passes = ("forward", "backward")

    def __str__(self) -> str:
        return f"{self.mode} {self.channels} at {self.side}"

    def shapes(self, batch: int) -> list[Shape]:
        return [(batch, self.channels, side, side) for side in (self.side, self.side + 2)]

    def ours(self, kind: str, x: Any, dy: Any) -> Call:
        return _ours("pad", kind, dy, x, padding=1, mode=self.mode)

    def peer(self, kind: str, x: Any, dy: Any) -> Call:
        if kind == "forward":
            return lambda: (functional.pad(x, [1] * 4, self.mode),)
        gradient = aten.reflection_pad2d_backward if self.mode == "reflect" else aten.replication_pad2d_backward
        return lambda: (gradient(dy, x, [1] * 4),)


@dataclass(frozen=True)
class CubicResize:
    """Antialiased if it shrinks."""

    channels: int
    side: int
    result: int

    passes = ("forward", "backward")

    def __str__(self) -> str:
        return f"cubic {self.channels} at {self.side}>{self.result}"

    def shapes(self, batch: int) -> list[Shape]:
        return [(batch, self.channels, side, side) for side in (self.side, self.result)]

    def ours(self, kind: str, x: Any, dy: Any) -> Call:
        return _ours("interpolate", kind, dy, x, size=self.result, mode="cubic", antialias=self.result < self.side)

    def peer(self, kind: str, x: Any, dy: Any) -> Call:
        shrinks, size = self.result < self.side, [self.result] * 2
        if kind == "forward":
            return lambda: (functional.interpolate(x, size, mode="bicubic", antialias=shrinks),)
        gradient = aten._upsample_bicubic2d_aa_backward if shrinks else aten.upsample_bicubic2d_backward
        return lambda: (gradient(dy, size, x.shape, False),)


@dataclass(frozen=True)
class Warp:
    """Linear `grid_sample` along a small random flow, with both gradients."""

    channels: int
    extent: Shape

    passes = ("forward", "backward")

    def __str__(self) -> str:
        return f"warp {self.channels} at {'x'.join(map(str, self.extent))}"

    def shapes(self, batch: int) -> list[Shape]:
        return [(batch, self.channels, *self.extent)] * 2 + [(batch, len(self.extent), *self.extent)]

    def scaled(self, x: Any, dy: Any, flow: Any) -> list[Any]:
        """A point stays clear of the edges of its cell, where the grid's gradient jumps."""
        own = torch.meshgrid(*(torch.arange(n, device=x.device) for n in self.extent), indexing="ij")
        places = torch.stack(own[::-1], -1) + (flow.movedim(1, -1) * _JITTER * 8).round() / 8 + 1 / 16
        return [x, dy, ((2 * places + 1) / places.new_tensor(self.extent[::-1]) - 1).contiguous()]

    def ours(self, kind: str, x: Any, dy: Any, grid: Any) -> Call:
        return _ours("grid_sample", kind, dy, x, grid)

    def peer(self, kind: str, x: Any, dy: Any, grid: Any) -> Call:
        if kind == "forward":
            return lambda: (functional.grid_sample(x, grid, align_corners=False),)
        gradient = aten.grid_sampler_2d_backward if x.ndim == 4 else aten.grid_sampler_3d_backward
        return lambda: gradient(dy, x, grid, 0, 0, False, [True, True])


@dataclass(frozen=True)
class CtcLoss:
    """PyTorch's lengths are lists, so that it need not wait for the device."""

    steps: int
    classes: int
    labels: int

    passes = ("forward", "backward")

    def __str__(self) -> str:
        return f"ctc {self.labels} of {self.classes} in {self.steps}"

    def shapes(self, batch: int) -> list[Shape]:
        return [(self.steps, batch, self.classes), (batch,), (batch, self.labels)]

    def scaled(self, logits: Any, dy: Any, draws: Any) -> list[Any]:
        """Each label is likely at its own step, as in a trained model."""
        targets, spacing = (draws * 1e4).long() % (self.classes - 1) + 1, self.steps // self.labels
        path = targets.new_zeros(logits.shape[:2])
        path[: spacing * self.labels : spacing] = targets.T
        lengths = (targets.new_full((len(dy),), n) for n in (self.steps, self.labels))
        return [(logits + 8 * functional.one_hot(path, self.classes)).log_softmax(-1), dy, targets, *lengths]

    def ours(self, kind: str, x: Any, dy: Any, *integers: Any) -> Call:
        return _ours("ctc_loss", kind, dy, x, *integers)

    def peer(self, kind: str, x: Any, dy: Any, targets: Any, *_: Any) -> Call:
        given = x, targets.long(), [self.steps] * len(dy), [self.labels] * len(dy)
        if kind == "forward":
            return lambda: aten._ctc_loss(*given)[:1]
        saved = aten._ctc_loss(*given)
        return lambda: (aten._ctc_loss_backward(dy, *given, *saved, 0),)


Sampling = Padding | CubicResize | Warp | CtcLoss
