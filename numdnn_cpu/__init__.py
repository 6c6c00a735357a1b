"""numdnn's CPU backend: SIMD kernels for x86-64 and aarch64. docs/cpu.md describes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from numdnn import backend as contract
from numdnn.backend import Candidate, Device, Families, Problem, Proposals, Refusal

from . import processor, variants
from .device import as_cpu, host_device, make_device
from .launch import with_huge_pages

__all__ = ["Backend"]


class Backend(contract.Backend):
    kinds = ("cpu",)
    kernel_version = 2
    tuning_record = Path(__file__).with_name("tuning.jsonl")
    understands: ClassVar[Families] = Families(f"{__name__}.ops", revision=2)

    def devices(self) -> Sequence[Device]:
        return (host_device(),)

    def propose(self, problem: Problem, device: Device) -> Proposals:
        if "moments" in problem.tensors:
            yield Refusal("cpu", "its norms find their own moments")
            return
        for offer in self.understands.module(problem).propose(problem, as_cpu(device)):
            yield with_huge_pages(problem, offer) if isinstance(offer, Candidate) else offer

    def targets(self) -> Mapping[str, str]:
        return {name: variant.target.architecture for name, variant in variants.VARIANTS.items()}

    def offline_device(self, target: str) -> Device | None:
        from .standalone import compiling_device

        return compiling_device(variants.VARIANTS[target]) if target in variants.VARIANTS else None

    def describe(self) -> Mapping[str, str]:
        device, (architecture, _, features) = host_device(), processor.host()
        return {
            "variant": device.variant.name,
            "supported variants": ", ".join(variant.name for variant in variants.supported(architecture, features)),
            "vector bits": str(8 * device.variant.vector_bytes),
            "threads": str(device.threads),
        }

    def functions(self) -> Mapping[str, Callable[..., Any]]:
        from .standalone import Standalone

        standalone = Standalone(self)
        return {
            "variants": lambda: list(variants.VARIANTS),
            "device": make_device,
            "plan": standalone.plan,
            "compile": standalone.compile,
            "assembly": standalone.assembly,
        }
