"""numdnn check."""

import json

import pytest

import numdnn
from numdnn._cli import main

SHAPE = {"n": 2, "c": 4, "k": 6, "groups": 2, "in": [7, 5], "kernel": [3, 1], "stride": [2, 1], "pad": [1, 0]}

LAZY = """
    def propose(self, problem, device):
        return [backend.Candidate("lazy", lambda planner: None)]
"""


@pytest.fixture
def check(capsys):
    return lambda *words: (main(["check", *map(str, words)]), *capsys.readouterr())


def test_a_table_for_people(check):
    status, out, _ = check("linear", "--backend", "reference", "--dtype", "float64")
    assert status == 0 and out.split("\n")[1].split() == ["cpu", "linear", "2", "0", "0"]
    assert out.endswith("OK: 2 passed, 0 failed, 0 unsupported\n")


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_file_of_shapes(jobs, check, tmp_path):
    (tmp_path / "shapes.json").write_text(json.dumps([SHAPE | {"dilation": [1, 1]}]))
    options = ("--dtype", "bfloat16", "--backend", "reference", "--jobs", jobs, "--json")
    status, out, _ = check("--shapes", tmp_path / "shapes.json", *options)
    problems = [line for row in json.loads(out)["checks"] for line, _ in row["choices"]]
    assert status == 0 and len(set(problems)) == 6 and all("bfloat16" in line for line in problems)


def test_a_plugin_may_leave_cases_unclaimed_but_something_must_run(check, plugin):
    numdnn.add_backend_path(plugin("toy"))
    status, out, _ = check("*kind=tanh", "--backend", "toy")
    assert status == 0 and "OK: 1 passed, 0 failed, 1 unsupported" in out
    status, out, _ = check("linear/7x9*", "--backend", "toy")
    assert status == 1 and "nothing ran" in out


def test_a_first_party_backend_may_not(check, plugin):
    numdnn.add_backend_path(plugin("cuda"))
    assert check("*kind=tanh", "--backend", "cuda")[0] == 1


def test_a_failure_is_shown(check, plugin):
    numdnn.add_backend_path(plugin("toy", LAZY))
    status, out, _ = check("*kind=tanh", "--backend", "toy")
    assert status == 1 and "expr=activate.tanh(" in out and ") -> lazy" in out and "1040 are NaN" in out


def test_list(check):
    status, out, _ = check("pool", "--tiny", "--list")
    assert status == 0 and {name.partition("/")[0] for name in out.split()} == {"pool"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent"], "no case matches"),
        (["softmax", "absent"], "no case matches 'absent'"),
        (["--jobs", "0"], "at least 1"),
        (["--backend", "absent"], "backend='absent'"),
        (["--device", "tpu"], "no backend for device"),
        (["--shapes", "absent.json"], "cannot read absent.json"),
        (["--shapes", "partial.json"], "lacks 'dilation'"),
        (["--shapes", "broken.json"], "not a JSON list"),
    ],
)
def test_a_mistake_is_one_line(words, message, check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "partial.json").write_text(json.dumps([SHAPE]))
    (tmp_path / "broken.json").write_text("[{")
    status, out, err = check(*words)
    assert (status, out, err.count("\n")) == (1, "", 1) and err.startswith("numdnn check: ") and message in err
