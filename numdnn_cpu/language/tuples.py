"""Tuples whose items differ in type, such as the pointers of a Map. A loop over them is unrolled as it is compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from ..compiler.lowering import lower
from ..compiler.types import I64, Builder, Definition, kernel_function, make_tuple, pack, unpack


def each(functions: Sequence[Any], zipped: int = 1) -> Callable[..., Any]:
    """Makes the function whose item `k` is `functions[k](k, *arguments)`, with item `k` of the first `zipped`."""

    def define(*kinds: Any) -> Definition:
        calls = [
            lower(function, [types.int64, *(kind[k] for kind in kinds[:zipped]), *kinds[zipped:]])
            for k, function in enumerate(functions)
        ]
        result = types.BaseTuple.from_types([call.signature.return_type for call in calls])

        def emit(b: Builder, *values: Any) -> ir.Value:
            tuples = [unpack(b, value, len(kind)) for value, kind in zip(values[:zipped], kinds, strict=False)]
            shared = [pack(b, value) if isinstance(value, list) else value for value in values[zipped:]]
            items = [call.inside(b, [I64(k), *(t[k] for t in tuples), *shared]) for k, call in enumerate(calls)]
            return make_tuple(b, result, items)

        return result, emit

    return kernel_function(each, define)
