"""Show the backends that were found, and the devices that work.

For each backend: where it is, whether it is in use or why not, and what it says of itself. It
fails if no device works, or if a configuration file or a variable has a mistake.
"""

from __future__ import annotations

import argparse
import json
import platform
import warnings
from pathlib import Path
from typing import Any

from .. import __version__, _config
from .._runtime import discovery, registry
from ..backend.cache import cache_directory
from .output import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The report has the mistakes.
        config = _config.current()
        mistakes = config.mistakes + discovery.mistakes([entry.found for entry in registry.entries()])
    report = {
        "versions": {
            "numdnn": __version__,
            "python": platform.python_version(),
            **{name: _version(name) for name in ("numpy", "numba")},
        },
        "location": str(Path(__file__).parents[1]),
        "cache": str(cache_directory()),
        "config": [str(path) for path in config.files],
        "mistakes": mistakes,
        "backend_path": registry.search_path(),
        "backends": [_backend(entry) for entry in registry.entries()],
        "devices": {name: registry.device_named(name).model for name in registry.devices()},
    }
    print(json.dumps(report, indent=2) if arguments.json else _text(report))
    return 0 if report["devices"] and not mistakes else 1


def _version(distribution: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _backend(entry: registry.Entry) -> dict[str, Any]:
    found, backend, reason = entry
    status, devices, facts = "shadowed" if entry.is_shadowed else "refused", [], {}
    if backend is not None:
        status, reason = "in use", ""
        try:  # A plug-in may raise anything, and this is where its user comes to learn why.
            devices = [device.name for device in backend.devices()]
        except Exception as error:
            status, reason = "unavailable", str(error)
        try:
            facts = {str(name): str(value) for name, value in backend.describe().items()}
        except Exception as error:
            facts = {} if reason else {"description failed": str(error)}
    return {
        "name": found.name,
        "status": status,
        "reason": reason,
        "entry_point": found.target,
        "source": str(found.source),
        "priority": None if backend is None else entry.priority,
        "devices": devices,
        "facts": facts,
    }


def _text(report: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    places = [
        ("location", report["location"]),
        ("cache", report["cache"]),
        *(("config", path) for path in report["config"]),
        *(("mistake", mistake) for mistake in report["mistakes"]),
        *(("backend path", path) for path in report["backend_path"]),
    ]
    parts = [f"{versions}\n{table(places)}"]
    for backend in report["backends"]:
        rows = [
            ("reason", backend["reason"]),
            ("found in", f"{backend['source']} ({backend['entry_point']})"),
            ("priority", backend["priority"] and str(backend["priority"])),
            ("devices", ", ".join(backend["devices"])),
            *backend["facts"].items(),
        ]
        parts.append(
            f"backend {backend['name']}: {backend['status']}\n" + table([("", *row) for row in rows if row[1]])
        )
    if report["devices"]:
        parts.append(table([("device", "model"), *report["devices"].items()]))
    elif any(backend["name"] == "cpu" for backend in report["backends"]):
        parts.append("No device works, for the reasons above.")
    else:
        parts.append(f"No device works. For the CPU, {discovery.advice('cpu')}.")
    return "\n\n".join(parts)
