"""A backend with a module for each family declares its ops in those modules."""

import sys
from dataclasses import dataclass, field, fields

import pytest

import numdnn
from numdnn.backend import Families, Problem
from numdnn.backend.problem import problem_kinds
from numdnn.backend.problems.softmax import Softmax, SoftmaxBackward


@pytest.fixture
def families(tmp_path, monkeypatch):
    (package := tmp_path / "toy_algorithms").mkdir()
    (package / "softmax.py").write_text('UNDERSTANDS = {"softmax": "x y"}')
    (package / "elementwise.py").write_text('UNDERSTANDS = {"zero": "y", "activate": "x y activation"}')
    (package / "arithmetic.py").write_text("from numdnn.backend.problems.arithmetic import Sum")  # No family now.
    (package / "pool.py").write_text("")  # A helper that happens to have a family's name.
    monkeypatch.syspath_prepend(tmp_path)
    yield Families(package.name)
    for name in [name for name in sys.modules if name.startswith(package.name)]:
        del sys.modules[name]


def test_only_what_the_modules_list_is_understood(families):
    assert dict(families) == {"softmax": "x y", "zero": "y"} and len(families) == 2
    assert [families.get(op) for op in ("softmax_backward", "conv", "max_pool", "nonsense")] == [None] * 4


def test_a_revision_hides_the_fields_and_problems_that_came_later(families, tmp_path, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Tempered(Softmax):
        __module__ = Softmax.__module__
        temperature: float = field(default=1.0, metadata={"since": 2})

    monkeypatch.setitem(problem_kinds(), "softmax", Tempered)
    monkeypatch.setattr(SoftmaxBackward, "since", 3)
    monkeypatch.delitem(problem_kinds(), "cross_entropy")
    (tmp_path / "toy_algorithms" / "softmax.py").write_text("def propose(problem, device): ...")
    assert [dict(Families("toy_algorithms", revision)) for revision in (1, 2, 3)] == [
        {"softmax": "x y log"},
        {"softmax": "x y log temperature"},
        {"softmax": "x y log temperature", "softmax_backward": "dy y dx log"},
    ]


def test_a_module_is_imported_when_its_op_is_asked_for(families):
    assert families["zero"] == "y" and "toy_algorithms.softmax" not in sys.modules
    problem = Problem.parse("softmax x=float32[1,1,1]:[1,1,1] y=float32[1,1,1]:[1,1,1]")
    assert families.module(problem) is sys.modules["toy_algorithms.softmax"]


@pytest.mark.parametrize("source", ["import no_such_thing", "{}['no_such_thing']"])
def test_a_module_that_cannot_be_imported_is_not_passed_over(source, families, tmp_path):
    (tmp_path / "toy_algorithms" / "conv.py").write_text(source)
    with pytest.raises(ImportError, match="no_such_thing"):
        families.get("conv")


def test_loading_the_backends_imports_no_algorithm(python):
    assert ".algorithms" not in python("import sys, numdnn; assert 'cpu' in numdnn.backends(); print(*sys.modules)")


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_numdnns_backends_list_every_op_and_only_fields_that_exist(name):
    declared = numdnn.backends()[name].understands
    optional = {"chain"} if name == "cpu" else set()  # Without it, a graph keeps the two problems apart.
    for op, kind in (item for item in problem_kinds().items() if item[0] not in optional):
        assert set(declared[op].split()) - {"function", "float8"} <= {field.name for field in fields(kind)}, op
