"""Machine code for a kernel: from a cache if it is there, and only otherwise from the compiler."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from numdnn.backend import Recipe, kernel_key

from . import system
from .variants import Target

if TYPE_CHECKING:
    from .compiler.codegen import Compiled

_PACKAGE = Path(__file__).parent
SHIPPED = _PACKAGE / "code"  # Where a distribution puts kernels that it has compiled.
_SHARED = {"reduction": "skeletons.reduction.kernels", "workers": "workers_kernels"}  # Kernels of no one family.


class Code(NamedTuple):
    """All that a piece of machine code depends on, apart from the source."""

    factory: str  # `family.function`, or `family.algorithm.function`.
    options: tuple[Hashable, ...]  # The factory's arguments.
    target: Target
    geometry: type | None = None  # None for a plain function of integers.
    dtypes: tuple[str | tuple[str, ...], ...] = ()  # Of the kernel's pointers.

    @property
    def module(self) -> str:
        place = self.factory.rpartition(".")[0]
        return f"{__package__}." + _SHARED.get(
            place, f"ops.{place}_kernels" if "." in place else f"ops.{place}.kernels"
        )


def compile_code(code: Code) -> Compiled:
    """This imports Numba."""
    from .compiler.codegen import compile_function, compile_kernel

    function = getattr(importlib.import_module(code.module), code.factory.rpartition(".")[2])(*code.options)
    if code.geometry is None:
        return compile_function(function, code.target)
    return compile_kernel(function, code.target, code.geometry, code.dtypes)


def _linked(code: Code) -> bytes:
    from .compiler.linker import link

    return link(compile_code(code).object_file())


@functools.cache
def recipe(code: Code) -> Recipe:
    key = kernel_key([code.module], code)  # `Code` brings in this module, and so the compiler.
    return Recipe(f"cpu-{code.factory}", key, functools.partial(_linked, code), [SHIPPED])


def image(code: Code) -> bytes:
    """The linked code, for any target."""
    return recipe(code).code()


@functools.cache
def entry_point(code: Code) -> int:
    """Load the code into this process, for good, and return the address to call."""
    linked = image(code)
    return system.executable(linked) + int.from_bytes(linked[:8], "little")
