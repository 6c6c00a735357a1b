"""From source to running code: the cache's layers, the linker, and what a start imports."""

import ctypes
import math
import shutil
import struct
from pathlib import Path

import numba
import numpy as np
import pytest

import numdnn
import numdnn_cpu
from numdnn.backend import Problem
from numdnn_cpu import loader, variants
from numdnn_cpu.device import host_device
from numdnn_cpu.encoding import encode, offsets
from numdnn_cpu.ops.conv.geometry import Filters
from numdnn_cpu.skeletons.geometry import Cut
from numdnn_cpu.skeletons.reduction.geometry import Rows

RELU = """
    import sys, numpy as np, numdnn
    print(numdnn.activation(np.array([-1, 2], "float32"), "relu"), "numba" in sys.modules or "llvmlite" in sys.modules)
"""
EXP = Problem.parse("map inputs=float16[100]:[1] results=float16[100]:[1] expr=exp(float32[0])")


def checkout_copy(folder):
    """A tree like the repository's, whose CPU backend can be changed."""
    root = Path(numdnn.__file__).parents[1]
    for package in (numdnn, numdnn_cpu):
        shutil.copytree(Path(package.__file__).parent, folder / package.__name__)
    shutil.copy(root / "pyproject.toml", folder)
    return folder


def test_shipped_code_needs_no_compiler_until_a_helper_changes(python, tmp_path):
    tree = checkout_copy(tmp_path / "tree")
    assert python(RELU, PYTHONPATH=tree, NUMDNN_CACHE_DIR=tmp_path / "built") == "[0. 2.] True"
    assert python(RELU, PYTHONPATH=tree, NUMDNN_CACHE_DIR=tmp_path / "built") == "[0. 2.] False"

    shutil.move(tmp_path / "built" / "code", tree / "numdnn_cpu" / loader.SHIPPED.name)
    assert python(RELU, PYTHONPATH=tree, NUMDNN_CACHE_DIR=tmp_path / "empty") == "[0. 2.] False"

    helper = tree / "numdnn_cpu" / "language" / "expressions.py"
    helper.write_text(helper.read_text().replace("plain(b.select)", "plain(lambda *triple: triple[2])"))
    assert python(RELU, PYTHONPATH=tree, NUMDNN_CACHE_DIR=tmp_path / "empty") == "[-1.  2.] True"


@pytest.mark.parametrize("name", ["x86-64", "sapphirerapids", "neon"])
def test_any_host_links_a_variant_into_the_cache(name, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMDNN_CACHE_DIR", str(tmp_path))
    numdnn.backends()["cpu"].function("compile")([EXP], name)
    kernels = {path.name.rpartition("-")[0] for path in (tmp_path / "code").iterdir()}
    assert kernels == {"cpu-elementwise.maps.mapping", "cpu-workers.caller", "cpu-workers.worker", "cpu-workers.member"}


def test_an_unknown_variant_is_refused():
    with pytest.raises(numdnn.ArgumentError, match="variant='z80'"):
        numdnn.backends()["cpu"].function("compile")([EXP], "z80")


def test_a_kernel_that_calls_a_library_is_refused():
    from numdnn_cpu.compiler.codegen import compile_kernel
    from numdnn_cpu.compiler.linker import link

    @numba.njit
    def kernel(item, g, x):
        x[item] = math.erf(x[item])

    compiled = compile_kernel(kernel, variants.VARIANTS["x86-64"].target, Cut, ["float64"])
    with pytest.raises(numdnn.DeviceError, match=r"outside symbol \w*erf"):
        link(compiled.object_file())


def test_a_kernel_runs_only_the_items_that_it_is_given():
    variant = host_device().variant
    options = (variant.shape(1, 1, "float32"), "float32")
    entry = loader.entry_point(loader.Code("reduction.row_sums", options, variant.target, Rows, ("float32",) * 2))
    x, y = np.arange(10, dtype="float32"), np.full(10, -1, "float32")
    addresses, constants = (
        struct.pack("2Q", x.ctypes.data, y.ctypes.data),
        bytes(16) + encode(Rows(Cut(10, 3, 4), 1, 1)),
    )
    ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, *[ctypes.c_int64] * 3)(entry)(
        addresses, constants, 1, 3, 0
    )
    assert y.tolist() == [-1, -1, -1, 3, 4, 5, 6, 7, 8, -1]


def test_a_geometry_is_encoded_by_its_annotations():
    assert offsets(Rows) == {"rows": 0, "length": 3, "scale": 4}
    assert encode(Rows(Cut(1, 2, 3), 4, 5)) == struct.pack("4qd", 1, 2, 3, 4, 5.0)
    assert encode(Filters(1, 2, 3, (-7, 8))) == struct.pack("6q", 1, 2, 3, 1, -7, 8)


def test_the_users_own_numba_is_left_alone(python, tmp_path):
    source = """
        import numba, numpy as np, numdnn
        numdnn.activation(np.ones(3, "float32"), "relu")
        print(numba.njit(lambda x: min(x.sum(), 2.5) + abs(-1) + (x + 1)[0])(np.ones(3)))
    """
    assert python(source, NUMDNN_CACHE_DIR=tmp_path, NUMDNN_NUM_THREADS=1) == "5.5"
