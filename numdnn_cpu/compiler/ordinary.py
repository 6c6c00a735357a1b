"""A plug-in's `@njit` kernel over arrays. Stock Numba compiles it for this processor, so it means what it always did.

numdnn adds only an entry of the form that its threads call, and keeps the object file. That may call libm and
Numba's run-time library, so LLVM loads it, and not `linker`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler, untyped_passes
from numba.core.callconv import excinfo_ptr_t
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target

from .callees import SwapCallees
from .linker import ENTRY
from .mistakes import explained
from .types import F64, I32, I64, Builder

_FAIL, _RAISE = "fail", "raise"
_WORDS = I64.as_pointer()

_engines: list[Any] = []  # They own the code, which is loaded for good.


class Loaded(NamedTuple):
    entry: int  # As `codegen.compile_kernel` describes. The last address is that of two words for a failure.
    raiser: int  # A function of those words that sets Python's exception, or 0 if the kernel cannot fail.


def host() -> tuple[str, ...]:
    """What the code depends on besides the kernel."""
    settings = numba.config.BOUNDSCHECK, numba.config.OPT, numba.config.LOOP_VECTORIZE
    return numba.__version__, repr(settings), *cpu_target.target_context.codegen().magic_tuple()


def is_kernel(value: Any) -> bool:
    return isinstance(value, CPUDispatcher)


class _Copies:
    """New dispatchers for a kernel and its helpers.

    The author's may have been compiled before a global changed, and the cache's key has the globals as they are now.
    """

    def __init__(self) -> None:
        self.mistakes: list[Exception] = []  # The innermost is first.
        self._made: dict[Any, Any] = {}
        copies = self

        class Pipeline(compiler.CompilerBase):
            def define_pipelines(self) -> list[Any]:
                self.state.swap = copies.of
                manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
                manager.add_pass_after(SwapCallees, untyped_passes.IRProcessing)
                manager.finalize()
                return [manager]

            def compile_extra(self, function: Any) -> Any:
                try:
                    return super().compile_extra(function)
                except Exception as error:  # Numba's extensions raise errors of any class.
                    copies.mistakes.append(explained(function, error))
                    raise

        self._pipeline = Pipeline

    def of(self, original: Any) -> Any:
        if not is_kernel(original):
            return original
        if original not in self._made:
            options = {name: value for name, value in original.targetoptions.items() if name != "inline"}
            if options.get("parallel") or not options.get("nopython", True):
                reason = "`parallel` and object mode cannot run on numdnn's threads; give `launch` a number of `items`"
                self.mistakes.append(explained(original.py_func, reason))
                raise self.mistakes[-1]
            copy = CPUDispatcher(original.py_func, original.locals, options, pipeline_class=self._pipeline)
            self._made[original] = copy
            if not original._can_compile:  # It was given its signatures.
                for signature in original.nopython_signatures:
                    copy.compile(signature)
                copy.disable_compile()
        return self._made[original]


def compile_ordinary(kernel: Any, kinds: tuple[types.Type, ...], numbered: bool) -> bytes:
    """An object file for `kernel(*arguments)`, or if `numbered` for `kernel(item, *arguments)`."""
    copies, together = _Copies(), types.Tuple([types.int64] * numbered + list(kinds))
    with global_compiler_lock:
        try:
            copy = copies.of(kernel)

            @numba.njit
            def call(arguments: Any) -> None:
                copy(*arguments)

            call.compile((together,))
        except Exception as error:
            raise (
                copies.mistakes[0] if copies.mistakes else explained(kernel.py_func, _refusal(error, together))
            ) from None
        result: Any = call.overloads[together,]
        if result.library.has_dynamic_globals:
            raise explained(kernel.py_func, "it holds an address, as of a large global array, and so cannot be cached")
        context = result.target_context
        module = context.create_module(ENTRY)
        _entry(context, module, result, together, numbered)
        _raiser(context, module)
        return _object_file(context.codegen(), module, result.library)


def _refusal(error: Exception, kinds: Any) -> str:
    reason = f": {error}" if isinstance(error, TypeError) else ""
    return f"the kernel cannot be called with ({', '.join(map(str, kinds))}){reason}"


def _function(module: ir.Module, name: str, *arguments: ir.Type) -> ir.IRBuilder:
    return ir.IRBuilder(ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), name).append_basic_block())


def _entry(context: Any, module: ir.Module, result: Any, together: Any, numbered: bool) -> None:
    b = _function(module, ENTRY, _WORDS, _WORDS, I64, I64, I64)
    addresses, constants = (_words(b, start) for start in b.function.args[:2])
    values = [_argument(context, b, kind, addresses, constants) for kind in together.types[numbered:]]
    failure = b.inttoptr(next(addresses), _WORDS)
    with cgutils.for_range(b, b.function.args[3], b.function.args[2]) as loop:
        arguments = context.make_tuple(b, together, [loop.index] * numbered + values)
        status, _ = context.call_internal_no_propagate(b, result.fndesc, result.signature, [arguments])
        with b.if_then(status.is_error, likely=False):
            b.call(_failer(module), [failure, b.sext(status.code, I64), b.ptrtoint(status.excinfoptr, I64)])
            b.ret_void()
    b.ret_void()


def _words(b: Builder, start: ir.Value) -> Iterator[ir.Value]:
    while True:
        yield b.load(start)
        start = b.gep(start, [I64(1)])


def _argument(context: Any, b: Builder, kind: Any, addresses: Iterator[ir.Value], words: Iterator[ir.Value]) -> Any:
    """An array is an address, and words for its shape and its strides in bytes. A number is a word."""
    if isinstance(kind, types.Array):
        array, itemsize = context.make_array(kind)(context, b), I64(kind.dtype.bitwidth // 8)
        shape, strides = ([next(words) for _ in range(kind.ndim)] for _ in range(2))
        data = b.inttoptr(next(addresses), array.data.type)
        context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
        return array._getvalue()
    if isinstance(kind, types.BaseTuple):
        parts: Any = kind
        return context.make_tuple(b, kind, [_argument(context, b, part, addresses, words) for part in parts])
    if kind == types.none:
        return context.get_dummy_value()
    if kind == types.boolean:
        return cgutils.is_not_null(b, next(words))
    if isinstance(kind, types.Float):
        return context.cast(b, b.bitcast(next(words), F64), types.float64, kind)
    return context.cast(b, next(words), types.int64, kind)


def _failer(module: ir.Module) -> ir.Function:
    """It keeps the first failure of any thread. It is not inlined, so it outlasts optimising only if it is needed."""
    b = _function(module, _FAIL, _WORDS, I64, I64)
    b.function.attributes.add("noinline")
    failure, code, details = b.function.args
    with b.if_then(b.extract_value(b.cmpxchg(failure, I64(0), code, "seq_cst"), 1)):
        b.store(details, b.gep(failure, [I64(1)]))
    b.ret_void()
    return b.function


def _raiser(context: Any, module: ir.Module) -> None:
    b = _function(module, _RAISE, I64, I64)
    code, details = b.function.args
    status = context.call_conv._get_return_status(b, b.trunc(code, I32), b.inttoptr(details, excinfo_ptr_t))
    context.call_conv.raise_error(b, context.get_python_api(b), status)
    b.ret_void()


def _object_file(codegen: Any, entry: ir.Module, library: Any) -> bytes:
    module = llvm.parse_assembly(cgutils.normalize_ir_text(str(entry)))
    module.link_in(llvm.parse_assembly(library.get_llvm_str()))
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name not in (ENTRY, _RAISE) and not symbol.is_declaration and not symbol.name.startswith("llvm."):
            symbol.linkage = "internal"
    builder = llvm.create_pass_builder(codegen._tm, llvm.create_pipeline_tuning_options(speed_level=2))
    builder.getModulePassManager().run(module, builder)
    can_fail = any(function.name == _FAIL for function in module.functions)
    return bytes([can_fail]) + codegen._tm.emit_object(module)


@functools.cache
def _ready() -> Any:
    cpu_target.target_context.refresh()  # It tells LLVM where Numba's run-time functions are.
    return llvm.Target.from_triple(llvm.get_process_triple())


def load(code: bytes) -> Loaded:
    with global_compiler_lock:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _ready().create_target_machine(jit=True))
        _engines.append(engine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code[1:]))
        engine.finalize_object()
        return Loaded(engine.get_function_address(ENTRY), engine.get_function_address(_RAISE) if code[0] else 0)
