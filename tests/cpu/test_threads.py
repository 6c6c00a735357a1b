"""The thread pool, and how many threads it may have."""

import ctypes.util
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numdnn
from numdnn.backend import Problem
from numdnn_cpu import system

IMAGE = "float32[4,32,1,40,40]:[51200,1,0,1280,32]"
WINDOW = "window=size:1x3x3,before:0x1x1,after:0x1x1"
DENSE, DEPTHWISE = "float32[1,32,32,1,3,3]:[0,288,1,0,96,32]", "float32[32,1,1,1,3,3]:[9,0,0,0,3,1]"
PROBLEMS = {
    "winograd/*/f4": f"conv x={IMAGE} weight={DENSE} y={IMAGE} {WINDOW}",
    "gemm/nhwc/*": f"conv x={IMAGE} weight={DENSE} y={IMAGE} {WINDOW}",
    "gemm/*": f"conv_backward_weight dy={IMAGE} x={IMAGE} dweight={DENSE} {WINDOW}",
    "depthwise/*": f"conv_backward_weight dy={IMAGE} x={IMAGE} dweight={DEPTHWISE} {WINDOW}",
    "depthwise/nhwc/3x*": f"conv_backward_weight dy={IMAGE} x={IMAGE} dweight={DEPTHWISE} {WINDOW}",
    "winograd/*": f"conv_backward_weight dy={IMAGE} x={IMAGE} dweight={DENSE} {WINDOW}",
}

PRELUDE = """
        import os, signal, time, numpy as np, numdnn
        def threads():
            return len(os.listdir("/proc/self/task"))
        def job(size=1 << 22):
            return bool((numdnn.activation(np.full(size, 7, "float32"), "relu6") == 6).all())
"""


# The library is loaded after numdnn's first call, as when a framework is imported late.
OPENMP = """
        import ctypes
        job(100)
        openmp = ctypes.CDLL("libgomp.so.1")
        def parallel_loop():
            openmp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)
        def forked(check):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(0 if check() else 1)
            return os.waitpid(child, 0)[1]
        before = threads()
"""


@pytest.fixture
def with_openmp(python):
    if not ctypes.util.find_library("gomp") or not system.is_no_fork():
        pytest.skip("needs GNU OpenMP, and a process's flags")
    return lambda source, **settings: python(
        PRELUDE + OPENMP + source, **{"NUMDNN_NUM_THREADS": 3, "OMP_NUM_THREADS": 3, **settings}
    )


def function(name):
    return numdnn.backends()["cpu"].function(name)


def runner(problem, device, algorithm):
    """A function that runs the problem on fixed random inputs, and returns the bytes of its result."""
    plan, random = function("plan")(problem, device, algorithm), np.random.default_rng(0)
    inputs = {name: random.standard_normal(tensor.size, "float32") for name, tensor in problem.tensors.items()}

    def run():
        arrays = inputs | {name: np.full_like(inputs[name], np.nan) for name in problem.outputs if name in inputs}
        workspace = device.allocate(plan.workspace, 0)
        device.run(plan.steps, [*(array.ctypes.data for array in arrays.values()), workspace.address], 0)
        assert np.isfinite(arrays[problem.outputs[0]]).all()
        return arrays[problem.outputs[0]].tobytes()

    return run


@pytest.mark.parametrize("algorithm", PROBLEMS)
def test_any_number_of_threads_gives_the_same_bits(algorithm):
    problem = Problem.parse(PROBLEMS[algorithm])
    assert len({runner(problem, function("device")(threads=count), algorithm)() for count in (1, 2, 3, 7)}) == 1


def test_many_callers_share_one_pool():
    run = runner(Problem.parse(PROBLEMS["winograd/*/f4"]), function("device")(threads=3), "winograd/*/f4")
    with ThreadPoolExecutor(8) as callers:
        assert set(callers.map(lambda _: run(), range(200))) == {run()}


def test_workers_start_only_when_a_job_needs_them(python):
    source = """
        before = threads()
        job(100)
        print(threads() - before)
        with numdnn.options(threads=2):
            job()
        print(threads() - before)
        job()
        print(threads() - before)
    """
    assert python(PRELUDE + source, NUMDNN_NUM_THREADS=4).split() == ["0", "1", "3"]


