"""The op that docs/architecture.md adds works everywhere, in a copy of the source to which only its files are added."""

import re
import shutil
from pathlib import Path

from ..interop.kits import load

ROOT = Path(__file__).parents[2]

PROGRAM = """
    import jax, numpy as np, paddle, torch
    import numdnn, numdnn.jax, numdnn.paddle, numdnn.testing, numdnn.torch

    x = np.array([[1, 2], [-3, 4]], np.float32)
    y, saved = numdnn.cube(x, save=True)
    outcomes = {"core": (y, numdnn.cube_backward(np.ones_like(x), saved).x)}

    (y := numdnn.torch.functional.cube(leaf := torch.tensor(x, requires_grad=True))).sum().backward()
    outcomes["torch"] = y.detach(), leaf.grad
    (y := numdnn.paddle.cube(leaf := paddle.to_tensor(x, stop_gradient=False))).sum().backward()
    outcomes["paddle"] = y.numpy(), leaf.grad.numpy()
    y, pullback = jax.vjp(jax.jit(jax.vmap(numdnn.jax.cube)), x)
    outcomes["jax"] = y, *pullback(np.ones_like(x))

    print(*(name for name, (y, dx) in outcomes.items() if np.array_equal([y, dx], [x**3, 3 * x**2])))
    checks = numdnn.testing.verify(*numdnn.testing.cases("cube"), first=True)
    print(*{name for check in checks for _, name in check.choices if "cube" in name})
"""


def test_it_needs_no_edit_to_any_other_file(python, tmp_path):
    for framework in ("torch", "jax", "paddle"):
        load(framework)
    for package in ("numdnn", "numdnn_cpu", "numdnn_cuda"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("build"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    files = re.findall(r"```py\n# (\S+)\n(.*?)```", (ROOT / "docs/architecture.md").read_text("utf-8"), re.DOTALL)
    for name, source in [("numdnn/_ops/cube/__init__.py", '"""Cubes."""\n'), *files]:
        assert Path(name).parent.name == "cube"
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source, "utf-8")
    assert python(PROGRAM, PYTHONPATH=tmp_path, JAX_PLATFORMS="cpu").splitlines() == [
        "core torch paddle jax",
        "cube/plain",
    ]
