"""Random numbers as pure functions of seeds, which one op at the top of a graph draws from PyTorch's generator.

So they can be fused, and computed again for a checkpoint. The seeds lie on the device, where a caller's CUDA graph
draws new ones on each replay.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from .._attention import SEEDS

aten = torch.ops.aten


@torch.library.custom_op("numdnn::uniform", mutates_args=())
def _uniform(seeds: Tensor, place: int, size: Sequence[int]) -> Tensor:
    """For where no backend has a kernel."""
    generator = torch.Generator(seeds.device).manual_seed(int(seeds[place]))
    return torch.rand(size, generator=generator, dtype=torch.float32, device=seeds.device)


_uniform.register_fake(lambda seeds, place, size: seeds.new_empty(size, dtype=torch.float32))

UNIFORM = torch.ops.numdnn.uniform.default


def _is_seed(node: Node) -> bool:
    """Whether it draws one for attention."""
    return node.target is aten.randint.default and node.args == (SEEDS, [1]) and node.meta["val"].dtype == torch.int64


def seeded(module: GraphModule) -> GraphModule:
    graph = module.graph
    draws = [
        node
        for node in graph.nodes
        if _is_seed(node) or (node.target is aten.rand.default and node.meta["val"].dtype == torch.float32)
        if node.meta.get("partitioner_tag") in (None, "is_forward")
    ]
    if not draws:
        return module
    like = draws[0].meta["val"]
    draws = [node for node in draws if node.meta["val"].device == like.device]
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        seeds = graph.call_function(aten.randint.default, (SEEDS, [len(draws)]), {"device": like.device})
    seeds.meta = {"val": like.new_empty(len(draws), dtype=torch.int64), "partitioner_tag": "is_forward"}
    seeds.meta["numdnn_reason"] = "it draws the seeds of numdnn's random numbers"
    for place, node in enumerate(draws):
        if _is_seed(node):
            node.target, node.args, node.kwargs = aten.slice.Tensor, (seeds, 0, place, place + 1), {}
            node.meta["val"] = seeds.meta["val"][place : place + 1]
        else:
            node.target, node.args, node.kwargs = UNIFORM, (seeds, place, node.args[0]), {}
    module.recompile()
    return module
