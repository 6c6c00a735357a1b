"""From a model and the layouts of its inputs, through the graph's passes, to one plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._arrays.adapters import LIBRARIES
from .._arrays.array import Array
from .._arrays.library import Facts, Library
from .._graph.graph import Graph, Stage
from .._graph.passes import optimised
from .._ops.elementwise.problems import Transform
from .._runtime.calling import Launcher
from .._runtime.choosing import Task
from .._runtime.description import Description, Op
from .._runtime.options import current
from .._runtime.registry import device_named
from .._runtime.transfer import view
from ..backend import Tensor
from ._folding import Folder, Known, known
from ._lowering import Lowering
from ._patterns import recognise
from ._table import Body


class Program:
    """A model's work for one set of input layouts. It holds no input, and any number of threads may run it.

    There is at least one of `arrays`, which gives the results their library. `peeked` names those whose values
    went into the plan, such as a Reshape's shape.
    """

    def __init__(self, body: Body, names: Sequence[str], arrays: Sequence[Any], outputs: Sequence[str]) -> None:
        libraries: list[Library] = [LIBRARIES[type(array)].serving(array) for array in arrays]
        buffers = [f"input {name}" for name in names]
        facts = [LIBRARIES[type(array)].inspect(array, buffer) for array, buffer in zip(arrays, buffers, strict=True)]
        inputs = {name: replace(entry.tensor, constant=False) for name, entry in zip(names, facts, strict=True)}
        self.device = device_named(facts[0].device)
        self.peeked: set[str] = set()
        self.used = 0  # When it last ran, in its model's count of runs.

        def peek(buffer: str) -> Tensor:
            self.peeked.add(names[place := buffers.index(buffer)])
            return _snapshot(view(arrays[place], buffer))

        call = Description(Op("onnx", _undescribed, ()), current.options, None, False, False, True)
        call.tasks = self.tasks = self._lowered(body._replace(outputs=outputs), inputs, call, peek)
        used = (tensor.buffer for task in self.tasks for tensor in task.problem.tensors.values())
        constants: list[Any] = [buffer for buffer in dict.fromkeys(used) if isinstance(buffer, Known)]
        self._constants = [buffer.on(self.device.name) for buffer in constants]
        self.addresses = [array._address for array in self._constants]
        for buffer, array in zip(constants, self._constants, strict=True):
            facts.append(Facts(replace(array._tensor, constant=True, buffer=buffer), self.device.name, False))
            libraries.append(LIBRARIES[Array])
        self.buffers = (*buffers, *constants)
        self.results = [Tensor(fresh.shape, fresh.strides, fresh.dtype, buffer=fresh.buffer) for fresh in call.fresh]
        op = Op(
            "onnx",
            _undescribed,
            self.buffers,
            lambda *results: list(results),
            keeps_workspace=True,
            keeps_constants=True,
        )
        self.launcher = Launcher(op, (), call, facts, libraries)

    def run(self, arrays: list[Any], addresses: list[int]) -> list[Any]:
        arrays += self._constants
        return self.launcher.run([*arrays], arrays, addresses + self.addresses)

    def _lowered(
        self, body: Body, inputs: dict[str, Tensor], call: Description, peek: Callable[..., Tensor]
    ) -> list[Task]:
        lowering = Lowering(peek, recognise)
        with lowering.recording():
            for x in lowering.walk(body, inputs):
                lowering.run(Transform(x=x, y=call.result(x.shape, x.dtype)))
        tasks = optimised(Graph([Stage(lowering.folder.remaining(lowering.tasks))], self.device)).stages[0].tasks
        return _refolded(tasks, Folder(peek))


def _refolded(tasks: Sequence[Task], folder: Folder) -> list[Task]:
    """A pass may add work on constants, such as the scales that stand for a batch norm."""
    for task in tasks:
        folder.note(task.problem)
    return folder.remaining(tasks)


def _snapshot(array: Array) -> Tensor:
    """A constant whose buffer has the array's layout, and starts at its first element."""
    low, high = array._tensor.span
    copy = np.empty(high - low, np.uint8)
    device_named(array.device).copy(copy.ctypes.data, array._address + low, copy.size, 0)
    return replace(known(copy), offset=-low)


def _undescribed() -> None:
    """A Program makes its own Description."""
