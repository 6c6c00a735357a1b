"""On the real driver: scratch memory, finalisers beside a capture, green contexts, and assemblers."""

import ctypes
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint, c_void_p

import numpy as np
import pytest

import numdnn
from numdnn._arrays import lifetime
from numdnn._runtime import registry, state
from numdnn_cuda import nvjitlink
from numdnn_cuda.driver import driver

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

PER_THREAD, HALF_A_SECOND, COUNT = 2, 1_000_000_000, 1 << 20


@pytest.fixture(autouse=True)
def idle(torch, gpu):
    torch.zeros(1, device="cuda")
    gc.collect()
    numdnn.synchronize("cuda")


def new_stream(blocking):
    return driver().get("cuStreamCreate", c_void_p, int(not blocking))


def test_no_two_streams_have_one_identity(gpu):
    identities = [gpu.stream_identity(0), gpu.stream_identity(PER_THREAD)]
    for _ in range(4):
        with ThreadPoolExecutor(1) as pool:
            identities.append(pool.submit(gpu.stream_identity, PER_THREAD).result())
        identities.append(gpu.stream_identity(stream := new_stream(False)))
        driver().call("cuStreamDestroy_v2", c_void_p(stream))
    assert len(set(identities)) == 10 and gpu.stream_identity(PER_THREAD) == identities[1]


def test_threads_replay_on_their_own_streams(torch):
    def chain(x):
        for _ in range(8):
            x = numdnn.activation(x, "relu")
        return x

    def work(x, outs):
        with torch.cuda.stream(torch.cuda.ExternalStream(PER_THREAD)):
            torch.cuda._sleep(HALF_A_SECOND)  # So that both threads' kernels are queued before any runs.
            for out in outs:
                turns.wait(60)
                replay(x, out=out)
        driver().call("cuStreamSynchronize", c_void_p(PER_THREAD))

    inputs = [torch.full((4 * COUNT,), value, device="cuda") for value in (1.0, 2.0)]
    outs, turns = [[torch.zeros_like(x) for _ in range(8)] for x in inputs], threading.Barrier(2)
    replay = numdnn.capture(chain, inputs[0])
    replay(inputs[0], out=outs[0][0])
    torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, inputs, outs))
    assert all(torch.equal(out, x) for x, results in zip(inputs, outs, strict=True) for out in results)


def holder(kind, torch, stream):
    x = numdnn.zeros(100 * COUNT if kind == "large" else COUNT, device="cuda")
    if kind == "loan":
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            return x.to_torch()
    return {
        "constant": lambda: numdnn.constant(x),
        "view": lambda: numdnn.asarray(torch.ones(COUNT, device="cuda")),
        "result": lambda: lifetime.StreamMemory(COUNT, registry.device_named(x.device), stream),
    }.get(kind, lambda: x)()


@pytest.mark.parametrize("kind", ["small", "large", "constant", "view", "loan", "result"])
@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "non-blocking"])
def test_a_finaliser_spoils_no_capture(kind, blocking, torch):
    stream, graph, target, ends = new_stream(blocking), c_void_p(), torch.zeros(4, device="cuda"), {}
    library, handle = driver().library, c_void_p(stream)
    for mode in range(3):
        for elsewhere in (False, True):
            held = [holder(kind, torch, stream)]
            driver().call("cuStreamBeginCapture_v2", handle, mode)
            try:
                library.cuMemsetD32Async(c_void_p(target.data_ptr()), 0, ctypes.c_size_t(4), handle)
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(held.clear).result() if elsewhere else held.clear()
            finally:
                ends[mode, elsewhere] = library.cuStreamEndCapture(handle, byref(graph))
            library.cuGraphDestroy(graph)
            numdnn.synchronize("cuda")
    assert not any(ends.values()), ends
    assert not lifetime._waiting and not lifetime._put_off


def test_a_mark_follows_the_default_stream(torch, gpu):
    torch.cuda._sleep(HALF_A_SECOND)
    passed = gpu.mark(0)
    threading.Event().wait(0.1)
    assert not passed()
    numdnn.synchronize("cuda")
    assert passed()


