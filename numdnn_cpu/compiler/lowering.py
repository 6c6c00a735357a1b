"""From Python to unoptimised LLVM IR, through Numba, leaving the user's own Numba target alone."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target

from numdnn.backend import first_like

from ..variants import Target
from .callees import SwapCallees
from .operators import remembering
from .types import I64, Builder, Definition, call, kernel_function, primitive

_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    SwapCallees,
    untyped_passes.DeadBranchPrune,  # An `if` on a factory's option is decided before types are.
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.NativeLowering,  # With no `del` statements put in first: nothing here counts references.
    typed_passes.NoPythonBackend,
)
# Only LLVM looks at these, so variants that differ in no others share their IR.
_LEFT_TO_LLVM = {"avxvnni", "avx512vnni", "avx512vbmi", "avx512vbmi2", "avx512bf16", "avx512fp16"}

_context: Any = None  # The one being compiled for. Numba's lock guards it.


class Library:
    """Stands in for Numba's code library, which would optimise each function for the host. It only keeps IR."""

    has_dynamic_globals = False
    recorded_timings = None

    def __init__(self) -> None:
        self.modules: list[str] = []
        self.callees: list[Library] = []
        self._reload_init: set[Any] = set()

    def create_ir_module(self, name: str) -> ir.Module:
        return ir.Module(name)

    def add_ir_module(self, module: ir.Module) -> None:
        self.modules.append(cgutils.normalize_ir_text(str(module)))

    def add_linking_library(self, library: Library) -> None:
        self.callees.append(library)

    def all_modules(self) -> list[str]:
        """Its IR, and that of all it calls."""
        return list(dict.fromkeys([*self.modules, *(text for callee in self.callees for text in callee.all_modules())]))


class Lowered(NamedTuple):
    library: Library
    descriptor: Any
    signature: Any

    def call(self, context: Any, builder: Builder, arguments: Sequence[ir.Value]) -> ir.Value:
        """Emit a call. Kernels cannot raise, so the status is dropped."""
        return context.call_internal_no_propagate(builder, self.descriptor, self.signature, arguments)[1]

    def inside(self, builder: Builder, arguments: Sequence[ir.Value]) -> ir.Value:
        """The same from within another kernel function, which is then linked with this one."""
        builder.context.add_linking_libs([self.library])
        return self.call(builder.context, builder, arguments)


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        self.state.swap = _callee
        manager = PassManager("kernel")
        for stage in _PASSES:
            manager.add_pass(stage)
        manager.finalize()
        return [manager]


@functools.cache
def _context_for(target: Target) -> Any:
    cpu_target.target_context.refresh()
    context = cpu_target.target_context.subtarget(
        cached_internal_func={},  # It would be shared with the user's context.
        post_lowering=lambda module, library: None,  # It would link Numba's run-time library.
        get_abi_sizeof=lambda kind: 0,  # Asked only for debug information, which is off.
        typing_context=remembering(cpu_target.typing_context),
    )
    context.cpu_target = target
    return context


@contextlib.contextmanager
def compiling_for(target: Target) -> Iterator[Any]:
    global _context
    with global_compiler_lock:
        features = tuple(feature for feature in target.features if feature not in _LEFT_TO_LLVM)
        _context = _context_for(Target(target.architecture, "", features))
        yield _context


def _extreme(intrinsic: str) -> Callable[..., Any]:
    return primitive(lambda x, y: (types.int64, lambda b, x, y: call(b, intrinsic, I64, x, y)))


# Numba's own versions are written in Python, and would be compiled for the host.
_BUILTINS = {min: _extreme("llvm.smin.i64"), max: _extreme("llvm.smax.i64")}


def lower(function: Any, arguments: Sequence[types.Type]) -> Lowered:
    """Type and lower `function`, an `@njit` one, inside `compiling_for`."""
    return _lower(first_like(function.py_func), tuple(arguments), _context.cpu_target, True)


@functools.cache
def _lower(function: Any, arguments: tuple[types.Type, ...], target: Target, inlined: bool) -> Lowered:
    flags: Any = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt, flags.error_model = False, "numpy"  # No allocation, and no exception on division.
    library = Library()
    result = compiler.compile_extra(
        _context.typing_context, _context, function, arguments, None, flags, {}, library, _Pipeline
    )
    if not inlined:
        library.modules = [text.replace("alwaysinline", "noinline") for text in library.modules]
    return Lowered(library, result.fndesc, result.signature)


def _callee(value: Any) -> Any:
    if isinstance(value, Dispatcher):
        return _callable(first_like(value.py_func), value.targetoptions.get("inline") != "never")
    return _BUILTINS[value] if value is min or value is max else value


@functools.cache
def _callable(function: FunctionType, inlined: bool) -> Callable[..., Any]:
    """A helper is compiled for each caller's types, and into the caller unless it says `inline="never"`."""

    def define(*arguments: types.Type) -> Definition:
        lowered = _lower(function, arguments, _context.cpu_target, inlined)

        def emit(builder: Builder, *values: Any) -> ir.Value:
            packed = [cgutils.pack_array(builder, value) if isinstance(value, list) else value for value in values]
            return lowered.inside(builder, packed)

        return lowered.signature.return_type, emit

    callee = kernel_function(function, define)
    _context.refresh()  # It has just been registered, and its caller is already being compiled.
    return callee
