"""The 8-bit matrix product is one IR for every variant. These are the instructions that LLVM makes of it."""

import re

import pytest

import numdnn
from numdnn.backend import Problem

POINTWISE = Problem.parse(
    "quantized_conv x=uint8[1,64,1,8,8]:[0,1,0,512,64] weight=int8[1,16,64,1,1,1]:[0,64,1,0,0,0] "
    "y=float32[1,16,1,8,8]:[0,1,0,128,16] window=size:1x1x1"
)
SATURATING = r"pmaddubsw|vpdp\w+ds\b|padds|\bsq\w+"


@pytest.mark.parametrize(
    ("variant", "uses", "lacks"),
    [
        ("icelake", r"vpdpwssd.*zmm", "pmaddwd"),
        ("alderlake", r"vpdpwssd.*ymm", "pmaddwd|zmm"),
        ("haswell", r"vpmaddwd.*ymm", "vpdp"),
        ("neon", r"smull2?\s+v\d+\.4s", "xmm"),
    ],
)
def test_instructions(variant, uses, lacks):
    text = dict(numdnn.backends()["cpu"].function("assembly")(POINTWISE, variant))["conv.gemm.forward"]
    assert re.search(uses, text)
    assert not re.search(lacks, text) and not re.search(SATURATING, text)
