"""Writes census.csv: the convolutions of timm's and diffusers' models, from which the suite `drawn` draws.

    pip install timm diffusers && python -m benchmarks.census

The models run on the meta device, so this needs no weights and no GPU.
"""

from __future__ import annotations

import csv
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

CENSUS = Path(__file__).with_suffix(".csv")
COLUMNS = ("model", "inputs", "outputs", "extent", "size", "stride", "padding", "dilation", "groups", "transposed")

_MOST_LAYERS = 12  # Of one model.
_FAMILY_SIZE = 25  # One of timm's families gives a model for every so many that it has weights for.
_PLAIN = torch.conv1d, torch.conv2d, torch.conv3d
_TRANSPOSED = torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d

Run = Callable[[], Any]


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.layers: dict[tuple[Any, ...], None] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _PLAIN:
            self._plain(*args, **kwargs or {})
        elif function in _TRANSPOSED:
            self._transposed(*args, **kwargs or {})
        return function(*args, **kwargs or {})

    def _plain(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> None:
        if isinstance(padding, str):
            padding = [size // 2 * (padding == "same") for size in weight.shape[2:]]
        self._add(x, weight, len(weight), (stride, padding, dilation), groups, False)

    def _transposed(self, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, _: Any, *rest: Any) -> None:
        groups, dilation = rest
        self._add(x, weight, weight.shape[1] * groups, (stride, padding, dilation), groups, True)

    def _add(self, x: Any, weight: Any, outputs: int, steps: tuple[Any, ...], groups: int, transposed: bool) -> None:
        each = ([step] * (x.ndim - 2) if isinstance(step, int) else step for step in steps)
        shapes = ("x".join(map(str, sizes)) for sizes in (x.shape[2:], weight.shape[2:], *each))
        self.layers[x.shape[1], outputs, *shapes, groups, int(transposed)] = None


def _timm_models() -> Iterator[tuple[str, Run]]:
    import timm

    def run(name: str) -> Any:
        with torch.device("meta"):
            model = timm.create_model(name).eval()
        return model(torch.empty(1, *model.default_cfg["input_size"], device="meta"))

    for family in timm.list_modules():
        names = sorted({name.partition(".")[0] for name in timm.list_models(module=family, pretrained=True)})
        for name in random.Random(family).sample(names, math.ceil(len(names) / _FAMILY_SIZE)):
            yield f"timm/{name}", lambda name=name: run(name)


def _diffusers_models() -> Iterator[tuple[str, Run]]:
    import diffusers as d

    def denoising(make: Run, *shapes: tuple[int, ...]) -> Any:
        with torch.device("meta"):
            return make().eval()(torch.empty(shapes[0]), torch.ones(1), *map(torch.empty, shapes[1:]))

    def coding(make: Run, shape: tuple[int, ...]) -> Any:
        with torch.device("meta"):
            model = make().eval()
            return model.decode(model.encode(torch.empty(shape)).latent_dist.mode())

    def stable_vae() -> Any:
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        return d.AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2)

    def tiny_vae() -> Any:
        with torch.device("meta"):
            model = d.AutoencoderTiny()
            return model.decoder(model.encoder(torch.empty(1, 3, 512, 512)))

    video, text = (1, 3, 9, 128, 128), (1, 77, 1280)
    runs: dict[str, Run] = {
        "UNet2DModel": lambda: denoising(d.UNet2DModel, (1, 3, 64, 64)),
        "UNet2DConditionModel": lambda: denoising(d.UNet2DConditionModel, (1, 4, 64, 64), text),
        "UNet3DConditionModel": lambda: denoising(d.UNet3DConditionModel, (1, 4, 16, 32, 32), (1, 77, 1024)),
        "ControlNetModel": lambda: denoising(d.ControlNetModel, (1, 4, 64, 64), text, (1, 3, 512, 512)),
        "AutoencoderKL": lambda: coding(stable_vae, (1, 3, 512, 512)),
        "AutoencoderTiny": tiny_vae,
        "AutoencoderKLCogVideoX": lambda: coding(d.AutoencoderKLCogVideoX, video),
        "AutoencoderKLHunyuanVideo": lambda: coding(d.AutoencoderKLHunyuanVideo, video),
        "AutoencoderKLLTXVideo": lambda: coding(d.AutoencoderKLLTXVideo, (1, 3, 9, 256, 256)),
        "AutoencoderKLWan": lambda: coding(d.AutoencoderKLWan, video),
        "AutoencoderOobleck": lambda: coding(d.AutoencoderOobleck, (1, 2, 65536)),
    }
    return ((f"diffusers/{name}", run) for name, run in runs.items())


def main() -> None:
    with CENSUS.open("w", newline="") as file, torch.no_grad():
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for name, run in (*_diffusers_models(), *_timm_models()):
            try:
                with _Recorder() as recorder:
                    run()
            except Exception as error:  # Some models read a value, which the meta device does not have.
                print(f"{name} is left out: {error!r:.100}")
                continue
            layers = list(recorder.layers)
            kept = random.Random(name).sample(range(len(layers)), min(len(layers), _MOST_LAYERS))
            writer.writerows((name, *layers[index]) for index in sorted(kept))
            file.flush()


if __name__ == "__main__":
    main()