def test_large_arrays_outlive_their_kernels_and_their_memory_is_reused(torch):
    addresses, x = set(), numdnn.asarray(torch.full((100 * COUNT,), 2.0, device="cuda"))
    numdnn.activation(x, "relu")
    torch.cuda._sleep(HALF_A_SECOND)
    for _ in range(40):
        x = numdnn.activation(x, "relu")
        addresses.add(x._address)
    assert (x.to_torch() == 2).all() and len(addresses) < 10


def green_context(multiprocessors):
    whole, part, groups = (c_uint * 36)(), (c_uint * 36)(), c_uint(1)
    driver().call("cuDeviceGetDevResource", 0, whole, 1)
    driver().call("cuDevSmResourceSplitByCount", part, byref(groups), whole, None, 0, multiprocessors)
    description = c_void_p(driver().get("cuDevResourceGenerateDesc", c_void_p, part, 1))
    return c_void_p(driver().get("cuGreenCtxCreate", c_void_p, description, 0, 1))


def step(x, *weights):
    (y, _), saved = numdnn.lstm(x, [(*weights, None, None)], save=True)
    return y, numdnn.lstm_backward(y, saved).x


@pytest.fixture(params=[64, 512], ids="{} units".format)
def layer(request, torch):
    """Its arrays, and its results on the whole card."""
    torch.manual_seed(0)
    shapes = (5, 64, 32), (4 * request.param, 32), (4 * request.param, request.param)
    arrays = [(0.1 * torch.randn(shape, device="cuda")).half() for shape in shapes]
    return arrays, [result.cpu() for result in step(*arrays)]


def test_a_recurrent_layer_on_a_green_contexts_stream(layer, torch):
    arrays, expected = layer
    stream = torch.cuda.ExternalStream(driver().get("cuGreenCtxStreamCreate", c_void_p, green_context(16), 1, 0))
    with torch.cuda.stream(stream):
        results = step(*arrays)
    stream.synchronize()
    assert all(torch.equal(result.cpu(), wanted) for result, wanted in zip(results, expected, strict=True))


def test_a_recurrent_layer_in_a_graph(layer, torch):
    (arrays, expected), graph = layer, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(*arrays)
    graph.replay()
    assert all(torch.equal(result.cpu(), wanted) for result, wanted in zip(results, expected, strict=True))


def test_a_recurrent_layer_in_the_threads_green_context(layer):
    arrays, expected = [numdnn.asarray(array) for array in layer[0]], layer[1]
    driver().call("cuCtxPushCurrent_v2", c_void_p(driver().get("cuCtxFromGreenCtx", c_void_p, green_context(16))))
    try:
        results = [result.to_numpy("cpu") for result in step(*arrays)]
    finally:
        driver().get("cuCtxPopCurrent_v2", c_void_p)
    assert all(np.array_equal(result, wanted) for result, wanted in zip(results, expected, strict=True))


def test_a_recurrent_layer_without_cooperative_launches(layer, torch, gpu, monkeypatch):
    arrays, expected = layer
    monkeypatch.setitem(vars(gpu), "_room", 0)
    state.calls.clear()
    try:
        assert all(torch.equal(result.cpu(), wanted) for result, wanted in zip(step(*arrays), expected, strict=True))
    finally:
        state.calls.clear()


@pytest.mark.parametrize("others", ["installed", "none"])
def test_a_broken_nvjitlink_is_passed_over(others, python, tmp_path):
    path = tmp_path / nvjitlink._WHEELS[driver().version // 1000]
    path.parent.mkdir(parents=True)
    path.write_bytes(b"not a library" * 9)
    program = f"""
        import sys, types, numpy, numdnn, numdnn_cuda
        from numdnn_cuda import nvjitlink
        nvjitlink.sys = types.SimpleNamespace(path=[{str(tmp_path)!r}, *(sys.path if {others == "installed"} else [])])
        y = numdnn.activation(numdnn.asarray(numpy.array([-1, 2], "float32"), "cuda"), "relu")
        print(y.to_numpy("cpu"), numdnn_cuda.Backend().describe()["cuda:0"])
    """
    printed = python(program, NUMDNN_CACHE_DIR=tmp_path / "cache")
    assert printed.startswith("[0. 2.]") and (others == "installed" or "assembled by the driver" in printed)
