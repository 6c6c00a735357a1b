"""One model's loop, under one runner, in a process of its own."""

from __future__ import annotations

import contextlib
import copy
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from torch import nn

from benchmarks import models, tracing
from benchmarks.checking import check, reference_settings, relative_error
from benchmarks.record import Row, failure_of
from numdnn.torch._compile.recycling import recycler

OURS, EAGER, INDUCTOR = "numdnn", "eager", "reduce-overhead"

_RUNNERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    OURS: lambda model: torch.compile(model, backend="numdnn"),
    EAGER: lambda model: model,
    INDUCTOR: lambda model: torch.compile(model, mode="reduce-overhead"),
}
_WARM_STEPS = {False: 4, True: 1}  # By whether it is the CPU.
_ROUND_SECONDS = {False: 0.1, True: 0.5}
_PAUSE = 0.05  # Seconds, for the threads of the runner before to stop spinning.
# Against the next precision up, our output and gradients may err by this much, or by this multiple of eager PyTorch's.
_TOLERANCES, _STOCK_MULTIPLE = (1e-3, 2e-2), 2


class Workload(NamedTuple):
    network: str
    batch: int
    training: bool = True
    side: int | None = None

    def __str__(self) -> str:
        return f"{self.network}, batch {self.batch}, {'training' if self.training else 'inference'}"


class Loop:
    """A step is the forward pass and, in training, the backward pass from a fixed gradient. It has no optimizer."""

    def __init__(self, workload: Workload, device: str) -> None:
        model, x = models.unedited(workload.network, workload.batch, workload.side)
        order = torch.channels_last_3d if x.ndim == 5 else torch.channels_last
        self.model = model.to(device, memory_format=order).train(workload.training)
        self._x = x.to(device, memory_format=order if x.ndim > 3 else torch.preserve_format)
        self._device, self._slopes = device, None

    def stepper(self, model: nn.Module, autocast: bool = True) -> Callable[[], torch.Tensor]:
        parameters, x, training = list(model.parameters()), self._x, self.model.training
        x = x.to(parameters[0].dtype) if x.is_floating_point() else x

        def step() -> torch.Tensor:
            with torch.autocast("cuda", torch.bfloat16, autocast and x.is_cuda), torch.set_grad_enabled(training):
                output = model(x)
            output = output if isinstance(output, torch.Tensor) else output[0]
            if training:
                for parameter in parameters:
                    parameter.grad = None
                if self._slopes is None:
                    self._slopes = torch.randn_like(output) / len(output)
                output.backward(self._slopes.to(output.dtype))
            return output

        return step

    def verify(self, room: AbstractContextManager[object]) -> Row:
        """On a copy without dropout or stochastic depth, whose masks no two runners share."""

        def outcome(runner: str, precise: bool = False) -> list[torch.Tensor]:
            model = copy.deepcopy(self.model)
            model = model.double() if precise and self._device == "cpu" else model
            for module in (module for module in model.modules() if hasattr(module, "p")):
                module.p = 0.0
            output = self.stepper(_RUNNERS[runner](model), not precise)().detach().float()
            gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
            return [output, torch.cat(gradients)] if gradients else [output]

        ours = outcome(OURS)
        torch.cuda.empty_cache()
        with room:
            found = zip(("output", "gradients"), _TOLERANCES, ours, outcome(EAGER), strict=False)
            with reference_settings():
                expected = outcome(EAGER, precise=True)
            torch.cuda.empty_cache()
        errors, peer_errors = {}, {}
        for (name, tolerance, result, stock), wanted in zip(found, expected, strict=True):
            peer_errors[name] = relative_error(stock, wanted)
            errors[name] = check([result], [wanted], max(tolerance, _STOCK_MULTIPLE * peer_errors[name]))
        return {"errors": errors, "peer_errors": peer_errors}

    def seconds(self, step: Callable[[], object], count: int) -> tuple[float, float]:
        """The wall time of a step, and how much of it passed before the host had queued the work."""
        self.wait()
        start = time.perf_counter()
        for _ in range(count):
            step()
        queued = time.perf_counter()
        self.wait()
        return (time.perf_counter() - start) / count, (queued - start) / count

    def wait(self) -> None:
        if self._device != "cpu":
            torch.cuda.synchronize()

    def warm(self, step: Callable[[], object]) -> Row:
        """A runner that keeps a pool of its own allocates only in its first steps, so the peak is that of them all."""
        first = self.seconds(step, 1)[0]
        self.model.zero_grad()
        peak = tracing.peak_bytes(lambda: self.seconds(step, _WARM_STEPS[self._device == "cpu"]), self._device)
        return {"first_step": first, "peak_bytes": peak + recycler().nbytes}

    def time(self, step: Callable[[], object]) -> Row:
        """One round. Its first step wakes threads and caches, and counts only on a CPU, if it fills the round."""
        time.sleep(_PAUSE * (self._device == "cpu"))
        (wall, host), length = self.seconds(step, 1), _ROUND_SECONDS[self._device == "cpu"]
        if self._device != "cpu" or wall < length:
            estimate, host = self.seconds(step, 2)
            wall = self.seconds(step, max(round(length / estimate), 2))[0]
        return {"seconds": wall, "host": host}


def serve(
    parent: Connection, room: AbstractContextManager[object], workload: Workload, runner: str, device: str, threads: int
) -> None:
    """Warm up and say so. Then time a round, or profile a step, whenever the parent asks."""
    torch.set_num_threads(threads)
    try:
        loop = Loop(workload, device)
        torch.backends.cudnn.benchmark = runner != OURS  # For numdnn it would turn tuning on.
        step = loop.stepper(_RUNNERS[runner](loop.model))
        with room if runner == EAGER else contextlib.nullcontext():
            row = loop.warm(step)
            torch.cuda.empty_cache()
        if runner == OURS:
            row |= loop.verify(room)
            step()  # The first after the check is slow.
        parent.send(row)
        with contextlib.suppress(EOFError):
            while request := parent.recv():
                parent.send(loop.time(step) if request == "time" else {"kernels": tracing.kernel_summary(step, device)})
                if runner == EAGER:  # Other models have their turns next. New addresses would cost the others a graph.
                    torch.cuda.empty_cache()
    except Exception as error:
        traceback.print_exc()
        with contextlib.suppress(OSError):
            parent.send({"failure": failure_of(error)})
