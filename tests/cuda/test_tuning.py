"""Tuning on the mock driver, which here also has streams, graphs and events. Each launch takes a microsecond."""

import ctypes
import json
from ctypes import c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p

import pytest

import numdnn
from numdnn import testing
from numdnn._arrays.adapters import LIBRARIES
from numdnn._cli import main
from numdnn._runtime import record, registry
from numdnn._runtime.options import Options
from numdnn._runtime.rehearsal import Rehearsal
from numdnn.testing._calls import calls_of

from .fake_driver import put, require, takes
from .test_limits import names_for

FORBIDDEN_IN_CAPTURE = 900
DESTROYERS = ("cuStreamDestroy_v2", "cuEventDestroy_v2", "cuGraphDestroy", "cuGraphExecDestroy", "cuMemFree_v2")


class Graphs:
    """Adds its functions to a Library. `live` has the handles that are not yet destroyed."""

    def __init__(self, library):
        self.library, self.live, self.capturing, self.clock, self.count = library, {}, {}, 0, 0
        functions = {name: method for name, method in vars(Graphs).items() if name.startswith("cu")}
        functions |= dict.fromkeys(DESTROYERS, Graphs.destroy)
        for name, method in functions.items():
            setattr(library, name, ctypes.CFUNCTYPE(c_int, *method.kinds)(library._entry(self._bound(method))))

    def _bound(self, method):
        def bound(library, *arguments):
            method(self, *arguments)

        bound.__name__, bound.in_context = method.__name__, True
        return bound

    def _create(self, result, value=None):
        self.count += 256  # A handle may serve as an aligned address.
        self.live[self.count] = value
        put(result, self.count)

    @takes(c_void_p)
    def destroy(self, handle):
        del self.live[handle]

    @takes(c_void_p, c_size_t)
    def cuMemAlloc_v2(self, result, nbytes):
        self._create(result)  # It holds packed weights, which no copy touches.

    @takes(c_void_p, c_uint)
    def cuStreamCreate(self, result, flags):
        self._create(result)

    cuEventCreate = cuStreamCreate

    @takes(c_void_p)
    def cuStreamSynchronize(self, stream):
        require(not self.capturing, FORBIDDEN_IN_CAPTURE)

    cuEventSynchronize = cuStreamQuery = cuStreamSynchronize

    @takes(c_void_p, c_void_p)
    def cuStreamIsCapturing(self, stream, result):
        put(result, stream in self.capturing, c_int)

    @takes(c_void_p, c_int)
    def cuStreamBeginCapture_v2(self, stream, mode):
        require(stream in self.live and not self.capturing, FORBIDDEN_IN_CAPTURE)
        self.capturing[stream] = len(self.library.launches)

    @takes(c_void_p, c_void_p)
    def cuStreamEndCapture(self, stream, result):
        launches = self.library.launches[self.capturing.pop(stream) :]
        require(launches and all(launch.stream == stream for launch in launches))
        self._create(result, len(launches))

    @takes(c_void_p, c_void_p, c_uint64)
    def cuGraphInstantiateWithFlags(self, result, graph, flags):
        self._create(result, self.live[graph])

    @takes(c_void_p, c_void_p)
    def cuGraphLaunch(self, graph, stream):
        self.clock += self.live[graph]

    @takes(c_void_p, c_void_p)
    def cuEventRecord(self, event, stream):
        self.live[event] = self.clock

    @takes(c_void_p, c_void_p, c_void_p)
    def cuEventElapsedTime(self, result, start, end):
        put(result, (self.live[end] - self.live[start]) / 1000, c_float)


@pytest.fixture
def graphs(machine):
    return Graphs(machine(90))


def test_a_network_is_tuned_once_and_everything_is_given_back(graphs, capsys):
    def tune():
        assert main(["tune", "--device=cuda", "--network=mobilenet_v1", "--side=32", "--batch=2", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["problems"]

    rows = tune()
    assert {(row["source"], row["device"]) for row in rows} == {("timed", "Pretend, 20 SMs, sm_90a")}
    assert min(min(row["seconds"].values()) for row in rows) == 1e-6
    pool = registry.device_named("cuda:0")._pool
    pool.flush()  # Dropped memory waits for the next allocation.
    assert list(graphs.live) == [pool._follower] and not graphs.library.blocks
    record._record_at.cache_clear()
    graphs.library.launches.clear()
    assert {row["source"] for row in tune()} == {"recorded"} and not graphs.library.launches


def test_every_kind_of_problem_can_be_rehearsed(graphs):
    device = registry.device_named("cuda:0")
    cases = {case.op: case for case in reversed(list(testing.cases())) if case.tiny}.values()
    problems = {p.op: p for case in cases for call in calls_of(case) for p in call.problems}
    assert len(problems) > 25
    for problem in problems.values():
        rehearsal = Rehearsal(problem, device, Options())
        assert list(rehearsal.runs) == names_for(problem, device)
        assert all(min(device.measure(run, 1)) > 0 for run in rehearsal.runs.values())


def test_nothing_is_timed_inside_the_callers_graph(graphs, monkeypatch):
    x, weight, out = (numdnn.empty((n, 64, s, s), "float16", "cuda") for n, s in ((2, 8), (64, 1), (2, 8)))
    monkeypatch.setattr(LIBRARIES[numdnn.Array], "stream", lambda device: lambda: 1 << 20)
    with numdnn.options(tune=True):
        graphs.capturing[1 << 20] = 0
        numdnn.conv(x, weight, out=out)
        assert graphs.library.launches and not graphs.clock and not record.own().entries
        graphs.capturing.clear()
        numdnn.conv(x, weight, out=out)
        assert graphs.clock and record.own().entries


@pytest.mark.filterwarnings("ignore:.*no room")
def test_a_problem_that_does_not_fit_is_explained(graphs, capsys):
    assert main(["tune", "--device=cuda", "--network=mobilenet_v1", "--side=4096", "--batch=16"]) == 1
    assert "no room" in capsys.readouterr().err and not graphs.library.blocks
