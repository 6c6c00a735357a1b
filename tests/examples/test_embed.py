"""examples/embed.py, on the model as it is published."""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import require

for package in ("onnx", "huggingface_hub", "tokenizers"):
    require(package)

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "embed.py"))


@pytest.fixture
def embed(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["embed.py", *map(str, arguments)])
        example["main"]()
        return capsys.readouterr().out.splitlines()

    return run


def test_finds_the_paraphrase_with_onnx_runtimes_figures(embed, monkeypatch):
    try:
        path = example["fetch"]("onnx/model.onnx", None)
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    lines = embed()
    assert "kitten" in lines[1] and "stock market" in lines[-1]
    ours = example["Embedder"]()
    vectors = ours(example["SENTENCES"])
    ours.model = require("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(vectors, ours(example["SENTENCES"]), atol=1e-6)


def test_bad_input_is_explained(embed, tmp_path):
    with pytest.raises(SystemExit, match=r"has no onnx/model\.onnx"):
        embed("--folder", tmp_path)
