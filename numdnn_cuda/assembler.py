"""From PTX to a cubin: with nvJitLink or ptxas, which need no GPU, or with the driver's own assembler."""

from __future__ import annotations

import contextlib
import ctypes
from pathlib import Path

from numdnn import DeviceError

from . import nvjitlink
from .driver import Driver
from .target import Target

_LOG_BYTES = 1 << 14


def is_left_to_the_loader(ptx: str) -> bool:
    """Both linkers ignore `setmaxnreg`. So the driver gets such PTX as a module, assembles it whole and caches it."""
    return "setmaxnreg" in ptx


def assemble_offline(ptx: str, target: Target) -> tuple[bytes, str]:
    """A cubin, and the assembler's report of registers and spills, on a machine that may have no driver."""
    if is_left_to_the_loader(ptx):
        return ptx.encode() + b"\0", ""
    reasons = []
    for assembler in (*(library.assemble for library in nvjitlink.installed()), with_ptxas):
        try:
            return assembler(ptx, target)
        except DeviceError as error:
            reasons.append(str(error))
    raise DeviceError("\n".join(reasons))


def assemble(driver: Driver, ptx: str, target: Target) -> bytes:
    """A cubin for the current context's GPU."""
    if is_left_to_the_loader(ptx):
        return ptx.encode() + b"\0"
    return _with_nvjitlink(driver, ptx, target)[0] or assemble_in_driver(driver, ptx)


def assembler_for(driver: Driver, target: Target) -> str:
    """Which one takes an empty kernel."""
    ptx = f".version 8.0\n.target {target.virtual}\n.address_size 64\n.visible .entry empty() {{ ret; }}\n"
    return _with_nvjitlink(driver, ptx, target)[1]


def _with_nvjitlink(driver: Driver, ptx: str, target: Target) -> tuple[bytes, str]:
    """A cubin and who made it, or none. A driver loads the cubins of its own major version."""
    for library in nvjitlink.installed(driver.version // 1000):
        with contextlib.suppress(DeviceError):
            return library.assemble(ptx, target)[0], "nvJitLink"
    return b"", "the driver"


def with_ptxas(ptx: str, target: Target) -> tuple[bytes, str]:
    import shutil
    import subprocess
    import tempfile

    program = shutil.which("ptxas")
    if program is None:
        raise DeviceError(
            'compiling without a GPU needs an assembler that fits: install "numdnn[cuda]", or put ptxas on PATH'
        )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [program, "-v", f"-arch={target.real}", "-o", "kernel.cubin", "kernel.ptx"]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if run.returncode:
            raise DeviceError(f"ptxas refused a kernel: {run.stderr}")
        return Path(folder, "kernel.cubin").read_bytes(), run.stderr


def assemble_in_driver(driver: Driver, ptx: str) -> bytes:
    error_log, error_log_size, ptx_input = 5, 6, 1
    log, state, source = ctypes.create_string_buffer(_LOG_BYTES), ctypes.c_void_p(), ptx.encode() + b"\0"
    keys, values = (
        (ctypes.c_int * 2)(error_log, error_log_size),
        (ctypes.c_size_t * 2)(ctypes.addressof(log), _LOG_BYTES),
    )
    driver.call("cuLinkCreate_v2", 2, keys, values, ctypes.byref(state))
    try:
        cubin, size = ctypes.c_void_p(), ctypes.c_size_t()
        driver.call(
            "cuLinkAddData_v2", state, ptx_input, source, ctypes.c_size_t(len(source)), b"kernel", 0, None, None
        )
        driver.call("cuLinkComplete", state, ctypes.byref(cubin), ctypes.byref(size))
        return ctypes.string_at(cubin, size.value)
    except DeviceError as error:
        raise DeviceError(f"the driver refused a kernel: {error} {log.value.decode(errors='replace')}") from None
    finally:
        driver.library.cuLinkDestroy(state)
