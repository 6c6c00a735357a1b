"""What torch.profiler can tell: the kernels behind a call, and the memory that it needs."""

from __future__ import annotations

import gc
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

_NAME_LENGTH = 120


def _profile(device: str) -> profile:
    return profile(activities=[ProfilerActivity.CPU, *([] if device == "cpu" else [ProfilerActivity.CUDA])])


def _wait(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize()


def _descendants(event: Any) -> Iterator[Any]:
    for child in event.cpu_children:
        yield child
        yield from _descendants(child)


def main_kernels(preparers: Sequence[Callable[[], Callable[[], object]]], device: str) -> list[str | None]:
    """The longest kernel, or on the CPU operator, of the call that each preparer returns.

    They share one profile, because a profile is slow to start and disturbs later timings.
    """
    with _profile(device) as trace:
        for index, prepare in enumerate(preparers):
            call = prepare()
            with record_function(f"call {index}"):
                call()
        _wait(device)
    ranges = {event.name: event for event in trace.events() if event.device_type == DeviceType.CPU}
    names = []
    for index in range(len(preparers)):
        operators = list(_descendants(ranges[f"call {index}"]))
        if device == "cpu":
            times = [(operator.self_cpu_time_total, operator.name) for operator in operators]
        else:
            times = [(kernel.duration, kernel.name) for operator in operators for kernel in operator.kernels]
        names.append(max(times)[1].removeprefix("void ")[:_NAME_LENGTH] if times else None)
    return names


def kernel_summary(call: Callable[[], object], device: str) -> list[dict[str, Any]]:
    """The seconds and launches of each kernel, or on the CPU operator, in one call. The longest comes first."""
    with _profile(device) as trace:
        call()
        _wait(device)
    microseconds, launches = Counter(), Counter()
    for event in trace.events():
        if device == "cpu" or event.device_type == DeviceType.CUDA:
            name = event.name.removeprefix("void ")[:_NAME_LENGTH]
            microseconds[name] += event.self_cpu_time_total if device == "cpu" else event.time_range.elapsed_us()
            launches[name] += 1
    return [{"name": name, "launches": launches[name], "seconds": t / 1e6} for name, t in microseconds.most_common()]


def peak_bytes(call: Callable[[], object], device: str) -> int:
    """The most that a call holds from PyTorch's allocator at once, which is where numdnn's workspaces come from."""
    gc.collect()  # Earlier garbage that was freed during the call would lower the peak.
    if device != "cpu":
        torch.cuda.empty_cache()  # A cached block that is a little too large would count in full.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    changes = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))
