"""A stand-in for libcuda that runs no kernel, and refuses what the driver's manual forbids.

Its functions are called through ctypes, so an argument of the wrong width arrives as it would in the real one.
"""

import collections
import ctypes
import itertools
import struct
import threading
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import NamedTuple

from .fake_graphs import Graphs
from .fake_streams import IMPLICIT, INVALID_VALUE, Refused, Streams, put, require, takes

OUT_OF_MEMORY, INVALID_IMAGE, INVALID_CONTEXT, UNSUPPORTED_AFFINITY, TOO_LARGE, UNKNOWN = 2, 200, 201, 224, 720, 999
# Kilobytes of shared memory for one block, by compute capability. From the programming guide.
SHARED = {52: 48, 60: 48, 61: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
MULTIPROCESSORS, MEMORY = 20, 1 << 30


class Launched(NamedTuple):
    ordinal: int
    blocks: int
    stream: int
    attributes: tuple
    parameters: tuple  # The first eight bytes of each, as many as `Library.parameters` says.


def read(address, kind, count):
    return list((kind * count).from_address(address))


class Library(Streams, Graphs):
    """What `ctypes.CDLL` would return. A GPU's primary context is `context(ordinal)`, and its memory is the host's."""

    def __init__(self, capabilities, version=13000):
        Streams.__init__(self)
        Graphs.__init__(self)
        self.cooperates, self.affinity, self.loads_later_minors = True, 0, True
        self.freed = {}  # The launches that each address's release follows.
        self._greens, self._graphs_own, self._spent = {}, set(), []
        self.capabilities, self.version, self.init_status = capabilities, version, 0
        self.calls, self.launches, self.blocks, self.parameters = collections.Counter(), [], {}, 0
        self._current, self._handles, self._objects = {}, itertools.count(1 << 40), {}
        for name, method in (vars(Streams) | vars(Graphs) | vars(Library)).items():
            if name.startswith("cu"):
                setattr(self, name, ctypes.CFUNCTYPE(c_int, *method.kinds)(self._entry(method)))

    def _entry(self, method):
        def entry(*arguments):
            self.calls[method.__name__] += 1
            try:
                require(self.thread_context or not method.in_context, INVALID_CONTEXT)
                method(self, *(argument or 0 for argument in arguments))
            except Refused as refusal:
                return refusal.args[0]
            except Exception:  # ctypes would print it, and report success.
                return UNKNOWN
            return 0

        return entry

    @staticmethod
    def context(ordinal):
        return (1 << 36) + ordinal

    @property
    def thread_context(self):
        return self._current.get(threading.current_thread(), 0)

    def new_green(self, multiprocessors):
        """A green context on the first GPU. The handle also serves as its context."""
        self._greens[handle := next(self._handles)] = multiprocessors
        return handle

    @property
    def thread_green(self):
        return self.thread_context if self.thread_context in self._greens else 0

    @property
    def _ordinal(self):
        return 0 if self.thread_green else self.thread_context - self.context(0)

    def _create(self, result, **facts):
        put(result, handle := next(self._handles))
        self._objects[handle] = {"ordinal": self._ordinal, **facts}

    def _own(self, handle):
        require(self._objects[handle]["ordinal"] == self._ordinal, INVALID_CONTEXT)
        return self._objects[handle]

    def _holder(self, address):
        spans = ((start, len(block) - 256, ordinal) for start, (block, ordinal) in self.blocks.items())
        return next((ordinal for start, size, ordinal in spans if start <= address < start + size), None)

    @takes(c_void_p, in_context=False)
    def cuDriverGetVersion(self, result):
        put(result, self.version, c_int)

    @takes(c_uint, in_context=False)
    def cuInit(self, flags):
        require(not self.init_status, self.init_status)

    @takes(c_int, c_void_p, in_context=False)
    def cuGetErrorName(self, status, result):
        pass

    @takes(c_int, c_void_p, in_context=False)
    def cuGetErrorString(self, status, result):
        pass

    @takes(c_void_p, in_context=False)
    def cuDeviceGetCount(self, result):
        put(result, len(self.capabilities), c_int)

    @takes(c_void_p, c_int, in_context=False)
    def cuDeviceGet(self, result, ordinal):
        put(result, ordinal, c_int)

    @takes(c_void_p, c_int, c_int, in_context=False)
    def cuDeviceGetName(self, result, length, device):
        ctypes.memmove(result, b"Pretend\0", 8)

    @takes(c_void_p, c_int, c_int, in_context=False)
    def cuDeviceGetAttribute(self, result, which, device):
        major, minor = divmod(self.capabilities[device], 10)
        put(result, {16: MULTIPROCESSORS, 75: major, 76: minor, 95: self.cooperates, 115: 1}[which], c_int)

    @takes(c_void_p, c_int, in_context=False)
    def cuDevicePrimaryCtxRetain(self, result, device):
        put(result, self.context(device))

    @takes(c_void_p, in_context=False)
    def cuCtxGetCurrent(self, result):
        put(result, self.thread_context)

    @takes(c_void_p, in_context=False)
    def cuCtxSetCurrent(self, context):
        self._current[threading.current_thread()] = context

    @takes(c_void_p)
    def cuCtxGetDevice(self, result):
        put(result, self._ordinal, c_int)

    @takes(c_void_p, c_int)
    def cuCtxGetExecAffinity(self, result, kind):
        require(self.affinity and kind == 0, UNSUPPORTED_AFFINITY)
        put(result + 4, self.affinity, c_uint)

    @takes(c_void_p, c_void_p, c_int, in_context=False)
    def cuGreenCtxGetDevResource(self, green, result, kind):
        require(kind == 1)
        ctypes.memmove(result, struct.pack("i92xI44x", kind, self._greens[green]), 144)

    @takes(c_void_p, c_void_p)
    def cuMemPoolCreate(self, result, properties):
        require(read(properties, c_int, 22) == [1, 0, 1, self._ordinal, *[0] * 18])
        self._create(result)

    @takes(c_void_p, c_int, c_void_p)
    def cuMemPoolSetAttribute(self, pool, which, value):
        self._own(pool)

    def _allocate(self, result, nbytes):
        require(nbytes <= MEMORY, OUT_OF_MEMORY)
        block = ctypes.create_string_buffer(nbytes + 256)
        put(result, start := ctypes.addressof(block) + -ctypes.addressof(block) % 256)
        self.blocks[start] = block, self._ordinal
        return start

    def _free(self, address, after):
        block, ordinal = self.blocks.pop(address)
        require(ordinal == self._ordinal)
        self.freed[address] = after
        self._spent.append(block)  # So that no address comes twice.

    @takes(c_void_p, c_size_t)
    def cuMemAlloc_v2(self, result, nbytes):
        self._unsafe()
        self._allocate(result, nbytes)

    @takes(c_void_p)
    def cuMemFree_v2(self, address):
        """It waits for every stream, the default one too."""
        self._unsafe()
        self._spoil(self._captures(blocking=True), IMPLICIT)
        self._free(address, range(len(self.launches)))

    @takes(c_void_p, c_size_t, c_void_p, c_void_p)
    def cuMemAllocFromPoolAsync(self, result, nbytes, pool, stream):
        self._own(pool)
        if self._queue(stream).capture:
            self._graphs_own.add(self._allocate(result, nbytes))
        else:
            self._unsafe()
            self._allocate(result, nbytes)

    @takes(c_void_p, c_void_p)
    def cuMemFreeAsync(self, address, handle):
        stream = self._queue(handle)
        if not stream.capture:
            self._unsafe()
        elif address not in self._graphs_own:
            self._spoil([stream.capture], INVALID_VALUE)
        self._free(address, stream.after)

    @takes(c_void_p, c_int, c_void_p, in_context=False)
    def cuPointerGetAttribute(self, result, which, address):
        require(self._holder(address) is not None)
        put(result, {2: 2, 9: self._holder(address)}[which], c_int)

    @takes(c_void_p, c_void_p, c_size_t, c_void_p)
    def cuMemcpyAsync(self, target, source, nbytes, stream):
        require({self._holder(target), self._holder(source)} <= {None, self._ordinal})
        self._queue(stream)
        ctypes.memmove(target, source, nbytes)

    @takes(c_void_p, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p)
    def cuMemcpyPeerAsync(self, target, to, source, from_, nbytes, stream):
        require((to, from_) == (self.context(self._holder(target)), self.context(self._holder(source))))
        ctypes.memmove(target, source, nbytes)

    @takes(c_void_p, c_char_p)
    def cuModuleLoadData(self, result, image):
        """Here a cubin is the version of CUDA that assembled it."""
        step = 1000 if self.loads_later_minors else 1
        require(int(image) // step <= self.version // step, INVALID_IMAGE)
        require(not self.thread_green, INVALID_CONTEXT)  # The module would go with it.
        self._unsafe()
        self._create(result)

    @takes(c_uint, c_void_p, c_void_p, c_void_p)
    def cuLinkCreate_v2(self, count, keys, values, result):
        self._create(result, cubin=ctypes.create_string_buffer(b"%d" % self.version, 5))

    @takes(c_void_p, c_int, c_char_p, c_size_t, c_char_p, c_uint, c_void_p, c_void_p)
    def cuLinkAddData_v2(self, state, *rest):
        self._own(state)

    @takes(c_void_p, c_void_p, c_void_p)
    def cuLinkComplete(self, state, result, size):
        put(result, ctypes.addressof(self._own(state)["cubin"]))
        put(size, 5)

    @takes(c_void_p)
    def cuLinkDestroy(self, state):
        del self._objects[state]

    @takes(c_void_p, c_void_p, c_char_p)
    def cuModuleGetFunction(self, result, module, name):
        self._own(module)
        self._create(result, shared=48 << 10)

    @takes(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, function, which, value):
        require(which == 8 and value <= SHARED[self.capabilities[self._ordinal]] << 10)
        self._own(function)["shared"] = value

    @takes(c_void_p, c_void_p, c_void_p, c_void_p)
    def cuLaunchKernelEx(self, configuration, function, parameters, extra):
        fields = struct.unpack("7IPPI", ctypes.string_at(configuration, 52))
        grid, block, (shared, stream, first, count) = fields[:3], fields[3:6], fields[6:]
        attributes = tuple(read(first + 72 * index, c_int, 1)[0] for index in range(count))
        require(0 < grid[0] < 2**31 and grid[1:] == block[1:] == (1, 1) and 0 < block[0] <= 1024)
        require(shared <= self._own(function)["shared"])
        if 2 in attributes:  # A cooperative grid is resident all at once.
            require(self.cooperates)
            require(
                grid[0] <= self._greens.get(self._stream(stream).green, self.affinity or MULTIPROCESSORS), TOO_LARGE
            )
        require(6 not in attributes or self.capabilities[self._ordinal] >= 90)  # Programmatic dependent launch.
        self._run(grid[0], stream, attributes, self._values(parameters))

    def _values(self, parameters):
        return tuple(read(place, c_uint64, 1)[0] for place in read(parameters, c_uint64, self.parameters))

    def _run(self, blocks, stream, attributes, values):
        self._launched(stream, len(self.launches))
        self.launches.append(Launched(self._ordinal, blocks, stream, attributes, values))

    def _check_map(self, target, dtype, rank, address, sizes, strides, steps, run, swizzle):
        row = run * {0: 1, 6: 2, 7: 4, 9: 2, 11: 4}[dtype]
        require(self.capabilities[self._ordinal] >= 90 and target % 64 == 0 and address % 16 == 0)
        require(all(0 < size <= 2**32 for size in read(sizes, c_uint64, rank)))
        require(all(0 < stride < 2**40 and stride % 16 == 0 for stride in read(strides, c_uint64, rank - 1)))
        require(all(0 < step <= 8 for step in read(steps, c_uint, rank)))
        require(run <= 256 and row % 16 == 0 and row <= 16 << swizzle)
        put(target, address)

    @takes(c_void_p, c_int, c_uint, *[c_void_p] * 5, *[c_int] * 4)
    def cuTensorMapEncodeTiled(self, target, dtype, rank, address, sizes, strides, box, steps, _, swizzle, *rest):
        require(0 < rank <= 5 and all(0 < side <= 256 for side in read(box, c_uint, rank)))
        self._check_map(target, dtype, rank, address, sizes, strides, steps, read(box, c_uint, 1)[0], swizzle)

    @takes(c_void_p, c_int, c_uint, *[c_void_p] * 5, c_uint, c_uint, c_void_p, *[c_int] * 4)
    def cuTensorMapEncodeIm2col(self, target, dtype, rank, address, sizes, strides, low, high, run, rows, steps, *rest):
        low, high, limit = read(low, c_int, rank - 2), read(high, c_int, rank - 2), {4: 128, 5: 16}[rank]
        require(rows <= 1024 and all(-limit <= corner < limit for corner in low + high))
        require(all(size + b - a > 0 for size, a, b in zip(read(sizes, c_uint64, rank)[1:-1], low, high, strict=True)))
        self._check_map(target, dtype, rank, address, sizes, strides, steps, run, rest[1])
