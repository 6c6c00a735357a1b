"""The number in `x[...] = 5`. PyTorch traces it as a tensor on the host, which would end a GPU's region."""

from __future__ import annotations

import operator

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule

aten = torch.ops.aten


def with_numbers(module: GraphModule) -> GraphModule:
    """Each fill from a literal takes its number."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        (source,), fills = node.all_input_nodes, list(node.users)
        is_filled = all(fill.target is aten.fill.Tensor and fill.args[0] is not node for fill in fills)
        if source.op != "get_attr" or not is_filled:
            continue
        literal = operator.attrgetter(str(source.target))(module)
        if type(literal) is not torch.Tensor or literal.ndim or literal.device.type != "cpu":
            continue
        with unset_fake_temporarily():
            for fill in fills:
                fill.target, fill.args = aten.fill.Scalar, (fill.args[0], literal.item())
        graph.erase_node(node)
        if not source.users:
            graph.erase_node(source)
    module.recompile()
    return module
