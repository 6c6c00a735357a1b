"""Build the three release wheels, with the common kernels of inference and training compiled into them.

Run it in a clone, with the `test` extra installed, which brings setuptools and, for GPU targets, an assembler.
The kernels are compiled in a copy of the sources, so none lands in the clone.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).parent
BACKENDS = {"cpu": ["float32"], "cuda": ["float32", "float16", "bfloat16"]}  # With the dtypes to compile.

_SOURCES = ("numdnn", "numdnn_cpu", "numdnn_cuda", "pyproject.toml", "README.md", "LICENSE")
_LEFTOVERS = shutil.ignore_patterns("__pycache__", "build", "code", "*.egg-info")


def _python(*words: object, cwd: Path, **variables: object) -> str:
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run([sys.executable, *map(str, words)], cwd=cwd, env=environment, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"{done.stdout.decode()}release.py: `python {' '.join(map(str, words))}` failed")
    return done.stdout.decode()


def _wheel(project: Path, folder: Path) -> Path:
    program = "import sys; from setuptools import build_meta; print(build_meta.build_wheel(sys.argv[1]))"
    return folder / _python("-c", program, folder, cwd=project).splitlines()[-1]


def build(work: Path, targets: list[str] | None, options: list[str]) -> list[Path]:
    sources, installed = work / "sources", work / "installed"
    sources.mkdir()
    for name in _SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, sources / name, ignore=_LEFTOVERS)
        else:
            shutil.copy(ROOT / name, sources)
    for backend in BACKENDS:  # Code is keyed by its sources, so these copies must compile it, and no installed ones.
        with ZipFile(_wheel(sources / f"numdnn_{backend}", work / "bare")) as wheel:
            wheel.extractall(installed)

    def compile_(*words: object) -> str:
        settings = {"NUMDNN_BACKEND_PATH": installed, "NUMDNN_BACKENDS": ",".join(BACKENDS), "NUMDNN_CUDA_ARCH": ""}
        return _python("-m", "numdnn", "compile", *words, cwd=sources, **settings)

    known = {row["target"]: row["backend"] for row in json.loads(compile_("--list", "--json"))}
    if unknown := set(targets or ()) - set(known):
        sys.exit(f"release.py: there is no target {min(unknown)}; the targets are {', '.join(known)}")
    targets = targets or [target for target, backend in known.items() if backend == "cpu"]
    for backend, dtypes in BACKENDS.items():
        if chosen := [f"--target={target}" for target in targets if known[target] == backend]:
            types = [f"--dtype={dtype}" for dtype in dtypes]
            print(compile_(*chosen, *types, *options, "--output", sources / f"numdnn_{backend}"), end="")
    return [_wheel(sources / project, work / "wheels") for project in (".", "numdnn_cpu", "numdnn_cuda")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--target",
        action="append",
        metavar="NAME",
        help="such as haswell or sm_80; may be repeated (default: every CPU variant)",
    )
    add("--output", default="dist", metavar="DIR", help="default: dist")
    add("--jobs", type=int, metavar="N", help="processes to use (default: as `numdnn compile`)")
    arguments = parser.parse_args()
    output = Path(os.path.expanduser(arguments.output))
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        options = [] if arguments.jobs is None else [f"--jobs={arguments.jobs}"]
        for wheel in build(Path(work), arguments.target, options):
            print(shutil.copy(wheel, output))


if __name__ == "__main__":
    main()
