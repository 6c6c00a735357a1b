"""Replay: a long run of launches as one CUDA graph.

The graph is built node by node. Recording it from a stream would be shorter, but while any stream is recorded, another
thread that waits for the device gets an error.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p

from numdnn import OutOfMemoryError

from .context import PER_THREAD_STREAM, Context
from .launch import COOPERATIVE, Launch, Place, Program
from .pool import Allocation

SHORTEST = 8  # Fewer launches cost no more one by one than a graph that has to be updated.
GRAPHS_KEPT, STREAMS_KEPT = 4, 16  # For each stream, and for each plan.
_MISSES_KEPT = 8
_EDGE_TYPES = 12030  # The first driver whose graphs have programmatic dependent launch.
_PLAIN_EDGE, _PROGRAMMATIC_EDGE = 0, 1 | 1 << 16  # CUgraphEdgeData: a port in its first byte, and a type in its third.

Key = tuple[int, ...]  # The addresses of the buffers that the launches use.


class _NodeParameters(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", c_void_p),
        ("unused", c_void_p * 3),
    )


class _Node:
    """A launch as a graph takes it. Its places count the buffers as a key does."""

    def __init__(self, launch: Launch, places: Sequence[Place]) -> None:
        self.launch, shape = launch, launch.configuration
        self._pointers, self._places = (c_uint64 * launch.pointers)(), places[: launch.pointers]
        self._parameters, self._maps = launch.wired(ctypes.addressof(self._pointers), places)
        first = ctypes.addressof(self._parameters)
        self._whole = byref(_NodeParameters(launch.function, shape.grid, shape.block, shape.shared_bytes, first))

    def at(self, key: Key) -> object:
        """Its parameters for those addresses, until the next call. The driver copies them."""
        self._pointers[:] = [key[buffer] + offset for buffer, offset in self._places]
        for index, maps, buffer, offset in self._maps:
            self._parameters[index] = maps[key[buffer] + offset]
        return self._whole


class _Graph:
    """An executable graph, and the addresses that it holds. The driver lets a launch outlast its destruction."""

    def __init__(self, primary: Context, nodes: Sequence[_Node], key: Key) -> None:
        self.key, self._nodes, self._driver = key, nodes, primary.driver

        def owned(create: str, destroy: str, *arguments: object) -> Allocation:
            handle = self._driver.get(create, c_void_p, *arguments)
            return Allocation(handle, functools.partial(primary.destroy, destroy))

        with primary.beside_capture():
            self._source = owned("cuGraphCreate", "cuGraphDestroy", 0)  # An update names one of its nodes.
            source = c_void_p(self._source.address)
            self._handles = [self._add(source, node) for node in nodes]
            self._chain(source)
            self._executable = owned("cuGraphInstantiateWithFlags", "cuGraphExecDestroy", source, c_uint64(0))
        self.handle = c_void_p(self._executable.address)

    def _add(self, source: c_void_p, node: _Node) -> c_void_p:
        driver = self._driver
        handle = c_void_p(driver.get("cuGraphAddKernelNode_v2", c_void_p, source, None, c_size_t(0), node.at(self.key)))
        if node.launch.resident:
            driver.call("cuGraphKernelNodeSetAttribute", handle, COOPERATIVE, (ctypes.c_int * 16)(1))
        return handle

    def _chain(self, source: c_void_p) -> None:
        count = len(self._nodes) - 1
        ends = (c_void_p * count)(*self._handles[:-1]), (c_void_p * count)(*self._handles[1:])
        if self._driver.version < _EDGE_TYPES:
            self._driver.call("cuGraphAddDependencies", source, *ends, c_size_t(count))
        else:
            edges = (_PROGRAMMATIC_EDGE if node.launch.overlaps else _PLAIN_EDGE for node in self._nodes[1:])
            self._driver.call("cuGraphAddDependencies_v2", source, *ends, (c_uint64 * count)(*edges), c_size_t(count))

    def move(self, key: Key, users: Sequence[Sequence[int]]) -> None:
        """Update the nodes that use a buffer which has moved. Launches that are already queued keep their addresses."""
        update = self._driver.library.cuGraphExecKernelNodeSetParams_v2
        for number in set().union(*itertools.compress(users, map(operator.ne, self.key, key))):
            if status := update(self.handle, self._handles[number], self._nodes[number].at(key)):
                self._driver.check(status, "cuGraphExecKernelNodeSetParams")
        self.key = key


class _Lane:
    """One stream's graphs. The launches of a graph wait for each other, so streams share none."""

    def __init__(self, key: Key) -> None:
        self.graphs: list[_Graph] = []
        self.missed = deque([hash(key)], _MISSES_KEPT)


