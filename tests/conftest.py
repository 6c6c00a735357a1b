"""Fixtures that the tests share."""

import contextlib
import gc
import importlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

# Under pytest-xdist, the reference's matrix products would have every worker take every core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["NUMDNN_COMPILE_JOBS"] = "1"  # So would compiling, and a worker process would miss what a test patches.

import numpy as np
import pytest

import numdnn
from numdnn import _config
from numdnn._runtime import registry, state
from numdnn.backend import Planner
from numdnn.backend.cache import cache_directory

gc.set_threshold(50_000)  # The compiler makes many objects, and at the default collecting them slows it.

PLUGIN = """
import ctypes, time
from types import SimpleNamespace
import numpy as np
from numdnn import backend
from numdnn._runtime.reference import Backend as Reference

class Backend(backend.Backend):
    kinds = ("cpu",)
    priority = 1
    understands = {"map": "inputs results expr"}

    def propose(self, problem, device):
        if problem.op == "map" and problem.expr.op != "activate":
            return []
        (candidate,) = Reference().propose(problem, device)
        return [candidate._replace(name=__name__ + "/only")]
"""


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also run the tests that need 12 GB of memory")
    parser.addoption("--cases", type=int, help="generate this many cases, of every dtype, in tests/properties")
    parser.addoption("--seed", type=int, default=0, help="of the generated cases")
    parser.addoption("--once", action="store_true", help="on a GPU, call each of the case table's candidates once")
    parser.addoption("--soak", type=int, default=0, help="run the soak test for this many seconds")


def require(module):
    """A module of the `frameworks` extra. CI must have it, and elsewhere the test is skipped without it."""
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)


@pytest.fixture(scope="session", autouse=True)
def _no_tuning_record(tmp_path_factory):
    """A cache of the tests' own, which has the developer's machine code and not their tuning record."""
    code, own = cache_directory().absolute() / "code", tmp_path_factory.mktemp("cache")
    with contextlib.suppress(OSError):
        code.mkdir(mode=0o700, parents=True, exist_ok=True)
        (own / "code").symlink_to(code)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMDNN_CACHE_DIR", str(own))
        yield


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Frameworks and compilers keep millions of objects, which every full collection would go through again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def each_device(request):
    """The name of the CPU, and under `-m gpu` of a GPU. Without one this raises, so such tests fail and do not skip."""
    numdnn.synchronize(request.param)
    return request.param


@pytest.fixture
def large(pytestconfig):
    if not pytestconfig.getoption("large"):
        pytest.skip("needs --large")


@pytest.fixture(scope="session")
def torch():
    return require("torch")


@pytest.fixture
def reference():
    """Run on the reference backend, which compiles nothing."""
    with numdnn.options(backend="reference"):
        yield


@pytest.fixture
def planning_only(monkeypatch):
    """For a device that only lists a plan's kernels. The core would otherwise compile them beforehand."""
    monkeypatch.setattr(Planner, "lacks", lambda self, *recipes: False)


@pytest.fixture
def normal():
    """`normal(*shape, dtype=...)` gives a random array, the same in every run."""
    random = np.random.default_rng(0)
    return lambda *shape, dtype="float32": random.standard_normal(shape).astype(dtype)


@pytest.fixture
def python(tmp_path):
    """`python(source, NAME=value)` runs a program in a new process and folder, and returns what it prints."""

    def run(source, cwd=tmp_path, **variables):
        variables = {"PYTHONPATH": Path(numdnn.__file__).parents[1], **variables}
        environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
        command = [sys.executable, "-c", textwrap.dedent(source)]
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """`plugin(name, body)` writes a backend that claims activations, and returns its folder.

    `body` continues the class in PLUGIN. Whatever is added to the search path goes when the test ends.
    """
    packages = []

    def write(name, body="", *, package=None, group="numdnn.backends.v1", folder=None, source=PLUGIN):
        package = package or f"plugin_{name}"
        folder = folder or tmp_path / package
        metadata = folder / f"{package}-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "entry_points.txt").write_text(f"[{group}]\n{name} = {package}:Backend\n")
        (folder / f"{package}.py").write_text(source + textwrap.indent(textwrap.dedent(body), "    "))
        packages.append(package)
        return folder

    for name, empty in (("_added", []), ("_entries", None), ("_devices", {})):
        monkeypatch.setattr(registry, name, empty)
    yield write
    state.calls.clear()
    for package in packages:
        sys.modules.pop(package, None)


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """`configure(text, system=False)` writes a configuration file for this process, and returns its path."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr(_config, "SYSTEM_FILE", tmp_path / "etc" / "config.toml")

    def write(text, system=False):
        file = _config.SYSTEM_FILE if system else tmp_path / "config" / "numdnn" / "config.toml"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode() if isinstance(text, str) else text)
        _config.current.cache_clear()
        return file

    yield write
    _config.current.cache_clear()
