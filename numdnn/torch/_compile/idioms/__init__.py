"""What is recognised in Dynamo's graph, before autograd takes its gradient apart."""

from __future__ import annotations

from torch.fx import GraphModule

from .attention import replace_attention
from .calls import replace_calls
from .formulas import replace_formulas
from .masks import drop_masks
from .projections import join_projections


def recognise(module: GraphModule) -> None:
    for rewrite in (replace_formulas, join_projections, drop_masks, replace_attention, replace_calls):
        rewrite(module)
    module.recompile()
