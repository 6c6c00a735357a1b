"""Settings: everything apart from sizes that a program depends on."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..._errors import ArgumentError
from ..._runtime.options import Options, current, options

# Plans become CUDA graphs in any mode, where that helps.
_MODES: dict[str | None, dict[str, Any]] = {
    None: {},
    "default": {},
    "reduce-overhead": {},
    "max-autotune": {"tune": True},
    "max-autotune-no-cudagraphs": {"tune": True},
}


def given(mode: str | None, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The options that `torch.compile`'s arguments fix."""
    known = list(inspect.signature(options).parameters)
    if mode not in _MODES:
        raise ArgumentError(f"mode={mode!r} must be one of {list(filter(None, _MODES))}")
    if unknown := [name for name in chosen if name not in known]:
        raise ArgumentError(f"options has {unknown[0]!r}, and the numdnn backend takes only {known}")
    with options(**chosen):  # It checks the values.
        return _MODES[mode] | {name: value for name, value in chosen.items() if value is not None}


class Settings(NamedTuple):
    options: Options
    threads: int
    benchmark: bool
    conv: str  # PyTorch's precision for float32 on a GPU.
    matmul: str

    @classmethod
    def now(cls) -> Settings:
        precision = torch._C._get_fp32_precision_getter
        flags = torch._C._get_cudnn_benchmark(), precision("cuda", "conv"), precision("cuda", "matmul")
        return cls(current.options, torch.get_num_threads(), *flags)

    def resolved(self, fixed: Mapping[str, Any], device: torch.device) -> Settings:
        """With `fixed` over the thread's options, and PyTorch's settings for what both leave open."""
        chosen = self.options._replace(**fixed)
        tune = self.benchmark if chosen.tune is None else chosen.tune
        threads = min(chosen.threads or self.threads, self.threads) if device.type == "cpu" else chosen.threads
        return self._replace(options=chosen._replace(tune=tune, threads=threads))
