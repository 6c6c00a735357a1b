"""The nvJitLink libraries that are installed. Other packages pin their own, so any may be old, new or broken."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numdnn import DeviceError

from .target import Target

_WHEELS = {13: "nvidia/cu13/lib/libnvJitLink.so.13", 12: "nvidia/nvjitlink/lib/libnvJitLink.so.12"}
_PTX = 2  # A kind of input.


def installed(major: int | None = None) -> Iterator[NvJitLink]:
    """Those of one major version of CUDA, or of all from the newest, in the order of `sys.path`."""
    folders = dict.fromkeys(Path(folder) for folder in sys.path if Path(folder).is_absolute())
    for number, name in _WHEELS.items():
        if major in (None, number):
            yield from (_at(folder / name, number) for folder in folders if (folder / name).is_file())


class NvJitLink:
    """One library, which is opened at its first use."""

    def __init__(self, path: Path, major: int) -> None:
        self.path, self._major = path, major

    @functools.cached_property
    def _library(self) -> ctypes.CDLL:
        """Loading a file that was cut short kills the process. A whole one ends with its table of sections."""
        with self.path.open("rb") as file:
            start, size, count = struct.unpack("<40xQ10xHH", file.read(62))
        if start + size * count > self.path.stat().st_size:
            raise OSError("the file is damaged")
        return ctypes.CDLL(str(self.path))

    def _call(self, name: str, *arguments: Any) -> int:
        """By the name with a version, which is the only one that the first releases have."""
        return int(getattr(self._library, f"__nvJitLink{name}_{self._major}_0")(*arguments))

    def assemble(self, ptx: str, target: Target) -> tuple[bytes, str]:
        """A cubin, and a report of registers and spills."""
        try:
            return self._assemble(ptx.encode() + b"\0", target)
        except (OSError, AttributeError, struct.error) as error:
            raise DeviceError(f"{self.path} cannot be used: {error}") from None

    def _assemble(self, source: bytes, target: Target) -> tuple[bytes, str]:
        handle = ctypes.c_void_p()

        def fetch(what: str) -> bytes:
            size = ctypes.c_size_t()
            self._call(f"Get{what}Size", handle, ctypes.byref(size))
            buffer = ctypes.create_string_buffer(size.value + 1)
            self._call(f"Get{what}", handle, buffer)
            return buffer.raw[: size.value]

        def create(*options: bytes) -> int:
            return self._call("Create", ctypes.byref(handle), len(options), (ctypes.c_char_p * len(options))(*options))

        options = f"-arch={target.real}".encode(), b"-Xptxas=-v"
        if create(*options, b"-no-cache") and create(*options):  # Early releases refuse that option.
            raise DeviceError(f"{self.path} cannot assemble for {target.real}")
        try:
            status = self._call("AddData", handle, _PTX, source, ctypes.c_size_t(len(source)), b"kernel")
            if status or self._call("Complete", handle) or not (cubin := fetch("LinkedCubin")):
                raise DeviceError(f"{self.path} refused a kernel: {fetch('ErrorLog').decode(errors='replace')}")
            return cubin, fetch("InfoLog").decode(errors="replace")
        finally:
            self._call("Destroy", ctypes.byref(handle))


_at = functools.cache(NvJitLink)
