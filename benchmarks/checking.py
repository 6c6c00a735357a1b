"""Nothing is timed until its result agrees with a more precise one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch


class WrongResultError(Exception):
    pass


@contextmanager
def reference_settings() -> Iterator[None]:
    """PyTorch without TF32 or cuDNN, which would search for these problems or keep an unsearched plan for them."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.enabled, matmul.allow_tf32
    cudnn.enabled = matmul.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.enabled, matmul.allow_tf32 = before


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous copy in the next precision up."""
    wider = torch.float64 if tensor.dtype == torch.float32 else torch.float32
    return tensor.to(wider, memory_format=torch.contiguous_format)


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    if result.shape != expected.shape:
        raise WrongResultError(f"the shape is {tuple(result.shape)}, not {tuple(expected.shape)}")
    return ((result.to(expected.dtype) - expected).norm() / expected.norm()).item()


def check(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerance: float) -> float:
    """The largest relative error. NaN never passes."""
    errors = [relative_error(*pair) for pair in zip(results, expected, strict=True)]
    for index, error in enumerate(errors):
        if not error <= tolerance:
            raise WrongResultError(f"result {index} has a relative error of {error:.2g}, above {tolerance:.2g}")
    return max(errors)


def device_works(device: str) -> bool:
    """False once a kernel has faulted, after which CUDA refuses all work in this process."""
    try:
        return torch.ones(1, device=device).item() == 1
    except RuntimeError:
        return False