def test_idle_workers_sleep_and_survive_signals(python):
    source = """
        signal.signal(signal.SIGUSR1, lambda *_: None)
        job()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])  # So that a worker receives it.
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGUSR1)
        start = time.process_time()
        time.sleep(0.5)
        print(time.process_time() - start < 0.05, job())
    """
    assert python(PRELUDE + source, NUMDNN_NUM_THREADS=3) == "True True"


def test_a_child_has_workers_of_its_own_even_if_forked_during_a_job(python):
    source = """
        import threading
        job()
        threading.Thread(target=lambda: [job() for _ in iter(int, 1)], daemon=True).start()
        for _ in range(5):
            time.sleep(0.01)
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(0 if job() and threads() == 3 else 1)
            print(os.waitpid(child, 0)[1])
    """
    assert python(PRELUDE + source, NUMDNN_NUM_THREADS=3).split() == ["0"] * 5


@pytest.mark.parametrize(("size", "started"), [(3, 2), (2, 1 + 2), (4, 3 + 2)])
def test_an_openmp_team_serves_only_if_it_has_the_right_size(with_openmp, size, started):
    source = """
        parallel_loop()
        print(all(job() for _ in range(20)), threads() - before)
    """
    assert with_openmp(source, OMP_NUM_THREADS=size) == f"True {started}"


def test_a_team_that_comes_with_too_few_threads_does_all_the_work(with_openmp):
    assert with_openmp("        print(job(), job(), threads() - before)", OMP_THREAD_LIMIT=2) == "True True 1"


def test_a_nested_call_leaves_the_absent_workers_ready(with_openmp):
    source = """
        from numdnn_cpu import openmp as borrowing, workers
        body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: openmp.omp_get_thread_num() or print(job()))
        openmp.GOMP_parallel(body, None, 0, 0)
        (team,) = borrowing._teams.values()
        print(workers.DISMISSED in team._pool._words[workers.RECORD * 2 + workers.STATE :: workers.RECORD])
    """
    assert with_openmp(source).split() == ["True", "False"]


def test_other_callers_start_no_openmp_teams(with_openmp):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as callers:
            print(all(callers.map(job, [1 << 22] * 20)), threads() - before <= 4 + 2)
    """
    assert with_openmp(source) == "True True"


def test_openmp_works_in_a_child_if_only_numdnn_has_used_it(with_openmp):
    source = """
        job()
        print(forked(lambda: job() and parallel_loop() is None), job())
    """
    assert with_openmp(source) == "0 True"


def test_a_child_does_not_wait_for_its_parents_team(with_openmp):
    source = """
        parallel_loop()
        print(forked(job))
    """
    assert with_openmp(source) == "0"


def test_workers_follow_the_callers_floating_point_mode(torch):
    x = np.full(1 << 22, 1e-39, "float32")
    assert numdnn.transform(x, scale=2.0).all()
    try:
        assert torch.set_flush_denormal(True)
        flushed = numdnn.transform(x, scale=2.0)
    finally:
        torch.set_flush_denormal(False)
    assert not flushed.any()


def test_the_affinity_mask_limits_the_threads(python):
    source = f"""
        import os, numdnn
        os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
        print(numdnn.backends()["cpu"].describe()["threads"])
    """
    assert python(source, NUMDNN_NUM_THREADS=None) == "1"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, [1.5]),
        ("0::/", {"cpu.max": "400000 100000"}, [4]),
        ("0::/elsewhere", {}, []),
        (
            "3:cpu,cpuacct:/a\n2:cpuset:/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            [0.5],
        ),
        ("3:cpuacct,cpu:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": "200", "cpu,cpuacct/a/cpu.cfs_period_us": "100"}, [2]),
        ("3:cpuacct,cpu:/docker/a", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, [2]),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, [2]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
    ],
)
def test_quotas_of_both_kinds_of_control_group(membership, files, expected, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(system.quotas(membership, tmp_path)) == expected


@pytest.mark.parametrize("text", ["0", "-2", "many"])
def test_a_bad_thread_count_is_an_error(text, monkeypatch):
    monkeypatch.setenv("NUMDNN_NUM_THREADS", text)
    with pytest.raises(numdnn.DeviceError, match=f"NUMDNN_NUM_THREADS='{text}'"):
        system.default_threads()
