"""The third-party backend in examples/, built and installed as its author would."""

import json
import sys
from zipfile import ZipFile

import numpy as np
import pytest

import numdnn
from numdnn._cli import main
from numdnn._runtime import registry

from ..cuda.emulator import EmulatedGpu


@pytest.fixture(scope="session")
def installed(sources, build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("backends")
    with ZipFile(build(sources / "examples" / "backend")) as wheel:
        wheel.extractall(folder)
    return folder


@pytest.fixture(autouse=True)
def loaded(installed, plugin):
    numdnn.add_backend_path(installed)
    assert next(iter(numdnn.backends())) == "online" and str(installed) in sys.modules["online_softmax"].__file__


def test_it_passes_the_check_and_leaves_the_rest_unsupported(capsys):
    assert main(["check", "softmax", "--backend", "online", "--device", "cpu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"] > 10 and report["unsupported"] > 10 and not report["failed"]


def test_the_cpu_backend_takes_what_it_leaves(monkeypatch, capsys):
    monkeypatch.setenv("NUMDNN_LOG", "1")
    x = np.log(np.array([1, 3], np.float32))
    np.testing.assert_allclose(numdnn.softmax(x), [0.25, 0.75], rtol=1e-6)
    np.testing.assert_allclose(np.exp(numdnn.log_softmax(x)), [0.25, 0.75], rtol=1e-6)
    chosen = [line.split()[-1] for line in capsys.readouterr().err.splitlines() if " -> " in line]
    assert [name.partition("/")[0] for name in chosen] == ["online", "softmax"]


def test_it_is_captured_and_tuned_beside_the_cpu_backend(normal, monkeypatch, capsys):
    monkeypatch.setenv("NUMDNN_LOG", "1")
    x = normal(7, 333)
    wanted = np.exp(2 * x) / np.exp(2 * x).sum(1, keepdims=True)
    replay = numdnn.capture(lambda x: numdnn.softmax(numdnn.add(x, x)), x)
    np.testing.assert_allclose(replay(x), wanted, rtol=1e-5)
    assert "online/scalar" in capsys.readouterr().err
    with numdnn.options(tune=True):
        np.testing.assert_allclose(numdnn.softmax(2 * x), wanted, rtol=1e-5)
    assert "timed 2 algorithms for softmax" in capsys.readouterr().err


@pytest.mark.parametrize("where", ["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_it_has_a_kernel_for_a_gpu(where):
    if where == "emulated":
        registry._devices["cuda:0"] = EmulatedGpu(80)
    x = np.random.default_rng(0).standard_normal((3, 5, 50), np.float32)
    x[0, 0] = -np.inf
    with numdnn.options(algorithm="online"):
        y = numdnn.softmax(numdnn.asarray(x, "cuda"), 1).to_numpy("cpu")
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
