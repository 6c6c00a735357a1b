"""When candidates are timed, on what, and which of them then runs."""

import json

import numpy as np
import pytest

import numdnn
from numdnn._arrays.host import raw_view
from numdnn._numbers import decode
from numdnn._runtime.tuning import race, winner
from numdnn.backend.problems.elementwise import Zero

X = np.ones((1, 2, 3, 3), np.float32)
WEIGHT = np.ones((2, 2, 1, 1), np.float32)


def chosen(toy, x=X, weight=WEIGHT, **options):
    with numdnn.options(**options):
        numdnn.conv(x, weight)
    return toy.ran[-1]


def test_a_second_process_uses_the_result_and_times_nothing(toy_folder, python):
    program = """
        import sys, numpy, numdnn
        toy = numdnn.backends()["toy"]
        with numdnn.options(tune={}):
            numdnn.softmax(numpy.ones(3))
        print(toy.ran[-1], toy.device.measured > 0, "numdnn._runtime.tuning" in sys.modules, "numba" in sys.modules)
    """
    assert python(program.format(None)) == "toy/first False False False"
    assert python(program.format(True)) == "toy/fast True True False"
    assert {python(program.format(tune)) for tune in (True, False, None)} == {"toy/fast False False False"}


def test_a_linear_layer_follows_the_lines_of_its_convolution(toy, lines):
    """That is how 0.1.0 recorded it."""
    x, weight = np.ones((1, 5, 3), np.float32), np.ones((4, 3), np.float32)
    with numdnn.options(tune=True):
        numdnn.conv_backward(*numdnn.conv(x, weight[..., None], channel_axis=-1, save=True))
    assert [line["problem"].split()[0] for line in lines()] == ["conv", "conv_backward_input", "conv_backward_weight"]
    toy.ran.clear()
    numdnn.linear_backward(*numdnn.linear(x, weight, save=True))
    assert toy.ran == ["toy/fast"] * 3


def test_false_times_nothing_even_inside_true(toy, path):
    with numdnn.options(tune=True):
        assert chosen(toy, tune=False) == "toy/first"
    assert not toy.device.measured and not path.exists()


def test_a_call_that_was_planned_before_takes_up_the_result(toy):
    assert [chosen(toy), chosen(toy, tune=True), chosen(toy)] == ["toy/first", "toy/fast", "toy/fast"]


def test_a_forced_algorithm_overrides_the_record_and_leaves_it(toy, lines):
    assert chosen(toy, tune=True, algorithm="toy/slow") == "toy/slow" and not lines()
    assert [chosen(toy, tune=True), chosen(toy, algorithm="*"), chosen(toy)] == ["toy/fast", "toy/first", "toy/fast"]


def test_the_callers_buffers_are_touched_once(toy, normal):
    x, out, mean, variance = normal(8, 3), np.ones((8, 3), np.float32), np.zeros(3, np.float32), np.ones(3, np.float32)
    with numdnn.options(tune=True):
        numdnn.transform(x, out=out, accumulate=True)
        numdnn.batch_norm(x, mean, variance, training=True)
    assert toy.device.measured and toy.ran[-1] == "toy/fast"
    assert np.array_equal(out, x + 1)
    np.testing.assert_allclose(mean, 0.1 * x.mean(0), rtol=1e-5)


@pytest.mark.parametrize("change", ["device", "dtype", "layout", "precision", "kernel version", "candidate"])
def test_any_change_to_the_key_is_a_miss(change, toy, restart, lines):
    chosen(toy, tune=True)
    restart()
    call = {
        "dtype": {"x": np.float16(X), "weight": np.float16(WEIGHT)},
        "layout": {"x": np.ones((1, 3, 3, 2), np.float32).transpose(0, 3, 1, 2)},
        "precision": {"precision": "strict"},
    }.get(change, {})
    if change == "device":
        toy.device.model = "Toy 2"
    elif change == "kernel version":
        toy.kernel_version = 2
    elif change == "candidate":
        del toy.seconds["toy/fast"]
    toy.seconds["toy/slow"] = 1e-3
    assert [chosen(toy, **call), chosen(toy, tune=True, **call)] == ["toy/first", "toy/slow"]
    assert [line["algorithm"] for line in lines()] == ["toy/fast", "toy/slow"]


