"""The networks as ordinary PyTorch modules, written as a user who has never heard of numdnn would."""

from __future__ import annotations

import torch
from torch import nn

from numdnn._bench.networks import CLASSES, MOBILENET_BLOCKS, RESNET_STAGES, SIDE


def _normed(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, relu: bool = True) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *[nn.ReLU(inplace=True)] * relu)


def _classifier(body: list[nn.Module], channels: int) -> nn.Module:
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        width = outputs // 4
        self.branch = nn.Sequential(
            _normed(inputs, width, 1), _normed(width, width, 3, stride), _normed(width, outputs, 1, relu=False)
        )
        self.downsample = None if inputs == outputs else _normed(inputs, outputs, 1, stride, relu=False)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.branch(x)
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)


def mobilenet_v1() -> nn.Module:
    body, inputs = [_normed(3, 32, 3, 2)], 32
    for outputs, stride in MOBILENET_BLOCKS:
        body += [_normed(inputs, inputs, 3, stride, groups=inputs), _normed(inputs, outputs, 1)]
        inputs = outputs
    return _classifier(body, inputs)


def resnet50() -> nn.Module:
    body, inputs = [_normed(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for outputs, blocks, first_stride in RESNET_STAGES:
        for stride in (first_stride, *(1,) * (blocks - 1)):
            body.append(Bottleneck(inputs, outputs, stride))
            inputs = outputs
    return _classifier(body, inputs)


class UNet(nn.Module):
    """Two normed convolutions at each scale, on the way down and on the way up. Volumes have instance norms."""

    def __init__(self, axes: int, widths: tuple[int, ...], classes: int = 3) -> None:
        super().__init__()
        conv, enlarger, pool = (getattr(nn, f"{name}{axes}d") for name in ("Conv", "ConvTranspose", "MaxPool"))
        norm = nn.BatchNorm2d if axes == 2 else nn.InstanceNorm3d

        def twice(inputs: int, outputs: int) -> nn.Module:
            layers = []
            for channels in (inputs, outputs):
                layers += conv(channels, outputs, 3, padding=1), norm(outputs, affine=True), nn.LeakyReLU(inplace=True)
            return nn.Sequential(*layers)

        self.encoders = nn.ModuleList(map(twice, (1, *widths), widths))
        self.enlargers = nn.ModuleList(enlarger(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.decoders = nn.ModuleList(twice(2 * width, width) for width in widths[-2::-1])
        self.pool, self.head = pool(2), conv(widths[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scales = []
        for encoder in self.encoders:
            scales.append(x := encoder(self.pool(x) if scales else x))
        for enlarger, decoder, skip in zip(self.enlargers, self.decoders, scales[-2::-1], strict=True):
            x = decoder(torch.cat([enlarger(x), skip], 1))
        return self.head(x)


def unedited(name: str, batch: int, side: int | None = None) -> tuple[nn.Module, torch.Tensor]:
    """A seeded model, which is torchvision's or Hugging Face's unless it is defined here, and its input."""
    torch.manual_seed(0)
    if name in ("bert", "gpt2", "whisper"):
        return _of_sequences(name, batch, side)
    if name == "unet2d":
        return UNet(2, (32, 64, 128, 256, 512)), torch.randn(batch, 1, *[side or 256] * 2)
    if name == "unet3d":
        return UNet(3, (32, 64, 128, 256)), torch.randn(batch, 1, *[side or 96] * 3)
    if name == "mobilenet_v1":
        model = make(name)
    else:
        import torchvision

        is_vit = name.startswith("vit")
        model = torchvision.models.get_model(name, **({"image_size": side or SIDE} if is_vit else {}))
        if is_vit:  # Its head starts as zeros, which would leave nothing to check.
            model.heads.head.reset_parameters()
    return model, torch.randn(batch, 3, *([16, side or 112, side or 112] if name == "r3d_18" else [side or SIDE] * 2))


def _of_sequences(name: str, batch: int, length: int | None) -> tuple[nn.Module, torch.Tensor]:
    import transformers

    if name == "whisper":
        config = transformers.WhisperConfig(max_source_positions=(length or 3000) // 2)
        frames = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
        return transformers.WhisperModel(config).encoder, frames
    tokens = torch.randint(1, 30000, (batch, length or (128 if name == "bert" else 1024)))
    if name == "bert":
        return transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False), tokens
    return transformers.GPT2Model(transformers.GPT2Config(use_cache=False)), tokens


def make(name: str) -> nn.Module:
    """A seeded model whose gradients can be checked.

    With the usual biases of zero, rounding flips so many relus that two right implementations
    share almost nothing of their half-precision gradients. Positive biases leave few near zero.
    """
    torch.manual_seed(0)
    model = {"mobilenet_v1": mobilenet_v1, "resnet50": resnet50}[name]()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.4, 0.6)
            nn.init.uniform_(module.bias, 0.8, 1.2)
    return model
