"""The search finds faults that are planted for it."""

import os
import signal
import subprocess
import sys
from functools import partial

import pytest

import numdnn
from numdnn import testing

from .search import FAMILIES, cases, search, varied_row, verify

# A backend that gives right answers, and reads one byte that is not its own.
PEEKING = """
def propose(self, problem, device):
    (right,) = Reference().propose(problem, device)
    def build(planner):
        right.build(planner)
        planner.launch(lambda stream, x: ctypes.string_at(x + {place}, 1), problem.inputs[0])
    return [right._replace(name="peeking", build=build)]
"""


@pytest.mark.parametrize(
    "place", ["problem.inputs[0].span[1]", "problem.inputs[0].span[0] - 1"], ids=["after", "before"]
)
def test_a_stray_read_ends_the_process_and_names_the_case(place, plugin, pytestconfig):
    program = """if True:
        import resource
        from numdnn import testing
        from tests.properties.search import cases, search
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        search(cases("activation", False), lambda case: testing.run(case, backend="peeking"), 50, seed=0)
    """
    environment = os.environ | {"NUMDNN_BACKEND_PATH": str(plugin("peeking", PEEKING.format(place=place)))}
    command = [sys.executable, "-X", "faulthandler", "-c", program]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert done.returncode == -signal.SIGSEGV and 'File "activation/activation,' in done.stderr


def test_a_failure_shrinks_to_a_plain_case():
    def check(case):
        assert not case.accumulate, case.name

    with pytest.raises(AssertionError, match=r"softmax/softmax,[1x,]*float32,first,axis=-1,accumulate=True\n"):
        search(cases("softmax", True), check, 50, seed=0)


def test_the_seed_alone_decides_the_cases():
    first, again, other = (search(cases("conv", True), lambda case: None, 30, seed) for seed in (0, 0, 1))
    assert first == again and len(first & other) < 5


def test_an_op_without_a_generator_gets_variations_of_its_rows(monkeypatch):
    monkeypatch.setitem(FAMILIES, "rows", partial(varied_row, "log_softmax"))
    names = search(cases("rows", False), partial(verify, device="cpu"), 20, seed=0)
    assert len(names) > 10 and all(name.startswith("softmax/log_softmax,") for name in names)


def test_every_op_is_generated():
    ops = set()
    for family in FAMILIES:
        search(cases(family, False), lambda case: ops.add(case.op), 30, seed=0)
    gradients = {name for name in numdnn.__all__ if name.startswith("conv_backward_")}
    assert ops == {case.op for case in testing.cases()} | gradients
