"""A GPU that is only compiled for, so that kernels can be built on a machine that has none."""

from __future__ import annotations

from typing import Any, NoReturn

from numdnn import DeviceError
from numdnn.backend import Launch, Recipe

from .arguments import Signature
from .assembler import assemble_offline
from .gpu import Gpu
from .kernel import Kernel
from .target import Target, parse_architecture

_MULTIPROCESSORS = {75: 40, 80: 108, 86: 82, 89: 128, 90: 132}  # Of each architecture's best-known chip.


class OfflineGpu(Gpu):
    """Planning for it puts each kernel's cubin in the cache. Its plans cannot run."""

    def __init__(self, architecture: str) -> None:
        self.target = Target.of(parse_architecture(architecture))
        self.name, self.model = "cuda:0", self.target.real
        self.multiprocessors = _MULTIPROCESSORS.get(self.target.capability, 80)

    def recipes(self, kernel: Kernel, signature: Signature) -> list[Recipe]:
        return [kernel.recipe(signature, self.target, lambda ptx, target: assemble_offline(ptx, target)[0])]

    def bind(self, kernel: Kernel, signature: Signature, blocks: int, arguments: list[Any]) -> Launch:
        for recipe in self.recipes(kernel, signature):
            recipe.code()
        return self._absent

    def _absent(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise DeviceError(f"{self.model} is only a target for compiling")

    allocate = copy = _absent
