"""Map, Reduce and MapEach: emulated, assembled, and on a GPU."""

import numpy as np
import pytest

import numdnn
from numdnn._runtime.choosing import Task, make_plan
from numdnn._runtime.options import Options
from numdnn.backend import Activation, expr
from numdnn_cuda.ops.elementwise import work

from ..backend import primitives
from . import maps
from .checks import assert_no_local_memory
from .emulator import EmulatedGpu
from .maps import LAST, A, B, array, problem
from .test_assembly import Inspector

CASES = {
    "channel, last": maps.scaled((3, 24, 21, 23), LAST, (1,)),
    "image and channel, last": maps.scaled((3, 24, 21, 23), LAST, (0, 1)),
    "channel, first": maps.scaled((3, 5, 40, 32), None, (1,)),
    "image, odd": maps.scaled((3, 5, 7, 7), None, (0,)),
    "dropout": maps.dropout((3, 16, 5, 7), LAST),
    "slices": maps.joined((2, 24, 5, 7)),
    "two orders": maps.turned((2, 32, 40, 28)),
    "odd length": problem(A + B, [array((70_003,)), array((70_003,))], [array((70_003,))]),
    "six axes": problem(A, [array((2, 3, 2, 3, 2, 3), "float32", (5, 3, 1, 0, 2, 4))], [array((2, 3, 2, 3, 2, 3))]),
    "no operand": problem(expr.INDEX * 3, [], [array((5, 6), "int32", (1, 0))]),
    "columns": maps.summed((4, 24, 30, 31), LAST, (1,)),
    "pool, last": maps.summed((3, 40, 7, 7), LAST, (0, 1)),
    "few rows": maps.summed((3, 2056), None, (1,)),
    "rows": maps.summed((37, 48), None, (0,)),
    "both sides": maps.summed((9, 3, 40, 48), None, (1,)),
    "all, odd": maps.summed((70_003,), None, ()),
    "alternate axes": maps.summed((2, 3, 2, 3, 2, 3), None, (0, 2, 4), "float32"),
    "no terms": maps.summed((0, 3), None, (1,)),
    "excited, last": maps.excited((3, 24, 14, 14), LAST),
    "excited, first": maps.excited((3, 24, 14, 14), None),
    "counts": maps.counted(1000),
    "casts": maps.casts([1, 5000, 4100, 0, 7, 4096, 9001]),
    "counters": maps.counters(170),
}  # fmt: skip
LARGE = {
    "channel, last": maps.scaled((16, 96, 56, 56), LAST, (1,)),
    "channel, first": maps.scaled((16, 96, 56, 56), None, (1,)),
    "columns": maps.summed((16, 96, 56, 56), LAST, (1,)),
    "both sides": maps.summed((16, 96, 56, 56), None, (1,)),
    "excited": maps.excited((16, 96, 56, 56), LAST),
    "excited, unsplit": maps.excited((16, 480, 14, 14), LAST),
    "casts": maps.casts([64 * n * n + n % 4 for n in range(1, 60)] * 3),
}


def plan_on(device, case):
    named = {
        name: numdnn.backend.Tensor(t.shape, t.strides, t.dtype, t.alignment, buffer=name)
        for name, t in case.tensors.items()
    }
    return make_plan([Task(case.with_tensors(named), Options(backend="cuda"))], device, list(named))


@pytest.mark.parametrize("name", CASES)
def test_emulated(name):
    maps.check(EmulatedGpu(80), CASES[name])


@pytest.mark.parametrize("name", ["channel, last", "dropout", "columns", "pool, last", "counts"])
def test_more_items_than_a_launch_counts(name, monkeypatch):
    monkeypatch.setattr(work, "MOST_ITEMS", 40 if name != "columns" else 1000)
    maps.check(EmulatedGpu(80), CASES[name])


def check_primitives(device, kind, ops):
    """In one kernel. Each has operands of its own, of one length."""
    trials, terms, columns = [primitives.trial(op, kind) for op in ops], [], []
    length = max(len(values[0]) for _, values in trials) | 1
    for term, values in trials:
        terms.append(term.given({n: expr.operand(len(columns) + n, v.dtype.name) for n, v in enumerate(values)}))
        columns += [np.resize(value, length) for value in values]
    inputs, outputs = [array((length,), c.dtype.name) for c in columns], [array((length,), t.type) for t in terms]
    values = {f"inputs.{place}": column for place, column in enumerate(columns)}
    with np.errstate(all="ignore"):
        _, results = maps.run(device, problem(expr.together(*terms), inputs, outputs), values)
    for (term, values), result in zip(trials, results.values(), strict=True):
        primitives.check(term, values, result[: len(values[0])].astype(term.type))


