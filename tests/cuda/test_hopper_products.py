"""Hopper's product: on the emulator, and with every tile on a GPU."""

import numpy as np
import pytest

from numdnn._runtime.choosing import Task, make_plan
from numdnn._runtime.options import Options
from numdnn.backend import Activation
from numdnn.backend.planner import scratch
from numdnn.backend.problems.matmul import Matmul, swapped

from .checks import assert_no_local_memory
from .fused import candidates, check
from .test_assembly import Inspector
from .test_hopper import hopper


def product(batch, rows, depth, columns, turned="", has="", dtype="bfloat16", **fields):
    """`turned` names the tensors that lie transposed, and `has` the optional ones. `b` repeats on the first axis."""

    def matrices(name, batch, *shape):
        return swapped(scratch((*batch, *shape[::-1]), dtype)) if name in turned else scratch((*batch, *shape), dtype)

    optional = {"bias": scratch((columns,), dtype), "residual": matrices("residual", batch, rows, columns)}
    return Matmul(
        a=matrices("a", batch, rows, depth),
        b=matrices("b", batch[1:], depth, columns).broadcast((*batch, depth, columns)),
        y=matrices("y", batch, rows, columns),
        **{name: optional[name] for name in has.split()},
        **fields,
    )


# On 4 multiprocessors, the last of the first two problems' tiles are split.
PROBLEMS = {
    "an epilogue": product((3, 3), 70, 1600, 72, has="bias residual", activation=Activation("relu")),
    "turned, with ragged copies": product((1,), 601, 1603, 13, "ab"),
    "accumulating, in several bands": product((), 2200, 8, 136, accumulate=True),
}


def check_product(device, problem, algorithm):
    check(device, problem, algorithm, **({"y": np.ones(problem.y.shape)} if problem.accumulate else {}))


@pytest.mark.parametrize("name", PROBLEMS)
def test_emulated(name):
    check_product(hopper(4), PROBLEMS[name], "duet/wgmma/128x128")


def test_a_choir_emulated():
    """Its tiles leave in rounds, its last ones are split, and its rows are fewer than a tile's."""
    check_product(hopper(4), product((), 150, 1600, 900, has="bias"), "choir/wgmma/192x192x4")


ON_A_GPU = PROBLEMS | {
    "waves, and a split": product((2, 2, 5), 380, 4096, 384, has="bias residual"),
    "few rows": product((), 7, 4000, 1000, "b", "bias"),
    "accumulating into a turned result": product((2, 3), 136, 72, 200, "y", accumulate=True),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_GPU)
def test_on_a_gpu(name, gpu):
    for algorithm in candidates(gpu, ON_A_GPU[name], "[dc]*/wgmma/*"):
        check_product(gpu, ON_A_GPU[name], algorithm)


def test_the_largest_tile_assembles():
    problem = product((8,), 1024, 768, 3072, "b", "bias residual", activation=Activation("gelu"))
    make_plan(
        [Task(problem, Options(backend="cuda", algorithm="duet/wgmma/128x128"))], device := Inspector("sm_90a"), []
    )
    assert_no_local_memory(device.kernels)
    assert not any("serialized" in report for _, report in device.kernels.values())
