"""examples/train_flax.py, on real kernels."""

import re
import runpy
from pathlib import Path

from ..interop.kits import load


def test_it_learns_the_digits(capsys):
    for package in ("flax", "sklearn"):
        load(package)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_flax.py"), run_name="__main__")
    right, total = map(int, re.search(r"held-out accuracy: .* \((\d+) of (\d+)\)", capsys.readouterr().out).groups())
    assert right / total > 0.95
