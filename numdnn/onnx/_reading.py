"""From a model's protocol buffers to Bodies, in which each node is valid and has its function."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from .._errors import ArgumentError, Error, UnsupportedError
from ..backend import ITEMSIZES, Tensor
from ..backend.tensor import COMPUTED
from . import _operators  # noqa: F401
from ._files import dtype_named, dtype_of, tensor_of, type_name
from ._lowering import lowering
from ._table import EXPANDED, NEWEST, OLDEST, Body, Node, rule_for

_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision")
_CODES = {dtype_of(code): code for code in onnx.TensorProto.DataType.values()}
_BLIND = ("Shape", "Size", "CastLike", "EyeLike")  # To the values of an input.
_DEEPEST = 64  # Of functions in functions.


class Argument(NamedTuple):
    """An input or an output of a model. A dynamic axis has its name, or None, for a size."""

    name: str
    type: str  # Such as "tensor(float)".
    shape: list[int | str | None] | None


class Source(NamedTuple):
    body: Body
    inputs: list[Argument]  # With those that have a default among the constants.
    outputs: list[Argument]


def read(model: onnx.ModelProto, path: Path | None) -> Source:
    reader = _Reader(model.functions, path)
    try:
        inputs, outputs = ([*map(reader.argument, side)] for side in (model.graph.input, model.graph.output))
        body = reader.graph(model.graph, _Context(_opsets(model), {}, ChainMap(), 0))
        reader.finish()
    except Error:
        raise
    except (TypeError, ValueError) as error:  # Such as a name that is no text.
        raise ArgumentError(f"it is invalid: {error}") from error
    return Source(body, inputs, outputs)


class _Context(NamedTuple):
    opsets: Mapping[str, int]
    attributes: Mapping[str, onnx.AttributeProto]  # Of the call, inside a function.
    names: ChainMap[str, bool]  # The values so far, and whether each is sure to depend on those of the inputs.
    depth: int


class _Reader:
    def __init__(self, functions: Iterable[onnx.FunctionProto], path: Path | None) -> None:
        self._functions = {(f.domain, f.name, getattr(f, "overload", "")): f for f in functions}
        self._path = path
        self._lacking: set[str] = set()

    def finish(self) -> None:
        if self._lacking:
            raise UnsupportedError(f"numdnn lacks {'; '.join(sorted(self._lacking))}")

    def argument(self, info: onnx.ValueInfoProto) -> Argument:
        kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
        if kind not in (None, "tensor_type"):
            self._lacking.add(f"{kind.removesuffix('_type')} values")
        elif tensor.elem_type:
            self._dtype(tensor.elem_type)
        shape = list(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None
        return Argument(info.name, f"tensor({type_name(tensor.elem_type)})", shape)

    def graph(self, graph: onnx.GraphProto, context: _Context) -> Body:
        if graph.sparse_initializer:
            self._lacking.add("sparse tensors")
        constants = {tensor.name: self._tensor(tensor) for tensor in graph.initializer}
        constants |= {tensor.values.name: None for tensor in graph.sparse_initializer}
        inputs, outputs = ([info.name for info in side] for side in (graph.input, graph.output))
        return self._body(inputs, constants, graph.node, outputs, context)

    def function(self, function: onnx.FunctionProto, attributes: Iterable[onnx.AttributeProto], depth: int) -> Body:
        if depth > _DEEPEST:
            raise ArgumentError(f"the function {function.name!r} calls itself")
        given = {attribute.name: attribute for attribute in (*function.attribute_proto, *attributes)}
        context = _Context(_opsets(function), given, ChainMap(), depth + 1)
        return self._body(list(function.input), {}, function.node, list(function.output), context)

    def _body(self, inputs: list[str], constants: Any, protos: Any, outputs: list[str], context: _Context) -> Body:
        names = context.names.new_child(
            dict.fromkeys(inputs, not context.depth) | dict.fromkeys(["", *constants], False)
        )
        context, nodes = context._replace(names=names), []
        for proto in protos:
            for name in (name for name in proto.input if name not in names):
                raise ArgumentError(f"{proto.op_type} {proto.name!r} reads {name!r}, which nothing before it makes")
            nodes.append(self._node(_bound(proto, context.attributes), context))
            varies = proto.op_type not in _BLIND and not proto.domain and any(names[name] for name in proto.input)
            if varies and proto.op_type == "NonZero":
                self._lacking.add("NonZero of values that depend on the inputs")
            for name in filter(None, proto.output):
                if name in names.maps[0]:
                    raise ArgumentError(f"{proto.op_type} {proto.name!r} makes {name!r}, which is already made")
                names[name] = varies
        for name in (name for name in outputs if not name or name not in names):
            raise ArgumentError(f"nothing makes the output {name!r}")
        return Body(inputs, constants, nodes, outputs)

    def _node(self, proto: onnx.NodeProto, context: _Context) -> Node:
        op, domain = proto.op_type, "" if proto.domain == "ai.onnx" else proto.domain
        node = Node(op, proto.name, tuple(proto.input), tuple(proto.output), {}, _no_rule)
        if function := self._functions.get((domain, op, getattr(proto, "overload", ""))):
            body = self.function(function, proto.attribute, context.depth)
            return node._replace(op=f"{domain}.{op}", function=functools.partial(_call, body))
        attributes = {attribute.name: self._attribute(attribute, context) for attribute in proto.attribute}
        opset = context.opsets.get("", 0)
        schema = None if domain else _schema(op, opset)
        rule = schema and rule_for(op, opset)
        if schema is None or not (rule or op in EXPANDED):
            self._lacking.add(f"{domain}.{op}" if domain else op)
            return node
        if not _is_in_range(op, opset):
            self._lacking.add(f"{op} of opset {opset}")
            return node
        _check(proto, opset)
        attributes |= {
            name: self._dtype(code, _dtypes_of(op))
            for name, code in attributes.items()
            if name in _DTYPE_ATTRIBUTES and code
        }
        node = node._replace(types=_types(op, opset))
        given = [formal.name for formal, name in zip(schema.inputs, proto.input, strict=False) if name]
        refusals = rule.refusals(attributes, given) if rule else []
        own = rule.function if rule and not refusals else _no_rule
        if op in EXPANDED:
            own = functools.partial(_or_else, own, functools.partial(_expand, schema, proto.SerializeToString(), opset))
        elif refusals:
            self._lacking.add(f"{op} with {', '.join(refusals)}")
        return node._replace(attributes=attributes, function=own)

    def _attribute(self, attribute: onnx.AttributeProto, context: _Context) -> Any:
        def converted(value: Any) -> Any:
            match value:
                case list():
                    return tuple(map(converted, value))
                case bytes():
                    return value.decode(errors="replace")
                case onnx.TensorProto():
                    return self._tensor(value)
                case onnx.GraphProto():
                    return self.graph(value, context)
            return value

        return converted(onnx.helper.get_attribute_value(attribute))

    def _tensor(self, proto: onnx.TensorProto) -> Tensor | None:
        return tensor_of(proto, self._path) if self._dtype(proto.data_type) in ITEMSIZES else None

    def _dtype(self, code: int, known: Collection[str] = ITEMSIZES) -> str:
        if (dtype := dtype_of(code)) not in known:
            self._lacking.add(f"the dtype {dtype}")
        return dtype


def _size(axis: Any) -> int | str | None:
    """Some exporters write a dynamic one as -1."""
    return axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or None


def _opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in owner.opset_import}


def _bound(proto: onnx.NodeProto, attributes: Mapping[str, onnx.AttributeProto]) -> onnx.NodeProto:
    """With the caller's attributes in place of references to them."""
    if not any(attribute.ref_attr_name for attribute in proto.attribute):
        return proto
    node = onnx.NodeProto()
    node.CopyFrom(proto)
    del node.attribute[:]
    for attribute in proto.attribute:
        if value := attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            node.attribute.append(value)
            node.attribute[-1].name = attribute.name
    return node


