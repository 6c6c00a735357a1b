"""Every Python example in the manual runs, its links lead somewhere, and its generated pages are current."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import numdnn

from .interop.kits import load

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def examples(name):
    return "\n".join(re.findall(r"```python\n(.*?)```", PAGES[name].read_text("utf-8"), re.DOTALL))


def run(name, names=()):
    exec(compile(examples(name), name, "exec"), names := dict(names))
    return names


def _interop(monkeypatch):
    load("jax"), load("paddle")
    monkeypatch.setattr("numdnn.devices", lambda: ["cpu"])  # The reference runs nowhere else.
    with numdnn.options(backend="reference"):
        run("interop.md")


def _migrating(monkeypatch):
    load("torch")
    run("migrating.md")


def _pytorch(monkeypatch):
    torch = load("torch")
    model, x = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU()), torch.ones(1, 3, 5, 5)
    with numdnn.options(backend="reference"):
        names = run("pytorch.md", {"model": model, "x": x})
        assert "1 forward, 1 backward" in numdnn.torch.explain(names["compiled"], x)
    assert "fused" in numdnn.torch.explain(names["model"], x)


def provide_onnx_file(monkeypatch):
    from .onnx.models import loaded

    model = loaded("(float[batch, 3, 224, 224] x) => (float[] y) { y = GlobalMaxPool(x) }")
    monkeypatch.setattr("numdnn.onnx.load", {"model.onnx": model}.get)


def _onnx(monkeypatch):
    provide_onnx_file(monkeypatch)
    with numdnn.options(backend="reference"):
        assert run("onnx.md")["y"].ravel().tolist() == [1, 1, 1]


def _readme(monkeypatch):
    torch, images = load("torch"), np.ones((1, 3, 224, 224), np.float32)
    provide_onnx_file(monkeypatch)
    with numdnn.options(backend="reference"):
        names = run("README.md", {"torch": torch, "model": torch.nn.Conv2d(3, 4, 3), "images": images})
        assert "1 forward, 1 backward" in numdnn.torch.explain(names["model"], torch.ones(1, 3, 5, 5))
    assert names["outputs"][0].ravel().tolist() == [1, 1, 1]


def _cpu(monkeypatch):
    names = run("cpu.md", {})
    np.testing.assert_allclose(names["y"], numdnn.activation(names["x"], "silu"), rtol=1e-5)


def _cuda(monkeypatch):
    from numdnn_cuda.arguments import signature_of
    from numdnn_cuda.kernel import Kernel
    from numdnn_cuda.ops.softmax import kernels

    from .cuda.emulator import EmulatedGpu
    from .cuda.running import emulate

    names, x = run("cuda.md", vars(kernels)), np.arange(12, dtype=np.float32)
    emulate(names["smooth"], 1, 32, x, y := np.zeros_like(x))
    assert (y == (np.roll(x, 1) + np.roll(x, -1)) / 2).all()
    emulate(names["rectify"], 1, 32, x - 5, y)
    assert (y == np.maximum(x - 5, 0)).all()
    monkeypatch.setattr(kernels, "doubled", names["doubled"], raising=False)
    arguments = [*[numdnn.backend.Tensor((12,), (1,), "float32")] * 2, 3]
    kernel = Kernel("softmax.doubled", (4, 32), 32)
    EmulatedGpu(75).bind(kernel, signature_of(tuple(arguments)), 1, arguments)(0, x.ctypes.data, y.ctypes.data)
    assert (y == 2 * x).all()


def _backends(monkeypatch):
    from numdnn import backend

    names = {"backend": backend, "Candidate": backend.Candidate, "Refusal": backend.Refusal}
    (problem,) = numdnn.capture(numdnn.softmax, np.ones((2, 3), np.float32))._problems
    (offer,) = run("backends.md", names)["Backend"]().propose(problem, None)
    assert offer.name == "online/scalar"


# Pages whose examples need a framework, or names that the text around them gives.
SPECIAL = {f"{way.__name__[1:]}.md": way for way in (_interop, _migrating, _pytorch, _onnx, _cpu, _cuda, _backends)}
SPECIAL["README.md"] = _readme


@pytest.mark.parametrize("name", list(filter(examples, PAGES)))
def test_examples(name, monkeypatch):
    SPECIAL[name](monkeypatch) if name in SPECIAL else run(name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/(\w+\.md)", PAGES["README.md"].read_text("utf-8"))) == set(PAGES) - {"README.md"}


def test_every_public_name_is_described():
    words = set(re.findall(r"\w+", PAGES["api.md"].read_text("utf-8")))
    assert {name.removesuffix("_backward") for name in numdnn.__all__} <= words


@pytest.mark.parametrize("name", ["reference", "support"])
def test_a_generated_page_is_current(name):
    if name == "reference":
        load("torch"), load("onnx")
    page = runpy.run_path(str(ROOT / "docs/generate.py"))[name]()
    assert page == PAGES[f"{name}.md"].read_text("utf-8"), "run `python docs/generate.py`"


def test_the_generated_stubs_are_current():
    stubs = runpy.run_path(str(ROOT / "docs/generate.py"))["stubs"]()
    assert stubs == {path: path.read_text("utf-8") for path in (ROOT / "numdnn").rglob("*.pyi")}
