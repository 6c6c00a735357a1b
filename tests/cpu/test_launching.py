"""A plug-in's ordinary `@njit` kernel, through `numdnn.language.cpu.launch`."""

import inspect
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from numba import njit

import numdnn
from numdnn.backend import Planner, Tensor
from numdnn.language.cpu import Tile, launch, load, store
from numdnn_cpu.device import make_device

T, GAIN = Tile(1, 1, 4, "float32"), 2.0
DEVICE = make_device(threads=2)


def run(kernel, *arguments, **keywords):
    """NumPy's arrays go as Tensors. Returns the plan."""
    arrays = {number: array for number, array in enumerate(arguments) if isinstance(array, np.ndarray)}
    tensors = {
        number: replace(Tensor(a.shape, tuple(s // a.itemsize for s in a.strides), a.dtype.name), buffer=number)
        for number, a in arrays.items()
    }
    planner = Planner(DEVICE, None, None)
    launch(planner, kernel, *(tensors.get(number, value) for number, value in enumerate(arguments)), **keywords)
    plan = planner.finish(list(arrays))
    DEVICE.prepare(plan.steps)([*(array.ctypes.data for array in arrays.values()), 0], 0)
    return plan


class Shift(NamedTuple):
    by: int
    gain: float


def test_it_computes_what_stock_numba_does():
    @njit
    def kernel(x, y, shift, third, flag, nothing, omitted=3):
        rolled = np.empty(len(x))
        for i in range(len(x)):
            rolled[i] = x[(i - shift.by) % len(x), -1] * shift.gain + (i - 5) // 2
        y[:] = np.sort(rolled) * third + math.erf(0.3) + min(0.5, third) * flag + (nothing is None) + omitted**2

    x = np.random.default_rng(0).standard_normal((9, 8), np.float32)[::-1, 1::3]
    ours, stock, rest = np.zeros(9), np.zeros(9), (Shift(4, 0.1), np.float32(1 / 3), True, None)
    run(kernel, x, ours, *rest)
    kernel(x, stock, *rest)
    np.testing.assert_array_equal(ours, stock)


def test_threads_share_the_items_with_no_python_between():
    @njit
    def kernel(item, x, y):
        store(y[item], load(T, x[item], 3) + 1.0, 3)

    x, y = np.arange(3000, dtype="float32").reshape(-1, 3), np.zeros((1000, 3), "float32")
    (step,) = run(kernel, x, y, items=999).steps
    assert (y[:999] == x[:999] + 1).all() and not y[999].any()
    assert step.launch.workers == 2


def test_an_exception_on_any_thread_reaches_the_caller():
    @njit
    def kernel(item, y):
        y[item] = 1 // (item - 777)

    with pytest.raises(ZeroDivisionError):
        run(kernel, np.zeros(1000), items=1000)


@njit
def gained(value):
    return value * GAIN


def test_a_changed_global_of_a_helper_is_compiled_again(monkeypatch):
    @njit
    def kernel(y):
        y[0] = gained(y[0])

    y = np.ones(1)
    kernel(y)  # Numba itself now keeps the old value for good.
    run(kernel, y)
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    run(kernel, y)
    assert y[0] == 20


def test_another_process_finds_it_in_the_cache_until_its_source_changes(python, plugin, tmp_path):
    source = """
import math
from numba import njit
from numdnn import backend
from numdnn.language.cpu import launch

@njit
def kernel(x, y):
    y[:] = math.exp(x.sum()) + {}

class Backend(backend.Backend):
    kinds, priority, understands = ("cpu",), 1, dict(softmax="x y")

    def propose(self, problem, device):
        return [backend.Candidate("mine", lambda planner: launch(planner, kernel, problem.x, problem.y))]
"""
    program = """
        import numpy, numdnn, numdnn.backend._compiling as compiling
        x = numpy.zeros(1)
        print(numdnn.capture(numdnn.softmax, x)(x), compiling.has_compiled())
    """
    folder = plugin("mine", source=source.format(1))
    variables = {"NUMDNN_BACKEND_PATH": folder, "NUMDNN_CACHE_DIR": tmp_path / "cache"}
    assert [python(program, **variables) for _ in range(2)] == ["[2.] True", "[2.] False"]
    (file,) = folder.rglob("*.py")
    file.write_text(source.format(10))
    assert python(program, **variables) == "[11.] True"


@njit
def misspelt(y):
    return y.shap[0]  # here


@njit
def calls_misspelt(y):
    y[0] = misspelt(y)


@njit
def loads_a_number(y):
    store(y, load(T, 3))  # here


@njit
def loads_a_strided_array(y):
    store(y, load(T, y[::2]))  # here


@njit
def adds_a_string(y):
    y[0] = y[0] + "a"  # here


@njit(parallel=True)  # here
def parallel(y):
    y[:] = 0


@njit  # here
def wants_more(y, z):
    y[0] = z


@pytest.mark.parametrize(
    ("kernel", "culprit", "reason"),
    [
        (calls_misspelt, misspelt, "Unknown attribute 'shap'"),
        (loads_a_number, None, "source must be a pointer or a contiguous array, not .*int"),
        (loads_a_strided_array, None, "contiguous array, not array"),
        (adds_a_string, None, r"Numba has no add\(float32"),
        (parallel, None, "items"),
        (wants_more, None, "cannot be called with"),
    ],
)
def test_a_mistake_gives_its_line(kernel, culprit, reason):
    lines, first = inspect.getsourcelines((culprit or kernel).py_func)
    ((number, line),) = ((first + i, line.strip()) for i, line in enumerate(lines) if "# here" in line)
    with pytest.raises(numdnn.ArgumentError, match=reason) as caught:
        run(kernel, np.zeros(8, "float32"))
    message, source = str(caught.value).split("\n")
    assert message.startswith(f"{__file__}:{number}: ") and source.strip() == line


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "reason"),
    [
        ((len, np.zeros(1)), {}, numdnn.ArgumentTypeError, "@njit"),
        ((gained, np.zeros(1), "a"), {}, numdnn.ArgumentTypeError, "not str"),
        ((gained, 1.0), {}, numdnn.ArgumentError, "Tensors"),
        ((gained, np.zeros(1)), {"items": -1}, numdnn.ArgumentError, "items=-1"),
        ((gained, np.zeros(1, "float16")), {}, numdnn.UnsupportedError, "float16"),
    ],
)
def test_a_bad_launch_is_refused(arguments, keywords, error, reason):
    with pytest.raises(error, match=reason):
        run(*arguments, **keywords)