def test_the_thread_count_and_real_numbers_are_no_part_of_the_key(toy, lines):
    for threads, momentum in ((1, 0.5), (2, 0.25), (None, 0.1)):
        with numdnn.options(tune=True, threads=threads):
            numdnn.batch_norm(X, np.zeros(2, np.float32), np.ones(2, np.float32), training=True, momentum=momentum)
    assert len(lines()) == 1


def test_a_cpus_variant_is_part_of_its_identity_and_a_target_has_its_own():
    cpu = numdnn.backends()["cpu"]
    make, variants = cpu.function("device"), cpu.describe()["supported variants"].split(", ")
    identities = {make(variant, threads).identity for variant in variants for threads in (1, 3)}
    assert len(identities) == len(variants)
    assert not identities & {cpu.offline_device(variant).identity for variant in variants}


def test_nothing_is_timed_while_a_graph_is_captured(toy, path):
    toy.before = lambda name, problem, planner: problem.op == "conv" and planner.run(Zero(y=problem.y))
    toy.device.capturing = True
    assert chosen(toy, tune=True) == "toy/first"
    assert toy.ran == ["toy/first"] * 2 and not toy.device.measured and not path.exists()
    toy.device.capturing = False
    assert chosen(toy, tune=True) == "toy/fast"
    toy.device.capturing = True
    assert chosen(toy, tune=True, threads=1) == "toy/fast"


def test_included_problems_are_tuned_and_only_the_final_plan_is_logged(toy, lines, monkeypatch, capsys):
    toy.before = lambda name, problem, planner: problem.op == "conv" and planner.run(Zero(y=problem.y))
    monkeypatch.setenv("NUMDNN_LOG", "1")
    chosen(toy, tune=True)
    assert toy.ran[-2:] == ["toy/fast"] * 2
    assert [line["problem"].split()[0] for line in lines()] == ["zero", "conv"]
    logged = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in logged] == ["timed", "timed", "conv", "zero"]


def test_a_capture_tunes_at_its_first_replay(toy):
    with numdnn.options(tune=True):
        replay = numdnn.capture(numdnn.softmax, X)
    assert not toy.device.measured
    replay(X)
    assert toy.ran[-1] == "toy/fast"


@pytest.mark.parametrize(("prepare", "expected"), [(numdnn.constant, "toy/fast"), (np.asarray, "toy/first")])
def test_packing_is_timed_only_where_each_call_would_do_it(prepare, expected, toy):
    def pack(name, problem, planner):
        if name == "toy/fast":
            room = planner.scratch((1,), "float32")
            planner.pack(problem.weight, "toy", room, lambda _: planner.launch(lambda stream: toy.spend(1)))

    toy.before = pack
    assert chosen(toy, weight=prepare(WEIGHT), tune=True) == expected


def test_scratch_data_is_finite_varied_and_laid_out_as_the_callers(toy, normal):
    seen = {}

    def inspect(name, problem, planner):
        def launch(stream, *addresses):
            for (field, tensor), address in zip(problem.tensors.items(), addresses, strict=True):
                seen.setdefault((problem.op, field), (address, decode(raw_view(tensor, address), tensor.dtype)))

        planner.launch(launch, *problem.tensors.values())

    weights, x = [[normal(4, 4), normal(4, 4), None, None]], normal(1 + 3 * 70000)[1:].reshape(3, -1)[::-1]
    _, saved = numdnn.max_pool(normal(1, 2, 6, 6), 3, padding=1, save=True)
    toy.before = inspect
    with numdnn.options(tune=True):
        numdnn.activation(x, "relu")
        numdnn.batch_norm(np.float16(X), np.zeros(2, np.float32), np.ones(2, np.float32))
        numdnn.rnn(normal(5, 2, 4), weights, lengths=np.array([1, 2]))
        numdnn.max_pool_backward(normal(1, 2, 2, 2), saved)
    del seen["max_pool", "y"]  # The pool that makes the indices discards it.
    assert not [name for name, (_, values) in seen.items() if not np.isfinite(values).all()]
    address, values = seen["map", "inputs.0"]
    assert address % 8 == 4 and values.std() > 0.5
    assert (seen["batch_norm", "running_var"][1] > 0).all() and (seen["recur", "lengths"][1] >= 5).all()
    taps = seen["max_pool_backward", "indices"][1]
    assert taps.max() < 9 and set(taps[..., 0, 0].flat) <= {4, 5, 7, 8}  # The corner's other taps are padding.


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize(("prepare", "silent"), [(numdnn.constant, [3, 7]), (np.asarray, [])])
def test_inference_is_timed_with_a_quarter_of_the_channels_zero(axes, prepare, silent, toy):
    seen = []

    def inspect(name, problem, planner):
        planner.launch(lambda stream, x: seen.append(raw_view(problem.x, x).any(axis=(0, 2, 3, 4))), problem.x)

    weight, toy.before = prepare(np.ones((1, 8, 1, 1), np.float32)), inspect
    x = np.ones((2, 8, 70, 70), np.float32).transpose(axes).copy().transpose(np.argsort(axes))
    chosen(toy, x, weight, tune=True)
    assert list(np.flatnonzero(~seen[0])) == silent


