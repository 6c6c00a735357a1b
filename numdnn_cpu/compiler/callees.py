"""A pass that changes which functions a function calls."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from numba.core import ir
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.ir_utils import build_definitions, get_definition, guard


@register_pass(mutates_CFG=False, analysis_only=False)
class SwapCallees(FunctionPass):
    """Replaces each global, closure cell and module's attribute by `state.swap` of it."""

    _name = f"{__name__}.swap_callees"

    def __init__(self) -> None:  # Numba declares it abstract.
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        function = state.func_ir
        for block in function.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                value = _constant(function, assignment.value)
                if callable(value) and (swapped := state.swap(value)) is not value:
                    assignment.value = ir.Global(value.__name__, swapped, assignment.loc)
        function._definitions = build_definitions(function.blocks)
        return True


def _constant(function: Any, node: Any) -> Any:
    if isinstance(node, ir.Global | ir.FreeVar):
        return node.value
    if isinstance(node, ir.Expr) and node.op == "getattr":
        owner = _constant(function, guard(get_definition, function, node.value, lhs_only=False))
        return getattr(owner, node.attr, None) if isinstance(owner, ModuleType) else None
    return None
