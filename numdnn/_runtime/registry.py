"""The backends that loaded, those that did not, and the devices that they offer."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from .. import _config
from .._errors import ArgumentError, ArgumentTypeError, DeviceError
from ..backend import ENTRY_POINT_GROUP, Backend, Device
from . import discovery, state

REFERENCE = "reference"  # Built in, and used only when named.

_SHADOWED = "shadowed by"

_added: list[str] = []
_entries: list[Entry] | None = None
_devices: dict[str, Device] = {}


class Entry(NamedTuple):
    """A backend that was found. If it is not in use, `reason` says why."""

    found: discovery.Found
    backend: Backend | None
    reason: str = ""

    @property
    def is_shadowed(self) -> bool:
        return self.reason.startswith(_SHADOWED)

    @property
    def priority(self) -> int:
        """The configuration's, or else the backend's own."""
        return _config.current().priority.get(self.found.name, self.backend.priority if self.backend else 0)


def entries() -> list[Entry]:
    global _entries
    with state.lock:
        if _entries is None:
            loaded: list[Entry] = []
            for found in discovery.discover(_added):
                loaded.append(_load(found, loaded))
            _entries = loaded
            for mistake in discovery.mistakes([entry.found for entry in loaded]) + _failures(loaded):
                warnings.warn(mistake, stacklevel=2)
        return _entries


def _failures(loaded: list[Entry]) -> list[str]:
    """Of the backends in folders that the user chose, those that cannot be used."""
    failed = [entry for entry in loaded if entry.reason.startswith(("failed", "written", "the name"))]
    chosen = {os.path.realpath(folder) for folder in search_path()} if failed else ()
    return [f"{e.found.source}: {e.found.name}: {e.reason}" for e in failed if str(e.found.source.parent) in chosen]


def _load(found: discovery.Found, earlier: list[Entry]) -> Entry:
    allowed = discovery.allowed()
    rivals = [entry.found for entry in earlier if entry.found.group == ENTRY_POINT_GROUP]
    if found.group != ENTRY_POINT_GROUP:
        return Entry(found, None, f"written for {found.group}, and this numdnn has {ENTRY_POINT_GROUP}")
    if found.name == REFERENCE:
        return Entry(found, None, "the name belongs to the built-in reference")
    if allowed and found.name not in allowed:
        return Entry(found, None, "not named in NUMDNN_BACKENDS")
    if winner := next((rival for rival in rivals if rival.name == found.name), None):
        return Entry(found, None, f"{_SHADOWED} the one in {winner.source.parent}")
    try:
        backend = discovery.load(found)()
        if not isinstance(backend, Backend):
            raise TypeError(f"{found.target} is not a numdnn.backend.Backend")
        set(backend.kinds), -backend.priority  # A bad declaration fails here, not in an op.
        if not isinstance(backend.understands, Mapping):
            raise TypeError(f"understands is {backend.understands!r}, and must map ops to their fields")
    except (Exception, SystemExit) as error:  # One broken plug-in must not stop the others.
        return Entry(found, None, f"failed to load: {type(error).__name__}: {error}")
    return Entry(found, backend)


def backends() -> dict[str, Backend]:
    """The backends that loaded, by name, in the order in which they are asked for kernels."""
    ranked = sorted(entries(), key=lambda entry: -entry.priority)
    return {entry.found.name: entry.backend for entry in ranked if entry.backend is not None}


def search_path() -> list[str]:
    return discovery.chosen_directories(_added)


def backend_named(name: str) -> Backend:
    if name == REFERENCE:
        from .reference import Backend as Reference

        return Reference()
    loaded = backends()
    if name in loaded:
        return loaded[name]
    reason = next((entry.reason for entry in entries() if entry.found.name == name), "not installed")
    raise ArgumentError(f"backend={name!r} is unavailable ({reason}); choose from {[*loaded, REFERENCE]}")


def add_backend_path(path: str | os.PathLike[str]) -> None:
    """Search a folder for backends before all others. Cached plans are dropped.

    path: the folder, which holds packages with their `.dist-info`, as `pip install --target` leaves them.
    """
    global _entries
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path={path!r} must be a string or a path")
    folder = os.path.abspath(_config.typed_path(os.fsdecode(path)))
    if (fault := discovery.fault_of(folder)) is not None:
        if not os.path.isdir(folder):
            raise ArgumentError(f"path={path!r}: {fault}")
        warnings.warn(fault, stacklevel=2)
    with state.lock:
        _added.insert(0, folder)
        _entries = None
        _devices.clear()
        state.calls.clear()


def _offered(kind: str | None) -> tuple[dict[str, Device], list[str]]:
    """The devices of a kind, each from the first backend to offer it, and why others offer none."""
    offered: dict[str, Device] = {}
    reasons = [f"{e.found.name}: {e.reason}" for e in entries() if e.backend is None and e.found.name == kind]
    for name, backend in backends().items():
        try:
            for candidate in backend.devices() if kind is None or kind in backend.kinds else ():
                offered.setdefault(candidate.name, candidate)
        except Exception as error:
            reasons.append(f"{name}: {error}")
    return offered, reasons


def devices() -> list[str]:
    """The names of the devices that work here, such as `["cpu", "cuda:0"]`. Starts their drivers."""
    with state.lock:
        return sorted(_offered(None)[0])


def device_name(device: object) -> str:
    """The full name of "cpu", "cuda", "cuda:1", or of an object that prints as one. "cuda" is the first that works."""
    match = re.fullmatch(r"([a-z]+)(?::([0-9]+))?", str(device))
    if match is None:
        error = ArgumentError if isinstance(device, str) else ArgumentTypeError
        raise error(f'device={device!r} must be a name such as "cpu", "cuda" or "cuda:1"')
    kind, number = match[1], int(match[2] or 0)
    if kind == "cpu" and not number:
        return "cpu"
    if match[2] is None and f"{kind}:0" not in _devices:
        with state.lock:
            return next((name for name in _offered(kind)[0] if name.startswith(f"{kind}:")), f"{kind}:0")
    return f"{kind}:{number}"


def device_named(name: str) -> Device:
    if name in _devices:
        return _devices[name]
    kind = name.partition(":")[0]
    with state.lock:
        offered, reasons = _offered(kind)
        if name in offered:
            return _devices.setdefault(name, offered[name])
    if siblings := [other for other in offered if other.startswith(kind)]:
        raise DeviceError(f"there is no device {name!r}; there are {siblings}")
    if reasons:
        raise DeviceError(f"device {name!r} is unavailable. {'; '.join(reasons)}")
    raise DeviceError(f"no backend for device {name!r} is installed; {discovery.advice(kind)}")
