"""Find backends by entry point, and import them without touching `sys.path`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from .. import _config
from ..backend import ENTRY_POINT_GROUP

SYSTEM_DIRECTORY = "/usr/lib/numdnn/backends"
FIRST_PARTY = ("cpu", "cuda")  # Each is named after the kind of device that it serves.

_GROUP_STEM = ENTRY_POINT_GROUP.rpartition(".")[0] + "."
_CHECKOUT = Path(__file__).parents[2]  # Or the folder that the core is installed in.
_DEBIAN_PACKAGES = Path("/usr/lib/python3/dist-packages")


class Found(NamedTuple):
    """An entry point that has not been imported."""

    name: str
    target: str  # "module:attribute".
    group: str
    source: Path  # The metadata that declares it.

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def is_bundled(self) -> bool:
        return self.module.partition(".")[0] == "numdnn"


def discover(added: Sequence[str]) -> list[Found]:
    """Every backend, highest precedence first. The working directory is never searched."""
    installed = list(_scan(_environment_directories()))
    bundled = _declared_in_checkout() or [found for found in installed if found.is_bundled]
    standalone = [found for found in installed if not found.is_bundled]
    every = [*_scan(chosen_directories(added)), *standalone, *bundled, *_scan([SYSTEM_DIRECTORY])]
    return list(dict.fromkeys(every))  # A chosen folder may also be one of the later ones.


def chosen_directories(added: Sequence[str]) -> list[str]:
    """The folders that are searched before the Python environment."""
    return [*added, *_variable_directories(), *_config.current().backend_path]


def advice(kind: str) -> str:
    """How to get a backend for a kind of device, by the means that installed the core."""
    if kind not in FIRST_PARTY:
        return f"numdnn's own backends serve {' and '.join(FIRST_PARTY)}"
    if _CHECKOUT == _DEBIAN_PACKAGES:
        return f"run `sudo apt install numdnn-backend-{kind}`"
    return f"in a clone of numdnn, run `{sys.executable} -m pip install ./numdnn_{kind}`"


def load(found: Found) -> Any:
    """The object that an entry point names, from the code beside its metadata."""
    if ":" not in found.target:
        raise ImportError(f"its entry point in {found.source} must read `NAME = MODULE:CLASS`")
    spec = _locate(found)
    if spec is not None:
        _import(spec)
    module = spec.name if spec is not None and found.is_bundled else found.module
    return getattr(importlib.import_module(module), found.target.partition(":")[2])


def fault_of(directory: str) -> str | None:
    """Why a folder that the user chose gives no backend, if it gives none."""
    if any(_scan([directory])):
        return None
    if not os.path.exists(directory):
        return f"{directory} is not a folder"
    if not os.path.isdir(directory):
        cause, source = "is not a folder", directory
    elif not os.access(directory, os.R_OK | os.X_OK):
        return f"{directory} cannot be read"
    elif any(_scan([parent := os.path.dirname(directory)])):
        return f"{directory} has no backend, but the folder above it has: give {parent}"
    elif any(os.path.exists(os.path.join(directory, name)) for name in ("pyproject.toml", "setup.py")):
        cause, source = "holds sources that are not installed", directory
    else:
        cause, source = f"has no .dist-info with an entry point in {ENTRY_POINT_GROUP}", "BACKEND"
    return f"{directory} {cause}; run `pip install --no-deps --target FOLDER {source}`, and give FOLDER"


def mistakes(found: Sequence[Found]) -> list[str]:
    """What the variables and the configuration ask for in vain."""
    known = sorted({*FIRST_PARTY, *(one.name for one in found)})
    settings = {"NUMDNN_BACKEND_PATH": _variable_directories(), "backend_path": _config.current().backend_path}
    named = {f"NUMDNN_BACKENDS: {name}": name for name in allowed() if name != "reference"}
    named |= {f"{file}: priority.{name}": name for name, file in _config.current().priority_files.items()}
    return [
        *(f"{name}: {fault}" for name, folders in settings.items() for fault in map(fault_of, folders) if fault),
        *(f"{at} names no backend; the backends are {', '.join(known)}" for at in named if named[at] not in known),
    ]


def allowed() -> list[str]:
    """The only backends that may load, if any are named."""
    return os.environ.get("NUMDNN_BACKENDS", "").replace(",", " ").split()


def _variable_directories() -> list[str]:
    entries = os.environ.get("NUMDNN_BACKEND_PATH", "").split(os.pathsep)
    return [str(path) for entry in entries if (path := _config.variable_path("NUMDNN_BACKEND_PATH", entry))]


def _environment_directories() -> list[str]:
    """`sys.path` less the working directory, which `python -c` and `-m` put there."""
    try:
        skipped = {os.path.realpath(os.getcwd())}
    except OSError:
        skipped = set()
    skipped -= {os.path.realpath(path) for path in (*site.getsitepackages(), site.getusersitepackages())}
    return [path for path in sys.path if os.path.isabs(path) and os.path.realpath(path) not in skipped]


def _scan(directories: Iterable[str]) -> Iterator[Found]:
    # Importing importlib.metadata would take longer than all the rest of a warm start.
    for directory in dict.fromkeys(map(os.path.realpath, directories)):
        try:
            names = sorted(name for name in os.listdir(directory) if name.endswith((".dist-info", ".egg-info")))
        except OSError:
            continue
        for name in names:
            yield from _declared_in(Path(directory, name))


def _declared_in(metadata: Path) -> Iterator[Found]:
    try:
        text = (metadata / "entry_points.txt").read_text("utf-8-sig", errors="replace")
    except OSError:
        return
    group = ""
    for line in map(str.strip, text.splitlines() if _GROUP_STEM in text else ()):
        if line.startswith("["):
            group = line.strip("[] ")
        elif group.startswith(_GROUP_STEM) and line and not line.startswith(("#", ";")):
            name, _, target = line.partition("=")
            yield Found(name.strip(), target.partition("[")[0].replace(" ", ""), group, metadata)


def _declared_in_checkout() -> list[Found]:
    """The bundled backends, when numdnn runs from its source tree."""
    project = _CHECKOUT / "pyproject.toml"
    if _CHECKOUT.name.endswith("-packages") or not project.is_file():  # Some wheels install a stray one.
        return []
    import tomllib

    points = tomllib.loads(project.read_text("utf-8")).get("project", {}).get("entry-points", {})
    declared = (
        Found(name, target, ENTRY_POINT_GROUP, project) for name, target in points.get(ENTRY_POINT_GROUP, {}).items()
    )
    return [found for found in declared if found.is_bundled]


def _is_editable(metadata: Path) -> bool:
    origin = metadata / "direct_url.json"
    return origin.is_file() and '"editable":true' in origin.read_text("utf-8").replace(" ", "")


def _locate(found: Found) -> ModuleSpec | None:
    """The spec of the package beside the metadata, or None if a plain import finds the right one."""
    if found.is_bundled:
        if found.source.name != "pyproject.toml":
            return None
        package = found.module.replace(".", "")  # numdnn._cpu is built from the folder numdnn_cpu.
    elif _is_editable(found.source):
        return None
    else:
        package = found.module.partition(".")[0]
    spec = PathFinder.find_spec(package, [str(found.source.parent)])
    if spec is None or spec.origin is None:
        raise ImportError(f"there is no package {package} in {found.source.parent}")
    return spec


def _import(spec: ModuleSpec) -> None:
    assert spec.loader is not None and spec.origin is not None
    if (module := sys.modules.get(spec.name)) is not None:
        if os.path.realpath(module.__file__ or os.devnull) != os.path.realpath(spec.origin):
            raise ImportError(f"{spec.name} is already imported from {module.__file__}")
        return
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
