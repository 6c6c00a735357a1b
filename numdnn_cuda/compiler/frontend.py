"""Numba's type inference and lowering, in contexts that leave the user's own untouched."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import base, callconv, cgutils, compiler, funcdesc, lowering, ssa, targetconfig, types, typing
from numba.core.typed_passes import PreLowerStripPhis, type_inference_stage

from numdnn.backend import first_like

from .emitter import Emitter, Primitive
from .mistakes import located, reported
from .rewrite import Dialect, rewrite
from .types import Mistake, RegistersType, Static, StaticType, Value


class _Typed(NamedTuple):
    function: Any  # Numba IR.
    descriptor: Any
    loops: dict[int, bool]


_TILE_FUNCTIONS: dict[Any, _Typed] = {}  # Types do not depend on the architecture, so every frontend has these.


class _Typing(typing.BaseContext):
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        super().__init__()

    def resolve_value_type(self, value: Any) -> Any:
        return StaticType(value.value) if isinstance(value, Static) else super().resolve_value_type(value)

    def type_call(self, callee: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
        if keywords:
            raise Mistake("a function that is passed as an argument takes no keyword arguments")
        arguments = tuple(types.unliteral(argument) for argument in arguments)
        return typing.signature(self._frontend.result_type(callee, arguments), *arguments)


class _Target(base.BaseContext):
    frontend: Frontend

    def load_additional_registries(self) -> None:
        for name in ("builtins", "iterators", "numbers", "rangeobj", "tupleobj"):
            importlib.import_module(f"numba.cpython.{name}")

    def codegen(self) -> None:
        return None

    def add_linking_libs(self, libraries: Any) -> None:
        pass

    def get_abi_sizeof(self, kind: ir.Type) -> int:
        return 0  # Asked only for debug information, which is off.

    @cached_property
    def call_conv(self) -> Any:
        return callconv.MinimalCallConv(self)

    def post_lowering(self, module: Any, library: Any) -> None:
        pass

    def get_constant_generic(self, builder: Any, kind: Any, value: Any) -> Any:
        if isinstance(kind, StaticType):
            return self.get_dummy_value()
        return super().get_constant_generic(builder, kind, value)

    def get_function(self, callee: Any, signature: Any, _firstcall: bool = True) -> Any:
        if not isinstance(callee, StaticType):
            return super().get_function(callee, signature, _firstcall)

        def call(builder: ir.IRBuilder, values: Sequence[ir.Value], loc: Any = None) -> ir.Value:
            return self.frontend.call(builder, callee.value, list(map(Value, signature.args, values))).ir

        return call


class _Library(NamedTuple):
    """Has Numba lower every function into one module."""

    module: ir.Module

    def create_ir_module(self, name: str) -> ir.Module:
        return self.module

    def add_ir_module(self, module: ir.Module) -> None:
        pass


class _Lower(lowering.Lower):
    loops: dict[int, bool]

    def emit_environment_object(self) -> None:
        pass

    def post_lower(self) -> None:
        super().post_lower()
        for label, unrolled in self.loops.items():
            hint = ir.MetaDataString(self.module, f"llvm.loop.unroll.{'full' if unrolled else 'disable'}")
            node = self.module.add_metadata([hint])
            mark = ir.MDValue(self.module, [], name=str(len(self.module.metadata)))
            mark.operands = (mark, node)
            jump = self.blkmap[label].terminator
            jump.set_metadata("llvm.loop", mark)
            # This emits nothing, and keeps LLVM from merging the latch, and its hint, into an inner loop.
            self.builder.position_before(jump)
            Emitter(self.builder, 0).intrinsic("llvm.sideeffect", ir.VoidType())


def _register_arrays(kinds: Sequence[Any]) -> set[RegistersType]:
    tuples: list[Any] = [kind for kind in kinds if isinstance(kind, types.BaseTuple)]
    nested = (_register_arrays(kind.types) for kind in tuples)
    return {kind for kind in kinds if isinstance(kind, RegistersType)}.union(*nested)


class Frontend:
    """Compiles Python functions, and the primitives that they call, into LLVM modules.

    The caller holds Numba's global compiler lock.
    """

    def __init__(self, dialect: Dialect, emitter: Callable[[ir.IRBuilder], Emitter]) -> None:
        self._dialect, self.emitter = dialect, emitter
        self._typing = _Typing(self)
        self.target = _Target(self._typing, "cpu")
        self.target.frontend = self
        self.target.error_model = callconv.create_error_model("numpy", self.target)  # Dividing by 0 raises nothing.
        self.target.refresh()
        self._functions: dict[Any, _Typed] = {} if dialect.is_stock else _TILE_FUNCTIONS
        self._results: dict[Any, Any] = {}
        self._begun: set[Any] = set()

    def enter(self, builder: ir.IRBuilder, kernel: Any, arguments: Sequence[Value]) -> None:
        """Emit the call of a kernel. A mistake in it is an ArgumentError."""
        function = kernel.py_func
        if self._dialect.is_stock:  # A plug-in's globals may have changed since.
            self._functions.clear()
        with reported(function):
            if self.call(builder, function, arguments).type != types.none:
                raise Mistake("a kernel cannot return a value")

    def result_type(self, callee: Any, kinds: tuple[Any, ...]) -> Any:
        callee = self._dialect.callee(callee)
        if not isinstance(callee, Primitive):
            return self._typed(callee, kinds).descriptor.restype
        if (callee, kinds) not in self._results:
            signature = ir.FunctionType(ir.VoidType(), [self.target.get_value_type(kind) for kind in kinds])
            trial = ir.Function(ir.Module(), signature, "trial")
            builder = ir.IRBuilder(trial.append_basic_block())
            try:
                self._results[callee, kinds] = self.call(builder, callee, list(map(Value, kinds, trial.args))).type
            except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
                raise Mistake(f"this does not take ({', '.join(map(str, kinds))}): {error}") from error
        return self._results[callee, kinds]

    def call(self, builder: ir.IRBuilder, callee: Any, arguments: Sequence[Value]) -> Value:
        """Emit a primitive, or a call of a Python function that LLVM will inline."""
        callee, kinds = self._dialect.callee(callee), tuple(argument.type for argument in arguments)
        if isinstance(callee, Primitive):
            emitter = self.emitter(builder)
            emitter.frontend = self
            return self.pack(builder, callee.emit(emitter, *(self._unpack(builder, *each) for each in arguments)))
        typed = self._typed(callee, kinds)
        descriptor = typed.descriptor
        if descriptor.mangled_name not in builder.module.globals:
            with located(callee), targetconfig.ConfigStack().enter(compiler.Flags()):
                lower = _Lower(self.target, _Library(builder.module), descriptor, typed.function)
                lower.loops = typed.loops
                lower.lower()
            lower.function.linkage = "internal"
        function, values = builder.module.globals[descriptor.mangled_name], [argument.ir for argument in arguments]
        _, result = self.target.call_conv.call_function(builder, function, descriptor.restype, kinds, values)
        return Value(descriptor.restype, result)

    def _typed(self, function: Any, kinds: tuple[Any, ...]) -> _Typed:
        if not self._dialect.is_stock:  # An ordinary function may have a shared array of its own.
            function = first_like(function)
        if (function, kinds) not in self._functions:
            if (function, kinds) in self._begun:
                raise Mistake(f"{function.__name__} calls itself, and so cannot be inlined")
            self._begun.add((function, kinds))
            try:
                with located(function), targetconfig.ConfigStack().enter(compiler.Flags()):
                    self._functions[function, kinds] = self._infer(function, kinds)
            finally:
                self._begun.remove((function, kinds))
        return self._functions[function, kinds]

    def _infer(self, function: Any, kinds: tuple[Any, ...]) -> _Typed:
        code = compiler.run_frontend(function)
        if code.arg_count != len(kinds):
            raise Mistake(f"{function.__name__} takes {code.arg_count} arguments, and is given {len(kinds)}")
        loops = rewrite(code, kinds, self._dialect)
        if self._dialect.is_stock:  # Each assignment to a name has a type of its own.
            code = ssa.reconstruct_ssa(code)
        typemap, result, calltypes, _ = type_inference_stage(self._typing, self.target, code, kinds, None)
        if _register_arrays([result]) - _register_arrays(kinds):
            raise Mistake(f"{function.__name__} returns a register array that ends with it; pass one in")
        if self._dialect.is_stock:
            PreLowerStripPhis().run_pass(compiler.StateDict(func_ir=code, typemap=typemap))
        descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            code, typemap, result, calltypes, mangler=self.target.mangler, inline=True, noalias=False, abi_tags=()
        )
        return _Typed(code, descriptor, loops)

    def signature(self, function: Any, arguments: Sequence[Value]) -> Any:
        """That which stock Numba gives an operator on these arguments, or None."""
        try:
            return self._typing.resolve_function_type(function, tuple(argument.type for argument in arguments), {})
        except Mistake:
            return None

    def lower(self, builder: ir.IRBuilder, function: Any, signature: Any, arguments: Sequence[Value]) -> Value:
        """Numba's own code for an operator."""
        result = self.target.get_function(function, signature)(builder, [argument.ir for argument in arguments])
        return Value(signature.return_type, result)

    def convert(self, builder: ir.IRBuilder, value: Value, kind: Any) -> Value:
        return Value(kind, self.target.cast(builder, value.ir, value.type, kind))

    def common_type(self, kinds: Sequence[Any]) -> Any:
        return self._typing.unify_types(*kinds)

    def _unpack(self, builder: ir.IRBuilder, kind: Any, value: ir.Value) -> Any:
        if isinstance(kind, StaticType):
            return kind.value
        if not hasattr(kind, "types"):  # Only tuples have parts.
            return Value(types.unliteral(kind), value)
        parts = zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True)
        items = [self._unpack(builder, *part) for part in parts]
        return kind.instance_class(*items) if hasattr(kind, "instance_class") else tuple(items)

    def pack(self, builder: ir.IRBuilder, result: Any) -> Value:
        """One Value from None, a Value, a static object, or nested tuples of them."""
        if result is None:
            return Value(types.none, self.target.get_dummy_value())
        if isinstance(result, Value):
            return result
        if not isinstance(result, tuple):
            return Value(StaticType(result), self.target.get_dummy_value())
        items = [self.pack(builder, item) for item in result]
        kind = types.BaseTuple.from_types([item.type for item in items], type(result))
        return Value(kind, self.target.make_tuple(builder, kind, [item.ir for item in items]))
