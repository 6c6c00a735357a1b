"""release.py, with one problem in place of the common ones."""

import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import numdnn

ROOT = Path(__file__).parents[2]
ONE_PROBLEM = """

def common_problems(dtype, minimal):
    return _problems_of("activation", (_stand_in((2,), dtype, None, constant=True),), {"kind": "relu"})
"""
WITHOUT_A_COMPILER = """
    import sys, numpy, numdnn
    sys.modules["numba"] = None
    print(numdnn.activation(numpy.array([-1, 2], "float32"), "relu"), type(numdnn.backends()["cpu"]).__module__)
"""


def test_its_wheels_run_with_no_compiler_and_the_sources_stay_clean(sources, python, tmp_path):
    clone = shutil.copytree(sources, tmp_path / "clone")
    shutil.copy(ROOT / "release.py", clone)
    with (clone / "numdnn/_bench/common.py").open("a") as file:
        file.write(ONE_PROBLEM)
    variant = numdnn.backends()["cpu"].describe()["supported variants"].split(", ")[0]
    done = subprocess.run(
        [sys.executable, "release.py", "--target", variant], cwd=clone, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert not list(clone.rglob("*.bin"))

    settings = {"PYTHONPATH": tmp_path / "site", "NUMDNN_CACHE_DIR": "/dev/null", "NUMDNN_CPU_VARIANT": variant}
    for name, module in (("numdnn", "numdnn._cpu"), ("numdnn_cpu", "numdnn_cpu")):
        with ZipFile(next(clone.glob(f"dist/{name}-*.whl"))) as wheel:
            wheel.extractall(tmp_path / "site")
        assert python(WITHOUT_A_COMPILER, **settings) == f"[0. 2.] {module}"
