import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import numdnn
from numdnn._bench import networks, runner
from numdnn._cli import main

require = importlib.import_module if os.environ.get("CI") else pytest.importorskip

SMALL = ["bench", "--device", "cpu", "--side", "32"]


def test_needs_no_framework():
    program = "import sys; sys.modules.update(torch=None, ml_dtypes=None); import numdnn._cli as c; sys.exit(c.main())"
    command, root = [sys.executable, "-c", program, *SMALL, "--batch", "3", "--json"], Path(__file__).parents[2]
    found = json.loads(subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout)
    assert (found["network"], found["batch"], found["dtype"]) == ("mobilenet_v1", 3, "float32")
    assert 0 < found["relative_error"] < 1e-4
    assert sum(layer["repeats"] for layer in found["layers"]) == len(networks.mobilenet_v1())
    for layer in (*found["layers"], found["whole"]):
        assert layer["seconds"] > 0 < layer["share_of_limit"]
        assert layer["pytorch_seconds"] is None
    assert found["layers"][1]["algorithm"].startswith("depthwise")


def test_table_has_pytorch_beside_it(capsys, monkeypatch):
    cudnn = require("torch").backends.cudnn
    monkeypatch.setattr(cudnn, "allow_tf32", cudnn.allow_tf32)  # The command changes it.
    monkeypatch.setattr("numdnn._bench.survey._LAYER_TURNS", (1, 0.001, 0))
    monkeypatch.setattr("numdnn._bench.survey._NETWORK_TURNS", (1, 0.001, 0))
    assert main(SMALL) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith("verified")
    assert lines[4].endswith("PyTorch µs  ratio")
    assert "can pass 100% of its limit" in lines[-2]
    ours, _, peer, ratio = next(line for line in lines if line.startswith("whole network")).split()[-4:]
    assert float(ratio) == pytest.approx(float(peer) / float(ours), abs=0.02)


def test_wrong_logits_are_not_timed(capsys, monkeypatch):
    capture = runner.capture
    monkeypatch.setattr(
        runner, "capture", lambda network, *rest: capture([network[0]._replace(relu=False), *network[1:]], *rest)
    )
    assert main([*SMALL, "--no-pytorch"]) == 1
    output = capsys.readouterr()
    assert not output.out
    assert "logits are wrong" in output.err


def test_lists_the_candidates_of_a_logged_problem(capsys, monkeypatch):
    monkeypatch.setenv("NUMDNN_LOG", "1")
    numdnn.conv(np.ones((1, 13, 11, 8), np.float32), np.ones((8, 8, 1, 1), np.float32), channel_axis=-1)
    monkeypatch.delenv("NUMDNN_LOG")
    line = next(line for line in capsys.readouterr().err.splitlines() if line.startswith("numdnn: conv "))
    assert main(["bench", line, "--json"]) == 0
    (found,) = json.loads(capsys.readouterr().out)["problems"]
    assert line == f"numdnn: {found['problem']} -> cpu {found['candidates'][0]['algorithm']}"
    assert all(candidate["seconds"] > 0 for candidate in found["candidates"])
    assert main(["bench", *line.split()[1:-3], "--device", "cpu"]) == 0
    assert capsys.readouterr().out.count("first guess, in use") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mobilenet"], "'mobilenet' is neither a file nor a line"),
        (["mobilenet x=1"], "unknown problem 'mobilenet'"),
        (["conv x=float32[1]:[0]"], "lacks weight"),
        (["conv", "--batch", "2"], "--batch does not apply"),
        (["--device", "abacus"], "abacus"),
    ],
)
def test_bad_input_is_explained(capsys, arguments, message):
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "parameters"),
    [(networks.mobilenet_v1, 4_231_976), (networks.resnet50, 25_557_032), (networks.resnext50, 25_028_904)],
)
def test_networks_have_their_published_sizes(make, parameters):
    """Those count a norm's two vectors for each convolution, where a folded one has only a bias."""
    weighted = [layer for layer in make() if layer.weight_shape]
    vectors = sum(layer.outputs * (2 if layer.kind == "conv" else 1) for layer in weighted)
    assert sum(np.prod(layer.weight_shape) for layer in weighted) + vectors == parameters
