"""Kernel: a name for machine code that may not have been compiled yet."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from numdnn.backend import Recipe, kernel_key

from .arguments import Signature
from .target import Target

_PACKAGE = Path(__file__).parent
_SKELETONS = ("contraction", "epilogue", "moments", "reduction")  # Those that have whole kernels.


@dataclass(frozen=True)
class _Offered:
    """A plug-in's kernel. It equals another only while its source and all that it captures do."""

    key: str
    kernel: Any = field(compare=False, repr=False)


class Kernel(NamedTuple):
    # A kernel, or a function that makes one from `options`. "softmax.rows" is `rows` in ops/softmax/kernels.py,
    # and "conv.halo.convolve" is `convolve` in ops/conv/halo_kernels.py.
    factory: str
    options: tuple[Any, ...]  # All that is compiled in.
    threads: int  # In a block.
    resident: int = 1  # Blocks that must fit one multiprocessor, which caps a thread's registers.
    shared_bytes: int = 0
    cooperative: bool = False  # Its blocks wait for each other, so all must be resident at once.
    plug_in: _Offered | None = None
    # float32 division to two units in the last place. An exact one calls a subroutine, which serialises `wgmma`.
    divides_loosely: bool = False

    @classmethod
    def offered(cls, kernel: Any, threads: int, shared_bytes: int) -> Kernel:
        name = re.sub(r"\W", "_", kernel.py_func.__name__, flags=re.ASCII)
        return cls(name, (), threads, shared_bytes=shared_bytes, plug_in=_Offered(kernel_key([], kernel), kernel))

    @property
    def symbol(self) -> str:
        """Its name in a profile."""
        return "numdnn_" + self.factory.replace(".", "_")

    @property
    def module(self) -> str:
        if self.plug_in:
            return f"{__package__}.language"
        folder, *algorithm, _ = self.factory.split(".")
        parent = "skeletons" if folder in _SKELETONS else "ops"
        return f"{__package__}.{parent}.{folder}.{'_'.join([*algorithm, 'kernels'])}"

    def function(self) -> Callable[..., None]:
        if self.plug_in:
            return self.plug_in.kernel
        found = getattr(importlib.import_module(self.module), self.factory.rpartition(".")[2])
        return found if hasattr(found, "py_func") else found(*self.options)

    def recipe(
        self, signature: Signature, target: Target, assemble: Callable[[str, Target], bytes], driver_version: int = 0
    ) -> Recipe:
        """For its cubin. With `driver_version`, other drivers share none."""
        # `self` brings in this module, and so the compiler.
        key = kernel_key([self.module, f"{__package__}.assembler"], self, signature, target, driver_version)
        build = functools.partial(_ptx, self, signature, target)
        return Recipe(f"cuda-{self.factory}", key, build, [_PACKAGE / "code"], lambda ptx: assemble(ptx, target))


def _ptx(kernel: Kernel, signature: Signature, target: Target) -> str:
    """This imports Numba."""
    from .compiler.codegen import to_ptx

    return to_ptx(kernel, signature, target)
