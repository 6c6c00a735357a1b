"""`numdnn tune`, and `numdnn bench` on a log."""

import json
import os

import numpy as np
import pytest

import numdnn
from numdnn._bench import networks, runner, timing
from numdnn._cli import main
from numdnn._runtime import record
from numdnn.backend import Problem


def softmax(width):
    return f"softmax x=float64[1,{width},1]:[0,1,0] y=float64[1,{width},1]:[0,1,0]"


@pytest.fixture
def tune(capsys):
    def run(*words):
        assert main(["tune", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def log(toy, tmp_path, monkeypatch, capsys):
    """Of a program with three problems and other output, as Windows would save it."""
    with monkeypatch.context() as patch:
        patch.setenv("NUMDNN_LOG", "1")
        for width in (2, 3, 4):
            numdnn.softmax(np.zeros(width))
    (file := tmp_path / "log").write_text(capsys.readouterr().err * 2 + "epoch 1\n", "utf-8-sig", newline="\r\n")
    return file


def sources(report):
    return [row["source"] for row in report["problems"]]


def test_a_log_is_tuned_once_and_then_serves_the_program(log, tune, toy, restart, path):
    report = tune(log)
    assert sources(report) == ["timed"] * 3 and report["record"] == str(path)
    assert [row["ratio"] for row in report["problems"]] == [2] * 3 and report["geometric_mean"] == pytest.approx(2)
    restart()
    assert sources(tune(log)) == ["recorded"] * 3
    numdnn.softmax(np.zeros(3))
    assert toy.ran[-1] == "toy/fast" and not toy.device.measured


def test_the_table_has_each_ratio_and_their_geometric_mean(log, tune, toy, capsys):
    toy.seconds["toy/fast"] = 0.25e-3
    tune(softmax(2))
    toy.seconds["toy/fast"] = 2e-3
    assert main(["tune", str(log)]) == 0
    shown = capsys.readouterr().out.splitlines()
    assert shown[3].split()[-6:] == ["toy/first", "4000.0", "toy/fast", "250.0", "16.00", "recorded"]
    assert shown[-2] == "first guess over best: 4.000 as a geometric mean of 3, and 16.00 at worst"


def test_a_forced_choice_lasts_until_it_is_timed_again(log, tune, toy, restart):
    line = log.read_text("utf-8-sig").splitlines()[0]
    assert sources(tune(line, "--algorithm", "*/slow")) == ["forced"] and not toy.device.measured
    restart()
    assert sources(tune(log)) == ["forced", "timed", "timed"]
    numdnn.softmax(np.zeros(2))
    assert toy.ran[-1] == "toy/slow"
    assert sources(tune(log, "--again")) == ["timed"] * 3
    restart()
    numdnn.softmax(np.zeros(2))
    assert toy.ran[-1] == "toy/fast"


def test_an_output_is_made_without_the_other_records(log, tune, toy_folder, path, tmp_path):
    tune(log)
    before = path.read_bytes()
    (toy_folder / "tuning.jsonl").write_bytes(before)
    assert sources(tune(log, "--output", tmp_path / "new" / "record")) == ["timed"] * 3
    assert (tmp_path / "new" / "record").read_bytes() == path.read_bytes() == before


def test_an_interrupted_run_keeps_its_results_and_resumes(log, tune, toy, restart):
    def interrupt(name, problem, planner):
        if problem.x.size == 4:
            raise KeyboardInterrupt

    toy.before = interrupt
    assert main(["tune", str(log)]) == 130
    del toy.before
    restart()
    assert sources(tune(log)) == ["recorded", "recorded", "timed"]


def test_with_no_problem_it_tunes_what_bench_runs(toy, tune, monkeypatch, lines):
    monkeypatch.setattr("numdnn._runtime.reference.launch", lambda *arguments: None)
    monkeypatch.setattr("numdnn._runtime.rehearsal._WEIGHT_COPIES", 1)
    tune("--side", "32", "--batch", "2")
    for make in networks.NETWORKS.values():
        network = make(32)
        shapes = {layer.name: (layer.weight_shape, layer.outputs) if layer.weight_shape else () for layer in network}
        placed = {k: [timing.placed(np.empty(s, np.float32), "cpu", "float32") for s in v] for k, v in shapes.items()}
        images = timing.placed(networks.random_images(2, 32), "cpu", "float32")
        problems = runner.capture(network, runner.constants(placed), images)._problems
        assert set(map(record.problem_text, problems)) <= {line["problem"] for line in lines()}


def test_bench_lists_the_candidates_of_a_file_and_records_nothing(log, tune, lines, capsys):
    tune(softmax(3))
    assert main(["bench", str(log), "--json"]) == 0
    problems = json.loads(capsys.readouterr().out)["problems"]
    assert [problem["in_use"] for problem in problems] == ["toy/first", "toy/fast", "toy/first"] and len(lines()) == 1
    assert [tuple(row.values()) for row in problems[0]["candidates"]] == [
        ("toy/first", 4e-3),
        ("toy/fast", 2e-3),
        ("toy/slow", 16e-3),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.log"], "'absent.log' is neither a file nor a line"),
        ([os.devnull], "has no problems"),
        ([softmax(2), "--batch", "2"], "--batch does not apply"),
        ([softmax(2), "--algorithm", "gemm"], "matches none of the candidates: toy/fast, toy/first, toy/slow"),
        ([softmax(2), "--algorithm", "wide"], "the moon is not full"),
        ([softmax(2) + " -> abacus:0 toy/fast"], "abacus"),
        ([softmax(2), "--output", "/dev/null/record"], "cannot write the tuning record /dev/null/record"),
    ],
)
def test_bad_input_is_explained_before_anything_is_timed(words, message, toy, lines, capsys):
    assert main(["tune", *words]) == 1
    assert message in capsys.readouterr().err and not toy.device.measured and not lines()


def test_real_kernels_are_timed_and_the_recorded_one_runs(tmp_path, monkeypatch, capsys, tune):
    x, weight = np.ones((1, 9, 9, 32), np.float32), numdnn.constant(np.ones((32, 1, 3, 3), np.float32))
    monkeypatch.setenv("NUMDNN_LOG", "1")

    def logged(threads):
        with numdnn.options(threads=threads):
            assert (numdnn.conv(x, weight, groups=32, channel_axis=-1) == 9).all()
        return next(line for line in capsys.readouterr().err.splitlines() if line.startswith("numdnn: conv "))

    line, output = logged(1), tmp_path / "record"
    (row,) = tune(line, "--output", output)["problems"]
    assert len(row["seconds"]) > 1 and row["ratio"] >= 1 and Problem.parse(row["problem"]).weight.constant
    tune(line, "--output", output, "--algorithm", "*/any")
    with record.only(record.Record(output)):
        assert logged(2).endswith("/any") and not line.endswith("/any")


def test_another_machines_times_are_not_shown_as_this_ones(log, tune, toy, toy_folder, restart, path, capsys):
    tune(log)
    path.rename(toy_folder / "tuning.jsonl")
    restart()
    report = tune(log)
    assert sources(report) == ["shipped"] * 3 and report["geometric_mean"] is None
    assert main(["tune", str(log)]) == 0
    shown = capsys.readouterr().out
    assert "another machine" in shown and "4000.0" not in shown and "over best" not in shown
    assert sources(tune(log, "--again")) == ["timed"] * 3
