"""Attention, against each of the backends of `scaled_dot_product_attention`."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import numdnn
from benchmarks.operations import Call, Shape

_BACKENDS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION],
    "flash": [SDPBackend.FLASH_ATTENTION],
    "efficient": [SDPBackend.EFFICIENT_ATTENTION],
}
_ANY = [backend for backends in _BACKENDS.values() for backend in backends]
_SCORES_AT_ONCE = 1 << 27  # In the reference.


@dataclass(frozen=True)
class Attention:
    """Self-attention. `forward` is inference, and `both` adds the gradients of q, k and v, but not of the bias."""

    model: str
    batch: int
    heads: int
    length: int
    size: int
    causal: bool = False
    bias: bool = False  # One for each head, shared by the batch.
    deterministic: bool = False  # The peer runs under `torch.use_deterministic_algorithms`.

    @property
    def passes(self) -> tuple[str, ...]:
        return ("both",) if self.deterministic else ("forward", "both")

    def __str__(self) -> str:
        return f"{self.model}, {self.heads} heads of {self.size} at {self.length}"

    def shapes(self, batch: int) -> list[Shape]:
        return [(batch, self.heads, self.length, self.size)] * 4 + [
            (1, self.heads, self.length, self.length)
        ] * self.bias

    def ours(self, kind: str, q: Any, k: Any, v: Any, dy: Any, bias: Any = None) -> Call:
        def both() -> tuple[Any, ...]:
            y, saved = numdnn.attention(q, k, v, bias, causal=self.causal, save=True)
            return y, *numdnn.attention_backward(dy, saved, ("q", "k", "v"))[:3]

        return both if kind == "both" else lambda: (numdnn.attention(q, k, v, bias, causal=self.causal),)

    def peer(self, kind: str, q: Any, k: Any, v: Any, dy: Any, bias: Any = None, backends: Any = _ANY) -> Call:
        def call() -> tuple[Any, ...]:
            leaves = [x.detach().requires_grad_(kind == "both") for x in (q, k, v)]
            torch.use_deterministic_algorithms(self.deterministic)
            try:
                with sdpa_kernel(backends):
                    y = functional.scaled_dot_product_attention(*leaves, bias, is_causal=self.causal)
                return (y.detach(), *torch.autograd.grad(y, leaves, dy)) if kind == "both" else (y,)
            finally:
                torch.use_deterministic_algorithms(False)

        return call

    def rivals(self, kind: str, inputs: list[list[Any]]) -> dict[str, list[Call]]:
        """The calls of each backend that takes the layer."""
        found = {}
        for name, backends in _BACKENDS.items():
            calls = [self.peer(kind, *tensors, backends=backends) for tensors in inputs]
            try:
                with warnings.catch_warnings(action="ignore"):
                    calls[0]()
            except RuntimeError:
                continue
            found[name] = calls
        return found

    def expected(self, kind: str, *tensors: Any) -> Call:
        """PyTorch's definition, a few heads at a time, since it stores the scores."""
        batch, count = len(tensors[0]), max(_SCORES_AT_ONCE // self.length**2, 1)
        pieces = zip(*(x.expand(batch, -1, -1, -1).flatten(0, 1).split(count) for x in tensors), strict=True)
        plain = Attention(self.model, batch, self.heads, self.length, self.size, self.causal)
        results = [plain.peer(kind, *piece, backends=[SDPBackend.MATH])() for piece in pieces]
        return lambda: tuple(torch.cat(parts).unflatten(0, (batch, -1)) for parts in zip(*results, strict=True))


LAYERS = [
    Attention("ViT", 64, 12, 197, 64),
    Attention("Swin", 4096, 3, 49, 32, bias=True),
    Attention("BERT", 32, 12, 512, 64, bias=True),
    Attention("GPT-2", 8, 12, 1024, 64, causal=True),
    Attention("Whisper", 16, 8, 1500, 64),
    Attention("Stable Diffusion", 8, 8, 4096, 40),
    Attention("Llama", 2, 32, 4096, 128, causal=True),
    Attention("DiT", 1, 24, 8192, 128),
]
