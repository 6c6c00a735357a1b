"""A long plan becomes a CUDA graph, and launches just what it would have one by one."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

import numdnn
from numdnn._runtime import registry
from numdnn.backend import Recipe, Step, Tensor
from numdnn_cuda.kernel import Kernel
from numdnn_cuda.replay import GRAPHS_KEPT, SHORTEST, STREAMS_KEPT
from numdnn_cuda.tensor_map import TensorMap

from .fake_streams import GLOBAL, PER_THREAD

X = Tensor((64, 64), (64, 1), "float16")
INPUT, MAPPED, WEIGHT = range(3)


class Chain:
    """Each launch takes its number, a map and a pointer. Only the first uses INPUT, and only the second MAPPED."""

    def __init__(self, library):
        self.library, self.device = library, registry.device_named("cuda:0")
        library.parameters, kernel = 3, Kernel("any.any", (), 32)
        self.places = [((INPUT, 0), (WEIGHT, 0)), ((-1, 0), (MAPPED, 16))]
        self.places += [((-1, 256 * n), (WEIGHT, 16 * n)) for n in range(2, SHORTEST)]
        launches = [self.device.bind(kernel, (), 1, [n, TensorMap(X, 8), X]) for n in range(SHORTEST)]
        self.steps = list(map(Step, launches, self.places))
        self.run = self.device.prepare(self.steps)

    def expected(self, addresses):
        return [(n, addresses[m] + at, addresses[p] + by) for n, ((p, by), (m, at)) in enumerate(self.places)]

    def check(self, addresses, stream=0):
        """Run, and return the calls that it made."""
        self.library.launches.clear()
        self.library.calls.clear()
        self.run(addresses, stream)
        assert [launch.parameters for launch in self.library.launches] == self.expected(addresses)
        assert {launch.stream for launch in self.library.launches} == {stream}
        return self.library.calls


def at(x=1, mapped=1, weight=1, workspace=1):
    return [x << 12, mapped << 24, weight << 36, workspace << 44]


@pytest.fixture
def chain(machine, monkeypatch):
    monkeypatch.setattr(Kernel, "recipe", lambda *arguments: Recipe("any", "any", lambda: b"12000"))
    return lambda version=13000: Chain(machine(90, version=version))


@pytest.mark.parametrize(("version", "attributes"), [(12000, ()), (12030, (6,))])
def test_the_second_run_makes_a_graph_and_the_third_only_launches_it(chain, version, attributes):
    plan = chain(version)
    assert not plan.check(at())["cuGraphCreate"]
    plan.check(at())
    assert +plan.check(at()) == {"cuCtxGetCurrent": 1, "cuGraphLaunch": 1}
    assert {launch.attributes for launch in plan.library.launches[1:]} == {attributes}


def test_a_miss_updates_only_the_nodes_whose_buffers_moved(chain):
    plan = chain()
    plan.check(at())
    plan.check(at())
    moves = {(2, 1, 1, 1): 1, (2, 2, 1, 1): 1, (2, 2, 1, 2): SHORTEST - 1, (2, 2, 2, 2): SHORTEST - 1}
    assert {move: plan.check(at(*move))["cuGraphExecKernelNodeSetParams_v2"] for move in moves} == moves
    for x in range(3, 200):  # More addresses than a node keeps maps for.
        assert plan.check(at(x, x, 2, 2))["cuGraphExecKernelNodeSetParams_v2"] == 2
    assert len(plan.library.executables) == 1


@pytest.mark.parametrize("period", [2, GRAPHS_KEPT, GRAPHS_KEPT + 2])
def test_addresses_that_come_back_get_a_few_graphs_which_go_with_the_plan(chain, period):
    plan = chain()
    updates = [plan.check(at(workspace=1 + n % period))["cuGraphExecKernelNodeSetParams_v2"] for n in range(5 * period)]
    assert any(updates[-period:]) == (period > GRAPHS_KEPT)
    assert len(plan.library.executables) == min(period, GRAPHS_KEPT)
    del plan.run
    assert not plan.library.executables and not plan.library.graphs


def test_threads_and_streams_share_no_graph(chain):
    plan = chain()

    def work(number):
        stream, addresses = [PER_THREAD, 1 << 33, 2 << 33][number % 3], at(number % 7 + 1, number % 5 + 1)
        plan.run(addresses, stream)
        return [(stream, parameters) for parameters in plan.expected(addresses)]

    with ThreadPoolExecutor(4) as pool:
        expected = [launch for launches in pool.map(work, range(150)) for launch in launches]
    assert sorted((launch.stream, launch.parameters) for launch in plan.library.launches) == sorted(expected)
    assert {len(streams) for streams in plan.library.streams_of.values()} == {1}


def test_passing_streams_leave_a_bounded_number_of_graphs(chain):
    plan = chain()
    for stream in range(1, 3 * STREAMS_KEPT):
        plan.check(at(), stream << 33)
        plan.check(at(), stream << 33)
    assert len(plan.library.executables) == len(plan.library.graphs) == STREAMS_KEPT


def test_a_capture_gets_the_launches_themselves(chain):
    plan = chain()
    stream = plan.library.new_stream()
    for _ in range(3):
        plan.check(at(), stream)
    end = plan.library.capture(stream, GLOBAL)
    assert plan.check(at(), stream)["cuLaunchKernelEx"] == SHORTEST and end()


def test_making_updating_and_dropping_a_graph_spoils_no_other_capture(chain):
    plan = chain()
    captured, other = plan.library.new_stream(), plan.library.new_stream()
    end = plan.library.capture(captured, GLOBAL)
    for x in range(1, 5):
        plan.check(at(x), other)
    del plan.run
    gc.collect()
    assert end() and not plan.library.executables


def test_a_cooperative_launch_stays_one_and_fits_a_green_context(chain):
    plan = chain()
    kernel = Kernel("any.any", (), 32, cooperative=True)
    resident = plan.device.bind_resident(lambda room: (kernel, (), room, [3, TensorMap(X, 8), X]))
    plan.steps[3] = Step(resident, plan.places[3])
    plan.run = plan.device.prepare(plan.steps)
    for stream, blocks in [(0, 20), (plan.library.new_stream(green=plan.library.new_green(8)), 8)]:
        for x in range(1, 4):
            calls = plan.check(at(x), stream)
            assert (plan.library.launches[3].blocks, plan.library.launches[3].attributes) == (blocks, (2,))
        assert calls["cuGraphLaunch"] == (blocks == 20)


def test_a_launch_in_python_splits_the_graph(chain):
    plan, seen = chain(), []
    foreign = Step(lambda stream, address: seen.append((len(plan.library.launches), address)), ((INPUT, 4),))
    run = plan.device.prepare([*plan.steps, foreign, *plan.steps])
    for x in range(1, 4):
        run(at(x), 0)
    assert seen == [((2 * x - 1) * SHORTEST, at(x)[0] + 4) for x in range(1, 4)]
    assert plan.library.calls["cuGraphLaunch"] == 4


def test_a_full_card_runs_without_a_graph(chain):
    plan = chain()
    plan.library.has_room_for_graphs = False
    assert all(plan.check(at())["cuLaunchKernelEx"] for _ in range(3)) and not plan.library.graphs


def test_an_update_that_fails_leaves_no_stale_address(chain):
    plan = chain()
    plan.check(at())
    plan.check(at())
    with pytest.raises(numdnn.DeviceError, match="cuTensorMapEncodeTiled"):
        plan.run([2 << 12, 1, *at()[2:]], 0)  # The first node moves, and the second's map is misaligned.
    plan.check(at())
