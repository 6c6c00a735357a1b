import collections

import pytest

import numdnn

SOFTMAX = ("--batch=1", "--match=softmax 512", "--no-kernel-names")


def test_sets_have_the_distinct_layers_of_their_networks(require):
    counts = collections.Counter((case.set, case.dtype) for case in require("benchmarks.sets").cases("cuda:0"))
    assert counts["dense-nhwc", "bfloat16"] == counts["dense-float", "tf32"] == 23 * 3
    assert counts["depthwise-nhwc", "bfloat16"] == (9 + 3) * 3
    assert counts["grouped", "bfloat16"] == 7 * 3


def test_every_kind_of_layer_is_checked_and_timed(run_benchmark):
    sets = ("--set", "depthwise-nhwc", "pooling", "norms", "rows")
    status, result = run_benchmark("layers", *sets, "--batch=1", "--match=1024 at 7|112 nhwc|(softmax|norm) 512")
    assert status == 0
    assert len(result["rows"]) == 3 + 4 + 4 + 6
    for row in result["rows"]:
        assert row["ratio"] == pytest.approx(row["peer"] / row["ours"], rel=1e-3)
        assert row["error"] < 3e-3 and row["share"] > 0
        assert row["algorithm"] and row["peer_kernel"].startswith("aten::")


def test_a_recurrent_layer_is_checked_and_timed(run_benchmark):
    status, result = run_benchmark("layers", "--set=recurrent", "--match=lstm 256", "--pass=both")
    (row,) = result["rows"]
    assert status == 0 and row["batch"] == 1 and row["algorithm"].startswith("recurrent/") and row["error"] < 1e-4


def test_attention_is_checked_and_timed(run_benchmark):
    status, result = run_benchmark("layers", "--set=attention", "--match=Swin", "--pass=both")
    (row,) = result["rows"]
    assert status == 0 and row["peer_layout"] == "flash" and row["error"] < 1e-4


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_wrong_result_is_not_timed_and_the_run_goes_on(run_benchmark, monkeypatch, factor):
    softmax = numdnn.softmax

    def wrong_forward(x, save=False):
        y = softmax(x, save=save)
        return y * factor if hasattr(y, "data_ptr") else y  # Not a placeholder, nor what the backward row saves.

    monkeypatch.setattr(numdnn, "softmax", wrong_forward)
    status, result = run_benchmark("layers", *SOFTMAX)
    forward, backward = result["rows"]
    assert status == 1
    assert "relative error" in forward["failure"] and "ours" not in forward
    assert backward["ratio"] > 0


def test_exploration_times_every_candidate(run_benchmark):
    (row,) = run_benchmark("layers", *SOFTMAX, "--pass=forward", "--candidates")[1]["rows"]
    assert row["candidates"][row["algorithm"]] > 0


def test_a_run_can_be_resumed(run_benchmark):
    _, first = run_benchmark("layers", *SOFTMAX, "--pass=backward")
    _, unchanged = run_benchmark("layers", *SOFTMAX, "--resume", "--seconds=0")
    _, second = run_benchmark("layers", *SOFTMAX, "--resume")
    assert unchanged["rows"] == first["rows"] == second["rows"][:1]
    assert [row["pass"] for row in second["rows"]] == ["backward", "forward"]
