"""Long plans as CUDA graphs, on the real driver."""

import gc
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import pytest

import numdnn
from numdnn._runtime import state
from numdnn_cuda import replay
from numdnn_cuda.driver import driver

from .test_gpu_streams import HALF_A_SECOND, green_context, new_stream

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

GLOBAL_CAPTURE = 0  # The mode in which other threads can spoil it.


def layers(x, weight):
    """On Hopper its kernels take tensor maps."""
    for _ in range(replay.SHORTEST):
        x = numdnn.conv(x, weight, padding=1, activation="relu")
    return x


def recurrent(x, first, second):
    """It has cooperative launches."""
    for _ in range(replay.SHORTEST // 2):
        x = numdnn.lstm(x, [(first, second, None, None)])[0]
    return x


@pytest.fixture(params=[layers, recurrent])
def case(request, torch):
    """A replay, and a function that draws arguments with the results of the ops one by one."""
    function = request.param
    shapes = [(2, 64, 16, 16), (64, 64, 3, 3)] if function is layers else [(5, 64, 512), (2048, 512), (2048, 512)]
    order = torch.channels_last if function is layers else torch.contiguous_format

    def draw():
        arrays = [torch.randn(shape, device="cuda").half().to(memory_format=order) for shape in shapes]
        arrays[1:] = [0.06 * array for array in arrays[1:]]
        return arrays, function(*arrays)

    torch.manual_seed(0)
    return numdnn.capture(function, *draw()[0]), draw


@pytest.fixture
def made(monkeypatch):
    """A list with an item for each graph that has been made."""
    graphs, make = [], replay._Graph
    monkeypatch.setattr(replay, "_Graph", lambda *arguments: graphs.append(None) or make(*arguments))
    return graphs


def test_queued_runs_keep_their_own_addresses_and_results(case, made, torch):
    run, draw = case
    draws = [draw() for _ in range(12)]
    run(*draws[0][0])
    torch.cuda._sleep(HALF_A_SECOND)
    results = [run(*arrays) for arrays, _ in draws * 3]
    assert all(torch.equal(result, wanted) for result, (_, wanted) in zip(results, draws * 3, strict=True))
    assert len(made) == 1


def test_a_replaced_or_changed_weight_is_noticed(case, made, torch):
    (run, draw), (arrays, wanted), (others, other) = case, case[1](), case[1]()
    assert all(torch.equal(run(*arrays), wanted) for _ in range(20)) and made
    assert torch.equal(run(*others), other)
    fresh, wanted = draw()
    for array, values in zip(others, fresh, strict=True):
        array.copy_(values)
    assert torch.equal(run(*others), wanted)


def test_threads_run_one_plan_while_another_waits_for_the_device(case, torch):
    run, draw = case

    def work(draws):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(run(*arrays), wanted) for arrays, wanted in draws * 10)

    shares = [[draw() for _ in range(3)] for _ in range(4)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(work, draws) for draws in shares]
        while not all(result.done() for result in results):
            torch.cuda.synchronize()
    assert all(result.result() for result in results)


def test_in_the_callers_graph_and_on_a_green_stream(case, torch):
    (run, _), (arrays, wanted), graph = case, case[1](), torch.cuda.CUDAGraph()
    green = torch.cuda.ExternalStream(driver().get("cuGreenCtxStreamCreate", c_void_p, green_context(16), 1, 0))
    torch.cuda.synchronize()
    for stream in (green, own := torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            results = [run(*arrays) for _ in range(3)]
        stream.synchronize()
        assert all(torch.equal(result, wanted) for result in results)
    with torch.cuda.graph(graph, stream=own):
        result = run(*arrays)
    graph.replay()
    assert torch.equal(result, wanted)


def test_a_graphs_whole_life_spoils_no_capture(made, torch):
    x = torch.randn(2, 64, 16, 16, device="cuda").half().to(memory_format=torch.channels_last)
    weight = 0.06 * torch.randn(64, 64, 3, 3, device="cuda").half().to(memory_format=torch.channels_last)
    wanted, outs, stream = layers(x, weight), [torch.zeros_like(x) for _ in range(4)], torch.cuda.Stream()
    held, graph, recorded = [numdnn.capture(layers, x, weight)], c_void_p(), c_void_p(new_stream(blocking=False))

    def work(outs):
        with torch.cuda.stream(stream):
            for out in outs:
                held[0](x, weight, out=out)

    torch.cuda.synchronize()
    work(outs[:1])
    gc.collect()  # Earlier tests' graphs of PyTorch's own would spoil it.
    driver().call("cuStreamBeginCapture_v2", recorded, GLOBAL_CAPTURE)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work, outs[1:]).result()
        held.clear()
        state.calls.clear()
        gc.collect()
    finally:
        status = driver().library.cuStreamEndCapture(recorded, byref(graph))
    torch.cuda.synchronize()
    assert made and not status and all(torch.equal(out, wanted) for out in outs)
