"""Paths as people type them, input that would be skipped, and output that could mislead."""

import json

import pytest

import numdnn
from numdnn import testing
from numdnn._cli import main
from numdnn._cli.logs import read_file, read_words
from numdnn._log import log
from numdnn._runtime import registry
from numdnn.backend import Recipe, machine_code
from numdnn.backend.cache import cache_directory

COPY = "transform x=float32[8]:[1] y=float32[8]:[1] scale=2.0"
LINE = f"numdnn: {COPY} -> cpu transform"
SHAPE = {"n": 1, "c": 1, "k": 1, "groups": 1, "in": [4], "kernel": [1], "stride": [1], "pad": [0], "dilation": [1]}


@pytest.fixture(params=["~/{}", "$HOME/{}", "${{HOME}}/{}", '"~/{}"', " ~/{}\r"])
def typed(request, tmp_path, monkeypatch):
    """`typed(name)` spells a path in the home folder, which is `tmp_path`. Nothing may appear in the working one."""
    (working := tmp_path / "working").mkdir()
    monkeypatch.chdir(working)
    monkeypatch.setenv("HOME", str(tmp_path))
    yield request.param.format
    assert not list(working.iterdir())


@pytest.mark.parametrize(("variable", "inner"), [("NUMDNN_CACHE_DIR", ""), ("XDG_CACHE_HOME", "numdnn")])
def test_the_cache_goes_in_the_home_folder(variable, inner, typed, tmp_path, monkeypatch):
    monkeypatch.delenv("NUMDNN_CACHE_DIR")
    monkeypatch.setenv(variable, typed("x"))
    machine_code("kernel", "key", lambda: b"code")
    assert len(list((tmp_path / "x" / inner / "code").iterdir())) == 1


def test_backends_and_configuration_are_found_there(typed, plugin, configure, tmp_path, monkeypatch):
    for name in ("added", "variable", "configured"):
        plugin(name, folder=tmp_path / name)
    configure(f"backend_path = {json.dumps(typed('configured'))}")
    monkeypatch.setenv("XDG_CONFIG_HOME", typed("config"))
    monkeypatch.setenv("NUMDNN_BACKEND_PATH", typed("variable"))
    numdnn.add_backend_path(typed("added"))
    assert {"added", "variable", "configured"} < set(numdnn.backends())


def test_commands_read_and_write_there(typed, tmp_path):
    (tmp_path / "log").write_text("softmax x=float32[1,8,1]:[0,1,0] y=float32[1,8,1]:[0,1,0]")
    (tmp_path / "shapes").write_text(json.dumps([SHAPE]), "utf-16")
    assert len(read_words([typed("log")])) == 1 and len(testing.shape_cases(typed("shapes"))) == 2
    assert main(["tune", typed("log"), "--algorithm=absent", f"--output={typed('record')}"]) == 1
    assert (tmp_path / "record").exists()


def test_compile_writes_there(typed, tmp_path, monkeypatch):
    monkeypatch.setattr("numdnn._cli.compile.missing_for", lambda *arguments: [Recipe("k", "key", bytes)])
    (tmp_path / "log").write_text(COPY)
    assert main(["compile", typed("log"), "--target=neon", f"--output={typed('out')}"]) == 0
    assert len(list((tmp_path / "out" / "code").iterdir())) == 1


