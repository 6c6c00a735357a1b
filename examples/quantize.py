"""Quantise a pretrained ResNet to 8 bits, and compare its answers with the float model's.

    pip install ".[examples]"
    python examples/quantize.py                # some of scikit-image's photographs
    python examples/quantize.py a.jpg b.jpg --device cuda

The range of each convolution's input is calibrated on a few other photographs. The weights get a
scale for each filter. classify.py has the network, and says where its weights come from.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import classify
import numpy as np

import numdnn

SAMPLES = Path(classify.skimage.data.__file__).parent
CALIBRATION = ("astronaut.png", "rocket.jpg", "hubble_deep_field.jpg", "ihc.png", "gravel.png")
PHOTOGRAPHS = ("chelsea.png", "coffee.png", "motorcycle_left.png", "camera.png", "brick.png")


class Calibrator(classify.ResNet):
    """The float model, which notes the range of what each convolution is given."""

    def __init__(self, tensors: dict[str, np.ndarray], device: str) -> None:
        super().__init__(tensors, device)
        self.ranges: dict[str, tuple[float, float]] = {}

    def conv(self, name: str, x: Any, *arguments: Any, **options: Any) -> Any:
        values, (low, high) = np.asarray(numdnn.asarray(x, "cpu")), self.ranges.get(name, (0.0, 0.0))
        self.ranges[name] = min(low, float(values.min())), max(high, float(values.max()))
        return super().conv(name, x, *arguments, **options)


class QuantizedResNet(classify.ResNet):
    """Every convolution takes uint8 and has int8 weights. Shortcuts, pools and the classifier stay float."""

    def __init__(self, tensors: dict[str, np.ndarray], device: str, ranges: dict[str, tuple[float, float]]) -> None:
        super().__init__(tensors, device)
        self.inputs, self.weight_scales = {}, {}
        for name, (low, high) in ranges.items():
            scale = (high - low) / 255
            self.inputs[name] = scale, round(-low / scale)
            weight, bias = self.layers[name]
            largest = abs(np.asarray(numdnn.asarray(weight, "cpu"))).max(axis=(1, 2, 3))
            self.weight_scales[name] = numdnn.constant(np.maximum(largest, 1e-12) / 127, device)
            self.layers[name] = numdnn.constant(numdnn.quantize(weight, self.weight_scales[name], axis=0)), bias

    def conv(self, name: str, x: Any, stride: int = 1, residual: Any = None, activation: str | None = "relu") -> Any:
        """Inside a block, one convolution writes the bytes that the next one reads."""
        (weight, bias), (scale, zero_point) = self.layers[name], self.inputs[name]
        if x.dtype != "uint8":
            x = numdnn.quantize(x, scale, zero_point, dtype="uint8")
        options: dict[str, Any] = {"x_scale": scale, "x_zero_point": zero_point, "stride": stride}
        options |= {"weight_scale": self.weight_scales[name], "padding": weight.shape[-1] // 2}
        if residual is not None:
            total = numdnn.quantized_conv(x, weight, bias, **options, out=residual, accumulate=True)
            return numdnn.activation(total, activation, out=total)
        if following := self.inputs.get(f"{name[:-1]}{int(name[-1]) + 1}"):
            options["y_scale"], options["y_zero_point"] = following
        return numdnn.quantized_conv(x, weight, bias, **options, activation=activation)


def read_photographs(paths: list[Path]) -> np.ndarray:
    return np.concatenate([classify.read_photograph(path) for path in paths])


def quantized(tensors: dict[str, np.ndarray], device: str) -> QuantizedResNet:
    calibrator = Calibrator(tensors, device)
    calibrator(read_photographs([SAMPLES / name for name in CALIBRATION]))
    return QuantizedResNet(tensors, device, calibrator.ranges)


def compare(arguments: argparse.Namespace) -> None:
    paths = arguments.photographs or [SAMPLES / name for name in PHOTOGRAPHS]
    images, repository = read_photographs(paths), classify.MODELS["resnet18"]
    tensors = classify.read_weights(
        arguments.weights or classify.download(repository, "model.safetensors", "--weights")
    )
    labels = classify.read_labels(arguments.labels or classify.download(classify.LABELS, "config.json", "--labels"))
    if len(labels) != len(tensors["fc.bias"]):
        raise classify.InputError(f"the model has {len(tensors['fc.bias'])} classes, and there are {len(labels)} names")

    models = classify.ResNet(tensors, arguments.device), quantized(tensors, arguments.device)
    print(f"{'':<24}{'float32':<32}int8")
    for path, *answers in zip(paths, *(numdnn.softmax(model(images)) for model in models), strict=True):
        cells = (f"{answer.max():6.1%} {labels[answer.argmax()].partition(',')[0]:<25}" for answer in answers)
        print(f"{path.name:<23} {''.join(cells)}".rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photographs", nargs="*", type=classify.typed_path, help="default: some of scikit-image's")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:1")
    parser.add_argument(
        "--weights", type=classify.typed_path, help="a ResNet's safetensors file, in place of timm's ResNet-18"
    )
    parser.add_argument("--labels", type=classify.typed_path, help="a config.json whose id2label names the classes")
    try:
        compare(parser.parse_args())
    except (classify.InputError, numdnn.Error) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
