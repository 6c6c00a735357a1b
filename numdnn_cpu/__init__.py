"""numdnn's CPU backend: SIMD kernels for x86-64 and aarch64. docs/cpu.md describes it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from numdnn import backend as contract
from numdnn.backend import Candidate, Device, Problem, Proposals

from . import processor, variants
from .device import as_cpu, host_device, make_device
from .launch import with_huge_pages

__all__ = ["Backend"]


class Backend(contract.Backend):
    kinds = ("cpu",)
    kernel_version = 2
    tuning_record = Path(__file__).with_name("tuning.jsonl")
    understands: ClassVar[Mapping[str, str]] = {
        "transform": "x y scale accumulate",
        "zero": "y",
        "activate": "x y activation",
        "activate_backward": "dy x dx activation",
        "conv": "x weight bias residual y window activation accumulate precision",
        "conv_backward_input": "dy weight bias dx window accumulate precision",
        "conv_backward_weight": "dy x dweight window accumulate precision",
        "quantize": "x scales zero_points y scale zero_point",
        "dequantize": "x scales zero_points y scale zero_point",
        "quantized_conv": "x weight bias y window activation scales scale x_zero_point y_scale y_zero_point",
        "max_pool": "x y indices window",
        "max_pool_backward": "dy indices dx window",
        "avg_pool": "x y window count_include_pad",
        "avg_pool_backward": "dy dx window count_include_pad",
        "softmax": "x y log",
        "softmax_backward": "dy y dx log",
        "batch_norm": "x weight bias residual running_mean running_var y mean rstd training momentum eps activation",
        "batch_norm_backward": "dy x y mean rstd weight bias dx dweight dbias dresidual training activation",
        "channel_sum": "x y",
        "add": "a b y alpha",
        "multiply": "a b y",
        "sum": "x y",
        "interpolate": "x y linear align_corners",
        "interpolate_backward": "dy dx linear align_corners",
        "group_norm": "x weight bias y mean rstd eps activation",
        "group_norm_backward": "dy x mean rstd weight bias dx dweight dbias activation",
        "layer_norm": "x weight bias y mean rstd eps",
        "layer_norm_backward": "dy x mean rstd weight dx dweight dbias",
        "recur": "cell reverse inputs weight bias lengths h0 c0 y h c memory previous precision",
        "recur_backward": "cell reverse dy dh dc weight lengths memory previous c0 dinputs dhidden dh0 dc0 precision",
        "clear_padding": "y lengths",
    }

    def devices(self) -> Sequence[Device]:
        return (host_device(),)

    def propose(self, problem: Problem, device: Device) -> Proposals:
        family = importlib.import_module(f".algorithms.{problem.family}", __name__)
        for offer in family.propose(problem, as_cpu(device)):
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
