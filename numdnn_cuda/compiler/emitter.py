"""Emitter: the IR builder that primitives write with."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .types import F32, F64, I16, I32, I64, SHARED

# Wait for the kernel before this one, and then let the next be scheduled behind it.
AWAIT_TURN = "griddepcontrol.wait; griddepcontrol.launch_dependents;"

_CONSTRAINTS = {I16: "h", I32: "r", I64: "l", F32: "f", F64: "d"}


class Primitive:
    """A function of kernels that is defined by the IR it emits: `emit(emitter, *arguments)`.

    Run-time arguments arrive as Values, tuples as tuples and static ones as themselves. It returns
    a Value, a tuple of Values, or None. Typing runs it too, on IR that is thrown away.
    A number that the kernel spells out is a run-time argument, but for the parameters in `constants`.
    """

    __name__: str

    def __init__(self, emit: Callable[..., Any], constants: Sequence[str] = ()) -> None:
        functools.update_wrapper(self, emit)
        self.emit, self.constants = emit, constants

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise TypeError(f"{self.__name__} can be called only in a kernel")


primitive = Primitive


def with_constants(*names: str) -> Callable[[Callable[..., Any]], Primitive]:
    """As `primitive`, for one that must know the values of these parameters."""
    return functools.partial(Primitive, constants=names)


class Emitter:
    """An `ir.IRBuilder` that also writes PTX. `level` is the compute capability that it may assume, as 80."""

    frontend: Any  # For a primitive that calls a Python function, or one of Numba's own operations.

    def __init__(self, builder: ir.IRBuilder, level: int) -> None:
        self.builder, self.level = builder, level

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def ptx(self, text: str, results: Sequence[ir.Type], *operands: ir.Value, tied: Sequence[ir.Value] = ()) -> Any:
        """One PTX statement, and the list of its results. They are `$0`, `$1`, ..., and the operands follow.

        Each result starts as the value in `tied`, if given. A shared pointer becomes its 32-bit address.
        """
        b = self.builder
        values = [self._address(value) if isinstance(value.type, ir.PointerType) else value for value in operands]
        constraints = [
            *(f"={_CONSTRAINTS[kind]}" for kind in results),
            *(_CONSTRAINTS[value.type] for value in values),
            *map(str, range(len(tied))),
        ]
        returned = ir.LiteralStructType(results) if len(results) > 1 else results[0] if results else ir.VoidType()
        kind = ir.FunctionType(returned, [value.type for value in (*values, *tied)])
        call = b.asm(kind, text, ",".join([*constraints, "~{memory}"]), [*values, *tied], side_effect=True)
        call.attributes.add("convergent")
        return [b.extract_value(call, i) for i in range(len(results))] if len(results) > 1 else [call][: len(results)]

    def _address(self, pointer: ir.Value) -> ir.Value:
        return self.builder.ptrtoint(pointer, I32 if pointer.type.addrspace == SHARED else I64)

    def intrinsic(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def special_register(self, name: str) -> ir.Value:
        return self.intrinsic(f"llvm.nvvm.read.ptx.sreg.{name}", I32)

    def dynamic_shared_bytes(self) -> ir.Value:
        return self.ptx("mov.u32 $0, %dynamic_smem_size;", [I32])[0]

    def static_shared_memory(self, nbytes: int) -> ir.Value:
        module, kind = self.builder.module, ir.ArrayType(ir.IntType(8), nbytes)
        variable = ir.GlobalVariable(module, kind, f"shared_{len(module.globals)}", SHARED)
        variable.linkage, variable.align, variable.initializer = "internal", 16, kind(ir.Undefined)
        return variable

    def local_memory(self, kind: ir.Type, count: int) -> ir.Value:
        return cgutils.alloca_once(self.builder, kind, size=count)

    def shared_memory(self) -> ir.Value:
        module = self.builder.module
        if "shared" not in module.globals:
            variable = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), 0), "shared", SHARED)
            variable.linkage, variable.align = "external", 1024
        return module.globals["shared"]

    def lanes_of(self, vector: ir.Value) -> list[ir.Value]:
        return [self.builder.extract_element(vector, I32(lane)) for lane in range(vector.type.count)]

    def vector_of(self, items: Sequence[ir.Value]) -> ir.Value:
        vector = ir.Constant(ir.VectorType(items[0].type, len(items)), ir.Undefined)
        for lane, item in enumerate(items):
            vector = self.builder.insert_element(vector, item, I32(lane))
        return vector


def operand_list(first: int, count: int) -> str:
    """`{$first, ...}`, as vector operands are written."""
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"
