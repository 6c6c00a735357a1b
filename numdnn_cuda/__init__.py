"""numdnn's backend for NVIDIA GPUs."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from numdnn import DeviceError, backend
from numdnn.backend import Device, Problem, Proposals, Refusal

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
        return _devices()

    def propose(self, problem: Problem, device: Device) -> Proposals:
        from .gpu import Gpu

        if not isinstance(device, Gpu):
            return [Refusal("cuda", f"another backend owns {device.name}")]
        return importlib.import_module(f".algorithms.{problem.family}", __name__).propose(problem, device)

    def targets(self) -> Mapping[str, str]:
        return dict.fromkeys(("sm_75", "sm_80", "sm_86", "sm_89", "sm_90a"), "nvptx64")

    def offline_device(self, target: str) -> Device | None:
        from .offline import OfflineGpu

        return OfflineGpu(target) if target.startswith("sm_") else None

    def describe(self) -> Mapping[str, str]:
        from .assembler import nvjitlink_for
        from .driver import driver

        try:
            facts = {"driver": f"CUDA {driver().version_name}"}
        except DeviceError:
            return {}
        for device in _devices():
            assembler = "nvJitLink" if nvjitlink_for(driver(), device.target) else "the driver"
            tiers = ", ".join(device.target.tiers)
            facts[device.name] = f"{device.target.real}, assembled by {assembler}; tiers: {tiers}"
        return facts

    def functions(self) -> Mapping[str, Callable[..., Any]]:
        from .offline import OfflineGpu

        return {"offline_device": OfflineGpu}
