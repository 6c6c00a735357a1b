"""Fixtures for the CUDA backend's tests."""

import ctypes
from types import SimpleNamespace

import pytest

import numdnn
import numdnn_cuda
from numdnn._runtime import registry, state
from numdnn_cuda import driver

from .fake_driver import Library


@pytest.fixture
def as_cuda(monkeypatch):
    """`as_cuda(device)` makes it the device named "cuda" until the test ends."""

    def install(device):
        state.calls.clear()
        monkeypatch.setitem(registry._devices, "cuda:0", device)

    yield install
    state.calls.clear()


@pytest.fixture
def gpu():
    """A real GPU. Without one this raises, so the GPU tests fail rather than skip."""
    numdnn.synchronize("cuda")
    return registry.device_named("cuda:0")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """`machine(*capabilities)` puts a fake driver with such GPUs in place of libcuda, and returns it.

    Nothing is compiled: a cubin is the version of the driver that asked for it.
    """

    def install(*capabilities, version=13000):
        library = Library(capabilities, version)
        monkeypatch.setattr(driver, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: library}))
        monkeypatch.setattr(registry, "_devices", {})
        forget()
        return library

    def forget():
        state.calls.clear()
        driver.driver.cache_clear()
        numdnn_cuda._devices.cache_clear()

    monkeypatch.setenv("NUMDNN_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("NUMDNN_CUDA_ARCH", raising=False)
    monkeypatch.setattr("numdnn_cuda.compiler.codegen.to_ptx", lambda *arguments: "")
    monkeypatch.setattr("numdnn_cuda.device.assemble", lambda driver, ptx, target: b"%d" % driver.version)
    yield install
    forget()


@pytest.fixture
def thorough(request):
    if not request.config.getoption("--cases"):
        pytest.skip("needs --cases")
