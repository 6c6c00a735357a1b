"""Deep-learning primitives as Numba kernels, on the caller's own arrays.

Arrays are those of NumPy, PyTorch, Paddle, JAX, CuPy or Numba, or of any producer of DLPack, with any
strides. A result has the first input's library, device and memory order. The float types are float32,
float16, bfloat16 and float64, and beside a half type a bias or a norm's parameter may be float32.

Many functions share these arguments:

channel_axis: 1 for `(N, C, *spatial)`, or -1 for `(N, *spatial, C)`. It does not apply to weights.
out: an array to write the result to, or a tuple where there are several, with None for one to allocate.
    It may overlap no other argument, except where a function says so.
accumulate: add the finished result to `out`.
save: return `(result, saved)`, for the function's `_backward`.
dy: the gradient of the result.
saved: what `save=True` returned. The arrays of that call must not have changed since.
needs: the names of the gradients to compute; by default, all. They come as a named tuple, with None for
    one that is not needed or whose argument was absent.
"""

import typing as _typing

from ._arrays.array import Array
from ._errors import ArgumentError, ArgumentTypeError, DeviceError, Error, OutOfMemoryError, UnsupportedError
from ._ops import registry as _registry
from ._ops.memory import asarray, constant, copy, empty, synchronize, zeros
from ._runtime.options import options
from ._runtime.registry import add_backend_path, backends, devices

__version__ = "0.2.0"

_BESIDE_THE_OPS = [
    "ArgumentError", "ArgumentTypeError", "Array", "DeviceError", "Error", "OutOfMemoryError", "UnsupportedError",
    "add_backend_path", "asarray", "backends", "capture", "constant", "copy", "devices", "empty", "options",
    "synchronize", "zeros",
]  # fmt: skip


def __getattr__(name: str) -> _typing.Any:
    """An op's family, or the graph, is imported when first named. `__init__.pyi` lists them for type checkers."""
    if name == "capture":
        from ._graph.capture import capture

        return globals().setdefault(name, capture)
    if name == "__all__":
        return sorted([*_BESIDE_THE_OPS, *_registry.names()])
    if name.startswith("_") or (function := _registry.function(name)) is None:
        raise AttributeError(f"module 'numdnn' has no attribute {name!r}")
    return globals().setdefault(name, function)


def __dir__() -> list[str]:
    return sorted({*globals(), *__getattr__("__all__")})
