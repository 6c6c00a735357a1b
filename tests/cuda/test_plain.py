"""The plain kernels: through numdnn's compiler on the case table, and unchanged under stock Numba."""

from pathlib import Path

import numpy as np
import pytest

import numdnn
from numdnn import testing
from numdnn._runtime.choosing import Offers
from numdnn_cuda.offline import OfflineGpu

from .emulator import EmulatedGpu

# Shapes are run-time values, so all of a family's cases share a few kernels.
FAMILIES = ["conv", "grouped", "depthwise", "transposed", "linear", "pool", "interpolate"]
ROOT = str(Path(__file__).parents[2])
STOCK = f"import sys; sys.path.insert(0, {ROOT!r}); from tests.cuda import stock; stock.main()"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_case_table(family, as_cuda):
    as_cuda(EmulatedGpu(75))
    dtypes = "float[36][24]" if family in ("pool", "interpolate") else "float64"
    cases = [case for case in testing.cases(f"{family}/*{dtypes}*") if case.tiny]
    outcomes = [each for case in cases for each in testing.verify(case, "cuda", backend="cuda", candidates="plain")]
    assert "plain" in {name for outcome in outcomes for _, name in outcome.choices}


@pytest.mark.parametrize(
    "op",
    [
        lambda x: numdnn.conv(x, np.ones((4, 1, 3, 3), x.dtype), groups=4),
        lambda x: numdnn.max_pool(x, 2),
        lambda x: numdnn.interpolate(x, 9),
    ],
)
def test_it_is_last_for_float32_and_alone_for_float64(op):
    def names(dtype):
        (problem,) = numdnn.capture(op, np.ones((2, 4, 6, 6), dtype))._problems
        return list(Offers(problem, OfflineGpu("sm_80"), "cuda").candidates)

    assert names("float32").index("plain") == len(names("float32")) - 1 > 0
    assert names("float64") == ["plain"]
    assert "plain" not in names("float16")


def test_planning_imports_no_numba(python):
    program = """
        import sys, numdnn_cuda
        print("conv" in list(numdnn_cuda.Backend.understands), "numdnn_cuda.ops.conv.plain" in sys.modules)
        print("numba" in sys.modules)
    """
    assert python(program).split() == ["True", "True", "False"]


def test_under_numbas_simulator_and_then_our_compiler(python):
    """The simulator gives `numba.cuda` other contents, and its kernels another class."""
    program = f"""
        {STOCK}
        import numpy as np
        from tests.cuda.running import emulate
        x, y = np.arange(4.0).reshape(1, 1, 1, 1, 4), np.zeros((1, 1, 1, 1, 2))
        emulate(stock.pool.average, 1, 2, x, y, False, stock.axes_of(None, x.shape, y.shape))
        print(y.ravel())
    """
    assert python(program, NUMBA_ENABLE_CUDASIM="1").split("\n") == ["agreed", "[0.5 2.5]"]


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
def test_under_numba_cuda(python):
    assert python(STOCK) == "agreed"
