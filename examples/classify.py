"""Name what is in a photograph, with a pretrained ResNet and no framework.

    pip install ".[examples]"
    python examples/classify.py                # scikit-image's cat
    python examples/classify.py photo.jpg --device cuda --model resnet50

The weights are timm's ("ResNet strikes back", arXiv:2110.00476; Apache-2.0). The names of ImageNet's
classes come from the configuration of microsoft/resnet-50. Both are fetched from
Hugging Face once and kept in its cache, unless --weights and --labels name local copies.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

import numdnn

try:
    import huggingface_hub
    import safetensors.numpy
    import skimage.data
    from PIL import Image, ImageOps
except ImportError as error:
    sys.exit(f"{error}; install what this example needs with `pip install huggingface_hub safetensors scikit-image`")

MODELS = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
LABELS = "microsoft/resnet-50"

# How the models saw their photographs.
SIDE, CROP = 224, 0.95
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
NORM_EPSILON = 1e-5


class InputError(Exception):
    """A file is missing, or is not what it should be."""


class ResNet:
    """A ResNet of any depth, read from tensors that have timm's or torchvision's names."""

    def __init__(self, tensors: dict[str, np.ndarray], device: str, dtype: str = "float32") -> None:
        self.device, self.dtype = device, dtype
        self.layers = {"fc": self.constants(tensors["fc.weight"], tensors["fc.bias"])}
        for key, weight in tensors.items():
            if weight.ndim == 4:
                name = key.removesuffix(".weight")
                self.layers[name] = self.constants(*fold_norm(tensors, name))
        self.blocks = sorted(
            (name.removesuffix(".conv1") for name in self.layers if name.endswith(".conv1")),
            key=lambda block: [int(number) for number in block.removeprefix("layer").split(".")],
        )

    def constants(self, weight: np.ndarray, bias: np.ndarray) -> tuple[numdnn.Array, numdnn.Array]:
        """A constant never changes, so numdnn packs it for its kernels once instead of on every call."""
        weight = numdnn.transform(numdnn.asarray(weight, self.device), dtype=self.dtype)
        return numdnn.constant(weight), numdnn.constant(bias.astype(np.float32), self.device)

    def conv(self, name: str, x: Any, stride: int = 1, residual: Any = None, activation: str | None = "relu") -> Any:
        """The convolution, its bias, the residual and the activation are one pass over memory."""
        weight, bias = self.layers[name]
        padding = weight.shape[-1] // 2
        return numdnn.conv(x, weight, bias, stride=stride, padding=padding, residual=residual, activation=activation)

    def block(self, name: str, x: Any) -> Any:
        stride = 2 if name in ("layer2.0", "layer3.0", "layer4.0") else 1
        shortcut = x
        if f"{name}.downsample.0" in self.layers:
            shortcut = self.conv(f"{name}.downsample.0", x, stride, activation=None)
        if f"{name}.conv3" in self.layers:  # A bottleneck, as in ResNet-50.
            x = self.conv(f"{name}.conv2", self.conv(f"{name}.conv1", x), stride)
            return self.conv(f"{name}.conv3", x, residual=shortcut)
        return self.conv(f"{name}.conv2", self.conv(f"{name}.conv1", x, stride), residual=shortcut)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """The logits of `(N, 3, H, W)` images."""
        x = numdnn.transform(numdnn.asarray(images, self.device), order="channels_last", dtype=self.dtype)
        x = self.conv("conv1", x, stride=2)
        x = numdnn.max_pool(x, 3, stride=2, padding=1)
        for name in self.blocks:
            x = self.block(name, x)
        x = numdnn.adaptive_avg_pool(x, 1).reshape(x.shape[:2])
        logits = numdnn.transform(numdnn.linear(x, *self.layers["fc"]), dtype="float32")
        return np.asarray(numdnn.asarray(logits, "cpu"))


def fold_norm(tensors: dict[str, np.ndarray], conv: str) -> tuple[np.ndarray, np.ndarray]:
    """A trained batch norm only scales and shifts each channel, so the convolution before it can do its work."""
    norm = conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
    scale = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + NORM_EPSILON)
    shift = tensors[f"{norm}.bias"] - tensors[f"{norm}.running_mean"] * scale
    return tensors[f"{conv}.weight"] * scale[:, None, None, None], shift


def typed_path(text: str) -> Path:
    """A shell leaves the `~` in `--weights=~/file`."""
    return Path(os.path.expanduser(text))


def download(repository: str, name: str, option: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # The hub's client has many ways to fail, and they share no base class.
        raise InputError(f"cannot fetch {name} of {repository} ({error}); give a local copy with {option}") from None


def read_weights(path: Path) -> dict[str, np.ndarray]:
    try:
        tensors = safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from None
    if missing := {"conv1.weight", "bn1.running_var", "layer4.0.conv2.weight", "fc.weight", "fc.bias"} - set(tensors):
        raise InputError(f"{path} is not a ResNet with timm's or torchvision's names: it has no {min(missing)}")
    return tensors


def read_labels(path: Path) -> list[str]:
    try:
        names = json.loads(path.read_bytes())["id2label"]
        return [names[str(index)] for index in range(len(names))]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot read class names from the id2label of {path}: {error}") from None


def read_photograph(path: Path | None) -> np.ndarray:
    """The middle of the photograph, or of scikit-image's cat, as a normalised batch of one."""
    try:
        photograph = Image.fromarray(skimage.data.chelsea()) if path is None else Image.open(path)
        photograph = ImageOps.exif_transpose(photograph).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {path} as a photograph: {error}") from None
    square = ImageOps.fit(photograph, (SIDE, SIDE), Image.Resampling.BICUBIC, bleed=(1 - CROP) / 2)
    pixels = (np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION
    return pixels.transpose(2, 0, 1)[None]


def classify(arguments: argparse.Namespace) -> None:
    images = read_photograph(arguments.photograph)
    tensors = read_weights(arguments.weights or download(MODELS[arguments.model], "model.safetensors", "--weights"))
    labels = read_labels(arguments.labels or download(LABELS, "config.json", "--labels"))
    if len(labels) != len(tensors["fc.bias"]):
        raise InputError(f"the model has {len(tensors['fc.bias'])} classes, and there are {len(labels)} names")

    model = ResNet(tensors, arguments.device, arguments.dtype)
    (probabilities,) = numdnn.softmax(model(images))
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {labels[index]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photograph", nargs="?", type=typed_path, help="default: scikit-image's cat, Chelsea")
    parser.add_argument("--model", choices=MODELS, default="resnet18", help="default: resnet18")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:1")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    parser.add_argument("--weights", type=typed_path, help="a ResNet's safetensors file, in place of --model")
    parser.add_argument("--labels", type=typed_path, help="a config.json whose id2label names the classes")
    try:
        classify(parser.parse_args())
    except (InputError, numdnn.Error) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
