"""The fake driver's graphs of kernels, with the rules that cuda.h gives them."""

import copy
import ctypes
import struct
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass

from .fake_streams import UNSUPPORTED, put, require, takes

OUT_OF_MEMORY, COOPERATIVE, PROGRAMMATIC = 2, 2, 6


@dataclass
class Node:
    blocks: int
    values: tuple
    attributes: tuple = ()
    follows: int = 0


class Graphs:
    """A launch of a graph is recorded as the launches of its nodes. A programmatic edge shows as that attribute."""

    def __init__(self):
        self.graphs, self.executables, self.has_room_for_graphs = {}, {}, True
        self.streams_of = {}  # Where each executable has run.

    def _node(self, parameters):
        function, *shape, shared, values, extra, _, _ = struct.unpack("P7I4P", ctypes.string_at(parameters, 72))
        require(all(shape) and shared <= self._own(function)["shared"] and not extra)
        return Node(shape[0], self._values(values))

    @takes(c_void_p, c_uint)
    def cuGraphCreate(self, result, flags):
        put(result, handle := next(self._handles))
        self.graphs[handle] = {}

    @takes(c_void_p)
    def cuGraphDestroy(self, graph):
        self._unsafe()
        del self.graphs[graph]

    @takes(c_void_p, c_void_p, c_void_p, c_size_t, c_void_p)
    def cuGraphAddKernelNode_v2(self, result, graph, dependencies, count, parameters):
        require(not count and not self.thread_green)  # The node would go with it.
        put(result, handle := next(self._handles))
        self.graphs[graph][handle] = self._node(parameters)

    @takes(c_void_p, c_int, c_void_p)
    def cuGraphKernelNodeSetAttribute(self, handle, which, value):
        require(which == COOPERATIVE and c_int.from_address(value).value == 1)
        next(nodes for nodes in self.graphs.values() if handle in nodes)[handle].attributes += (which,)

    @takes(c_void_p, c_void_p, c_void_p, c_size_t)
    def cuGraphAddDependencies(self, graph, firsts, thens, count):
        for first, then in zip(*((c_uint64 * count).from_address(ends) for ends in (firsts, thens)), strict=True):
            self.graphs[graph][then].follows = first

    @takes(c_void_p, c_void_p, c_void_p, c_void_p, c_size_t)
    def cuGraphAddDependencies_v2(self, graph, firsts, thens, edges, count):
        require(self.version >= 12030)
        Graphs.cuGraphAddDependencies(self, graph, firsts, thens, count)
        for number, then in enumerate((c_uint64 * count).from_address(thens)):
            if any(edge := ctypes.string_at(edges + 8 * number, 8)):
                require(edge == bytes([1, 0, 1, 0, 0, 0, 0, 0]) and self.capabilities[self._ordinal] >= 90)
                self.graphs[graph][then].attributes += (PROGRAMMATIC,)

    @takes(c_void_p, c_void_p, c_uint64)
    def cuGraphInstantiateWithFlags(self, result, graph, flags):
        self._unsafe()
        require(self.has_room_for_graphs, OUT_OF_MEMORY)
        nodes = self.graphs[graph]
        require([node.follows for node in nodes.values()] == [0, *nodes][:-1])
        put(result, handle := next(self._handles))
        self.executables[handle] = graph, copy.deepcopy(nodes)

    @takes(c_void_p)
    def cuGraphExecDestroy(self, executable):
        self._unsafe()
        del self.executables[executable]

    @takes(c_void_p, c_void_p, c_void_p)
    def cuGraphExecKernelNodeSetParams_v2(self, executable, handle, parameters):
        self._unsafe()
        graph, nodes = self.executables[executable]
        require(handle in self.graphs[graph])
        nodes[handle].values = self._node(parameters).values

    @takes(c_void_p, c_void_p)
    def cuGraphLaunch(self, executable, handle):
        stream = self._stream(handle)
        self._spoil([stream.capture] if stream.capture else [], UNSUPPORTED)
        self.streams_of.setdefault(executable, set()).add(stream.identity)
        for node in self.executables[executable][1].values():
            self._run(node.blocks, handle, node.attributes, node.values)
