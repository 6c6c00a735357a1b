"""`numdnn run`, and `numdnn bench` of an ONNX file."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from numdnn._cli import main

from ..onnx.models import onnx, written

pytestmark = pytest.mark.usefixtures("reference")

X = np.float32([[1, -2, 3], [4, 5, -6]])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (
        "(float[batch, n] x, int64[batch] k) => (float[] y, float[] file) { y = Relu(x)  file = Gather<axis=1>(x, k) }"
    )
    onnx.save(written(text), "model.onnx")
    np.save("x.npy", X)
    np.save("k.npy", np.int64([2, 0]))


def command(capsys, *words):
    status = main([*words, "--device", "cpu"])
    output = capsys.readouterr()
    return status, output.err if status else output.out


def test_run_takes_arrays_as_they_are_saved(capsys, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    np.save("a=b c.npy", np.asfortranarray(X.astype(">f4")))
    np.savez_compressed("both.npz", x=X, k=[2, 0])
    np.savez("one.npz", X)
    for inputs in (["x=x.npy", "k=k.npy"], ["k=~/k.npy", "x=a=b c.npy"], ["both.npz"], ["x=one.npz", "k=both.npz"]):
        status, text = command(capsys, "run", "model.onnx", "--output=~/results", *inputs)
        assert status == 0 and text.split()[:2] == ["y", "float32"]
        with np.load("results") as results:
            assert results["y"].tolist() == X.clip(0).tolist() and results["file"].tolist() == [[3, 1], [-6, 4]]
        os.remove("results")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.onnx x=x.npy", "also needs the input 'k'"),
        ("model.onnx x.npy", "say which input x.npy is"),
        ("model.onnx X=x.npy k=k.npy", "no input 'X'"),
        ("model.onnx x=x.npy x=x.npy", "given twice"),
        ("model.onnx x=k.npy k=k.npy", "'x' is int64, and must be float32"),
        ("model.onnx x=absent.npy", "absent.npy"),
        ("model.onnx x=model.onnx", "is no .npy or .npz file"),
        ("model.onnx x=short.npy", "short.npy is truncated"),
        ("model.onnx x=objects.npy", "does not hold plain arrays"),
        ("model.onnx x=x.npy k=far.npy", "must be from -3 to 2"),
        ("x.npy x=x.npy", "cannot load x.npy"),
        ("model.onnx x=x.npy k=k.npy --output ./x.npy", "would overwrite x.npy"),
        ("model.onnx x=x.npy k=k.npy --output absent/y.npz", "in a folder that exists"),
    ],
)
def test_a_failed_run_names_the_cause_and_changes_nothing(capsys, words, message):
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    np.save("objects.npy", np.array([{}]))
    np.save("far.npy", [0, 3])
    Path("y.npz").write_text("earlier")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, text = command(capsys, "run", "--output", "y.npz", *words.split())
    assert status == 1 and message in text
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    ("words", "shape"),
    [("", [1, 128]), ("--batch 3 --side 5", [3, 5]), ("n=7 batch=2", [2, 7]), ("x=4x2", [4, 2]), ("x=x.npy", [2, 3])],
)
def test_bench_sizes_the_dynamic_axes(capsys, monkeypatch, words, shape):
    monkeypatch.setattr("numdnn._bench.onnx_timing._SECONDS", 0.001)
    found = json.loads(command(capsys, "bench", "model.onnx", *words.split(), "--json")[1])
    assert [entry["shape"] for entry in found["inputs"].values()] == [shape, shape[:1]]
    assert [layer["name"] for layer in found["layers"] if layer["seconds"] > 0][:2] == ["map", "take"]


def test_bench_shows_each_layer(capsys, monkeypatch):
    monkeypatch.setattr("numdnn._bench.onnx_timing._SECONDS", 0.001)
    nodes = "a = Conv(x, w)  b = Relu(a)  c = Conv(b, w)  d = Relu(c)  y = GlobalMaxPool(d)"
    text = f"(float[1,2,5,5] x) => (float[] y) {{ {nodes} }}"
    onnx.save(written(text, w=np.ones((2, 2, 1, 1), "float32")), "no suffix")
    lines = command(capsys, "bench", "no suffix")[1].splitlines()
    assert (
        lines[4].split()[:8] == ["conv", "+", "relu", "2x5x5,", "2x2", "->", "2x5x5", "2"] and "ms a run" in lines[-1]
    )
    for word, message in [
        ("m=3", "nor the size of an axis"),
        ("--dtype=float16", "does not apply"),
        ("x=1x2", "must have"),
    ]:
        assert message in command(capsys, "bench", "no suffix", word)[1]
