"""Running an ordinary kernel on NumPy arrays, through a plan for the emulator."""

import numpy as np

from numdnn.backend import Planner, Tensor
from numdnn.language.cuda import launch

from .emulator import EmulatedGpu


def plan_of(device, kernel, blocks, threads, *arguments, **keywords):
    """The plan, and the arrays that its buffers stand for."""
    arrays, planner = [], Planner(device, None, None)

    def passed(value):
        if not isinstance(value, np.ndarray):
            return value
        arrays.append(value)
        strides = tuple(stride // value.itemsize for stride in value.strides)
        return Tensor(value.shape, strides, value.dtype.name, value.itemsize, buffer=len(arrays) - 1)

    launch(planner, kernel, blocks, threads, *map(passed, arguments), **keywords)
    return planner.finish(range(len(arrays))), arrays


def emulate(*arguments, capability=80, **keywords):
    plan, arrays = plan_of(device := EmulatedGpu(capability), *arguments, **keywords)
    device.run(plan.steps, [array.ctypes.data for array in arrays], 0)
