"""numdnn compile."""

import functools
import json
import stat

import numpy as np
import pytest

import numdnn
from numdnn._bench import networks
from numdnn._bench.common import common_problems
from numdnn._cli import main
from numdnn._runtime.choosing import Task, choose, missing_for
from numdnn._runtime.options import Options
from numdnn.backend import cache

COPY = "transform x=float32[8]:[1] y=float32[8]:[1] scale=2.0"
WORKERS = ["cpu-workers.caller", "cpu-workers.member", "cpu-workers.worker"]  # They come with any CPU kernel.

# A backend with a target of its own, whose "machine code" is the name of the algorithm.
CHIP = """
    kinds, understands = ("chip",), {"transform": "x y scale"}

    class Chip(backend.Device):
        name = model = "chip:0"
        allocate = copy = None

    def offline_device(self, target):
        return self.Chip() if target == "chip" else None

    def propose(self, problem, device):
        build = lambda name: lambda planner: backend.machine_code(name, name, name.encode)
        return [backend.Candidate(name, build(name)) for name in ("first", "second", "third")]
"""


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NUMDNN_CACHE_DIR", str(tmp_path / "cache"))
    return lambda *words: (main(["compile", *words]), *capsys.readouterr())


def kernels(folder):
    return sorted(file.name.rpartition("-")[0] for file in (folder / "code").iterdir())


def test_a_log_of_a_program_gives_all_that_it_needs(command, python, tmp_path):
    program = "import sys, numpy, numdnn; sys.stderr = sys.stdout; print(numdnn.softmax(numpy.zeros(2, 'float32')))"
    (tmp_path / "log").write_text(python(program, NUMDNN_LOG=1))
    variant = numdnn.backends()["cpu"].describe()["supported variants"].split(", ")[-1]
    status, out, _ = command("log", "--target", variant, "--output", "out", "--json")
    assert status == 0 and json.loads(out)["compiled"] == len(kernels(tmp_path / "out"))
    assert kernels(tmp_path / "out") == ["cpu-softmax.forward", *WORKERS]
    assert all(file.stat().st_mode & stat.S_IROTH for file in (tmp_path / "out").rglob("*"))
    settings = {"NUMDNN_CACHE_DIR": tmp_path / "out", "NUMDNN_CPU_VARIANT": variant, "NUMDNN_NUM_THREADS": 4}
    assert python(f"import sys; sys.modules['numba'] = None; {program}", **settings) == "[0.5 0.5]"


def test_foreign_targets_compile_in_parallel(command, tmp_path):
    (tmp_path / "log").write_text(COPY)
    assert command("log", "--target", "neon", "--target", "sm_80", "--jobs", "2")[0] == 0
    assert [name.partition("-")[0] for name in kernels(tmp_path / "cache")] == ["cpu"] * (len(WORKERS) + 1) + ["cuda"]


@pytest.mark.parametrize(
    ("text", "words", "expected"),
    [
        (COPY.encode("utf-8-sig"), [], ["first"]),
        (f"noise\r\n[12:00] numdnn: {COPY} -> chip:0 third\r\n".encode("utf-16"), [], ["first", "third"]),
        (f"numdnn: {COPY} -> cpu foreign/name".encode(), [], ["first"]),
        (COPY.encode(), ["--every"], ["first", "second", "third"]),
    ],
)
def test_which_algorithms_are_compiled(text, words, expected, command, plugin, tmp_path):
    numdnn.add_backend_path(plugin("chip", CHIP))
    (tmp_path / "log").write_bytes(text)
    assert command("log", "--target", "chip", *words)[0] == 0
    assert kernels(tmp_path / "cache") == expected


def test_the_common_problems_are_of_the_dtype_asked_for():
    problems = common_problems("bfloat16", minimal=True)
    assert {problem.op for problem in problems} >= {"conv", "max_pool", "avg_pool", "softmax", "transform"}
    assert {tensor.dtype for problem in problems for tensor in [getattr(problem, problem.outputs[0])]} == {"bfloat16"}


def test_the_common_kernels_serve_training_at_sizes_that_they_do_not_list(tmp_path):
    """Only planning, which tells what it lacks."""

    def needs(problems):
        tasks = (Task(problem, Options()) for problem in problems)
        return {
            one.key: one.name for t in tasks for one in missing_for(t, choose(t.problem, device, t.options), device)
        }

    def step(x, weight, vector, window):
        y, convolved = numdnn.conv(x, weight, **window, save=True)
        y, normed = numdnn.batch_norm(y, None, None, vector, vector, training=True, activation="relu", save=True)
        numdnn.conv_backward(numdnn.batch_norm_backward(y, normed).x, convolved)

    problems, device = [], numdnn.backends()["cpu"].offline_device("haswell")
    for batch, side in ((3, 160), (32, 64), (1, 320)):
        for layer in (*networks.resnet50(side), *networks.mobilenet_v1(side)):
            if layer.kind == "conv":
                shapes = (batch, layer.inputs, layer.side, layer.side), layer.weight_shape, layer.outputs
                window = {"stride": layer.stride, "padding": layer.padding, "groups": layer.groups}
                arrays = (np.empty(shape, "float32") for shape in shapes)
                problems += numdnn.capture(functools.partial(step, window=window), *arrays)._problems
        y, saved = numdnn.linear(*(np.zeros(shape, "float32") for shape in ((batch, 64), (100, 64), 100)), save=True)
        ones = np.broadcast_to(np.float32(1), y.shape)  # The gradient of a sum.
        problems += numdnn.capture(functools.partial(numdnn.linear_backward, saved=saved), ones)._problems
    cache.export_to(tmp_path)
    try:
        common, wanted = needs(common_problems("float32")), needs(dict.fromkeys(problems))
    finally:
        cache.export_to(None)
    assert len(wanted) > 10 and [name for key, name in wanted.items() if key not in common] == []


def test_list(command):
    targets = {row["target"]: row["architecture"] for row in json.loads(command("--list", "--json")[1])}
    assert list(targets.values()).count("x86_64") == 7 and {"neon", "sm_90a"} < set(targets)


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        (COPY, [], "--target is required"),
        (COPY, ["--target", "z80"], "their targets are sapphirerapids"),
        (COPY, ["--target", "sm_1"], "such as sm_80"),
        (COPY, ["--target", "neon", "--jobs", "0"], "at least 1"),
        (COPY, ["--target", "neon", "--dtype", "float16"], "--dtype is for the common kernels"),
        (COPY, ["--target", "neon", "--output", "log"], "Not a directory"),
        ("nothing here", ["--target", "neon"], "log has no problems"),
        (f"\n{COPY} colour=green", ["--target", "neon"], "log, line 2: problem transform has no field 'colour'"),
        ("softmax x=float32[8]:[1] y=float32[8]:[1]", ["--target", "neon"], "line 1: problem softmax is inconsistent"),
    ],
)
def test_a_mistake_is_one_line(text, words, message, command, tmp_path):
    (tmp_path / "log").write_text(text)
    status, out, err = command("log", *words)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err
