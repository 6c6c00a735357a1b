"""Every launch and tensor map is within its architecture's limits, and what 32 bits cannot count is refused."""

import functools

import numpy as np
import pytest

import numdnn
from numdnn import testing
from numdnn._arrays.array import wrap
from numdnn._runtime import registry
from numdnn._runtime.choosing import Task, make_plan, proposals
from numdnn._runtime.options import Options
from numdnn.backend import Candidate, Planner, Problem, Recipe, Tensor
from numdnn.backend.problems.elementwise import Transform
from numdnn.backend.tensor import dense_strides
from numdnn.testing._calls import calls_of

LAST = (0, 2, 3, 1)


@functools.cache
def problems_of_the_table():
    lines = {}
    for case in testing.cases():
        with numdnn.options(precision=case.precision):
            lines |= {str(problem): None for call in calls_of(case) for problem in call.problems}
    return [Problem.parse(line) for line in lines]


def names_for(problem, device):
    return [offer.name for offer in proposals(problem, device, "cuda") if isinstance(offer, Candidate)]


def launch(problem, name, device):
    """With addresses that are aligned no better than the problem says."""
    plan = make_plan([Task(problem, Options(algorithm=name))], device, list(problem.tensors))
    addresses = [(1 << 44) + tensor.alignment for tensor in problem.tensors.values()]
    addresses += [1 << 45] * (len(plan.packings) + 1)
    for steps in (*(packing.steps for packing in plan.packings), plan.steps):
        device.run(steps, addresses, 0)


# The least shared memory, the least with tensor cores (as sm_89 and sm_120 have), and the copy engine.
@pytest.mark.parametrize("capability", [60, 86, 90])
def test_the_driver_accepts_every_candidate(capability, machine, planning_only, monkeypatch):
    library, device = machine(capability), registry.device_named("cuda:0")
    monkeypatch.setattr(Recipe, "code", lambda recipe: recipe.finish(""))  # With no file for each of thousands.
    for problem in problems_of_the_table():
        for name in names_for(problem, device):
            launch(problem, name, device)
    assert len(library.launches) > len(problems_of_the_table())
    assert bool(library.calls["cuTensorMapEncodeIm2col"]) == (capability == 90)


def huge(*shape, order=None):
    """An array that has no memory."""
    return wrap(Tensor(shape, dense_strides(shape, order), "float16"), 0, "cpu", None)


def conv(filters, channels, *size, **options):
    return lambda x: numdnn.conv(x, np.empty((filters, channels, *size), "float16"), **options)


BEYOND_32_BITS = {
    "pixels": (huge(2**11 + 1, 8, 1024, 1024, order=LAST), conv(8, 8, 3, 3, padding=1)),
    "pixels, in the last tile": (huge(2**31 - 1, 8, 1, 1, order=LAST), conv(8, 8, 1, 1)),
    "positions": (huge(1, 8, 4), conv(8, 8, 1, stride=2**30, padding=2**30)),
    "positions, folded": (huge(1, 3, 4, 4), conv(8, 3, 2, 2, stride=(2**30, 1), padding=(2**30, 0))),
    "positions, depthwise": (huge(1, 8, 4), conv(8, 1, 1, stride=2**30, padding=2**30, groups=8)),
    "columns": (huge(2, 2**31 + 8), lambda x: numdnn.softmax(x, 0)),
    "channels": (huge(1, 2**31 + 8, 2, 2, order=LAST), lambda x: numdnn.max_pool(x, 2)),
    "channels, resampled": (huge(1, 2**31 + 8, 2, 1, order=LAST), lambda x: numdnn.interpolate(x, (1, 1))),
    "planes": (huge(2**21 + 1, 1024, 2), lambda x: numdnn.group_norm(x, 1)),
}


@pytest.mark.parametrize("what", BEYOND_32_BITS)
def test_what_would_wrap_is_refused_by_every_candidate(what, machine):
    (x, op), _ = BEYOND_32_BITS[what], machine(90)
    (problem,), device = numdnn.capture(op, x)._problems, registry.device_named("cuda:0")
    problem = Problem.parse(str(problem))
    names = names_for(problem, device)
    assert names
    for name in names:
        with pytest.raises(numdnn.UnsupportedError, match="32-bit"):
            launch(problem, name, device)


def test_no_elementwise_candidate_includes_its_own_problem(machine, planning_only):
    """Tuning one that did would never end."""
    device, included = machine(90) and registry.device_named("cuda:0"), []
    large = Transform(x=Tensor((512, 256), (256, 1), "int32"), y=Tensor((512, 256), (1, 512), "int32"))
    for problem in (large, *(problem for problem in problems_of_the_table() if problem.family == "elementwise")):
        for offer in proposals(problem, device, "cuda"):
            if isinstance(offer, Candidate):
                offer.build(Planner(device, None, lambda inner, _: included.append(str(inner))))
        assert str(problem) not in included
        included.clear()
