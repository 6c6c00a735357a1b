"""Rank sentences by how near their meaning is to a query's, with an ONNX file as it is published and no framework.

    pip install ".[examples]"
    python examples/embed.py
    python examples/embed.py "How do I bake bread?" "Knead the dough and let it rise." "The train is late."

The model is Xenova/all-MiniLM-L6-v2, an export of sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0). It is fetched
from Hugging Face once and kept in its cache, unless --folder names a local copy.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np

import numdnn

try:
    import huggingface_hub
    import tokenizers

    import numdnn.onnx
except ImportError as error:
    sys.exit(f"{error}; install what this example needs with `pip install onnx huggingface_hub 'tokenizers<1'`")

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LONGEST = 256  # Tokens. The model was trained to ignore the rest.
STEP = 16  # Each shape gets a plan of its own, so lengths are rounded up to a few.
BATCH = 32

SENTENCES = [
    "A cat is sleeping on the sofa.",
    "The stock market fell sharply today.",
    "A kitten naps on the couch.",
    "He is walking his dog in the park.",
]


class Embedder:
    def __init__(self, folder: Path | None = None, device: str = "cpu") -> None:
        self.model = numdnn.onnx.load(fetch("onnx/model.onnx", folder), device)
        self.tokenizer = tokenizers.Tokenizer.from_file(str(fetch("tokenizer.json", folder)))
        self.tokenizer.enable_truncation(LONGEST)
        self.tokenizer.enable_padding(pad_to_multiple_of=STEP)

    def __call__(self, sentences: list[str]) -> np.ndarray:
        """For each, the mean of its tokens' states, with length 1."""
        encoded = self.tokenizer.encode_batch(sentences)
        tokens, mask = np.array([[each.ids, each.attention_mask] for each in encoded]).transpose(1, 0, 2)
        feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}
        (states,) = self.model.run(None, feed)
        totals = states.sum(1, where=mask[..., None] == 1)
        return totals / np.linalg.norm(totals, axis=1, keepdims=True)


def fetch(name: str, folder: Path | None) -> Path:
    if folder is not None:
        if not (path := folder.expanduser() / name).is_file():
            raise FileNotFoundError(f"{folder} has no {name}")
        return path
    try:
        return Path(huggingface_hub.hf_hub_download(REPOSITORY, name))
    except Exception as error:  # The hub's client has many ways to fail, and they share no base class.
        raise OSError(f"cannot fetch {name} of {REPOSITORY} ({error}); give a local copy with --folder") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="the query, and then those to rank")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:1")
    parser.add_argument("--folder", type=Path, help="with onnx/model.onnx and tokenizer.json")
    arguments = parser.parse_args()
    if len(sentences := arguments.sentences) < 2:
        parser.error("give a query, and at least one sentence to compare it with")
    try:
        embed = Embedder(arguments.folder, arguments.device)
        vectors = np.concatenate([embed(sentences[first : first + BATCH]) for first in range(0, len(sentences), BATCH)])
    except (OSError, numdnn.Error) as error:
        sys.exit(f"{parser.prog}: {error}")
    print(sentences[0])
    for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], sentences[1:], strict=True), reverse=True):
        print(f"{similarity:6.2f}  {sentence}")


if __name__ == "__main__":
    main()
