"""A kernel's entry point, and its way through LLVM to PTX."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock

from ..arguments import Absent, Array, Signature, leaves
from ..kernel import Kernel
from ..target import Target
from .arrays import make_array
from .dialects import dialect_of
from .emitter import AWAIT_TURN, Emitter
from .frontend import Frontend
from .rewrite import Dialect
from .types import ELEMENTS, GENERIC, GLOBAL, I32, I64, PointerType, Value

_TRIPLE = "nvptx64-nvidia-cuda"
_PTX_VERSION = "8.0"  # The first with wgmma. Any CUDA 12 driver reads it.
_MIXED_SIGNS_VERSION = "8.4"  # The first whose wgmma multiplies unsigned bytes by signed ones.


def to_ptx(kernel: Kernel, signature: Signature, target: Target) -> str:
    with global_compiler_lock:
        module = ir.Module()
        parameters = list(leaves(signature))
        entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [parameter_type(p) for p in parameters]), "kernel")
        entry.calling_convention = "ptx_kernel"
        frontend, builder = _frontend(dialect_of(signature), target.level), ir.IRBuilder(entry.append_basic_block())
        if target.overlaps_launches:
            frontend.emitter(builder).ptx(AWAIT_TURN, [])
        call_kernel(frontend, builder, kernel.function(), signature, entry.args)
        machine = _machine(min(target.level, 80))
        text = machine.emit_assembly(optimise(module, machine))
    if text.count(AWAIT_TURN) > 1:  # The kernel has a later place for it.
        text = text.replace(AWAIT_TURN, "", 1)
    if kernel.divides_loosely:
        text = text.replace("div.rn.f32", "div.full.f32").replace("rcp.rn.f32", "rcp.approx.f32")
    return _finish(text, kernel, parameters, target)


def parameter_type(leaf: str) -> ir.Type:
    return I32 if leaf == "bool" else ELEMENTS.get(leaf, I64)


def call_kernel(
    frontend: Frontend, builder: ir.IRBuilder, function: Callable[..., None], signature: Signature, flat: Sequence[Any]
) -> None:
    """Put the flat parameters together as the signature says, call the kernel, and return."""

    def assemble(part: Any, values: Iterator[ir.Value]) -> Any:
        if isinstance(part, Absent):
            return None
        if isinstance(part, Array):
            data, *numbers = (assemble(leaf, values) for leaf in leaves(part))
            return make_array(builder, data.type.dtype, data.ir, [number.ir for number in numbers])
        if not isinstance(part, str):
            return getattr(type(part), "_make", tuple)([assemble(item, values) for item in part])
        value = next(values)
        if part == "bool":
            return Value(types.boolean, builder.icmp_unsigned("!=", value, I32(0)))
        if part == "map" or part.endswith("*"):
            kind = PointerType("uint8", GENERIC) if part == "map" else PointerType(part[:-1], GLOBAL)
            return Value(kind, builder.inttoptr(value, kind.llvm))
        return Value(types.int64 if part.startswith("table") else getattr(types, part), value)

    arguments = [frontend.pack(builder, argument) for argument in assemble(signature, iter(flat))]
    frontend.enter(builder, function, arguments)
    builder.ret_void()


def optimise(module: ir.Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    for _ in range(2):  # The second round moves into registers the arrays that unrolling left with constant indices.
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(parsed, passes)
    return parsed


@functools.cache
def _frontend(dialect: Dialect, level: int) -> Frontend:
    return Frontend(dialect, lambda builder: Emitter(builder, level))


@functools.cache
def _machine(level: int) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(f"sm_{level}", "+ptx70", opt=3)


def _finish(text: str, kernel: Kernel, parameters: list[str], target: Target) -> str:
    """Add what the LLVM versions in use spell differently, or cannot say."""
    version = _MIXED_SIGNS_VERSION if "k32.s32.u8.s8" in text else _PTX_VERSION
    text = re.sub(r"\.version .*", f".version {version}", text, count=1)
    text = re.sub(r"\.target .*", f".target {target.virtual}", text, count=1)
    bounds = f".maxntid {kernel.threads}\n.minnctapersm {kernel.resident}"
    text = re.sub(r"(\.entry kernel\([^)]*\))", rf"\1\n{bounds}", text, count=1)
    # A tensor map or a table is passed by value, and the kernel gets its address: CUDA's __grid_constant__.
    for index, leaf in enumerate(parameters):
        name = f"kernel_param_{index}"
        if leaf == "map":
            declared, generic = f"64 .b8 {name}[128]", r" cvta.param.u64 \1, \1;"
        elif leaf.startswith("table"):
            declared, generic = f"8 .b64 {name}[{leaf.removeprefix('table')}]", ""
        else:
            continue
        text = re.sub(rf"\.param \.[ub]64 {name}\b", f".param .align {declared}", text)
        text = re.sub(rf"ld\.param\.[ub]64\s+(%\w+), \[{name}\];", rf"mov.b64 \1, {name};{generic}", text)
    return text.replace(".entry kernel(", f".entry {kernel.symbol}(")
