"""Train a small depthwise-separable network on scikit-learn's 8×8 digits, in PyTorch, on numdnn.

    pip install ".[examples,frameworks]"
    python examples/train.py
    python examples/train.py --device cuda --explain

The model is ordinary PyTorch. The one line that concerns numdnn is the call of `torch.compile`.
"""

from __future__ import annotations

import argparse
import math
import sys

try:
    import torch
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
    from torch import nn
    from tqdm import tqdm
except ImportError as error:
    sys.exit(f"{error}; install what this example needs with `pip install torch scikit-learn tqdm`")

import numdnn.torch

BATCH = 64
DARKEST = 16  # The pixels' largest value.


def normed(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def separable(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(normed(inputs, inputs, 3, stride, groups=inputs), normed(inputs, outputs, 1))


def network() -> nn.Module:
    body = normed(1, 32, 3), separable(32, 64, 2), separable(64, 64, 1)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def digits(device: str) -> list[torch.Tensor]:
    """Training images, held-out images, and then the labels of each."""
    data = load_digits()
    images = (data.images[:, None] / DARKEST).astype("float32")
    parts = train_test_split(images, data.target, test_size=0.25, random_state=0, stratify=data.target)
    return [torch.as_tensor(part, device=device) for part in parts]


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int) -> None:
    steps = epochs * math.ceil(len(images) / BATCH)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=steps)
    with tqdm(total=steps, desc="training", unit="step") as progress:
        for _ in range(epochs):
            for batch in torch.randperm(len(images)).split(BATCH):
                loss = nn.functional.cross_entropy(model(images[batch]), labels[batch], label_smoothing=0.1)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                progress.update()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:1 (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=10, help="passes over the data (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the batches (default: %(default)s)")
    parser.add_argument("--explain", action="store_true", help="print what numdnn runs and fuses")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    if args.device != "cpu" and not {args.device, f"{args.device}:0"} & set(numdnn.devices()):
        parser.error(f"there is no device {args.device!r}; numdnn has {', '.join(numdnn.devices())}")

    torch.manual_seed(args.seed)
    images, held_out_images, labels, held_out_labels = digits(args.device)
    model = torch.compile(network().to(args.device), backend="numdnn")
    if args.explain:
        print(numdnn.torch.explain(model, images[:BATCH]))
    train(model, images, labels, args.epochs)
    with torch.no_grad():
        right = int((model.eval()(held_out_images).argmax(1) == held_out_labels).sum())
    print(f"held-out accuracy: {right / len(held_out_labels):.1%} ({right} of {len(held_out_labels)})")


if __name__ == "__main__":
    main()