def test_a_candidate_that_cannot_be_built_is_left_out(toy, lines):
    def refuse(name, problem, planner):
        if name == "toy/fast":
            raise numdnn.UnsupportedError("too many blocks")

    toy.before = refuse
    assert chosen(toy, tune=True) == "toy/first"
    assert list(lines()[0]["seconds"]) == ["toy/first", "toy/slow"]


def test_with_no_room_to_tune_the_call_still_runs(toy, path):
    def allocate(nbytes, stream):
        raise numdnn.OutOfMemoryError("full")

    toy.device.allocate = allocate
    with pytest.warns(UserWarning, match="no room to tune"):
        assert chosen(toy, tune=True) == "toy/first"
    assert not path.exists()


def test_the_shipped_record_lies_under_the_users(toy, toy_folder, path, restart, lines):
    chosen(toy, tune=True)
    (line,) = lines()
    shipped = path.rename(toy_folder / "tuning.jsonl")
    restart()
    assert chosen(toy, tune=True) == "toy/fast" and not toy.device.measured and not path.exists()
    for own, expected in (("toy/slow", "toy/slow"), ("toy/gone", "toy/fast")):
        path.write_text(json.dumps(line | {"algorithm": own}))
        restart()
        assert chosen(toy) == expected
    assert json.loads(shipped.read_text()) == line
    path.write_text(json.dumps(line | {"algorithm": "toy/gone", "forced": True}))
    restart()
    with pytest.warns(UserWarning, match="forces 'toy/gone', which is no candidate"):
        assert chosen(toy) == "toy/fast"


def test_pytorchs_benchmark_flag_tunes_a_converted_model_and_its_gradients(torch, toy, lines, monkeypatch):
    import numdnn.torch

    model, x = numdnn.torch.convert(torch.nn.Conv2d(2, 2, 1, bias=False)), torch.ones(1, 2, 3, 3)
    model(x)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with numdnn.options(tune=False):
        model(x).sum().backward()
    assert not toy.device.measured
    model(x).sum().backward()
    assert {"conv", "conv_backward_weight"} <= {line["problem"].split()[0] for line in lines()}
    assert toy.ran[-1] == "toy/fast"


@pytest.mark.parametrize(
    ("rival", "expected"),
    [
        ([0.9] * 7, "rival"),
        ([0.97] * 7, "first"),
        ([0.9, 0.9, 5, 0.9, 0.9, 0.9, 0.9], "rival"),
        ([0.5, 1.1, 0.5, 1.1, 0.5, 1.1, 0.5], "first"),
    ],
)
def test_the_first_guess_stays_unless_another_is_clearly_faster(rival, expected):
    assert winner({"first": [1.0] * 7, "rival": rival}) == expected


def test_one_undisturbed_round_keeps_the_first_guess():
    assert winner({"first": [9, 9, 9, 1, 9, 9, 9], "rival": [2] * 7}) == "first"


@pytest.mark.parametrize("slowing", [1.03, 1 / 1.03])
def test_drift_and_a_cold_start_decide_nothing(slowing, toy):
    def run(stream):
        toy.spend(0.01 * slowing**toy.device.measured * (100 if toy.device.measured == 1 else 1))

    times = race({"first": run, "same": run, "again": run}, toy.device)
    assert winner(times) == "first" and max(times["first"]) < 0.1


@pytest.mark.parametrize(
    ("seconds", "rounds"),
    [((1, 1, 1.5), [3, 3, 3]), ((1, 0.9, 1), [7, 7, 3]), ((1, 0.2, 0.5), [7, 7, 3]), ((1, 0.9, 5), [7, 7, 1])],
)
def test_a_candidate_that_cannot_win_retires(seconds, rounds, toy):
    times = race({name: lambda stream, s=s: toy.spend(s) for name, s in zip("abc", seconds, strict=True)}, toy.device)
    assert [len(own) for own in times.values()] == rounds
