"""Products and layer norms that take in the elementwise work after them: on the emulator, and on a GPU."""

import numpy as np
import pytest

from numdnn._runtime.choosing import Offers, Task, make_plan
from numdnn._runtime.options import Options
from numdnn.backend import Activation, Problem, Tensors, expr
from numdnn.backend.planner import scratch
from numdnn.backend.problems.chain import Chain
from numdnn.backend.problems.layer_norm import LayerNorm, LayerNormBackward

from .checks import assert_no_local_memory
from .fused import candidates, check
from .maps import A, B, array
from .test_assembly import Inspector
from .test_hopper import hopper
from .test_hopper_products import product

GELU, TURNED = Activation("gelu"), (1, 0, 2)


def chain(first, terms, inputs, results):
    problem = Chain(first=first, inputs=Tensors(inputs), results=Tensors(results), expr=expr.together(*terms))
    problem._check()
    return problem


def activated(rows, depth, columns):
    first = product((), rows, depth, columns, "b", "bias")
    return chain(first, [A, expr.activated(GELU, A)], [], [array((rows, columns)) for _ in range(2)])


def sloped(rows, depth, columns, again=True):
    """With the gradient of the bias, and the activation again."""
    term, x, dx = expr.sloped(GELU, A, B), array((rows, columns)), array((rows, columns))
    return chain(
        product((), rows, depth, columns),
        [expr.cast(term, "bfloat16"), term, expr.activated(GELU, B)][: 2 + again],
        [x],
        [array((1, columns)), dx, array((rows, columns))][: 2 + again],
    )


def dropped(batch, length, depth, columns):
    """And added to float32, whose rows lie in another order."""
    shape, keeps = (batch, length, columns), expr.uniform(expr.operand(2, "int64")) < 0.75
    inputs = [array(shape, "float32", TURNED), array((), "int64").broadcast(shape)]
    first, results = (
        product((), batch * length, depth, columns, "b", "bias"),
        [array(shape, "bool"), array(shape, "float32")],
    )
    return chain(first, [keeps, B + expr.where(keeps, A * 2.0, 0.0)], inputs, results)


def widened(rows, depth, columns):
    """A weight's gradient under autocast."""
    return chain(product((), rows, depth, columns, "a"), [A], [], [array((rows, columns), "float32")])


def vectors(length, names):
    return {name: scratch((length,), "float32") for name in names.split()}


def normed(batch, length, columns):
    rows, shape = batch * length, (batch, length, columns)
    fields = vectors(rows, "mean rstd") | vectors(columns, "weight bias")
    first = LayerNorm(x=array((rows, columns), "float32"), y=array((rows, columns), "float32"), **fields)
    return chain(first, [A, A], [], [array(shape, "float32"), array(shape, order=TURNED)])


def norm_gradient(batch, length, columns, dtype="float32"):
    """Added to a shortcut's, and then through dropout to a product and its bias."""
    rows, shape = batch * length, (batch, length, columns)
    fields = vectors(rows, "mean rstd") | vectors(columns, "weight dweight dbias")
    fields |= {"dy": array((rows, columns)), "x": array((rows, columns), dtype), "dx": array((rows, columns), dtype)}
    term = expr.where(expr.operand(2, "bool"), (A + B) * 2.0, 0.0)
    inputs = [array(shape, dtype), array(shape, "bool")]
    results = [array(shape, dtype), array(shape, order=TURNED), array((1, 1, columns), "float32")]
    return chain(LayerNormBackward(narrow=dtype == "float32", **fields), [A + B, term, term], inputs, results)


# On 4 multiprocessors, the last of the second problem's tiles are split.
PROBLEMS = {
    "a slope, and its sums": (sloped(333, 72, 200), "duet/wgmma/128x128"),
    "dropout, with a split": (dropped(3, 171, 2600, 72), "duet/wgmma/128x128"),
    "a norm": (normed(3, 7, 92), "layer_norm"),
    "a norm's gradient": (norm_gradient(5, 9, 700), "layer_norm"),
}


def check_chain(device, problem, algorithm):
    check(
        device,
        problem,
        algorithm,
        **{
            name: np.ones(t.shape) for name, t in problem.tensors.items() if "rstd" in name and not problem.writes(name)
        },
    )


@pytest.mark.parametrize("name", PROBLEMS)
def test_emulated(name):
    check_chain(hopper(4), *PROBLEMS[name])


ON_A_GPU = {name: problem for name, (problem, _) in PROBLEMS.items()} | {
    "two results": activated(2100, 136, 1032),
    "a deep product, widened": widened(392, 9000, 200),
    "a norm's gradient in halves": norm_gradient(30, 70, 192, "bfloat16"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_GPU)
def test_on_a_gpu(name, gpu):
    for algorithm in candidates(gpu, ON_A_GPU[name])[:2]:
        check_chain(gpu, ON_A_GPU[name], algorithm)


def test_a_single_column_is_no_run_of_vectors():
    for problem in (widened(40, 32, 1), activated(70, 32, 1)):
        assert not Offers(problem, Inspector("sm_90a"), "cuda").candidates


@pytest.mark.parametrize("name", PROBLEMS)
def test_its_line_can_be_read_back(name):
    problem = PROBLEMS[name][0]
    assert Problem.parse(str(problem)) == problem


@pytest.mark.parametrize("problem", [sloped(12608, 768, 3072), norm_gradient(64, 197, 1024)], ids=["product", "norm"])
def test_the_heaviest_assemble(problem):
    make_plan([Task(problem, Options(backend="cuda"))], device := Inspector("sm_90a"), [])
    assert_no_local_memory(device.kernels)
    assert not any("serialized" in report for _, report in device.kernels.values())
