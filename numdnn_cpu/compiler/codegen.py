"""From a kernel's IR to an object file for any target, on any host."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..encoding import STACK_BYTES, words
from ..variants import Target
from .fields import constant_word
from .linker import ENTRY
from .lowering import Lowered, compiling_for, lower
from .types import I8, I64, GeometryType, PointerType

_DEFINITION = re.compile(r"^(define [^\n]*)$", re.MULTILINE)


class Compiled(NamedTuple):
    """An optimised module. Emit it only once."""

    machine: Any
    module: Any

    def object_file(self) -> bytes:
        return self.machine.emit_object(self.module)

    def assembly(self) -> str:
        return self.machine.emit_assembly(self.module)


def compile_kernel(kernel: Callable[..., None], target: Target, geometry: type, dtypes: Sequence[Any]) -> Compiled:
    """Compile `kernel(item, geometry, *pointers)` into `entry(addresses, constants, begin, end, worker)`.

    The entry runs the items from `begin` up to `end`. `constants` holds a pitch for each pointer and
    then the geometry. A pointer is its address plus `worker` times its pitch. A negative pitch
    is instead the pointer's distance from the end of STACK_BYTES on the stack.
    A tuple of dtypes is a tuple of pointers.
    """
    kinds = [
        PointerType(d) if isinstance(d, str) else types.BaseTuple.from_types([*map(PointerType, d)]) for d in dtypes
    ]
    pointers = [pointer for kind in kinds for pointer in ([kind] if isinstance(kind, PointerType) else kind)]
    with compiling_for(target) as context:
        lowered = lower(kernel, [types.int64, GeometryType(geometry), *kinds])
        builder = _entry([I64.as_pointer(), I64.as_pointer(), I64, I64, I64])
        addresses, constants, begin, end, worker = builder.function.args
        constants.attributes.dereferenceable = 8 * (len(pointers) + words(geometry))
        constants.attributes.align = 8
        arguments = [builder.gep(constants, [I64(len(pointers))], inbounds=True)]
        stack = builder.alloca(ir.ArrayType(I8, STACK_BYTES))
        stack.align = 128
        top = builder.add(builder.ptrtoint(stack, I64), I64(STACK_BYTES))
        for slot, pointer in enumerate(pointers):
            address, pitch = (constant_word(builder, builder.gep(base, [I64(slot)])) for base in (addresses, constants))
            on_stack = builder.icmp_signed("<", pitch, I64(0))
            address = builder.select(
                on_stack, builder.add(top, pitch), builder.add(address, builder.mul(worker, pitch))
            )
            arguments.append(cgutils.pack_array(builder, [builder.inttoptr(address, pointer.pointer)]))
        for at, kind in enumerate(kinds, 1):
            if not isinstance(kind, PointerType):
                arguments[at : at + len(kind)] = [context.make_tuple(builder, kind, arguments[at : at + len(kind)])]
        with cgutils.for_range(builder, end, begin) as loop:
            lowered.call(context, builder, [loop.index, *arguments])
        return _optimise(builder, lowered, target)


def compile_function(function: Any, target: Target) -> Compiled:
    """Compile a function of integers into a C function of as many int64."""
    count = function.py_func.__code__.co_argcount
    with compiling_for(target) as context:
        lowered = lower(function, [types.int64] * count)
        builder = _entry([I64] * count)
        lowered.call(context, builder, builder.function.args)
        return _optimise(builder, lowered, target)


def _entry(arguments: Sequence[ir.Type]) -> ir.IRBuilder:
    function = ir.Function(ir.Module(ENTRY), ir.FunctionType(ir.VoidType(), arguments), ENTRY)
    return ir.IRBuilder(function.append_basic_block())


@functools.cache
def _machine(target: Target) -> Any:
    """The features are listed one by one on the baseline processor, so that no others are implied."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    baseline = "x86-64" if target.architecture == "x86_64" else "generic"
    features = ",".join(f"+{feature}" for feature in target.features)
    if "avx2" in target.features:
        features += ",+prfchw"  # Haswell, the only one of these without PREFETCHW, takes it for a no-op.
    triple = llvm.Target.from_triple(f"{target.architecture}-unknown-linux-gnu")
    return triple.create_target_machine(baseline, features, opt=3, reloc="pic", codemodel="small")


def _optimise(entry: ir.IRBuilder, lowered: Lowered, target: Target) -> Compiled:
    entry.ret_void()
    machine = _machine(target)
    # With builtins, LLVM would turn loops into calls of memset and memcpy.
    attributes = f'nounwind "no-builtins" "tune-cpu"="{target.tuning}" "prefer-vector-width"="512"'
    module, *others = (
        llvm.parse_assembly(_DEFINITION.sub(rf"\1 {attributes}", text))
        for text in (str(entry.module), *lowered.library.all_modules())
    )
    for other in others:
        module.link_in(other)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name != ENTRY and not symbol.is_declaration:
            symbol.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False  # Tiles do all that.
    options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return Compiled(machine, module)
