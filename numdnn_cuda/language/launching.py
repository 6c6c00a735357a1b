"""How a plug-in's kernel gets into a plan."""

from __future__ import annotations

import numbers
from typing import Any

from numdnn import ArgumentError, ArgumentTypeError, UnsupportedError
from numdnn.backend import Device, Planner, Tensor

from .. import gpu
from ..arguments import Box, as_numba_would, leaves
from ..kernel import Kernel

_MOST_THREADS, _BLOCK, _GRID = 1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535)


def launch(
    planner: Planner,
    kernel: Any,
    blocks: int | tuple[int, ...],
    threads: int | tuple[int, ...],
    *arguments: Any,
    shared_bytes: int = 0,
) -> None:
    """Add `kernel[blocks, threads](*arguments)` to the plan, for a `@cuda.jit` function.

    A Tensor arrives as an array, and the other arguments as under Numba. `shared_bytes` sizes `cuda.shared.array(0)`.
    The machine code is cached under the kernel's source, and all that it captures or calls.
    """
    if not hasattr(kernel, "py_func"):
        raise ArgumentTypeError(f"kernel must be a @cuda.jit function, not {type(kernel).__name__}")
    if not isinstance(planner.device, gpu.Gpu):
        raise UnsupportedError(f"a @cuda.jit kernel needs a GPU of numdnn's CUDA backend, not {planner.device.name}")
    grid, block = _box("blocks", blocks, _GRID), _box("threads", threads, _BLOCK)
    if not 0 < block <= _MOST_THREADS:
        raise ArgumentError(f"threads={threads} must make a block of 1 to {_MOST_THREADS}")
    if not 0 <= shared_bytes <= (room := planner.device.target.shared_bytes):
        raise ArgumentError(f"shared_bytes={shared_bytes} must be from 0 to the {room} of {planner.device.name}")
    passed = as_numba_would(arguments)
    if not any(isinstance(leaf, Tensor) for leaf in leaves(passed)):
        raise ArgumentError("a kernel needs a Tensor among its arguments, to write to")
    if grid:
        gpu.launch(planner, Kernel.offered(kernel, block, shared_bytes), grid, *passed)


def has_tensor_cores(device: Device) -> bool:
    """Whether kernels for this device may call `load_fragment` and `multiply_add`."""
    return isinstance(device, gpu.Gpu) and device.target.has_mma


def _box(name: str, sizes: Any, limits: tuple[int, ...]) -> Box:
    axes = tuple(sizes) if isinstance(sizes, tuple | list) else (sizes,)
    if not (1 <= len(axes) <= len(limits) and all(isinstance(size, numbers.Integral) for size in axes)):
        raise ArgumentTypeError(f"{name}={sizes!r} must be an integer, or a tuple of up to three")
    if not all(0 <= size <= limit for size, limit in zip(axes, limits, strict=False)):
        raise ArgumentError(f"{name}={sizes!r} must be within a GPU's {limits}")
    return Box.of(*map(int, axes))
