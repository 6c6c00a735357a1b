"""Hugging Face's transformers, whole. With `--large` they are pretrained, and are downloaded."""

import re

import pytest
import torch

import numdnn

from .checks import compiled, left

transformers = pytest.importorskip("transformers")

HEAVY = re.compile(r"mm|matmul|attention|softmax|norm|conv|embedding")
WORDS = torch.tensor([[464, 3139, 286, 4881, 318, 257, 1748], [1212, 318, 257, 1332, 0, 0, 0]])

PRETRAINED = {
    "vit": (
        "google/vit-base-patch16-224",
        "ViTForImageClassification",
        lambda: {"pixel_values": torch.randn(1, 3, 224, 224)},
    ),
    "bert": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "BertModel",
        lambda: {"input_ids": WORDS, "attention_mask": WORDS > 0},
    ),
    "gpt2": ("distilbert/distilgpt2", "GPT2LMHeadModel", lambda: {"input_ids": WORDS[:1], "labels": WORDS[:1]}),
    "whisper": (
        "openai/whisper-tiny",
        "WhisperForConditionalGeneration",
        lambda: {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": WORDS[:1]},
    ),
}


@pytest.fixture
def large(request):
    if not request.config.getoption("--large"):
        pytest.skip("needs --large")


def loaded(name, **options):
    path, kind, inputs = PRETRAINED[name]
    return getattr(transformers, kind).from_pretrained(path, use_kernels=False, **options).eval(), inputs()


def assert_whole(model, *inputs):
    assert not list(filter(HEAVY.search, reasons := left(model, *inputs))), reasons


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_tiny_llama_trains(implementation):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=11, num_hidden_layers=1, **sizes, attn_implementation=implementation)
    model, words = transformers.LlamaForCausalLM(config), WORDS % 11

    def loss(words):
        return model(words, attention_mask=words > -1, labels=words, use_cache=False).loss

    with numdnn.options(backend="reference"):
        ours = compiled(loss, fullgraph=False)
        outcomes = [(y := f(words), torch.autograd.grad(y, list(model.parameters()))) for f in (ours, loss)]
        torch.testing.assert_close(*outcomes)
        assert_whole(ours, words)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("name", PRETRAINED)
def test_a_pretrained_model(name, implementation, large):
    model, inputs = loaded(name, attn_implementation=implementation)

    def first(inputs):
        return model(**inputs)[0]

    with torch.no_grad():
        ours = compiled(first, fullgraph=False)
        torch.testing.assert_close(ours(inputs), first(inputs), rtol=1e-3, atol=1e-3)
        assert_whole(ours, inputs)


def test_gpt2_generates_the_same_words(large):
    model, _ = loaded("gpt2")
    expected = model.generate(WORDS[:1], max_new_tokens=8, do_sample=False)
    model.forward = compiled(model.forward, fullgraph=False)
    assert torch.equal(model.generate(WORDS[:1], max_new_tokens=8, do_sample=False), expected)
