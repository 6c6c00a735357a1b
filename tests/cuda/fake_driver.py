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

INVALID_VALUE, OUT_OF_MEMORY, INVALID_IMAGE, INVALID_CONTEXT, UNKNOWN = 1, 2, 200, 201, 999
# Kilobytes of shared memory for one block, by compute capability. From the programming guide.
SHARED = {52: 48, 60: 48, 61: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
MULTIPROCESSORS, MEMORY = 20, 1 << 30


class Refused(Exception):
    pass


class Launched(NamedTuple):
    ordinal: int
    blocks: int
    stream: int
    attributes: tuple
    parameters: tuple  # The first eight bytes of each, as many as `Library.parameters` says.


def require(condition, status=INVALID_VALUE):
    if not condition:
        raise Refused(status)


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def read(address, kind, count):
    return list((kind * count).from_address(address))


def takes(*kinds, in_context=True):
    def declare(function):
        function.kinds, function.in_context = kinds, in_context
        return function

    return declare


class Library:
    """What `ctypes.CDLL` would return. A GPU's primary context is `context(ordinal)`, and its memory is the host's."""

    def __init__(self, capabilities, version=13000):
        self.capabilities, self.version, self.init_status = capabilities, version, 0
        self.calls, self.launches, self.blocks, self.parameters = collections.Counter(), [], {}, 0
        self._current, self._handles, self._objects = {}, itertools.count(1 << 40), {}
        for name, method in vars(Library).items():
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

    @property
    def _ordinal(self):
        return self.thread_context - self.context(0)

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
        put(result, {16: MULTIPROCESSORS, 75: major, 76: minor, 115: 1}[which], c_int)

    @takes(c_void_p, c_int, in_context=False)
    def cuDevicePrimaryCtxRetain(self, result, device):
        put(result, self.context(device))

    @takes(c_void_p, in_context=False)
    def cuCtxGetCurrent(self, result):
        put(result, self.thread_context)

    @takes(c_void_p, in_context=False)
    def cuCtxSetCurrent(self, context):
        self._current[threading.current_thread()] = context

    @takes(c_void_p, in_context=False)
    def cuThreadExchangeStreamCaptureMode(self, mode):
        pass

    @takes(c_void_p)
    def cuStreamSynchronize(self, stream):
        pass

    @takes(c_void_p, c_void_p)
    def cuMemPoolCreate(self, result, properties):
        require(read(properties, c_int, 22) == [1, 0, 1, self._ordinal, *[0] * 18])
        self._create(result)

    @takes(c_void_p, c_int, c_void_p)
    def cuMemPoolSetAttribute(self, pool, which, value):
        self._own(pool)

    @takes(c_void_p, c_size_t, c_void_p, c_void_p)
    def cuMemAllocFromPoolAsync(self, result, nbytes, pool, stream):
        self._own(pool)
        require(nbytes <= MEMORY, OUT_OF_MEMORY)
        block = ctypes.create_string_buffer(nbytes + 256)
        put(result, start := ctypes.addressof(block) + -ctypes.addressof(block) % 256)
        self.blocks[start] = block, self._ordinal

    @takes(c_void_p, c_void_p)
    def cuMemFreeAsync(self, address, stream):
        require(self.blocks.pop(address)[1] == self._ordinal)

    @takes(c_void_p, c_int, c_void_p, in_context=False)
    def cuPointerGetAttribute(self, result, which, address):
        require(self._holder(address) is not None)
        put(result, {2: 2, 9: self._holder(address)}[which], c_int)

    @takes(c_void_p, c_void_p, c_size_t, c_void_p)
    def cuMemcpyAsync(self, target, source, nbytes, stream):
        require({self._holder(target), self._holder(source)} <= {None, self._ordinal})
        ctypes.memmove(target, source, nbytes)

    @takes(c_void_p, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p)
    def cuMemcpyPeerAsync(self, target, to, source, from_, nbytes, stream):
        require((to, from_) == (self.context(self._holder(target)), self.context(self._holder(source))))
        ctypes.memmove(target, source, nbytes)

    @takes(c_void_p, c_char_p)
    def cuModuleLoadData(self, result, image):
        """Here a cubin is the version of CUDA that assembled it."""
        require(int(image) // 1000 <= self.version // 1000, INVALID_IMAGE)
        self._create(result)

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
        require(2 not in attributes or grid[0] <= MULTIPROCESSORS)  # A cooperative grid is resident all at once.
        require(6 not in attributes or self.capabilities[self._ordinal] >= 90)  # Programmatic dependent launch.
        values = tuple(read(place, c_uint64, 1)[0] for place in read(parameters, c_uint64, self.parameters))
        self.launches.append(Launched(self._ordinal, grid[0], stream, attributes, values))

    def _check_map(self, target, dtype, rank, address, sizes, strides, steps, run, swizzle):
        row = run * {0: 1, 6: 2, 9: 2, 11: 4}[dtype]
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
        low, high = read(low, c_int, 2), read(high, c_int, 2)
        require(rank == 4 and rows <= 1024 and all(-128 <= corner <= 127 for corner in low + high))
        require(all(size + b - a > 0 for size, a, b in zip(read(sizes, c_uint64, 3)[1:], low, high, strict=True)))
        self._check_map(target, dtype, rank, address, sizes, strides, steps, run, rest[1])
