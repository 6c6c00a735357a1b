"""Models as PyTorch exports them, against ONNX Runtime at three shapes. The full-sized ones need `--cases`."""

from collections import Counter

import numpy as np
import pytest

import numdnn

from .models import assert_close, ops, peer, problems, require

torch, exports = require("torch"), require("benchmarks.exports")
nn = torch.nn


class Images(nn.Module):
    """A block from each of the usual families."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6())
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.SiLU(), nn.Conv2d(8, 8, 1))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.pixels = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU())
        self.lower = nn.Sequential(nn.MaxPool2d(2), nn.GroupNorm(2, 8), nn.Upsample(scale_factor=2, mode="bilinear"))
        self.head = nn.Sequential(nn.Conv2d(16, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))

    def forward(self, x):
        x = self.stem(x)
        x = x + self.branch(x)
        x = self.pixels((x * self.gate(x)).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.head(torch.cat([x, self.lower(x)], 1))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 8), nn.Embedding(20, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.reader = nn.LSTM(8, 4, batch_first=True, bidirectional=True)

    def forward(self, x):
        states = self.words(x) + self.places((x > 0).long().cumsum(1))
        return self.reader(self.layer(states, src_key_padding_mask=x == 0))[0].log_softmax(-1)


def compare(path, feeds, tolerance):
    """The ops of the last plan."""
    model = numdnn.onnx.load(path)
    for feed in feeds:
        assert_close(model.run(None, feed), peer(path, feed), tolerance)
    return Counter(ops(problems(model)))


@pytest.mark.parametrize("opset", [11, 20])
def test_a_small_network_on_images(opset, tmp_path, normal, reference):
    torch.manual_seed(0)
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    exports.export(Images().eval(), (torch.ones(2, 3, 4, 4),), tmp_path / "model.onnx", axes, opset)
    feeds = ({"x": normal(*shape)} for shape in [(1, 3, 4, 4), (3, 3, 6, 10), (2, 3, 8, 6)])
    found = compare(tmp_path / "model.onnx", feeds, 1e-5)
    assert (found["layer_norm"], found["group_norm"], found["interpolate"], found["reduce"]) == (1, 1, 1, 0)


@pytest.mark.parametrize("opset", [14, 20])
def test_a_small_network_on_tokens(opset, tmp_path, reference):
    torch.manual_seed(0)
    tokens = np.random.default_rng(0).integers(1, 50, (4, 9))
    tokens[1:, -2:] = 0
    exports.export(Tokens().eval(), (torch.tensor(tokens[:2]),), tmp_path / "model.onnx", {"x": {0: "batch"}}, opset)
    found = compare(tmp_path / "model.onnx", ({"x": tokens[:batch]} for batch in (1, 4, 3)), 1e-5)
    assert (found["layer_norm"], found["attention"]) == (2, 1)


@pytest.mark.parametrize("name", [*exports.CNNS, *exports.TRANSFORMERS])
def test_a_whole_model(name, request):
    if not request.config.getoption("--cases"):
        pytest.skip("it needs --cases")
    sizes = (
        (None, 64, 96) if name in exports.CNNS else (None,) * 3 if name in ("vit_b_16", "whisper") else (128, 16, 37)
    )
    path = exports.exported(name, request.config.cache.mkdir("onnx"))
    compare(path, (exports.feed(name, batch, size) for batch, size in enumerate(sizes, 1)), 2e-4)
