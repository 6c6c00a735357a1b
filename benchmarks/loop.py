"""One model's loop, under one runner, in a process of its own."""

from __future__ import annotations

import contextlib
import copy
import statistics
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from torch import nn

from benchmarks import models, tracing
from benchmarks.checking import check, reference_settings, relative_error
from benchmarks.record import Row, failure_of

OURS, EAGER, INDUCTOR = "numdnn", "eager", "reduce-overhead"

_RUNNERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    OURS: lambda model: torch.compile(model, backend="numdnn"),
    EAGER: lambda model: model,
    INDUCTOR: lambda model: torch.compile(model, mode="reduce-overhead"),
}
_WARM_STEPS, _ROUNDS, _ROUND_SECONDS = 4, 5, 0.1
# Against float32, our output and our gradients may err by this much, or by this multiple of the stock model's error.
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
        self.model = model.to(device, memory_format=torch.channels_last).train(workload.training)
        self._x = x.to(device, memory_format=torch.channels_last if x.ndim == 4 else torch.preserve_format)
        self._device, self._slopes = device, None

    def stepper(self, model: nn.Module, autocast: bool = True) -> Callable[[], torch.Tensor]:
        parameters, x, training = list(model.parameters()), self._x, self.model.training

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

    def verify(self) -> Row:
        """On a copy without dropout or stochastic depth, whose masks no two runners share."""

        def outcome(runner: str, autocast: bool = True) -> list[torch.Tensor]:
            model = copy.deepcopy(self.model)
            for module in (module for module in model.modules() if hasattr(module, "p")):
                module.p = 0.0
            output = self.stepper(_RUNNERS[runner](model), autocast)().detach().float()
            gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
            return [output, torch.cat(gradients)] if gradients else [output]

        found = zip(("output", "gradients"), _TOLERANCES, outcome(OURS), outcome(EAGER), strict=False)
        with reference_settings():
            expected = outcome(EAGER, autocast=False)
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
        peak = tracing.peak_bytes(lambda: self.seconds(step, _WARM_STEPS), self._device)
        return {"first_step": first, "peak_bytes": peak}

    def time(self, step: Callable[[], object]) -> Row:
        count = max(round(_ROUND_SECONDS / self.seconds(step, _WARM_STEPS)[0]), 2)
        wall = statistics.median(self.seconds(step, count)[0] for _ in range(_ROUNDS))
        return {"seconds": wall, "host": min(self.seconds(step, 2)[1] for _ in range(_ROUNDS))}


def serve(parent: Connection, workload: Workload, runner: str, device: str, threads: int) -> None:
    """Warm up and say so. When the parent answers, with whether it wants a profile, time the loop."""
    torch.set_num_threads(threads)
    try:
        loop = Loop(workload, device)
        torch.backends.cudnn.benchmark = runner != OURS  # For numdnn it would turn tuning on.
        step = loop.stepper(_RUNNERS[runner](loop.model))
        row = loop.warm(step) | (loop.verify() if runner == OURS else {})
        torch.cuda.empty_cache()
        parent.send(row)
        wants_profile = parent.recv()
        parent.send(loop.time(step) | {"kernels": tracing.kernel_summary(step, device) if wants_profile else []})
    except Exception as error:
        traceback.print_exc()
        with contextlib.suppress(OSError):
            parent.send({"failure": failure_of(error)})
