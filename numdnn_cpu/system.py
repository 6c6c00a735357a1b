"""All that the backend asks of Linux: executable memory, threads, and how many cores it may use."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

from numdnn import DeviceError

HUGE_PAGE = 2 << 20

_READ, _WRITE, _EXECUTE = 1, 2, 4
_PRIVATE_ANONYMOUS = 0x22
_ADVISE_HUGE_PAGES = 14
_FLAGS_FIELD, _FORKED_WITHOUT_EXEC = 6, 0x40  # Of a process's `stat`, counted from after its name.
_MAP_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.madvise.argtypes = _libc.mprotect.argtypes
_libc.pthread_create.argtypes = (ctypes.c_void_p,) * 4
_libc.sem_init.argtypes = (ctypes.c_void_p, ctypes.c_int, ctypes.c_uint)


def architecture() -> str:
    return os.uname().machine


def permanent_memory(nbytes: int) -> int:
    """The address of zeroed pages that are never freed: workers may still use them while Python exits."""
    address = _libc.mmap(None, nbytes, _READ | _WRITE, _PRIVATE_ANONYMOUS, -1, 0)
    if address == _MAP_FAILED:
        raise DeviceError(f"cannot map {nbytes} bytes: {os.strerror(ctypes.get_errno())}")
    return address


def executable(code: bytes) -> int:
    """The address of a copy of `code`, at the start of a page that is never writable and executable at once."""
    address = permanent_memory(len(code))
    ctypes.memmove(address, code, len(code))
    if _libc.mprotect(address, len(code), _READ | _EXECUTE):  # Linux also syncs the instruction cache here.
        raise DeviceError(f"this process may not make memory executable: {os.strerror(ctypes.get_errno())}")
    return address


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """A hint, for the huge pages that lie wholly in this range. It changes no data, and may be ignored."""
    start, end = address + -address % HUGE_PAGE, address + nbytes - (address + nbytes) % HUGE_PAGE
    _libc.madvise(start, max(end - start, 0), _ADVISE_HUGE_PAGES)


def function_address(name: str, library: ctypes.CDLL = _libc) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def loaded_library(name: str) -> ctypes.CDLL | None:
    """The shared library, only if something else in the process has loaded it."""
    with contextlib.suppress(OSError):
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    return None


def is_no_fork() -> bool:
    """Whether this process is known not to be a forked copy of another. An emulator gives no flags at all."""
    fields = _read(Path("/proc/self/stat")).rpartition(")")[2].split()
    flags = int(fields[_FLAGS_FIELD]) if fields else 0
    return bool(flags) and not flags & _FORKED_WITHOUT_EXEC


def make_semaphore(address: int) -> None:
    _libc.sem_init(address, 0, 0)


def start_thread(function: int, argument: int) -> None:
    """Run `function(argument)` on a thread that Python knows nothing of."""
    if error := _libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, function, argument):
        raise DeviceError(f"cannot start a thread: {os.strerror(error)}; NUMDNN_NUM_THREADS=1 needs none")


def default_threads() -> int:
    """NUMDNN_NUM_THREADS, or else the cores that the affinity mask and the container's quota allow."""
    if text := os.environ.get("NUMDNN_NUM_THREADS"):
        if not text.strip().isdecimal() or int(text) < 1:
            raise DeviceError(f"NUMDNN_NUM_THREADS={text!r}: expected a positive integer")
        return int(text)
    membership = _read(Path("/proc/self/cgroup"))
    return min([_cores(), *(math.ceil(quota) for quota in quotas(membership, Path("/sys/fs/cgroup")))])


def quotas(membership: str, root: Path) -> Iterator[float]:
    """The limits, in cores, on the control groups that `membership` lists and on their ancestors."""
    for line in membership.splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 lists its controllers in any order, and its mount may spell them another way.
        mounts = (root / spelling for spelling in (controllers, "cpu", "cpu,cpuacct", "cpuacct,cpu"))
        mount, group = next(filter(Path.is_dir, mounts), root), Path(name.lstrip("/"))
        for folder in (mount / part for part in (group, *group.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = [word for file in files for word in _read(folder / file).split()]
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):  # Not "max" or -1.
                yield int(words[0]) / int(words[1])


def _cores() -> int:
    """Hardware threads of one core count once, since they share its vector units."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(Path(topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
