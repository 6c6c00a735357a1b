"""Whatever nvJitLink is installed, a kernel is assembled by one that fits, or by the driver."""

import ctypes
from pathlib import Path
from types import SimpleNamespace

import pytest

import numdnn
from numdnn_cuda import assembler, driver, nvjitlink
from numdnn_cuda.target import Target

EMPTY = ".version 8.0\n.target sm_60\n.address_size 64\n.visible .entry empty() { ret; }\n"


class Release:
    """What a release of the library knows. Its cubin is its version, as the fake driver likes them."""

    def __init__(self, version, architectures=("sm_90a",), reads_ptx=True):
        self.version, self.architectures, self.reads_ptx = version, architectures, reads_ptx

    def __getattr__(self, symbol):
        name = symbol.removeprefix("__nvJitLink").removesuffix(f"_{self.version // 1000}_0")
        cubin = b"%d" % self.version
        functions = {
            "Create": lambda handle, count, options: not all(map(self._knows, options)),
            "AddData": lambda *arguments: not self.reads_ptx,
            "GetLinkedCubinSize": lambda handle, size: setattr(size._obj, "value", len(cubin)) or 0,
            "GetLinkedCubin": lambda handle, buffer: setattr(buffer, "value", cubin) or 0,
        }
        if not symbol.startswith("__") or "_" in name:
            raise AttributeError(symbol)
        return functions.get(name, lambda *arguments: 0)

    def _knows(self, option):
        if option.startswith(b"-arch="):
            return option[6:].decode() in self.architectures
        return option != b"-no-cache" or self.version > 12040


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`install(*libraries)` leaves only these on the path. One given as bytes is a file for CUDA 12."""

    def write(*libraries):
        releases, folders = {}, [tmp_path / str(number) for number in range(len(libraries))]
        for folder, library in zip(folders, libraries, strict=True):
            is_file = isinstance(library, bytes)
            path = folder / nvjitlink._WHEELS[12 if is_file else library.version // 1000]
            path.parent.mkdir(parents=True)
            path.write_bytes(library if is_file else bytes(64))
            releases |= {} if is_file else {str(path): library}
        fakes = {"CDLL": lambda path: releases.get(path) or ctypes.CDLL(path)}
        monkeypatch.setattr(nvjitlink, "ctypes", SimpleNamespace(**vars(ctypes) | fakes))
        monkeypatch.setattr(nvjitlink, "sys", SimpleNamespace(path=folders))

    return write


OTHER = Path(next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libm." in line))
BROKEN = [b"", b"not a library" * 9, OTHER.read_bytes()[:8192], OTHER.read_bytes()]  # The last has other symbols.


@pytest.mark.parametrize(
    ("libraries", "expected"),
    [
        ([], 12060),
        ([Release(12010)], 12010),
        ([Release(12040)], 12040),
        ([Release(13000)], 12060),
        ([Release(13000), Release(12090)], 12090),
        ([Release(12010, reads_ptx=False), Release(12040)], 12040),
        ([Release(12010, architectures=())], 12060),
        (BROKEN, 12060),
        ([*BROKEN, Release(12090)], 12090),
    ],
)
def test_who_assembles_for_a_driver(libraries, expected, install, machine):
    machine(90, version=12060)
    install(*libraries)
    numdnn.synchronize("cuda")
    assert int(assembler.assemble(driver.driver(), EMPTY, Target.of(90))) == expected
    assert (assembler.assembler_for(driver.driver(), Target.of(90)) == "the driver") == (expected == 12060)


def test_the_driver_assembles_what_it_cannot_load(install, machine, monkeypatch):
    library = machine(90, version=12060)
    library.loads_later_minors = False
    monkeypatch.setattr("numdnn_cuda.device.assemble", assembler.assemble)
    install(Release(12090))
    numdnn.zeros(4, device="cuda")
    assert (len(library.launches), library.calls["cuLinkComplete"]) == (1, 1)


def test_without_a_driver_a_newer_release_hides_no_older_one(install, monkeypatch):
    monkeypatch.setenv("PATH", "")
    install(b"", Release(13000), Release(12090, ("sm_70",)))
    assert [assembler.assemble_offline(EMPTY, Target.of(number))[0] for number in (70, 90)] == [b"12090", b"13000"]
    with pytest.raises(numdnn.DeviceError, match=r"(?s)cannot assemble for sm_75.*cannot be used.*put ptxas on PATH"):
        assembler.assemble_offline(EMPTY, Target.of(75))


def test_the_installed_library_assembles():
    cubin, report = next(nvjitlink.installed()).assemble(EMPTY, Target.of(80))
    assert cubin.startswith(b"\x7fELF") and "registers" in report


def test_a_kernel_that_moves_registers_stays_ptx():
    ptx, target = "setmaxnreg.dec.sync.aligned.u32 24;", Target.of(90)
    assert assembler.assemble(None, ptx, target) == assembler.assemble_offline(ptx, target)[0] == ptx.encode() + b"\0"
