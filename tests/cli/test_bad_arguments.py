"""Every argument of every command, given a value that it cannot take."""

import json

import pytest

from numdnn._cli import _parser, main
from numdnn._runtime.choosing import Offers

COPY = "transform x=float32[8]:[1] y=float32[8]:[1] scale=2.0"
NEEDED = {"check": ["softmax/*float64*", "--tiny", "--backend", "reference"], "compile": ["--target", "neon"]}
WRONG = ["/dev/null/non sense", "0", "-1", "1.5", "é\N{SNOWMAN}"]

COMMANDS = next(action.choices for action in _parser()._actions if action.dest == "command")
ARGUMENTS = [
    (name, *action.option_strings)
    for name, parser in COMMANDS.items()
    for action in parser._actions
    if action.nargs != 0
]


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        try:
            status = main(words)
        except SystemExit as error:
            status = error.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("words", ARGUMENTS, ids=" ".join)
def test_a_wrong_value_fails_with_a_message(words, command):
    name, *option = words
    needed = [COPY] if name in ("bench", "tune") and option else NEEDED.get(name, [])
    needed = ["model.onnx"] * bool(option) + ["--output", "y.npz"] if name == "run" else needed
    for value in WRONG[:1] if option == ["--output"] else WRONG:  # The others would name a file.
        status, printed = command(name, *needed, *option, value) if option else command(name, value, *needed)
        assert status in (1, 2) and (value in printed or any(word in printed for word in (*option, "FAILED"))), printed


@pytest.mark.parametrize("size", [10**11, 10**14, 10**30])
@pytest.mark.parametrize("words", ["bench --batch", "bench --side", "tune --batch", "tune --side", "check --shapes"])
def test_a_size_beyond_any_memory_fails_with_a_message(words, size, command, tmp_path):
    name, option = words.split()
    layer = {"n": size, "c": 64, "k": 64, "groups": 1, "in": [256, 256]}
    layer |= {"kernel": [1, 1], "stride": [1, 1], "pad": [0, 0], "dilation": [1, 1]}
    (tmp_path / "shapes").write_text(json.dumps([layer]))
    status, printed = command(name, "--device", "cpu", option, "shapes" if name == "check" else str(size))
    assert status == 1 and printed.startswith(f"numdnn {name}: ")


@pytest.mark.parametrize("words", [["bench"], ["tune"], ["compile", "--target", "neon"]], ids=lambda words: words[0])
def test_no_backend_sees_a_problem_whose_shapes_disagree(words, command, tmp_path, monkeypatch):
    monkeypatch.setattr(Offers, "__init__", lambda *arguments: pytest.fail("a backend was asked"))
    (tmp_path / "log").write_text(f"{COPY}\nnumdnn: {COPY.replace('[8]', '[800]', 1)} -> cpu transform\n")
    status, printed = command(*words, "log")
    assert status == 1 and "log, line 2: problem transform is inconsistent: y=float32[8]:[1] must have" in printed
