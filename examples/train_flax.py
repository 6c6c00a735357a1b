"""Train a small network on scikit-learn's 8×8 digits, in Flax, with its convolutions on numdnn.

    pip install ".[examples,frameworks]"
    python examples/train_flax.py

The model is ordinary Flax. The one line that concerns numdnn gives `nnx.Conv` another `conv_general_dilated`.
"""

from __future__ import annotations

import functools
import sys

try:
    import jax
    import numpy as np
    import optax
    from flax import nnx
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
except ImportError as error:
    sys.exit(f"{error}; install what this example needs with `pip install flax scikit-learn`")

import numdnn.jax

BATCH, EPOCHS = 64, 8
DARKEST = 16  # The pixels' largest value.

Conv = functools.partial(nnx.Conv, conv_general_dilated=numdnn.jax.conv_general_dilated)


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = Conv(1, 16, (3, 3), rngs=rngs)
        self.second = Conv(16, 32, (3, 3), strides=2, rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 32, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        features = nnx.relu(self.second(nnx.relu(self.first(images))))
        return self.head(features.reshape(len(images), -1))


@nnx.jit
def step(model: Network, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array) -> jax.Array:
    def loss(model: Network) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def main() -> None:
    digits = load_digits()
    pixels = (digits.images[..., None] / DARKEST).astype(np.float32)
    images, held_out, labels, answers = train_test_split(pixels, digits.target, random_state=0)
    model = Network(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(5e-3), wrt=nnx.Param)
    random = np.random.default_rng(0)
    for epoch in range(1, EPOCHS + 1):
        batches = random.permutation(len(images))[len(images) % BATCH :].reshape(-1, BATCH)
        losses = [step(model, optimizer, images[batch], labels[batch]) for batch in batches]
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")
    right = int((model(held_out).argmax(1) == answers).sum())
    print(f"held-out accuracy: {right / len(answers):.1%} ({right} of {len(answers)})")


if __name__ == "__main__":
    main()