@functools.cache
def _schema(op: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(op, opset)
    except (onnx.defs.SchemaError, TypeError):
        return None


def _is_in_range(op: str, opset: int) -> bool:
    """Whether it means what it does in an opset that both the table and the installed `onnx` know."""
    nearest = _schema(op, min(max(opset, OLDEST), NEWEST))
    is_alike = nearest is not None and nearest.since_version == _schema(op, opset).since_version
    return is_alike and opset <= max(NEWEST, onnx.defs.onnx_opset_version())


def _check(proto: onnx.NodeProto, opset: int) -> None:
    """Against its schema. The checker would look for a branch's outer names, and for a tensor's file."""
    if not any(attribute.HasField("g") or attribute.t.external_data for attribute in proto.attribute):
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset, "ai.onnx": opset}
        try:
            onnx.checker.check_node(proto, context)
        except onnx.checker.ValidationError as error:
            raise ArgumentError(f"{proto.op_type} {proto.name!r} is invalid: {str(error).splitlines()[0]}") from None


def _dtypes_of(op: str) -> Collection[str]:
    return ITEMSIZES if op in ("QuantizeLinear", "DequantizeLinear") else COMPUTED


@functools.cache
def _types(op: str, opset: int) -> Sequence[tuple[str, frozenset[str]]]:
    inputs = _schema(op, opset).inputs
    return [(each.type_str, frozenset(map(dtype_named, each.types)).intersection(_dtypes_of(op))) for each in inputs]


def _no_rule(*inputs: Any, **attributes: Any) -> Any:
    return NotImplemented


def _or_else(rule: Callable[..., Any], expand: Callable[..., Any], *inputs: Any, **attributes: Any) -> Any:
    return expand(*inputs) if (result := rule(*inputs, **attributes)) is NotImplemented else result


def _call(body: Body, *inputs: Tensor | None) -> list[Tensor]:
    return lowering().walk(body, dict.fromkeys(body.inputs) | dict(zip(body.inputs, inputs, strict=False)))


def _expand(schema: Any, node: bytes, opset: int, *inputs: Tensor | None) -> list[Tensor]:
    """Run an operator as the function that ONNX defines it by, which may depend on its inputs' types."""
    written: Callable[..., bytes]
    if schema.has_context_dependent_function:
        types = [
            onnx.helper.make_tensor_type_proto(_CODES[x.dtype], x.shape) if x else onnx.TypeProto() for x in inputs
        ]
        versions = schema.context_dependent_function_opset_versions
        others = [node, [t.SerializeToString() for t in types]]
        written = schema.get_context_dependent_function_with_opset_version
    else:
        versions, others, written = schema.function_opset_versions, [], schema.get_function_with_opset_version
    version = max((version for version in versions if version <= opset), default=min(versions))
    function = onnx.FunctionProto.FromString(written(version, *others))
    if not function.node:
        raise ArgumentError("ONNX does not define it for such inputs and attributes")
    defaults = [attribute.default_value for attribute in schema.attributes.values() if attribute.default_value.name]
    reader, proto = _Reader((), None), onnx.NodeProto.FromString(node)
    del function.output[len(proto.output) :]
    made = {name for each in function.node for name in each.output}
    outputs = [name if name in made else function.input[0] for name in function.output]  # Nobody reads an absent one.
    function.output[:] = outputs
    body = reader.function(function, [*defaults, *proto.attribute], 0)
    reader.finish()
    return _call(body, *inputs)
