"""The record as stored data."""

import codecs
import json
import os
import resource
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import numdnn
from numdnn._cli import main
from numdnn._runtime import record
from numdnn._runtime.record import Entry, Key, Record
from numdnn.backend import Problem, cache

# Records like this are in users' hands. Never edit it: a new format gets a new file.
FORMAT_1 = Path(__file__).with_name("format_1.jsonl")
KEY, ENTRY = Key("Toy 1", (("toy", 1),), "zero y=uint8[1]:[0]"), Entry("toy/fast", {"toy/fast": 0.5})
LINE = record.format_line(KEY, ENTRY)

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
pytestmark = pytest.mark.filterwarnings("error")


def test_format_1_is_read_whole():
    lines = [json.loads(line) for line in FORMAT_1.read_text("utf-8").splitlines()]
    expected = {
        (line["device"], tuple(sorted(line["kernels"].items())), line["problem"]): (
            line["algorithm"],
            line.get("seconds", {}),
            line.get("forced", False),
        )
        for line in lines
    }
    assert len(lines) > len(expected) > 4
    assert Record(FORMAT_1).entries == expected
    assert all(record.problem_text(Problem.parse(problem)) == problem for _, _, problem in expected)


def test_lines_for_problems_that_are_gone_stay_and_are_passed_over(path, toy, lines, capsys):
    stored = FORMAT_1.with_name("retired_problems.jsonl").read_bytes()  # As 0.1.0 wrote it.
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(stored)
    with numdnn.options(tune=True):
        assert numdnn.add(np.ones(8, "float32"), np.ones(8, "float32")).tolist() == [2] * 8
    assert path.read_bytes().startswith(stored) and not capsys.readouterr().err
    ops = [line["problem"].split()[0] for line in lines()]
    assert ops == ["activate", "activate_backward", "add", "multiply", "sum", "channel_sum", "map"]


def test_an_exprs_numbers_are_no_part_of_a_key():
    line = "map inputs=int8[2]:[1] results=float32[2]:[1] expr=multiply(float32(int64[0]),float32({}))"
    assert {record.problem_text(Problem.parse(line.format(n))) for n in (2, "-1e-09", "nan")} == {line.format(0)}


def test_format_1_is_written_as_it_was():
    for line in FORMAT_1.read_bytes().splitlines(keepends=True):
        assert record.format_line(*record.parse_line(line)) == line


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_shipped_records_are_sound_and_of_the_present_kernels(name):
    backend = numdnn.backends()[name]
    assert backend.tuning_record.is_file()
    for key, entry in Record(backend.tuning_record).entries.items():
        assert key.kernels == ((name, backend.kernel_version),) and entry.algorithm in entry.seconds
        assert record.problem_text(Problem.parse(key.problem)) == key.problem


def test_the_tests_have_a_record_of_their_own(tmp_path_factory):
    assert record.own().path.is_relative_to(tmp_path_factory.getbasetemp())


@pytest.mark.parametrize(
    "change",
    [
        lambda text: codecs.BOM_UTF8 + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: text.replace(b"\n", b" \n\n"),
        lambda text: text.rstrip(),
        lambda text: (codecs.BOM_UTF8 + text) * 2,
        lambda text: text.replace(b'{"format"', b'{"note": ["mine"], "format"'),
        lambda text: text.replace(b" y=", "\N{NO-BREAK SPACE} y=".encode()).replace(b'"conv ', b'" conv '),
    ],
    ids=["bom", "crlf", "cr", "blank lines", "no last newline", "two joined", "unknown field", "spaces"],
)
def test_other_spellings_read_the_same_and_are_kept(change, tmp_path):
    (file := tmp_path / "record").write_bytes(stored := change(FORMAT_1.read_bytes()))
    Record(file).add(KEY, ENTRY)
    assert file.read_bytes().startswith(stored)
    assert Record(file).entries == Record(FORMAT_1).entries | {KEY: ENTRY}


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (LINE.replace(b'"format": 1', b'"format": 2'), "newer numdnn.*Line 1: it has format 2"),
        (b"\n" + LINE[:40], "damaged.*Line 2: it is not JSON"),
        (LINE.replace(b'"algorithm"', b'"a"'), '"algorithm" is missing'),
        (LINE.replace(b"0.5", b"NaN"), '"seconds" must give a time'),
        (LINE.decode().encode("utf-16"), "not JSON in UTF-8"),
        (b"\0\xff\n" * 100, "There are 100 such lines"),
        (b"[" * 100_000, "not JSON"),
    ],
    ids=["newer", "cut short", "no field", "nan", "utf-16", "binary", "deep"],
)
def test_what_cannot_be_read_is_reported_and_kept(stored, message, tmp_path):
    (file := tmp_path / "record").write_bytes(stored)
    with pytest.warns(UserWarning, match=message) as caught:
        own = Record(file)
        assert not own.entries
        own.add(KEY, ENTRY)
    assert len(caught) == 1 and str(file) in str(caught[0].message)
    assert file.read_bytes().startswith(stored)
    with pytest.warns(UserWarning, match="skipping"):
        assert Record(file).entries == {KEY: ENTRY}


