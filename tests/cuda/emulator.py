"""A "GPU" that runs the CUDA kernels on the host, compiled by Numba from the same source."""

import ctypes
import functools
import itertools
import struct
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock

from numdnn.backend import Tensor
from numdnn_cuda.arguments import Long, Null, Single, Table, axes_of, leaves
from numdnn_cuda.compiler.codegen import call_kernel, parameter_type
from numdnn_cuda.compiler.dialects import dialect_of
from numdnn_cuda.compiler.frontend import Frontend
from numdnn_cuda.compiler.types import I64
from numdnn_cuda.gpu import Gpu
from numdnn_cuda.target import Target
from numdnn_cuda.tensor_map import TensorMap

from .copy_engine import EncodedMap
from .hopper import SHARED_WINDOW, Block, HopperEmitter
from .twins import CONTEXT_BYTES, MAX_THREADS, SLOTS, STATE, HostEmitter

STACK_BYTES, GUARD_BYTES = 1 << 16, 4096
FORMATS = {bool: "i4x", int: "i4x", Long: "q", Single: "f4x", float: "d"}

libc = ctypes.CDLL(None)
state = (ctypes.c_int64 * len(STATE))()


def aligned(nbytes, alignment=1024):
    memory = np.full(nbytes + alignment, 0xFF, np.uint8)  # NaN in every float type.
    return memory[-memory.ctypes.data % alignment :][:nbytes]


@functools.cache
def fibers():
    sizes = {"contexts": CONTEXT_BYTES, "stacks": STACK_BYTES, "exchange": 8 * SLOTS}
    return SimpleNamespace(**{name: aligned((MAX_THREADS + 1) * size) for name, size in sizes.items()})


@functools.cache
def frontend(dialect, level, emitter):
    return Frontend(dialect, lambda builder: emitter(builder, level, ctypes.addressof(state)))


@functools.cache
def compiled(kernel, signature, level):
    """An engine whose function `thread` runs one thread of every block in turn."""
    with global_compiler_lock:
        emitter = HopperEmitter if "map" in leaves(signature) else HostEmitter
        module, front = ir.Module(), frontend(dialect_of(signature), level, emitter)
        kinds = [parameter_type(leaf) for leaf in leaves(signature)]
        body = ir.Function(module, ir.FunctionType(ir.VoidType(), kinds), "body")
        call_kernel(front, ir.IRBuilder(body.append_basic_block()), kernel.function(), signature, body.args)

        thread = ir.Function(module, ir.FunctionType(ir.VoidType(), []), "thread")
        b = front.emitter(ir.IRBuilder(thread.append_basic_block()))
        block = b.load(b.field("parameters"))
        arguments = [b.load(b.at(b.add(block, I64(8 * index)), kind)) for index, kind in enumerate(kinds)]
        with cgutils.for_range(b.builder, b.load(b.field("blocks"))) as loop:
            b.store(loop.index, b.field("ctaid"))
            b.call(body, arguments)
            b.hand_over()
        b.ret_void()

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=1)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        parsed = llvm.parse_assembly(str(module).replace("unroll.full", "unroll.disable"))  # Quicker to compile.
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
        passes.getModulePassManager().run(parsed, passes)
        engine = llvm.create_mcjit_compiler(parsed, machine)
        engine.finalize_object()
        return engine


def run_grid(function, kernel, blocks, parameters, maps):
    memory, shared = fibers(), aligned(kernel.shared_bytes + GUARD_BYTES, SHARED_WINDOW if maps else 1024)
    contexts = memory.contexts.ctypes.data
    main = contexts + MAX_THREADS * CONTEXT_BYTES
    for thread in range(kernel.threads):
        context = ctypes.c_void_p(contexts + thread * CONTEXT_BYTES)
        libc.getcontext(context)
        stack = memory.stacks.ctypes.data + thread * STACK_BYTES
        struct.pack_into("QQQQ", memory.contexts, thread * CONTEXT_BYTES + 8, main, stack, 0, STACK_BYTES)
        libc.makecontext(context, ctypes.c_void_p(function), 0)
    block = ctypes.create_string_buffer(parameters)
    places = contexts, shared.ctypes.data, memory.exchange.ctypes.data, ctypes.addressof(block)
    state[:] = (0, 0, blocks, kernel.threads, kernel.shared_bytes, *places, *axes_of(blocks), *axes_of(kernel.threads))

    def resume(thread):
        state[0] = thread
        libc.swapcontext(ctypes.c_void_p(main), ctypes.c_void_p(contexts + thread * CONTEXT_BYTES))
        return state[0]

    if maps:
        threads = list(range(0, kernel.threads, 32))
        for number in range(blocks):
            shared[: kernel.shared_bytes] = 0xFF
            Block(kernel, shared, maps, resume, threads).run(backwards=number % 2)
    else:
        resume(0)
    assert (shared[kernel.shared_bytes :] == 0xFF).all(), f"{kernel} wrote past its shared memory"


class EmulatedGpu(Gpu):
    name, model, multiprocessors = "cuda:0", "emulated", 1

    def __init__(self, capability):
        self.target = Target(capability, capability)

    def bind(self, kernel, signature, blocks, arguments):
        assert kernel.shared_bytes <= self.target.shared_bytes and blocks > 0
        function = compiled(kernel, signature, self.target.level).get_function_address("thread")

        def launch(stream, *addresses):
            layouts = [argument for argument in arguments if isinstance(argument, TensorMap)]
            maps = list(map(EncodedMap, layouts, addresses[len(addresses) - len(layouts) :]))
            pending, numbers, tables = iter(addresses), itertools.count(), []

            def value_of(argument):
                if isinstance(argument, TensorMap):
                    return Long(next(numbers))
                if isinstance(argument, Table):
                    tables.append(np.array([value_of(item) for item in argument.items], np.int64))
                    return Long(tables[-1].ctypes.data)
                return (
                    Long(next(pending))
                    if isinstance(argument, Tensor)
                    else Long(0)
                    if isinstance(argument, Null)
                    else argument
                )

            values = list(map(value_of, arguments))
            parameters = struct.pack("=" + "".join(FORMATS[type(v)] for v in values), *values)
            run_grid(function, kernel, blocks, parameters, maps)

        return launch

    def allocate(self, nbytes, stream):
        memory = aligned(nbytes)
        return SimpleNamespace(address=memory.ctypes.data, memory=memory)

    def copy(self, target, source, nbytes, stream):
        ctypes.memmove(target, source, nbytes)
