"""The whole-network benchmarks, on small images."""

import pytest

from numdnn._bench import networks


def test_inference_agrees_with_both_peers(run_benchmark, require, monkeypatch, tmp_path):
    require("onnx"), require("onnxruntime")
    monkeypatch.setattr(require("benchmarks.files"), "_TURN", 0.01)
    monkeypatch.chdir(tmp_path)
    status, result = run_benchmark("inference", "--network=mobilenet_v1", "--side=32", "--rounds=1", "--folder=files")
    (row,) = result["rows"]
    assert status == 0 and (tmp_path / "files/mobilenet_v1.onnx").exists()
    assert row["peer_name"] == "ONNX Runtime" and row["others"]["OpenVINO"] > 0
    assert row["ratio"] == pytest.approx(row["peer"] / row["ours"], rel=1e-3)


def test_training_checks_gradients_and_measures_memory(run_benchmark, require, monkeypatch, capsys):
    monkeypatch.setattr(require("benchmarks.training"), "_CPU_TURN", 0.01)
    status, result = run_benchmark("training", "--match=mobilenet", "--batch=4", "--side=64", "--rounds=1", "--profile")
    (row,) = result["rows"]
    assert status == 0 and row["ratio"] > 0 and "Runs" in capsys.readouterr().out
    assert 0 < row["errors"]["gradients"] < 2e-2
    gradient_bytes = 4 * 4_231_976
    assert gradient_bytes < min(row["peak_bytes"], row["peer_peak_bytes"])


def test_training_refuses_a_model_that_differs(require):
    training = require("benchmarks.training")
    stock, other = (training.stock_step(training.Workload("mobilenet_v1", 2), "cpu", 64) for _ in range(2))
    other.parameters[0].register_hook(lambda gradient: -gradient)
    with pytest.raises(require("benchmarks.checking").WrongResultError):
        training.verify(other, stock)


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_stock_models_have_the_layers_that_inference_runs(require, name):
    shapes = [tuple(weight.shape) for weight in require("benchmarks.models").make(name).parameters() if weight.ndim > 1]
    assert sorted(shapes) == sorted(layer.weight_shape for layer in networks.NETWORKS[name]() if layer.weight_shape)


def test_overheads(run_benchmark, require, monkeypatch):
    monkeypatch.setattr(require("benchmarks.overheads"), "_BURSTS", 2)
    monkeypatch.setattr(require("benchmarks.startup"), "_STARTS", 1)
    status, result = run_benchmark("overheads", "--only", "host-cpu", "warm-start")
    host, start = result["rows"]
    assert status == 0
    assert host["value"] > 0 < host["baseline"]
    assert start["note"] == "Numba is not imported"
