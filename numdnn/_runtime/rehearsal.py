"""A problem's candidates, ready to run on buffers of their own that hold plausible data."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._errors import UnsupportedError
from .._numbers import encode
from .._ops.conv.problems import Conv
from .._ops.pool.problems import MaxPool, MaxPoolBackward
from ..backend import FLOATS, Candidate, Device, Memory, Planner, Problem, Recipe, Tensor
from ..backend.plan import Plan
from ..backend.tensor import MAX_ALIGNMENT
from .choosing import Builder, Chooser, Offers, Task, choose, missing_for, pack
from .compiling import compile_missing
from .options import Options

Run = Callable[[int], None]  # Launches a plan once, on a stream.

_PATTERN = 65521  # Elements, after which a buffer's values repeat. It is prime, so that rows differ.
_SILENT, _LONGEST_RUN = 4, 1 << 20  # One channel in so many is zero, for up to so many elements on end.
_POSITIVE = ("running_var", "rstd", "scales")
_LONGEST = 2**31 - 1  # A sequence's length is clamped to the number of steps.
# A network's weights come from memory, so on the CPU each run reads another copy, of up to so many and so much.
_WEIGHT_COPIES, _WEIGHT_BYTES = 16, 64 << 20


class Rehearsal:
    """`runs` has each candidate that can be built. They share the buffers, which live as long as this does."""

    def __init__(self, problem: Problem, device: Device, options: Options, choose: Chooser = choose) -> None:
        self._tensors = {name: replace(tensor, buffer=name, offset=0) for name, tensor in problem.tensors.items()}
        self._device, self._choose = device, choose
        self._memories: list[Memory] = []
        problem = problem.with_tensors(self._tensors)
        plans = self._plans(Task(problem, options))
        self._addresses = {name: self._filled(t, _pattern(problem, name)) for name, t in self._tensors.items()}
        if isinstance(problem, MaxPoolBackward):
            self._find_maxima(problem)
        workspace = self._allocate(max(plan.workspace for plan in plans.values()))
        self.runs = {name: self._runner(plan, workspace) for name, plan in plans.items()}
        device.synchronize(0)

    def _plans(self, task: Task) -> dict[str, Plan]:
        offers, plans, failures = Offers(task.problem, self._device, task.options.backend), {}, []
        offers.first()  # Raises if there is none.
        missing: list[Recipe] = []
        for candidate in offers.candidates.values():
            with contextlib.suppress(UnsupportedError):
                missing += missing_for(task, candidate, self._device)
        with contextlib.suppress(UnsupportedError):  # Its own plan will say so again.
            compile_missing(missing, task.options.threads)
        for name, candidate in offers.candidates.items():
            try:
                plans[name] = self._plan(task, candidate)
            except UnsupportedError as error:
                failures.append(error)
        if not plans:
            raise failures[0]
        return plans

    def _plan(self, task: Task, candidate: Candidate) -> Plan:
        builder = Builder(self._device, lambda choice: None, self._choose)  # The log is for what the program runs.
        builder.add(task, candidate)
        return builder.planner.finish(list(self._tensors))

    def _keep(self, memory: Memory) -> int:
        self._memories.append(memory)
        return memory.address

    def _allocate(self, nbytes: int) -> int:
        return self._keep(self._device.allocate(max(nbytes, 1), 0))

    def _place(self, tensor: Tensor) -> int:
        """The address of its first element in new memory, aligned no better than the problem says."""
        low, high = tensor.span
        lead = -low + low % MAX_ALIGNMENT + tensor.alignment % MAX_ALIGNMENT
        return self._allocate(lead + high) + lead

    def _filled(self, tensor: Tensor, pattern: np.ndarray) -> int:
        address, (low, high) = self._place(tensor), tensor.span
        start, nbytes = address + low, high - low
        self._device.copy(start, pattern.ctypes.data, done := min(pattern.nbytes, nbytes), 0)
        while done < nbytes:
            self._device.copy(start + done, start, min(done, nbytes - done), 0)
            done *= 2
        return address

    def _find_maxima(self, gradient: MaxPoolBackward) -> None:
        """Kernels trust their indices, so these come from a real pool."""
        y = Planner.scratch(gradient.dy.shape, gradient.dx.dtype)
        pool = MaxPool(x=gradient.dx, y=y, indices=gradient.indices, window=gradient.window)
        plan = self._plan(Task(pool, Options()), choose(pool, self._device, Options()))
        self._runner(plan, self._allocate(plan.workspace))(0)

    def _runner(self, plan: Plan, workspace: int) -> Run:
        """Constants are packed here, so that a run does only what a call would."""
        device, addresses = self._device, list(self._addresses.values())
        for packing in plan.packings:
            addresses.append(self._keep(pack(packing, addresses, device, 0)))
        addresses.append(workspace)
        turns = itertools.cycle([addresses, *self._with_other_weights(plan, addresses)])
        launch = device.prepare(plan.steps)
        return lambda stream: launch(next(turns), stream)

    def _with_other_weights(self, plan: Plan, addresses: list[int]) -> list[list[int]]:
        """`addresses` several times over, each with its own copy of the weights that the plan reads."""
        names = list(self._tensors)
        weights = {len(names) + n: Tensor((p.nbytes,), (1,), "uint8") for n, p in enumerate(plan.packings)}
        weights |= {names.index(name): self._tensors[name] for name in ("weight", "b") if name in names}
        read = {buffer for step in plan.steps for buffer, _ in step.places}
        spans = {buffer: tensor.span for buffer, tensor in weights.items() if buffer in read}
        if self._device.name != "cpu" or not spans:
            return []
        count = min(_WEIGHT_COPIES, _WEIGHT_BYTES // sum(high - low for low, high in spans.values()))
        others = [list(addresses) for _ in range(count - 1)]
        for other, (buffer, (low, high)) in itertools.product(others, spans.items()):
            other[buffer] = self._place(weights[buffer])
            self._device.copy(other[buffer] + low, addresses[buffer] + low, high - low, 0)
        return others


def _pattern(problem: Problem, name: str) -> np.ndarray:
    """The values that repeat through a tensor's memory."""
    tensor = problem.tensors[name]
    low, high = tensor.span
    count = min((high - low) // tensor.itemsize, _PATTERN)
    if not (isinstance(problem, Conv) and name == "x" and problem.weight.constant):
        return _values(name, tensor, count)
    # A kernel for inference may skip the channels that a ReLU has silenced, and is timed with a usual share of them.
    run = min(max(abs(tensor.strides[1]), 1), _LONGEST_RUN)
    values = _values(name, tensor, count + -count % (_SILENT * run))
    values.reshape(-1, _SILENT, run)[:, -1] = 0
    return values


def _values(name: str, tensor: Tensor, count: int) -> np.ndarray:
    """All zeros would flatter a chip that slows as it heats, and arbitrary bits hold NaN and slow subnormals."""
    random = np.random.default_rng(list(name.encode()))
    if tensor.dtype in FLOATS:
        values = random.uniform(0.5, 1.5, count) if name in _POSITIVE else random.uniform(-1, 1, count)
        return encode(values / math.sqrt(_fan_in(tensor) if name == "weight" else 1), tensor.dtype)
    if tensor.itemsize == 1:
        return random.integers(0, 256, count, np.uint8)
    return np.full(count, _LONGEST if name == "lengths" else 0, tensor.dtype)


def _fan_in(weight: Tensor) -> int:
    """The terms of one sum, for a filter, a recurrent layer's matrix or a norm's vector."""
    return math.prod(weight.shape[2:] if weight.ndim > 2 else weight.shape[1:])
