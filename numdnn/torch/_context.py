"""What surrounds a call: whether numdnn may serve it at all, and under which of PyTorch's settings."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext

from .._runtime.options import Options
from ._twins import Twin

PLAIN = (Tensor, torch.nn.Parameter)
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

_C = torch._C


def watcher() -> str | None:
    """Whatever is at work on this thread that needs to see PyTorch's own ops."""
    if torch.compiler._is_exporting_flag:  # To PyTorch 2.11's compiler, `is_exporting()` is always true.
        return "it is being exported"
    if _C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func or forward-mode autograd is active"
    if _C._is_torch_function_mode_enabled():
        for level in range(_C._len_torch_function_stack()):
            if type(_C._get_function_stack_at(level)) is not DeviceContext:  # That is only the default device.
                return "a TorchFunctionMode is active"
    if is_dynamo_compiling():
        return None
    if _C._len_torch_dispatch_stack():
        return "a TorchDispatchMode is active"
    return "it is being traced" if _C._is_tracing() else None


def oddity(x: Any) -> str | None:
    """What makes a value other than a dense float tensor with something in it."""
    if type(x) not in PLAIN:
        return f"it was given a {type(x).__name__}"
    if x.dtype not in FLOATS:
        return f"a tensor is {x.dtype}"
    if x.layout is not torch.strided or x.is_nested:
        return "a tensor is sparse or nested"
    if not (x.is_cuda or x.is_cpu):
        return f"a tensor is on {x.device}"
    return "a tensor is empty" if x.numel() == 0 else None


def stranger_among(parameters: Iterable[Any]) -> str | None:
    """A quicker test, for the tensors beside `x`. The core compares their dtypes, devices and shapes with its."""
    for parameter in parameters:
        if parameter is not None and type(parameter) not in PLAIN:
            return f"it was given a {type(parameter).__name__}"
    return None


def is_eager() -> bool:
    """False also between compiled graphs, where Dynamo may yet compile any function that is called."""
    return not is_dynamo_compiling() and _C._dynamo.eval_frame.get_eval_frame_callback() is None


def needs_gradient(tensors: Iterable[Any]) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:  # This is on the path of every call, and `any` is slower.
            if x is not None and x.requires_grad:
                return True
    return False


def allows_tf32(flag: str) -> bool:
    """PyTorch's setting for "conv", "rnn" or "matmul". The newer interface reflects the older, but not the reverse."""
    return bool(_C._get_fp32_precision_getter("cuda", flag) == "tf32")


def options_for(twin: Twin | None, x: Tensor, options: Options) -> Options:
    """`options`, with PyTorch's settings for what they leave open."""
    flag = twin and twin.tf32
    if flag and x.dtype is torch.float32 and x.is_cuda and options.precision == "default" and allows_tf32(flag):
        options = _changed(options, precision="tf32")
    return _changed(options, tune=True) if options.tune is None and _C._get_cudnn_benchmark() else options


def within_threads(options: Options, x: Tensor) -> Options:
    """`options`, held to `torch.set_num_threads` as it stands now."""
    if x.is_cuda:
        return options
    threads = torch.get_num_threads()
    return options if options.threads and options.threads <= threads else _changed(options, threads=threads)


_changed = functools.lru_cache(Options._replace)
