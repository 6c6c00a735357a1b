"""On a real GPU: the case table with every candidate, streams, graphs, threads and huge arrays."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import numdnn
from numdnn import testing

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

CASES = [pytest.param(case, id=case.name, marks=[] if case.tiny else pytest.mark.heavy) for case in testing.cases()]


@pytest.mark.parametrize("case", CASES)
def test_every_candidate(case, pytestconfig, monkeypatch):
    if pytestconfig.getoption("once"):  # The other calls launch the same kernels, so they show a sanitizer nothing.
        case = replace(case, exact=False)
        monkeypatch.setattr("numdnn.testing._runner._repeat", lambda *arguments: [])
    testing.verify(case, "cuda", backend="cuda")


def layer(torch, seed):
    """Small integers, so that every algorithm gives the same bits."""
    torch.manual_seed(seed)
    x, weight = (torch.randint(-1, 2, shape, device="cuda").half() for shape in ((4, 64, 14, 14), (64, 64, 3, 3)))
    return x.contiguous(memory_format=torch.channels_last), weight


def expected(torch, x, weight):
    return torch.nn.functional.conv2d(x.cpu().double(), weight.cpu().double(), padding=1).relu().half().cuda()


@pytest.mark.parametrize("keep", [lambda weight: weight, numdnn.constant], ids=["ordinary", "constant"])
def test_ops_and_replays_run_inside_the_callers_graph(torch, keep):
    (x, weight), (later, _) = layer(torch, 0), layer(torch, 1)
    kept = keep(weight)
    replay = numdnn.capture(lambda x: numdnn.activation(numdnn.conv(x, kept, padding=1), "relu"), x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Nothing has been planned or packed yet.
        results = numdnn.conv(x, kept, padding=1, activation="relu"), replay(x)
    x.copy_(later)
    graph.replay()
    assert all(torch.equal(result, expected(torch, later, weight)) for result in (*results, replay(x)))


def test_threads_share_a_plan_and_no_workspace(torch):
    def work(pair):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [numdnn.conv(*pair, padding=1, activation="relu") for _ in range(20)]
            torch.cuda.current_stream().synchronize()
        return results

    pairs = [layer(torch, seed) for seed in range(8)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        for pair, results in zip(pairs, list(pool.map(work, pairs)), strict=True):
            wanted = expected(torch, *pair)
            assert all(torch.equal(result, wanted) for result in results)


def test_a_new_thread_needs_no_context_of_its_own():
    x = numdnn.asarray(np.array([-1, 2], np.float32), "cuda")
    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(numdnn.activation, x, "relu").result()
    assert np.asarray(numdnn.asarray(y, "cpu")).tolist() == [0, 2]


def test_the_driver_alone_can_assemble_and_a_warm_start_imports_no_numba(python, tmp_path):
    program = """
        import sys, numpy, numdnn
        from numdnn_cuda import nvjitlink
        nvjitlink.installed = lambda major: ()
        x = numdnn.asarray(numpy.ones((1, 4, 4, 64), "float16"), "cuda")
        y = numdnn.conv(x, numdnn.asarray(numpy.ones((64, 64, 1, 1), "float16"), "cuda"), channel_axis=-1)
        print(numpy.unique(numdnn.asarray(y, "cpu")), "numba" in sys.modules)
    """
    assert [python(program, NUMDNN_CACHE_DIR=tmp_path) for _ in "ab"] == ["[64.] True", "[64.] False"]


def test_running_out_of_memory_leaves_the_device_usable():
    with pytest.raises(numdnn.OutOfMemoryError):
        numdnn.empty(2**46, "uint8", "cuda")
    assert not np.asarray(numdnn.asarray(numdnn.zeros(5, device="cuda"), "cpu")).any()


@pytest.mark.heavy
def test_more_than_2_to_the_31_elements(torch):
    """The last images of a huge batch come out as they do alone."""
    torch.manual_seed(0)
    x = torch.empty(2**11 + 2, 128, 128, 64, device="cuda", dtype=torch.float16).random_(3).permute(0, 3, 1, 2)
    dense, depthwise = (torch.ones(shape, device="cuda").half() for shape in ((64, 64, 1, 1), (64, 1, 3, 3)))
    ones = torch.ones(64, device="cuda")
    for op in (
        lambda x: numdnn.conv(x, dense),
        lambda x: numdnn.conv(x, depthwise, padding=1, groups=64),
        lambda x: numdnn.max_pool(x, 3, stride=1, padding=1),
        lambda x: numdnn.batch_norm(x, ones, ones),
        lambda x: numdnn.softmax(x, 1),
        lambda x: numdnn.activation(x, "tanh"),
        lambda x: numdnn.transform(x, order="channels_first"),
    ):
        assert torch.equal(op(x)[-2:], op(x[-2:]))
