"""Reading a geometry's fields in a kernel, from the words that `encoding.encode` lays out."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic

from ..encoding import is_geometry, offsets
from .types import F64, I64, Builder, GeometryType, PointerType


def _field_type(kind: Any) -> types.Type:
    if is_geometry(kind):
        return GeometryType(kind)
    return {int: types.int64, bool: types.boolean, float: types.float64}.get(kind, PointerType("int64"))


def constant_word(builder: Builder, address: ir.Value) -> ir.Value:
    """Load a word that never changes, so that LLVM may load it again rather than hold it in a register."""
    word = builder.load(address)
    word.set_metadata("invariant.load", builder.module.add_metadata([]))
    return word


def _resolve(geometry: GeometryType, name: str) -> types.Type | None:
    kind = geometry.kind.__annotations__.get(name)
    return kind and _field_type(kind)


@infer_getattr
class _Fields(AttributeTemplate):
    key = GeometryType

    generic_resolve: Any = staticmethod(_resolve)


@lower_getattr_generic(GeometryType)
def _lower_field(context: Any, builder: Builder, geometry: GeometryType, words: ir.Value, name: str) -> ir.Value:
    kind = _field_type(geometry.kind.__annotations__[name])
    address = builder.gep(words, [I64(offsets(geometry.kind)[name])], inbounds=True)
    if isinstance(kind, GeometryType):
        return address
    word = constant_word(builder, address)
    if isinstance(kind, PointerType):
        return cgutils.pack_array(builder, [builder.gep(address, [word])])
    if kind == types.boolean:
        return builder.icmp_signed("!=", word, I64(0))
    return builder.bitcast(word, F64) if kind == types.float64 else word
