"""The machine-code cache."""

import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import numdnn
from numdnn.backend import cache, machine_code, source_digest
from numdnn.backend.cache import cache_directory

JOB = """
    from numdnn.backend import machine_code
    print(all(machine_code("k", str(n), lambda: bytes([n]) * 99999) == bytes([n]) * 99999 for n in range(50)))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMDNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "code"


def load(built, key="key", **options):
    return machine_code("kernel", key, lambda: built, **options)


def test_code_is_built_once_for_each_key():
    assert [load(b"first"), load(b"second"), load(b"third", "other")] == [b"first", b"first", b"third"]


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"?", lambda data: b""])
def test_a_damaged_file_is_a_miss_and_is_replaced(damage, folder):
    load(b"first")
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [load(b"second"), load(b"third")] == [b"second", b"second"]


def test_a_file_that_others_can_write_is_not_loaded(folder):
    load(b"first")
    next(folder.iterdir()).chmod(0o666)
    assert load(b"second") == b"second"


def test_the_cache_is_private_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        load(b"first")
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in (folder.parent, folder, *folder.iterdir())] == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_is_neither_read_nor_written(mode, folder):
    load(b"first")
    folder.chmod(mode)
    with pytest.warns(UserWarning, match="another user can write to it"):
        assert load(b"second") == b"second"
    with pytest.raises(numdnn.ArgumentError, match="would not be loaded"):
        cache.export_to(folder.parent)
    folder.chmod(0o700)
    assert load(b"third") == b"first"


@pytest.mark.parametrize(("owner", "trusted"), [(0, True), (os.geteuid(), True), (os.geteuid() + 1, False)])
def test_only_the_users_and_roots_files_are_loaded(owner, trusted, monkeypatch):
    load(b"first")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", lambda handle: os.stat_result((0o100644, 0, 0, 1, owner, 0, 0, 0, 0, 0)))
        assert load(b"second") == (b"first" if trusted else b"second")


def test_a_shipped_layer_is_read_first_and_never_written(folder, tmp_path):
    load(b"shipped")
    shipped = folder.rename(tmp_path / "shipped")
    assert [load(b"new", shipped=[shipped]), load(b"new", "other", shipped=[shipped])] == [b"shipped", b"new"]
    assert len(list(shipped.iterdir())) == 1


def test_the_collectors_settings_are_put_back_after_a_build():
    before = gc.get_threshold()
    assert machine_code("kernel", "key", lambda: b"%d" % gc.get_threshold()[0]) == b"100003"
    assert gc.get_threshold() == before


def test_nowhere_is_writable(monkeypatch):
    monkeypatch.setenv("NUMDNN_CACHE_DIR", os.devnull)
    assert [load(b"first"), load(b"second")] == [b"first", b"second"]


def test_a_user_without_a_home_does_not_cache_in_the_working_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("NUMDNN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_directory() == tmp_path / "numdnn"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # As it does for a user that it cannot find.
    monkeypatch.chdir(tmp_path)
    assert load(b"first") == b"first" and not list(tmp_path.iterdir())


def test_jobs_share_a_cold_cache_after_one_died_while_writing(python, folder):
    python("import os; os.replace = lambda *paths: os._exit(0)\n" + JOB.replace("\n    ", "\n"))
    assert sorted(file.suffix for file in folder.iterdir()) == [".lock", ".part"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(python, [JOB] * 4)) == ["True"] * 4
    assert machine_code("k", "7", lambda: b"rebuilt") == bytes([7]) * 99999


def test_a_change_to_any_source_file_changes_the_digest(tmp_path):
    digests = []
    for version, helper in enumerate(["SCALE = 1", "SCALE = 1", "SCALE = 2"]):
        package = tmp_path / str(version)
        (package / "deep").mkdir(parents=True)
        (package / "kernel.py").write_text("from .deep.helper import SCALE")
        (package / "deep" / "helper.py").write_text(helper)
        digests.append(source_digest(package))
    assert digests[0] == digests[1] != digests[2]


def test_the_cache_is_bounded_and_keeps_what_was_used_last(configure, folder, monkeypatch):
    configure("cache_limit_mib = 1")
    monkeypatch.setattr(cache, "_bytes_until_trim", 0)
    load(b"favourite", "favourite")
    os.utime(next(folder.iterdir()), (time.time() + 60, 0))
    for number in range(60):
        load(bytes(50_000), str(number))
        assert sum(file.stat().st_size for file in folder.iterdir()) <= 1 << 20
    assert [load(b"new", key)[:3] for key in ("favourite", "59", "0")] == [b"fav", bytes(3), b"new"]


def test_a_shipped_layer_is_as_trusted_as_the_package_that_it_came_in(folder, tmp_path):
    """An installer under the umask 002 makes every folder writable by its group."""
    load(b"shipped")
    (package := tmp_path / "package").mkdir(0o755)
    shipped = folder.rename(package / "code")
    shipped.chmod(0o775)
    assert load(b"new", shipped=[shipped]) == b"new"
    package.chmod(0o775)
    assert load(b"new", shipped=[shipped]) == b"shipped"
