"""Builds from a copy of the sources, so that the checkout stays clean."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = "import sys; from setuptools import build_meta; print(getattr(build_meta, sys.argv[1])(sys.argv[2]))"


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    copy = tmp_path_factory.mktemp("sources")
    leftovers = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
    for name in ("numdnn", "numdnn_cpu", "numdnn_cuda", "examples"):
        shutil.copytree(ROOT / name, copy / name, ignore=leftovers)
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "CHANGELOG.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """`build(folder)` makes an sdist, and returns the wheel that is made from it."""

    def run(hook, folder, output):
        done = subprocess.run([sys.executable, "-c", BUILD, hook, output], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return output / done.stdout.split()[-1]

    def wheel_of(folder):
        output = tmp_path_factory.mktemp("dist")
        sdist = run("build_sdist", folder, output)
        subprocess.run(["tar", "xf", sdist], cwd=output, check=True)
        return run("build_wheel", output / sdist.name.removesuffix(".tar.gz"), output)

    return wheel_of