class Replay:
    """A stream's first run goes launch by launch, and its second makes a graph.

    An allocator soon repeats a few sets of addresses, and each set that comes back gets a graph of its own.
    For any other, the graph that is most like it is updated.
    """

    def __init__(self, context: Context, primary: Context, steps: Sequence[tuple[Launch, Sequence[Place]]]) -> None:
        self._context, self._primary, self._steps = context, primary, steps
        self._program = Program(context, steps)
        self._launch = context.driver.library.cuGraphLaunch
        self._buffers = list(dict.fromkeys(buffer for _, places in steps for buffer, _ in places))
        self._key = operator.itemgetter(*self._buffers, self._buffers[0])  # Of one item alone it would give no tuple.
        self._lanes: OrderedDict[object, _Lane] = OrderedDict()
        self._lock = threading.Lock()

    def run(self, addresses: Sequence[int], stream: int) -> None:
        context = self._context
        if not context.is_current():
            with context:
                self.run(addresses, stream)
            return
        # A capture takes no graph, and a graph would run on the whole card, whatever the stream's share.
        if not (context.is_capturing(stream) or context.green_of(stream)):
            with self._lock:
                if graph := self._graph(self._key(addresses), stream):
                    context.driver.check(self._launch(graph.handle, c_void_p(stream)), "cuGraphLaunch")
                    return
        self._program.run(addresses, stream)

    def _graph(self, key: Key, stream: int) -> _Graph | None:
        name = (threading.get_ident(),) if stream == PER_THREAD_STREAM else stream
        if (lane := self._lanes.get(name)) is None:
            self._lanes[name] = _Lane(key)
            if len(self._lanes) > STREAMS_KEPT:
                self._lanes.popitem(last=False)
            return None
        self._lanes.move_to_end(name)
        for graph in lane.graphs:
            if graph.key == key:
                return graph
        try:
            return self._missed(lane, key)
        except OutOfMemoryError:  # A graph takes a little of the card's memory, and launches take none.
            return None

    def _missed(self, lane: _Lane, key: Key) -> _Graph:
        graphs, digest = lane.graphs, hash(key)
        if not graphs or (digest in lane.missed and len(graphs) < GRAPHS_KEPT):
            graph = _Graph(self._primary, self._nodes, key)
        else:
            graph = min(graphs, key=lambda one: sum(map(operator.ne, one.key, key))) if graphs[1:] else graphs[0]
            graphs.remove(graph)  # One that an error leaves half updated is lost.
            with self._primary.beside_capture():
                graph.move(key, self._users)
        lane.missed.append(digest)
        graphs.insert(0, graph)
        return graph

    @functools.cached_property
    def _nodes(self) -> list[_Node]:
        numbers = {buffer: number for number, buffer in enumerate(self._buffers)}
        return [
            _Node(launch, [(numbers[buffer], offset) for buffer, offset in places]) for launch, places in self._steps
        ]

    @functools.cached_property
    def _users(self) -> list[list[int]]:
        """For each address of a key, the nodes that take it."""
        users: dict[int, list[int]] = {buffer: [] for buffer in self._buffers}
        for number, (_, places) in enumerate(self._steps):
            for buffer, _ in places:
                users[buffer].append(number)
        return list(users.values())
