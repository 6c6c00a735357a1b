"""The pass that turns operators, and the names of `numba.cuda`, into calls of primitives, before Numba infers types."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np
from numba import cuda
from numba.core import analysis, ir, ir_utils, postproc, types

from .emitter import Primitive
from .types import Mistake, Static, dtype_name

_CONSTANTS = (ir.Const, ir.Global, ir.FreeVar)
_LEFT_TO_NUMBA = (range, enumerate, zip)
_VARIABLE = object()


@dataclass(frozen=True, eq=False)
class Dialect:
    functions: Mapping[Any, Primitive]  # By a Python function, a name such as "cuda.grid", or a dtype's name.
    properties: Mapping[str, Primitive]  # Names that are read, such as "cuda.laneid".
    is_stock: bool  # Otherwise integers have 32 bits, and only `unroll` unrolls.

    @cached_property
    def cuda_names(self) -> set[str]:
        """With the names on the way to them, such as "cuda.shared"."""
        names = [name for name in (*self.functions, *self.properties) if str(name).startswith("cuda.")]
        return {"cuda", *names, *(name.rpartition(".")[0] for name in names)}

    @cached_property
    def imported(self) -> dict[int, str]:
        """The names of `numba.cuda` and of what a kernel may import from it, by their ids."""
        members = {f"cuda.{name}": value for name, value in vars(cuda).items()} | {"cuda": cuda}
        return {id(members[name]): _CudaName(name) for name in self.cuda_names if name in members}

    def callee(self, value: Any) -> Primitive | FunctionType:
        """What a call of a constant runs."""
        if known := self.functions.get(dtype_name(value) or value):
            return known
        function = getattr(value, "py_func", value)
        is_library = str(getattr(function, "__module__", "")).partition(".")[0] in ("numba", "numpy")
        if isinstance(function, Primitive | FunctionType) and not is_library:
            return function
        if isinstance(value, np.ufunc):
            raise Mistake(f"numdnn's compiler has no numpy.{value.__name__}; a kernel uses the math module")
        raise Mistake(f"numdnn's compiler has no {getattr(value, '__name__', value)}")


class _CudaName(str):
    """A name in `numba.cuda`. Its value differs among the built-in module, numba-cuda and the simulator."""


def unroll(count: int) -> range:
    """`range(count)` for a constant `count`, with the loop unrolled."""
    return range(count)


def rewrite(function: Any, kinds: Sequence[Any], dialect: Dialect) -> dict[int, bool]:
    """Rewrite Numba IR in place. Returns the labels of loops' latches, and whether to unroll each of those loops."""
    _fold_attributes(function, dialect)
    for block in function.blocks.values():  # Before branches on constants are pruned.
        block.body = [new for statement in block.body for new in _with_property_read(statement, dialect)]
    function._definitions = ir_utils.build_definitions(function.blocks)
    analysis.dead_branch_prune(function, tuple(kinds) if dialect.is_stock else (types.pyobject,) * len(kinds))
    function._definitions = ir_utils.build_definitions(function.blocks)
    loops = {latch: full for latch, full in _loops(function).items() if full or not dialect.is_stock}
    for block in function.blocks.values():
        block.body = [new for statement in block.body for new in _with_constants(function, statement, dialect)]
    for block in function.blocks.values():
        block.body = [new for statement in block.body for new in _rewritten(statement, block.scope, dialect)]
    function._definitions = ir_utils.build_definitions(function.blocks)
    postproc.PostProcessor(function).run()
    return loops


def _definition(function: Any, value: Any) -> Any:
    return ir_utils.guard(ir_utils.get_definition, function, value)


def _fold_attributes(function: Any, dialect: Dialect) -> None:
    """An attribute of a constant, such as `tile.rows` or `cuda.threadIdx`, is a constant."""
    imported = dialect.imported
    for block in function.blocks.values():
        for assign in block.find_insts(ir.Assign):
            expression = assign.value
            if isinstance(expression, _CONSTANTS):
                if isinstance(expression, ir.Global) and expression.value is ir.UNDEFINED:
                    raise Mistake(f"the name {expression.name} is not defined", assign.loc)
                value = expression.value
            elif isinstance(expression, ir.Expr) and expression.op == "getattr":
                owner = _definition(function, expression.value)
                if not isinstance(owner, _CONSTANTS):
                    continue
                value = _attribute(owner.value, expression.attr, assign.loc)
            else:
                continue
            if id(value) in imported or not isinstance(expression, _CONSTANTS):
                assign.value = ir.Global("constant", imported.get(id(value), value), assign.loc)
                definitions = function._definitions[assign.target.name]
                definitions[:] = [assign.value if other is expression else other for other in definitions]


