"""Gpu: what the algorithms need of a device, whether it is there or is only compiled for."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from numdnn import UnsupportedError
from numdnn.backend import Device, Launch, Planner, Recipe

from .arguments import INT32_MAX, Signature, leaves, signature_of, tensors_among
from .kernel import Kernel
from .target import Target

# What `bind` takes, for a grid that has so many multiprocessors to itself. With 0, no block may wait for another.
Fit = Callable[[int], tuple[Kernel, Signature, int, list[Any]]]


class Gpu(Device):
    target: Target
    multiprocessors: int
    driver_version: int | None = None  # As 12040 for CUDA 12.4. None if there is no driver to suit.

    def recipes(self, kernel: Kernel, signature: Signature) -> list[Recipe]:
        """What `bind` would take from the cache."""
        return []

    @abstractmethod
    def bind(self, kernel: Kernel, signature: Signature, blocks: int, arguments: list[Any]) -> Launch:
        """Compile the kernel if need be, and pack its flattened arguments."""

    def bind_resident(self, fit: Fit) -> Launch:
        return self.bind(*fit(self.multiprocessors))


def gpu_of(plan: Planner) -> Gpu:
    assert isinstance(plan.device, Gpu)
    return plan.device


def launch(plan: Planner, kernel: Kernel, blocks: int, *arguments: Any) -> None:
    """Add a launch of `blocks` blocks to the plan."""
    if blocks > INT32_MAX:
        raise UnsupportedError(f"{kernel.factory} would need {blocks} blocks, which is more than a grid has")
    gpu, signature, flat = gpu_of(plan), signature_of(arguments), list(leaves(arguments))
    if kernel.plug_in or not plan.lacks(*gpu.recipes(kernel, signature)):  # No other process has a live function.
        plan.launch(gpu.bind(kernel, signature, blocks, flat), *tensors_among(flat))


def launch_resident(plan: Planner, grid: Callable[[int], tuple[Kernel, int, tuple[Any, ...]]]) -> None:
    """Add a launch whose blocks wait for each other. A stream may have only a part of the card.

    So `grid(multiprocessors)` gives the kernel, blocks and arguments that fit, always with the same tensors.
    """

    def fit(room: int) -> tuple[Kernel, Signature, int, list[Any]]:
        kernel, blocks, arguments = grid(room)
        return kernel, signature_of(arguments), blocks, list(leaves(arguments))

    gpu = gpu_of(plan)
    plan.launch(gpu.bind_resident(fit), *tensors_among(fit(gpu.multiprocessors)[3]))
