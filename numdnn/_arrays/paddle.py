"""The adapter for PaddlePaddle."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from .._errors import ArgumentError, ArgumentTypeError, DeviceError
from ..backend import Device
from ..backend.tensor import Shape, dense_strides
from .array import Array
from .dlpack import device_code
from .export import check_writable, lent
from .library import Allocator, Borrowed, Facts, Library, describe, dtype_name

_core: Any = paddle.base.core
_recording = paddle.is_grad_enabled


def _place(device: str) -> Any:
    if device == "cpu":
        return paddle.CPUPlace()
    if not paddle.is_compiled_with_cuda():
        raise DeviceError(f"this build of Paddle has no CUDA, so it cannot hold an array on {device}")
    return paddle.CUDAPlace(device_code(device)[1])


def _current_stream(place: Any) -> Any:
    """Paddle's CUDA array interface names no stream."""
    return paddle.device.current_stream(place).stream_base


def _restrided(array: Any, strides: Shape) -> Any:
    """With auto_cast suspended: at level O2 it may convert any op's input, and then this would be no view."""
    amp = _core._get_amp_attrs()
    level, amp._amp_level = amp._amp_level, _core.AmpLevel.O0
    try:
        return array.as_strided(array.shape, strides)
    finally:
        amp._amp_level = level


class Paddle(Library):
    """It reads the tensor itself: Paddle's CUDA array interface calls bfloat16 float16."""

    def borrow(self, array: Any) -> Borrowed:
        if not array.is_dense() or array.is_dist():
            return 0, Paddle, array
        address = array.data_ptr() or 0
        refused = (not array.stop_gradient and _recording()) or not address
        layout = (tuple(array.shape), tuple(array.strides), array.dtype, address & 15)
        return address, (Paddle, *layout, str(array.place), refused), array

    def inspect(self, array: Any, name: str) -> Facts:
        if not array.stop_gradient and _recording():
            raise ArgumentError(
                f"{name} requires a gradient, which numdnn's own functions do not record: "
                "use numdnn.paddle, or detach it, or call under paddle.no_grad()"
            )
        address, signature, _ = self.borrow(array)
        if signature is Paddle or (not address and 0 not in array.shape):
            raise ArgumentTypeError(f"{name} is not a plain strided tensor with its values in memory")
        place = array.place
        if not (place.is_cpu_place() or place.is_cuda_pinned_place() or place.is_gpu_place()):
            raise ArgumentTypeError(f"{name} is on {place}, and only CPU and CUDA memory can be used")
        device = f"cuda:{place.gpu_device_id()}" if place.is_gpu_place() else "cpu"
        shape, dtype = tuple(array.shape), dtype_name(array.dtype, f"the dtype of {name}")
        strides = array.strides if address else dense_strides(shape)
        return Facts(describe(name, address, shape, strides, dtype), device, True)

    def allocator(self, shape: Shape, strides: Shape, dtype: str, device: Device) -> Allocator:
        empty, kind, place = paddle._C_ops.empty, getattr(paddle, dtype), _place(device.name)
        sizes, permuted = list(shape), 0 not in shape and strides != dense_strides(shape)

        def allocate() -> tuple[Any, int]:
            array = empty(sizes, kind, place)
            if permuted:
                array = _restrided(array, strides)
            return array, array.data_ptr() or 0

        return allocate

    def stream(self, device: Device) -> Callable[[], int]:
        if device.name == "cpu":
            return int
        place = _place(device.name)
        return lambda: _current_stream(place).cuda_stream

    def written(self, array: Any) -> None:
        array._bump_inplace_version()  # So that autograd notices a saved tensor going stale.

    def version(self, array: Any) -> object:
        return array.inplace_version, array.data_ptr()

    def view_of(self, array: Array) -> Any:
        check_writable(array, "Paddle")
        place = _place(array.device)
        if not array.size:
            return paddle._C_ops.empty(list(array.shape), getattr(paddle, array.dtype), place)
        stream = None if array.device == "cpu" else _current_stream(place)
        producer: Any = lent(array, 0 if stream is None else stream.cuda_stream, stream)
        return paddle.utils.dlpack.from_dlpack(producer)
