"""Whole models as ONNX files, exported as their users would, with random weights and dynamic axes."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks import models

CNNS = (
    "mobilenet_v1",
    "resnet18",
    "resnet50",
    "mobilenet_v2",
    "efficientnet_b0",
    "densenet121",
    "convnext_tiny",
    "unet2d",
)
TRANSFORMERS = ("vit_b_16", "bert", "minilm", "whisper")

_OPSET = 17
_WORDS = 30_000
_MELS, _FRAMES = 80, 3000


class _Encoder(nn.Module):
    """Of `transformers`, with one result."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _model(name: str) -> nn.Module:
    if name not in ("bert", "whisper"):
        return models.unedited(name, 1)[0]
    import transformers

    torch.manual_seed(0)
    if name == "whisper":
        return _Encoder(transformers.WhisperModel(transformers.WhisperConfig()).encoder, "input_features")
    return _Encoder(transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False), *feed(name))


def feed(name: str, batch: int = 1, size: int | None = None) -> dict[str, np.ndarray]:
    """Inputs, where `size` is the side of the images or the number of tokens."""
    random = np.random.default_rng(0)
    if name in ("bert", "minilm"):
        tokens = random.integers(1, _WORDS, (batch, size or 128))
        lengths = tokens.shape[1] - 3 * np.arange(batch)[:, None]
        mask = (np.arange(tokens.shape[1]) < lengths).astype(np.int64)
        return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}
    side = size or (256 if name == "unet2d" else 224)
    shape = (_MELS, _FRAMES) if name == "whisper" else (1 if name == "unet2d" else 3, side, side)
    return {"x": random.standard_normal((batch, *shape), np.float32)}


def exported(name: str, folder: Path) -> Path:
    """The model's file, which is written unless the folder has it. MiniLM is downloaded, with its real weights."""
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    if not (path := folder / f"{name}.onnx").exists():
        model, inputs = _model(name), feed(name, 2, 16 if name == "bert" else 64 if name in CNNS else None)
        dynamic = {0: "batch"} | (
            {1: "tokens"} if name == "bert" else {2: "height", 3: "width"} if name in CNNS else {}
        )
        arrays = tuple(map(torch.from_numpy, inputs.values()))
        _calibrate(model, arrays)
        folder.mkdir(parents=True, exist_ok=True)
        export(model, arrays, partial := path.with_suffix(".part"), dict.fromkeys(inputs, dynamic))
        partial.replace(path)
    return path


@torch.no_grad()
def _calibrate(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    """With the statistics that norms start with, a deep model's values shrink to nothing."""
    norms = [module for module in model.eval().modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 0.9
    if norms:
        model(*inputs)
    model.eval()


def export(model: nn.Module, inputs: tuple[Any, ...], path: Path, axes: dict[str, Any], opset: int = _OPSET) -> None:
    """`axes` names each input, and its dynamic axes."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, inputs, path, input_names=list(axes), dynamic_axes=axes, opset_version=opset, dynamo=False
        )