def _attribute(owner: Any, name: str, loc: Any) -> Any:
    if isinstance(owner, _CudaName):
        return dtype_name(name) or _CudaName(f"{owner}.{name}")
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise Mistake(str(error), loc) from None


def _with_property_read(statement: Any, dialect: Dialect) -> list[Any]:
    """`cuda.threadIdx.x` is no constant, but a call."""
    value = statement.value if isinstance(statement, ir.Assign) else None
    name = value.value if isinstance(value, ir.Global) else None
    if not isinstance(name, _CudaName):
        return [statement]
    if name not in dialect.cuda_names:
        raise Mistake(f"numdnn's compiler has no {name}", statement.loc)
    if name not in dialect.properties:
        return [statement]
    callee, loc = statement.target.scope.redefine("$property", statement.loc), statement.loc
    statement.value = ir.Expr.call(callee, [], (), loc)
    return [ir.Assign(ir.Global(name, dialect.properties[name], loc), callee, loc), statement]


def _value_of(function: Any, variable: Any) -> Any:
    """Of a constant, or of arithmetic or a tuple of constants. Otherwise _VARIABLE."""
    made = _definition(function, variable)
    if isinstance(made, _CONSTANTS):
        return made.value
    if isinstance(made, ir.Expr) and made.op in ("binop", "build_tuple"):
        parts = [_value_of(function, part) for part in ((made.lhs, made.rhs) if made.op == "binop" else made.items)]
        if all(type(part) is int for part in parts):
            with contextlib.suppress(ArithmeticError, TypeError, ValueError):
                return made.fn(*parts) if made.op == "binop" else tuple(parts)
    return _VARIABLE


def _with_constants(function: Any, statement: Any, dialect: Dialect) -> list[Any]:
    """Pass as Statics the constants that decide a type, as in `items[0]`, and give calls only positional arguments."""
    expression, loc, before = getattr(statement, "value", None), statement.loc, []

    def define(value: Any) -> Any:
        variable = statement.target.scope.redefine("$constant", loc)
        before.append(ir.Assign(ir.Global("constant", value, loc), variable, loc))
        return variable

    if not (isinstance(statement, ir.Assign) and isinstance(expression, ir.Expr)):
        return [statement]
    if expression.op == "getitem":
        index = _definition(function, expression.index)
        if isinstance(index, _CONSTANTS if dialect.is_stock else ir.Const) and type(index.value) is int:
            expression.index = define(Static(index.value))
    elif expression.op == "call" and isinstance(named := _definition(function, expression.func), _CONSTANTS):
        if _is_left_to_numba(named.value):
            return [statement]
        try:
            callee = dialect.callee(named.value)
            arguments = _bound(callee, expression)
        except (Mistake, TypeError) as error:
            raise Mistake(str(error), loc) from None
        expression.args, expression.kws = [], ()
        for name, argument in arguments:
            value = _value_of(function, argument) if isinstance(argument, ir.Var) else argument
            if name in getattr(callee, "constants", ()) and value is not _VARIABLE:
                argument = Static(value)
            expression.args.append(argument if isinstance(argument, ir.Var) else define(argument))
    return [*before, statement]


def _bound(callee: Any, call: Any) -> list[tuple[str, Any]]:
    """Each argument of a call, as a variable or a Python function's default, with its parameter's name."""
    if call.vararg is not None:
        raise Mistake("a call in a kernel cannot unpack its arguments with *")
    is_primitive = isinstance(callee, Primitive)
    signature = inspect.signature(callee)
    bound = signature.bind(*[None] * is_primitive, *call.args, **dict(call.kws))
    if not is_primitive or bound.kwargs:
        bound.apply_defaults()
    names = [*signature.parameters, *[""] * len(bound.args)]
    return list(zip(names, bound.args, strict=False))[is_primitive:]


