"""examples/train.py, run as a user runs it."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MISSING = [name for name in ("torch", "sklearn", "tqdm") if importlib.util.find_spec(name) is None]

pytestmark = pytest.mark.skipif(bool(MISSING) and not os.environ.get("CI"), reason=f"needs {', '.join(MISSING)}")


def train(*arguments):
    command = [sys.executable, "-m", "examples.train", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)


def test_it_learns_the_digits():
    result = train("--explain")
    assert result.returncode == 0, result.stderr
    right, total = map(int, re.search(r"held-out accuracy: .* \((\d+) of (\d+)\)", result.stdout).groups())
    assert right / total > 0.97
    assert re.search(r"regions +1 forward, 1 backward\n.*\n.*\nops left to PyTorch +0\n", result.stdout)
    assert "training: 100%" in result.stderr


def test_an_absent_device_is_named():
    result = train("--device", "cuda:99")
    assert result.returncode == 2
    assert "no device 'cuda:99'" in result.stderr
