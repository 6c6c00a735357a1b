"""A kernel's key changes with what the kernel uses, and with nothing else."""

import importlib
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from numdnn.backend import _sources, kernel_key, machine_code

ROOT = Path(__file__).parents[2]
FILES = {
    "__init__.py": "",
    "compiler.py": "def build():\n    from .linker import link\n",
    "linker.py": "",
    "language/__init__.py": "from . import operators\nfrom .memory import load\n",
    "language/memory.py": "",
    "language/operators.py": "",
    "ops/__init__.py": "",
    "ops/conv/__init__.py": "from .geometry import Tile\n",
    "ops/conv/geometry.py": "",
    "ops/conv/kernels.py": "from ...language import load\nfrom . import (\n    geometry as g,  # Tiles, too.\n)\n",
    "ops/pool/__init__.py": "",
    "ops/pool/kernels.py": "from ...language import load\n",
}
UNUSED = {"__init__.py", "ops/__init__.py", "ops/conv/__init__.py", "ops/pool/__init__.py", "ops/pool/kernels.py"}


def forget():
    for value in vars(_sources).values():
        getattr(value, "cache_clear", lambda: None)()
    _sources._read_at.clear()


@pytest.fixture
def write(tmp_path, monkeypatch):
    """`write(files)` makes importable files, which are then read afresh, as by a new process."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(files, package=""):
        for name, text in files.items():
            (tmp_path / package / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / package / name).write_text(text)
            sys.modules.pop(name.removesuffix(".py"), None)
        importlib.invalidate_caches()
        forget()

    yield write
    forget()


def conv_key(package):
    return kernel_key([f"{package}.ops.conv.kernels", f"{package}.compiler"], ("float32", 8))


@pytest.mark.parametrize("file", FILES)
def test_only_an_edit_to_what_a_kernel_uses_changes_its_key(write, file):
    write(FILES, "here")
    write({**FILES, file: FILES[file] + "EDITED = 1\n"}, "there")
    assert (conv_key("here") == conv_key("there")) == (file in UNUSED)
    assert "here" not in sys.modules


def test_of_the_contract_only_what_is_taken_counts(write):
    write({"formulas.py": "from numdnn import DeviceError\nfrom numdnn.backend import Planner, formula\n"})
    taken = [f"numdnn.backend.{name}" for name in ("activations", "elementary", "expr", "tensor")]
    assert _sources.used_by("formulas") == ["formulas", *taken]


def test_a_module_that_is_not_there_is_an_error():
    with pytest.raises(ModuleNotFoundError, match=r"numdnn\.absent"):
        kernel_key(["numdnn.absent"])


def test_a_function_brings_its_file_its_helpers_and_the_values_that_it_reads(write):
    kernel = "import helper\nTABLE = 0\ndef make(n):\n    return lambda x: helper.twice(x) * n + TABLE\n"

    def key(n=1, table=1.0, helper="def twice(x): return 2 * x"):
        write({"plug_in.py": kernel, "helper.py": helper})
        module = importlib.import_module("plug_in")
        module.TABLE = np.zeros(5000)
        module.TABLE[2500] = table
        return kernel_key([], module.make(n))

    assert key() == key()
    assert len({key(), key(n=2), key(table=2.0), key(helper="def twice(x): return x + x")}) == 4


def test_code_compiled_after_an_edit_is_not_kept_under_the_old_key(write, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMDNN_CACHE_DIR", str(tmp_path / "cache"))
    write({"edited.py": ""})
    key = kernel_key(["edited"])
    os.utime(tmp_path / "edited.py", (0, 0))
    assert machine_code("kernel", key, lambda: b"new") == b"new"
    other = kernel_key(["numdnn.backend.elementary"])
    assert [machine_code("kernel", other, lambda code=code: code) for code in (b"kept", b"again")] == [b"kept"] * 2
    forget()
    assert machine_code("kernel", key, lambda: b"old") == b"old"


@pytest.mark.parametrize("package", ["numdnn_cpu", "numdnn_cuda"])
def test_no_kernel_of_ours_uses_planning_code_or_depends_on_where_it_is_installed(write, tmp_path, package):
    shutil.copytree(ROOT / package, tmp_path / "moved", ignore=shutil.ignore_patterns("__pycache__", "build"))
    importlib.import_module(package)
    write({})
    texts = {path.relative_to(ROOT / package): path.read_text() for path in (ROOT / package).glob("[!b]*/**/*.py")}
    modules = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): text for path, text in texts.items()}
    planning = {f"{package}.{name}" for name, text in modules.items() if "\ndef propose(" in text}
    kernels = [name for name in modules if "kernels" in name]
    assert planning and kernels
    for name in kernels:
        assert not planning & set(_sources.used_by(f"{package}.{name}"))
        assert kernel_key([f"{package}.{name}"]) == kernel_key([f"moved.{name}"])