def test_rival_tuners_agree_on_the_first_result_unless_one_forces(tmp_path):
    first, second = Record(file := tmp_path / "record"), Record(file)
    first.add(KEY, ENTRY)
    second.add(KEY, Entry("toy/slow", {}))
    assert second.entries == {KEY: ENTRY} and file.read_bytes() == LINE
    second.add(KEY, forced := Entry("toy/slow", {}, forced=True))
    first.refresh()
    assert first.entries == {KEY: forced}


def test_jobs_share_a_cold_record_and_one_is_killed_while_writing(toy_folder, python, path):
    job = """
        import numpy, numdnn
        toy = numdnn.backends()["toy"]
        with numdnn.options(tune=True):
            for width in {}:
                assert numdnn.softmax(numpy.zeros(width))[0] == 1 / width and toy.ran[-1] == "toy/fast"
        print(toy.device.measured > 0)
    """
    killed = """
        import os, signal, numpy, numdnn
        from numdnn._runtime.record import Record

        def die(self, file, line):
            file.write(line[:50])
            os.kill(os.getpid(), signal.SIGKILL)

        if not os.fork():
            Record._append = die
            with numdnn.options(tune=True):
                numdnn.softmax(numpy.zeros(99))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    jobs = [job.format(range(start, start + 12)) for start in (1, 7, 13, 19)]
    with ThreadPoolExecutor(5) as pool:
        status, *_ = pool.map(python, [killed, *jobs])
    assert status == str(-signal.SIGKILL)
    assert python(job.format(range(1, 31))) == "False"
    assert len(path.read_bytes().splitlines()) == 30 + 1


def test_a_full_disk_leaves_no_half_line(tmp_path):
    (file := tmp_path / "record").write_bytes(LINE)
    own, other, limits = Record(file), KEY._replace(device="Toy 2"), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="cannot be written"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(LINE) + 10, limits[1]))
            own.add(other, ENTRY)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert file.read_bytes() == LINE and other in own.entries


def test_with_nowhere_to_write_results_last_for_the_process(toy, restart, monkeypatch):
    monkeypatch.setenv("NUMDNN_CACHE_DIR", os.devnull)
    with pytest.warns(UserWarning, match="cannot be written") as caught, numdnn.options(tune=True):
        for width in (2, 3):
            numdnn.softmax(np.zeros(width))
    numdnn.softmax(np.zeros(2))
    assert len(caught) == 1 and toy.ran[-1] == "toy/fast"
    restart()


def test_it_creates_the_caches_folder_private(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMDNN_CACHE_DIR", str(tmp_path / "new"))
    record.own().add(KEY, ENTRY)
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o700


def test_a_later_success_does_not_hide_a_lost_entry(tmp_path):
    own = Record(tmp_path / "record")
    own.path.mkdir()
    with pytest.warns(UserWarning, match="cannot be written"):
        own.add(KEY, ENTRY)
    own.path.rmdir()
    own.add(KEY._replace(device="Toy 2"), ENTRY)
    assert isinstance(own.failure, IsADirectoryError)


def test_clearing_and_trimming_the_cache_leave_it(path):
    record.own().add(KEY, ENTRY)
    cache.machine_code("kernel", "key", lambda: b"code")
    cache.trim(1)
    assert main(["cache", "clear"]) == 0
    assert not cache.stored(path.parent) and path.read_bytes() == LINE


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)
EDITED = st.dictionaries(st.sampled_from([*json.loads(LINE), "forced", "other"]), VALUES, max_size=2).map(
    lambda changes: json.dumps(json.loads(LINE) | changes).encode()
)
PLACES = st.integers(0, len(LINE))
SPLICED = st.builds(lambda end, junk, start: LINE[:end] + junk + LINE[start:], PLACES, st.binary(max_size=4), PLACES)


@settings(seeded, max_examples=500)
@given(junk=st.lists(EDITED | SPLICED | st.binary(), max_size=4).map(b"\n".join))
def test_no_damage_raises_or_hides_another_line(junk, tmp_path):
    before, after = KEY._replace(device="before"), KEY._replace(device="after")
    (file := tmp_path / "record").write_bytes(stored := record.format_line(before, ENTRY) + junk)
    with warnings.catch_warnings(action="ignore"):
        Record(file).add(after, ENTRY)
        entries = Record(file).entries
    assert file.read_bytes().startswith(stored) and entries[before] == entries[after] == ENTRY
    assert all(record.parse_line(record.format_line(*item)) == item for item in entries.items())


@settings(seeded, max_examples=200)
@given(
    st.builds(
        Key,
        st.text(),
        st.dictionaries(st.text(), st.integers()).map(lambda versions: tuple(sorted(versions.items()))),
        st.text().map(lambda text: " ".join(text.split())),
    ),
    st.builds(Entry, st.text(), st.dictionaries(st.text(), st.floats(1e-9, 1e6)), st.booleans()),
)
def test_any_entry_is_one_line_that_reads_back(key, entry):
    (line,) = record.format_line(key, entry).splitlines()
    assert record.parse_line(line) == (key, entry)
