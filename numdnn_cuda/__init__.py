"""numdnn's backend for NVIDIA GPUs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from numdnn import DeviceError, backend
from numdnn.backend import Device, Families, Problem, Proposals, Refusal

__all__ = ["Backend"]


@functools.cache
def _devices() -> list[Any]:
    from .device import find_devices
    from .driver import driver

    return find_devices(driver())


class Backend(backend.Backend):
    kinds = ("cuda",)
    kernel_version = 2
    tuning_record = Path(__file__).with_name("tuning.jsonl")
    understands: ClassVar[Families] = Families(f"{__name__}.ops", revision=2)

    def devices(self) -> Sequence[Device]:
        return _devices()

    def propose(self, problem: Problem, device: Device) -> Proposals:
        from .gpu import Gpu

        if not isinstance(device, Gpu):
            return [Refusal("cuda", f"another backend owns {device.name}")]
        return self.understands.module(problem).propose(problem, device)

    def targets(self) -> Mapping[str, str]:
        return dict.fromkeys(("sm_75", "sm_80", "sm_86", "sm_89", "sm_90a"), "nvptx64")

    def offline_device(self, target: str) -> Device | None:
        from .offline import OfflineGpu

        return OfflineGpu(target) if target.startswith("sm_") else None

    def describe(self) -> Mapping[str, str]:
        from .assembler import assembler_for
        from .driver import driver

        try:
            facts = {"driver": f"CUDA {driver().version_name}"}
        except DeviceError:
            return {}
        for device in _devices():
            assembler = assembler_for(driver(), device.target)
            tiers = ", ".join(device.target.tiers)
            facts[device.name] = f"{device.target.real}, assembled by {assembler}; tiers: {tiers}"
        return facts

    def functions(self) -> Mapping[str, Callable[..., Any]]:
        from .offline import OfflineGpu

        return {"offline_device": OfflineGpu}
