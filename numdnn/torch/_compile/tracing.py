"""From Dynamo's graph to Regions, through AOTAutograd, whose wrappers look after aliasing and mutation."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners
from torch._functorch._aot_autograd.utils import top_saved_tensors_hooks
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from .. import _library
from .attending import as_step
from .decompositions import DECOMPOSITIONS, composites
from .idioms import recognise
from .literals import with_numbers
from .randomness import seeded
from .region import Region
from .traced import Traced, outputs_of

_DIFFERENTIATING = re.compile("_grad_increment_nesting|_enter_dual_level")  # `torch.func`, and forward mode.


def compiled(module: GraphModule, inputs: Sequence[Any], fixed: Mapping[str, Any]) -> Callable[..., Any]:
    may_join, joined = _may_join(module), list[Region]()
    # Dynamo guards the arguments of its own graph, and not those that one of DDP's parts hands to the next.
    guarded = all("grapharg" in node.meta for node in module.graph.find_nodes(op="placeholder"))

    def partition(joint: GraphModule, examples: Any, *, num_fwd_outputs: int, **others: Any) -> Any:
        # Only the second partitioner honours checkpoints in a graph that updates buffers.
        tagged = partitioners.has_recomputable_ops(joint)
        split = partitioners.min_cut_rematerialization_partition if tagged else partitioners.default_partition
        forward, backward = split(
            _keeping_compared(seeded(with_numbers(joint))), examples, num_fwd_outputs=num_fwd_outputs, **others
        )
        if not may_join:
            return forward, backward
        parameters = set(others.get("static_lifetime_input_indices") or ())
        joined.append(Region(Traced(forward, backward, num_fwd_outputs, parameters, guarded), fixed))
        return _stand_ins(forward, backward, num_fwd_outputs)

    def forward(graph: GraphModule, _: Any) -> Any:
        return joined[0].forward if joined else Region(Traced(graph, guarded=guarded), fixed).forward

    def backward(graph: GraphModule, _: Any) -> Any:
        return (joined[0] if joined else Region(Traced(graph, guarded=False), fixed)).backward

    trace = aot_autograd(
        partition_fn=partition,
        fw_compiler=forward,
        bw_compiler=backward,
        inference_compiler=lambda graph, examples: forward(seeded(with_numbers(graph)), examples),
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )
    _unconvert(module)
    # The single ops have gradients only for plain autograd.
    is_plain = not any(_DIFFERENTIATING.search(str(node.target)) for node in _nodes(module))
    for part in module.modules():
        if is_plain and isinstance(part, GraphModule):
            recognise(part)
    with composites(with_attention=is_plain):
        return trace(module, inputs)


def _keeping_compared(joint: GraphModule) -> GraphModule:
    """The gradient of `amax` looks for its result among its inputs. Fused otherwise, those might not repeat exactly."""
    for node in joint.graph.find_nodes(op="call_function", target=torch.ops.aten.eq.Tensor):
        for source in node.all_input_nodes if node.meta.get("partitioner_tag") == "is_backward" else ():
            if "recompute" in source.meta:
                source.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return joint


def _nodes(module: GraphModule) -> list[Node]:
    return [node for part in module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes]


def _may_join(module: GraphModule) -> bool:
    """Whether forward and backward can be one Region: not if PyTorch will itself read or change what is saved."""
    values = tree_leaves([node.meta.get("example_value") for node in _nodes(module)])
    return not (
        any(map(is_traceable_wrapper_subclass, values))
        or any(isinstance(hook, GraphModule) for hook in top_saved_tensors_hooks() or ())
        or any(node.target is torch.ops.higher_order.invoke_subgraph for node in _nodes(module))
        or compiled_autograd.compiled_autograd_enabled
        or torch._dynamo.config.compiled_autograd
    )


def _stand_ins(forward: GraphModule, backward: GraphModule, results: int) -> list[GraphModule]:
    """What AOTAutograd is shown of a joined Region: the same ends, and nothing saved but one integer.

    It saves whatever lies between the results and that integer, which is the Region's `Ticket`.
    """
    modules = []
    for module, count in ((forward, results), (backward, None)):
        graph, outputs = Graph(), outputs_of(module)[:count]
        ends = [*module.graph.find_nodes(op="placeholder"), *(end for end in outputs if isinstance(end, Node))]
        copies = {end: graph.placeholder(end.name) for end in dict.fromkeys(ends)}
        for end, copy in copies.items():
            copy.meta = end.meta
        outputs = [copies[end] if isinstance(end, Node) else end for end in outputs]
        if module is forward:
            outputs.append(graph.placeholder("ticket"))
            outputs[-1].meta["val"] = ShapeEnv().create_unbacked_symint()
        graph.output(tuple(outputs))
        modules.append(GraphModule({}, graph))
    return modules


def _unconvert(module: GraphModule) -> None:
    """Have the calls of `numdnn.torch.functional` traced as the PyTorch functions that they stand for."""
    calls = [node for node in _nodes(module) if node.target in (torch.ops.numdnn.call, torch.ops.numdnn.call.default)]
    for node in calls:
        node.target = _as_pytorch
    for part in filter(None, {node.graph.owning_module for node in calls}):
        part.recompile()


def _as_pytorch(inputs: list[Any], call: str) -> list[Any]:
    op, attributes, twin, _ = _library._read(call)
    if twin and op.name == "attention":
        return [as_step(*inputs, *attributes)]
    if twin and op.name != "ctc_loss":  # PyTorch cannot trace its own.
        return tree_leaves(twin.function(*inputs, *attributes))
    return torch.ops.numdnn.call(inputs, call)