@pytest.mark.parametrize(("text", "cause"), [("~nobody-here/x", "no user's home"), ("$UNSET_HERE/x", "no variable")])
def test_a_path_that_cannot_be_expanded_makes_no_folder(text, cause, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("NUMDNN_CACHE_DIR", text)
    with pytest.warns(UserWarning, match=f"NUMDNN_CACHE_DIR.*{cause}"):
        assert cache_directory() == tmp_path / "numdnn"
    monkeypatch.delenv("NUMDNN_CACHE_DIR")
    assert main(["tune", COPY, "--output", text]) == 1 and cause in capsys.readouterr().err


def test_a_relative_cache_stays_where_it_was_first(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NUMDNN_CACHE_DIR", tmp_path.name)
    first = cache_directory()
    monkeypatch.chdir("/")
    assert cache_directory() == first == tmp_path / tmp_path.name


def test_a_chosen_cache_that_cannot_be_written_is_reported(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMDNN_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="cannot be kept"):
        assert machine_code("kernel", "key", lambda: b"code") == b"code"


def test_a_line_cut_anywhere_is_reported(tmp_path):
    cuts = [LINE[:end] for end in range(len("numdnn:"), LINE.rindex(" ") + 2)] + [LINE[20:], COPY[:20]]
    for cut in cuts:
        (tmp_path / "log").write_text(f"{LINE}\nepoch 1\n{cut}")
        with pytest.warns(UserWarning, match="line 3: a problem is cut off"):
            assert len(read_file(str(tmp_path / "log"))) == 1
    (tmp_path / "log").write_text(LINE[:40])
    with pytest.raises(numdnn.ArgumentError, match="line 1: a problem is cut off"):
        read_file(str(tmp_path / "log"))


def test_a_problem_that_another_version_logged_spares_the_rest(tmp_path):
    other = "numdnn: activate x=float32[8]:[1] y=float32[8]:[1] activation=silu -> cpu activation"
    (tmp_path / "log").write_text(f"{other}\n{LINE}\n{other}\n")
    with pytest.warns(UserWarning, match="lines 1, 3: the problem activate is unknown to this version"):
        assert [str(line.problem) for line in read_file(str(tmp_path / "log"))] == [COPY]
    (tmp_path / "log").write_text(other)
    with pytest.raises(numdnn.ArgumentError, match="line 1: the problem activate is unknown"):
        read_file(str(tmp_path / "log"))


@pytest.mark.filterwarnings("error")
def test_other_output_is_no_cut_line_and_every_file_is_read(tmp_path):
    noise = f"numdnn: compiled cpu-gemm in 1 s\nnumdnn: timed 2 algorithms\nno kernel fits `{COPY}`\nadd 2 to it\n"
    (tmp_path / "a").write_text(f"{noise} 50%\r\x1b[31m{LINE}\x1b[0m\n")
    (tmp_path / "b=1").write_text(COPY.replace("8", "9").replace(" ", "\N{NO-BREAK SPACE}"))
    assert [line.problem.x.size for line in read_words([str(tmp_path / "b=1"), str(tmp_path / "a")])] == [9, 8]


@pytest.mark.parametrize(
    ("file", "cause"), [("pyproject.toml", "sources that are not installed; run `pip"), ("a.py", "no .dist-info")]
)
def test_a_folder_with_no_backend_is_reported(file, cause, plugin, configure, tmp_path, monkeypatch):
    (tmp_path / file).touch()
    with pytest.warns(UserWarning, match=cause):
        numdnn.add_backend_path(tmp_path)
    monkeypatch.setenv("NUMDNN_BACKEND_PATH", str(tmp_path))
    configure(f'backend_path = "{tmp_path}/absent"')
    with pytest.warns(UserWarning) as caught:
        numdnn.backends()
    variable, configured = (str(warning.message) for warning in caught)
    assert variable.startswith("NUMDNN_BACKEND_PATH") and cause in variable and "absent is not a folder" in configured


def test_a_chosen_backend_that_does_not_load_is_reported(plugin):
    folder = plugin("toy")
    next(folder.glob("*/entry_points.txt")).write_text("[numdnn.backends.v1]\nplugin_toy:Backend\n")
    numdnn.add_backend_path(folder)
    with pytest.warns(UserWarning, match="must read `NAME = MODULE:CLASS`"):
        registry.entries()


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("NUMDNN_BACKENDS", "gpu names no backend; the backends are cpu, cuda"),
        ("NUMDNN_THREADS", "did you mean NUMDNN_NUM_THREADS?"),
        ("NUMDNN_CACHE", "did you mean NUMDNN_CACHE_DIR?"),
    ],
)
def test_a_variable_that_would_do_nothing_is_a_mistake(variable, message, plugin, configure, monkeypatch, capsys):
    monkeypatch.setenv(variable, "cpu,gpu")
    configure("")
    assert main(["info"]) == 1 and message in capsys.readouterr().out


@pytest.mark.parametrize("value", ["0", "false", "Off", ""])
def test_the_log_can_be_turned_off_in_words(value, monkeypatch, capsys):
    monkeypatch.setenv("NUMDNN_LOG", value)
    log("anything")
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "choices"),
    [
        ("", "Check the kernels"),
        ("bench resnet18", "--network with one of mobilenet_v1, resnet50"),
        ("tune resnet50", "--network with one of mobilenet_v1, resnet50"),
        ("check convolution", " conv, "),
        ("compile", "haswell"),
    ],
)
def test_a_wrong_or_missing_choice_lists_the_right_ones(words, choices, capsys):
    try:
        status = main(words.split())
    except SystemExit as error:
        status = error.code
    assert status and choices in capsys.readouterr().err


@pytest.mark.parametrize("change", [{"n": "2"}, {"n": float("nan")}, {"k": None}, {"pad": 0}, {"in": [4.5]}])
def test_a_shape_that_is_not_of_integers_is_named(change, tmp_path):
    (tmp_path / "shapes").write_text(json.dumps([SHAPE, SHAPE | change]))
    with pytest.raises(numdnn.ArgumentError, match=f'"{next(iter(change))}" of shape 1 is'):
        testing.shape_cases(tmp_path / "shapes")
