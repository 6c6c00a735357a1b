"""Problems as text, and the stride phases of an input gradient."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import numdnn
from numdnn import testing
from numdnn._runtime import registry
from numdnn._runtime.choosing import choices_of
from numdnn._runtime.options import Options
from numdnn._runtime.reference import solve
from numdnn.backend import ITEMSIZES, Problem, Tensor
from numdnn.backend.problem import problem_kinds
from numdnn.backend.tensor import dense_strides
from numdnn.testing._calls import calls_of
from numdnn.testing._oracle import Oracle
from numdnn_cpu.device import ForeignDevice


def row(width):
    return f"float32[1,1,1,1,{width}]:[0,0,0,0,1]"


@pytest.fixture(scope="module")
def problems():
    calls = (call for case in testing.cases() if case.tiny for call in calls_of(case))
    return list(dict.fromkeys(problem for call in calls for problem in call.problems))


def test_the_case_table_meets_every_kind_of_problem(problems):
    """Only a graph asks for the others, and each has tests of its own."""
    others = {"moments", "scan", "extreme", "cross_entropy", "chain"}
    assert {problem.op for problem in problems} == set(problem_kinds()) - others


def test_parse_is_the_inverse_of_str(problems):
    for problem in problems:
        assert Problem.parse(str(problem)) == problem


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "unknown problem ''"),
        ("zero", "lacks y"),
        ("zero colour=red", "no field 'colour'"),
        ("zero y=float8[2]:[1]", "cannot read"),
        ("zero y=float32[2]:[1,1]", "differ in length"),
        ("softmax log=yes", "True or False"),
        ("max_pool window=size:3x3", "DxHxW"),
        ("conv activation=swish", "relu"),
        ("conv activation=relu:3", "only after an activation that takes one"),
        ("max_pool window=stride:1x1x0", "must be positive"),
        ("zero y=float32[2]:[1] y=float32[3]:[1]", "y twice"),
        ("zero y=float32[2]:[0]", "overlaps itself"),
        ("zero y=float32[2]:[1]@2", "not aligned"),
        (f"zero y=float32[2]:[{2**62}]", "too large"),
        ("transform x=float32[2]:[1] y=float32[2]:[1] scale=inf", "must be finite"),
        ("transform x=float32[2]:[1] y=int8[2]:[1]", r"y=int8\[2\]:\[1\] must be float32"),
        ("softmax x=float32[1,2,1]:[0,2,0] y=float32[1,2,1]:[0,1,0]", "must be dense"),
        (f"conv x={row(4)} weight=float32[1,1,1,1,1,2]:[0,0,0,0,0,1] y={row(4)} window=size:1x1x2", "y is larger"),
        (f"max_pool x={row(4)} y={row(3)} window=size:1x1x2,stride:1x1x2", "y does not have the"),
        (f"max_pool x={row(4)} y={row(5)} window=size:1x1x2,before:0x0x2", "nothing but padding"),
    ],
)
def test_parse_names_the_mistake(text, message):
    with pytest.raises(numdnn.ArgumentError, match=message):
        Problem.parse(text)


def test_phases_together_are_the_input_gradient(problems):
    random = np.random.default_rng(0)
    for problem in (Problem.parse(str(problem)) for problem in problems if problem.op == "conv_backward_input"):
        problem = replace(problem, **{name: replace(t, dtype="float64") for name, t in problem.tensors.items()})
        inputs = [(tensor, random.integers(-2, 3, tensor.shape)) for tensor in problem.tensors.values()]
        whole, parts = (Oracle(inputs, [(step, 0) for step in steps]) for steps in ([problem], problem.phases()))
        assert np.array_equal(whole[problem.dx].values, parts[problem.dx].values), problem


def test_every_kind_of_problem_checks_its_fields():
    assert all(kind._check is not Problem._check for kind in problem_kinds().values())


def test_the_problems_that_a_plan_includes_can_be_read_back(problems, planning_only):
    device = ForeignDevice(registry.device_named("cpu").variant, need=lambda code: None)
    included = [choice for problem in problems for choice in choices_of(problem, device, Options()) if choice.included]
    assert included and all(Problem.parse(str(choice.problem)) == choice.problem for choice in included)


def test_a_tensor_that_disagrees_with_the_others_is_refused(problems):
    for problem in {p.op: p for p in problems if sum(t.ndim > 0 for t in p.tensors.values()) > 1}.values():
        for name, tensor in problem.tensors.items():
            for shape in ([size + 7 for size in tensor.shape], (0, *tensor.shape[1:]), (*tensor.shape, 1)):
                wrong = Tensor(tuple(shape), dense_strides(shape), tensor.dtype)
                with pytest.raises(numdnn.ArgumentError, match="inconsistent"):
                    Problem.parse(str(problem.with_tensors({name: wrong})))


NUMBERS = st.sampled_from(["0", "1", "2", "3", "5", "8", "-1", "2147483648", "9" * 30, "1e400", "nan", ""])
WORDS = st.sampled_from([*ITEMSIZES, *problem_kinds(), "True", "lstm", "gru", "x", "y", "bias", "before", "size"])


@settings(max_examples=1500, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=True), st.lists(NUMBERS | WORDS | st.text(max_size=3), min_size=1, max_size=2))
def test_an_edited_line_is_refused_or_has_a_meaning(problems, random, edits):
    """The reference's arrays have shapes, so it raises or gives another shape where a kernel would go astray."""
    parts = re.split(r"([a-z_]+(?:8|16|32|64)?|-?[0-9.]+)", str(random.choice(problems)))
    for edit in edits:
        parts[random.randrange(1, len(parts), 2)] = edit
    try:
        problem = Problem.parse("".join(parts))
    except numdnn.ArgumentError:
        return
    assert Problem.parse(str(problem)) == problem
    if problem.bytes_moved < 50_000:
        values = {name: np.zeros(tensor.shape) for name, tensor in problem.tensors.items()}
        assert all(result.shape == values[name].shape for name, result in solve(problem, values).items())
