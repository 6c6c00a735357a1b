"""Choosing a variant, and every variant's tiles and instructions."""

import platform
import re

import numpy as np
import pytest

import numdnn
from numdnn import testing
from numdnn._runtime import registry, state
from numdnn.backend import Problem
from numdnn_cpu import processor, variants
from numdnn_cpu.device import make_device

X86 = [name for name, variant in variants.VARIANTS.items() if variant.target.architecture == "x86_64"]
EVERYTHING = set(variants.VARIANTS["sapphirerapids"].target.features) | {"avxvnni"}

# The channels and widths leave a part of a vector over on every variant. float16 needs conversions of its own.
DENSE = "conv/2x5x8x9,to7,k3,float16,last,stride=2,padding=1,bias=wide,residual"
BYTES = "quantized/1x64x4x4*extreme"  # Some instructions would saturate.
OTHERS = [
    "conv/2x24x9x7,to40,k3,float32,first,padding=1,bias,activation=relu",
    "depthwise/2x40x13x11,to40,k3,float32,first,groups=40,stride=2,*",
    "softmax/softmax,37x7,float32",
]
# One variant for each set of tiles. The others differ from these in their instructions alone.
DISTINCT_TILES = ("skylakex", "haswell", "x86-64", "neon")

POINTWISE = Problem.parse(
    "conv x=float32[1,64,1,8,8]:[0,1,0,512,64] weight=float32[1,64,64,1,1,1]:[0,64,1,0,0,0] "
    "y=float32[1,64,1,8,8]:[0,1,0,512,64] window=size:1x1x1"
)


def chosen(features, wanted=None):
    return variants.choose("x86_64", features, wanted).name


@pytest.fixture
def unforced(monkeypatch):
    monkeypatch.delenv("NUMDNN_CPU_VARIANT", raising=False)


@pytest.mark.parametrize("name", X86)
def test_a_processor_gets_the_best_variant_that_it_has(name, unforced):
    assert chosen(variants.VARIANTS[name].target.features) == name


def test_avx512_without_avx_is_not_trusted(unforced):
    assert chosen(EVERYTHING - {"avx"}) == "x86-64"


@pytest.mark.parametrize(("state", "expected"), [(0xE7, "sapphirerapids"), (0x07, "alderlake"), (0x03, "x86-64")])
def test_registers_that_the_system_does_not_save_are_not_used(state, expected, unforced):
    features = processor.x86_features(lambda leaf, subleaf: (2**32 - 1,) * 4, lambda: state)
    assert chosen(features) == expected


def test_leaves_beyond_the_last_are_not_read(unforced):
    def cpuid(leaf, subleaf):
        return (1, 0, 0, 0) if leaf == 0 else (2**32 - 1,) * 4

    assert chosen(processor.x86_features(cpuid, lambda: 0xE7)) == "sandybridge"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads CPUID")
def test_the_features_agree_with_llvm():
    import llvmlite.binding as llvm

    known = llvm.get_host_cpu_features()
    assert processor.host().features & EVERYTHING == {name for name in EVERYTHING if known.get(name)}


@pytest.mark.parametrize(
    ("wanted", "reason"), [("skylakex", "runs only haswell"), ("neon", "runs only"), ("z80", "are")]
)
def test_forcing_a_variant_that_cannot_run_is_an_error(wanted, reason, monkeypatch):
    monkeypatch.setenv("NUMDNN_CPU_VARIANT", wanted)
    with pytest.raises(numdnn.DeviceError, match=f"NUMDNN_CPU_VARIANT='{wanted}'.*{reason}"):
        chosen(variants.VARIANTS["haswell"].target.features)


@pytest.mark.parametrize(("signature", "text"), [(0xA00F11, "family 25 model 1"), (0x806F8, "family 6 model 143")])
def test_a_generation_is_numbered_as_linux_does(signature, text):
    assert processor.generation(signature) == text


def test_another_architecture_is_refused():
    with pytest.raises(numdnn.DeviceError, match="riscv64"):
        variants.choose("riscv64", ())


@pytest.mark.parametrize("name", variants.VARIANTS)
def test_each_variant_passes_some_cases(name, monkeypatch, request):
    architecture, _, features = processor.host()
    native = variants.VARIANTS[name] in variants.supported(architecture, features)
    forced = name if native else name + variants.TILES_ONLY
    registry.device_named("cpu")  # The other tests' is opened before the variable is set.
    monkeypatch.setenv("NUMDNN_CPU_VARIANT", forced)
    monkeypatch.setitem(registry._devices, "cpu", make_device())
    assert registry.device_named("cpu").variant.name == forced
    state.calls.clear()
    request.addfinalizer(state.calls.clear)
    for pattern in [DENSE, BYTES, *(OTHERS if name in DISTINCT_TILES else ())]:
        testing.verify(testing.cases(pattern)[0], "cpu", candidates=lambda name: not name.endswith(("f2", "any")))


def test_the_variable_chooses_a_programs_variant(python):
    source = 'import numdnn; print(numdnn.backends()["cpu"].describe()["variant"])'
    assert python(source, NUMDNN_CPU_VARIANT=(forced := "neon" + variants.TILES_ONLY)) == forced


@pytest.mark.parametrize(
    ("name", "uses", "lacks"),
    [
        ("x86-64", r"\bmulps\b", r"\bv\w+ps\b"),
        ("sandybridge", r"vmulps.*ymm", r"vfmadd|zmm"),
        ("haswell", r"vfmadd.*ymm", "zmm"),
        ("skylakex", r"vfmadd.*zmm", r"vfmadd.*ymm"),
        ("neon", r"fmla\s+v\d+\.4s", "xmm"),
    ],
)
def test_any_host_compiles_the_instructions_of_a_variant(name, uses, lacks):
    ((kernel, text),) = numdnn.backends()["cpu"].function("assembly")(POINTWISE, name)
    assert kernel == "conv.gemm.forward"
    assert re.search(uses, text) and not re.search(lacks, text)


@pytest.mark.parametrize("name", ["haswell", "skylakex", "neon"])
@pytest.mark.parametrize("algorithm", ["gemm/nhwc*", "gemm/nchw*"])
def test_the_inner_product_keeps_its_sums_in_place(name, algorithm):
    """LLVM gives no warning when it spills them, and the kernel is then a quarter as fast."""
    x, weight = np.zeros((1, 64, 8, 8), np.float32), np.zeros((64, 64, 1, 1), np.float32)
    (problem,) = numdnn.capture(numdnn.conv, x, weight)._problems
    kernels = numdnn.backends()["cpu"].function("assembly")(problem, name, algorithm)
    (text,) = {text for kernel, text in kernels if "gemm" in kernel}
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:j\w+|b\.\w+|cbnz.*)\s+\1$", text, re.MULTILINE)
    products = [body for _, body in loops if re.search("vfmadd|fmla", body)]
    assert products
    for body in products:
        assert not re.search(r"mm\d+, -?\d*\(%r[sb]p|\[sp|mov\w+\t%.mm\d+, %|mov\tv", body), body
