"""The three distributions, and what happens when they are installed together or apart."""

import importlib.metadata
import json
import re
import shutil
import sys
import tomllib
from email import message_from_bytes
from pathlib import Path
from zipfile import ZipFile

import pytest

import numdnn

ROOT = Path(__file__).parents[2]
FOLDERS = {"numdnn": ".", "numdnn_cpu": "numdnn_cpu", "numdnn_cuda": "numdnn_cuda"}
COMMAND = "from numdnn._cli import main; main({!r})"
RELU = "import numpy, numdnn; print(numdnn.activation(numpy.array([-1.0, 2.0]), 'relu'))"


@pytest.fixture(scope="session")
def wheels(sources, build):
    return {name: build(sources / folder) for name, folder in FOLDERS.items()}


@pytest.fixture
def install(wheels, tmp_path):
    """`install(*names)` unpacks wheels into one folder, as an installer does, and returns the folder."""

    def unpack(*names, folder=tmp_path / "site-packages"):
        for name in names:
            with ZipFile(wheels[name]) as wheel:
                wheel.extractall(folder)
        return folder

    return unpack


def files_of(wheel):
    with ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_each_wheel_has_all_its_modules_and_no_two_own_a_file(wheels, sources):
    def modules(package, installed_as):
        found = [
            *(sources / package).rglob("*.py"),
            *(sources / package).rglob("*.pyi"),
            sources / package / "py.typed",
        ]
        found += [sources / package / "tuning.jsonl"] * (package != "numdnn")
        return {f"{installed_as}/{path.relative_to(sources / package)}" for path in found}

    expected = {name: modules(name, name) for name in FOLDERS}
    expected["numdnn"] |= modules("numdnn_cpu", "numdnn/_cpu") | modules("numdnn_cuda", "numdnn/_cuda")
    names = {name: set(files_of(wheel)) for name, wheel in wheels.items()}
    assert {name: {file for file in own if ".dist-info/" not in file} for name, own in names.items()} == expected
    assert len(set().union(*names.values())) == sum(map(len, names.values()))


def test_there_is_one_version_and_the_metadata_is_complete(wheels):
    for name, wheel in wheels.items():
        files, folder = files_of(wheel), f"{name}-{numdnn.__version__}.dist-info"
        metadata = message_from_bytes(files[f"{folder}/METADATA"])
        assert all(metadata[key] for key in ("Summary", "Author", "Classifier", "Requires-Python"))
        assert metadata["License-Expression"] == "Apache-2.0" and "numdnn" in metadata.get_payload()
        assert files[f"{folder}/licenses/LICENSE"] == (ROOT / "LICENSE").read_bytes()
        assert not [wanted for wanted in metadata.get_all("Requires-Dist") if wanted.startswith("numdnn")]


@pytest.mark.skipif(not (ROOT / "debian").is_dir(), reason="an sdist has no debian/")
def test_debian_has_the_same_version_and_documents_each_command(python):
    assert (ROOT / "debian/changelog").read_text("utf-8").startswith(f"numdnn ({numdnn.__version__}) ")
    commands = re.findall(r"^    (\w+)", python(COMMAND.format(["--help"])), re.MULTILINE)
    documented = re.findall(
        r"^\.TP\n(?:\.B |\\fB)([a-z]+)", (ROOT / "debian/numdnn.1").read_text("utf-8"), re.MULTILINE
    )
    assert sorted(commands) == sorted(documented)


def test_a_standalone_backend_shadows_the_bundled_copy(install, python):
    def cpu_backends(site):
        report = json.loads(python(COMMAND.format(["info", "--json"]), PYTHONPATH=site))
        own = [row for row in report["backends"] if row["name"] == "cpu" and row["source"].startswith(str(site))]
        return [(row["entry_point"], row["status"]) for row in own]

    assert cpu_backends(install("numdnn")) == [("numdnn._cpu:Backend", "in use")]
    assert cpu_backends(install("numdnn_cpu")) == [
        ("numdnn_cpu:Backend", "in use"),
        ("numdnn._cpu:Backend", "shadowed"),
    ]


def test_code_compiled_into_a_backends_folder_is_found_after_a_move(install, python, tmp_path):
    site, staged = install("numdnn"), install("numdnn_cpu", folder=tmp_path / "staged")
    (tmp_path / "problems").write_text(python(f"import sys; sys.stderr = sys.stdout; {RELU}", NUMDNN_LOG=1))
    variant = numdnn.backends()["cpu"].describe()["supported variants"].split(", ")[0]
    words = ["compile", "problems", "--target", variant, "--output", str(staged / "numdnn_cpu")]
    python(COMMAND.format(words), PYTHONPATH=site, NUMDNN_BACKEND_PATH=staged)
    settings = {"NUMDNN_BACKEND_PATH": staged.rename(tmp_path / "moved"), "NUMDNN_CACHE_DIR": "/dev/null"}
    without_compiler = f"import sys; sys.modules['numba'] = None; {RELU}"
    assert python(without_compiler, PYTHONPATH=site, NUMDNN_CPU_VARIANT=variant, **settings) == "[0. 2.]"


def test_with_no_backend_an_op_names_the_command_that_installs_one(install, python):
    site = install("numdnn")
    shutil.rmtree(next(site.glob("*.dist-info")))
    program = f"""
        import sys, numpy, numdnn
        sys.path[:] = [{str(site)!r}, *(path for path in sys.path if not path.endswith("-packages"))]
        numdnn._runtime.discovery.SYSTEM_DIRECTORY = "/nonexistent"
        try:
            numdnn.softmax(numpy.ones(2))
        except numdnn.DeviceError as error:
            print(error)
    """
    assert f"`{sys.executable} -m pip install ./numdnn_cpu`" in python(program, PYTHONPATH=site)


def test_no_distribution_admits_a_numba_that_it_has_not_run_on(wheels):
    numba = importlib.metadata.version("numba").split(".")
    for name, wheel in wheels.items():
        metadata = message_from_bytes(files_of(wheel)[f"{name}-{numdnn.__version__}.dist-info/METADATA"])
        (wanted,) = (wanted for wanted in metadata.get_all("Requires-Dist") if wanted.startswith("numba"))
        assert int(re.search(r"<0\.(\d+)", wanted)[1]) > int(numba[1])


@pytest.mark.skipif(not (ROOT / "debian").is_dir(), reason="an sdist has no debian/")
def test_debian_has_the_same_dependencies_and_only_our_architectures():
    control = (ROOT / "debian/control").read_text("utf-8")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    for wanted in project["dependencies"]:
        name, bound = re.match(r"(\w+)[^<]*<?(.*)", wanted).groups()
        assert control.count(f" python3-{name}") >= 2 and (not bound or control.count(f"{name} (<< {bound})") == 3)
    assert set(re.findall(r"^Architecture: (.*)", control, re.MULTILINE)) == {"all", "amd64 arm64"}