GROUPS = [(kind, [op for op, own in primitives.EVERY if own == kind]) for kind in expr.TYPES]
GROUPS = [(kind, ops[first : first + 12]) for kind, ops in GROUPS for first in range(0, len(ops), 12)]


@pytest.mark.parametrize(("kind", "ops"), GROUPS, ids=[f"{kind} from {ops[0]}" for kind, ops in GROUPS])
def test_primitives_emulated(kind, ops):
    check_primitives(EmulatedGpu(80), kind, ops)


def check_no_drift(device, shape, axis):
    case = maps.summed(shape, None, (1 - axis,), "float32")
    _, results = maps.run(device, case, {"inputs.0": np.full(shape, 0.1)})
    np.testing.assert_allclose(results["results.0"], 0.1 * shape[axis], rtol=32 * 2.0**-24)


def test_a_long_sum_does_not_drift():
    check_no_drift(EmulatedGpu(80), (1 << 20, 1), 0)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90a"])
def test_sizes_and_numbers_share_kernels_that_use_no_local_memory(architecture):
    device = Inspector(architecture)
    for case in LARGE.values():
        plan_on(device, case)
    assert_no_local_memory(device.kernels)
    known = set(device.kernels)
    for shape in [(3, 40, 9, 8), (50, 1024, 14, 16)]:
        for case in (maps.scaled(shape, LAST, (0, 1)), maps.summed(shape, LAST, (0, 1)), maps.excited(shape, LAST)):
            plan_on(device, case)
    clipped = expr.activated(Activation("relu6"), A * B + maps.C)
    plan_on(device, problem(clipped, LARGE["channel, last"].inputs, LARGE["channel, last"].results))
    plan_on(device, maps.casts([3, 4]))
    assert set(device.kernels) == known


def test_too_many_operands_are_refused():
    term = sum(expr.operand(place, "float32") for place in range(100))
    with pytest.raises(numdnn.UnsupportedError, match="too many"):
        plan_on(EmulatedGpu(80), problem(term, [array((8,)) for _ in range(100)], [array((8,))]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name, gpu):
    maps.check(gpu, CASES[name])


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("name", LARGE)
def test_a_large_one_on_a_gpu(name, gpu):
    maps.check(gpu, LARGE[name])


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "ops"), GROUPS, ids=[f"{kind} from {ops[0]}" for kind, ops in GROUPS])
def test_primitives_on_a_gpu(kind, ops, gpu):
    check_primitives(gpu, kind, ops)


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("shape", "axis"), [((1 << 24, 1), 0), ((1 << 21, 8), 0), ((600, 1 << 15), 0), ((2, 1 << 23), 1)]
)
def test_no_drift_on_a_gpu(shape, axis, gpu):
    check_no_drift(gpu, shape, axis)


@pytest.mark.gpu
@pytest.mark.heavy
def test_more_than_2_to_the_31_elements(gpu, torch):
    length = 2**31 + 2**20 + 3
    x, y = (torch.ones(length, dtype=torch.int8, device="cuda") for _ in range(2))
    total, term = torch.zeros(1, dtype=torch.int64, device="cuda"), expr.operand(0, "int8") + (expr.INDEX >= 2**31)
    case = problem(
        expr.together(term, term), [array((length,), "int8")], [array((length,), "int8"), array((1,), "int64")]
    )
    for tensors, one in (([x, y, total], case), ([y, x], problem(term, case.inputs, case.results[:1]))):
        plan = plan_on(gpu, one)
        workspace = torch.empty(plan.workspace + 1, dtype=torch.int8, device="cuda")
        gpu.run(plan.steps, [tensor.data_ptr() for tensor in (*tensors, workspace)], 0)
    assert total.item() == 2 * length - 2**31
    assert bool((x[: 2**31] == 1).all()) and bool((x[2**31 :] == 3).all())