def _is_left_to_numba(value: Any) -> bool:
    is_named_tuple = isinstance(value, type) and issubclass(value, tuple) and value is not tuple
    return is_named_tuple or any(value is other for other in (*_LEFT_TO_NUMBA, unroll))


def _loops(function: Any) -> dict[int, bool]:
    """Give each loop one latch of its own, whose jump can carry the hint for LLVM."""
    graph, latches = analysis.compute_cfg_from_blocks(function.blocks), {}
    for header, loop in graph.loops().items():
        # The iterator is made just before the loop. A `while` loop has none.
        made = [source for label in loop.entries for source in function.blocks[label].find_exprs("getiter")]
        sources = [_definition(function, source.value) for source in made]
        calls = [source for source in sources if isinstance(source, ir.Expr) and source.op == "call"]
        unrolled = any(_value_of(function, call.func) is unroll for call in calls)
        latch, start = max(function.blocks) + 1, function.blocks[header]
        for jump in (function.blocks[label].terminator for label in loop.body):
            for side in ("target", "truebr", "falsebr"):
                if getattr(jump, side, None) == header:
                    setattr(jump, side, latch)
        function.blocks[latch] = ir.Block(start.scope, start.loc)
        function.blocks[latch].append(ir.Jump(header, start.loc))
        latches[latch] = unrolled
    return latches


def _is_numeric(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_numeric, value))
    return type(value) in (bool, int, float) or isinstance(value, np.number | np.bool)


def _constant(value: Any, dialect: Dialect, loc: Any) -> Any:
    if type(value) is int and not dialect.is_stock:
        return np.int32(value) if -(2**31) <= value < 2**31 else np.int64(value)
    if value is unroll:
        return range
    if value is None or type(value) in (bool, float, Static) or _is_left_to_numba(value):
        return value
    if dialect.is_stock and _is_numeric(value):
        return value
    if isinstance(value, np.ndarray | list | dict | set):
        raise Mistake(f"a kernel cannot capture a {type(value).__name__}: use a tuple, or pass a Tensor", loc)
    return Static(value)


def _rewritten(statement: Any, scope: Any, dialect: Dialect) -> list[Any]:
    loc = statement.loc

    def call(target: Any, *operands: Any) -> list[Any]:
        """The first operand is the callee. Those that are no variables are passed as Statics."""
        variables = [each if isinstance(each, ir.Var) else scope.redefine("$operator", loc) for each in operands]
        pairs = zip(operands, variables, strict=True)
        statics = [ir.Assign(ir.Global("constant", Static(v), loc), name, loc) for v, name in pairs if v is not name]
        return [*statics, ir.Assign(ir.Expr.call(variables[0], variables[1:], (), loc), target, loc)]

    if isinstance(statement, ir.Raise):
        raise Mistake("a kernel cannot raise or assert", loc)
    if isinstance(statement, ir.SetItem):
        stored = scope.redefine("$stored", loc)
        return call(stored, operator.setitem, statement.target, statement.index, statement.value)
    value = statement.value if isinstance(statement, ir.Assign) else None
    if isinstance(value, _CONSTANTS):
        statement.value = ir.Global("constant", _constant(value.value, dialect, loc), loc)
    elif isinstance(value, ir.Expr) and value.op in ("binop", "inplace_binop"):
        return call(statement.target, value.fn if value.op == "binop" else value.immutable_fn, value.lhs, value.rhs)
    elif isinstance(value, ir.Expr) and value.op == "unary":
        return call(statement.target, value.fn, value.value)
    elif isinstance(value, ir.Expr) and value.op == "getitem":
        return call(statement.target, operator.getitem, value.value, value.index)
    elif isinstance(value, ir.Expr) and value.op == "getattr" and dialect.is_stock:
        return call(statement.target, getattr, value.value, value.attr)
    elif isinstance(value, ir.Expr) and value.op in ("build_list", "build_set", "build_map", "make_function"):
        raise Mistake("a kernel cannot make a list, a set, a dictionary or a function", loc)
    return [statement]
