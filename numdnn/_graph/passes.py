"""The passes, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import fields, replace
from functools import partial

from .._ops.elementwise.problems import Map, Reduce
from .chains import CHAINS
from .copies import join_copies, read_in_place, write_in_place
from .draft import Draft
from .fusions import CHAIN_FUSIONS, FUSIONS, apply_fusions
from .graph import Graph
from .halves import move_halves
from .layouts import choose_layouts
from .maps import assembled, batch_maps, fuse_maps, restore_copies, results_of
from .norms import NORM_FUSIONS, SUM_FUSIONS, share_moments
from .products import HEAD_FUSIONS
from .rows import keep_rows
from .shortcuts import SHORTCUTS
from .views import is_own

_OPTIONAL = ("dx", "dweight", "dbias", "dresidual", "indices")  # Results whose absence changes no other.


def prune(draft: Draft) -> None:
    """Drop the results that nothing reads, and the nodes that have no other."""
    live: set[Hashable] = set()
    for node in draft.nodes(backwards=True):
        problem = node.problem
        dead = [tensor for tensor in node.writes if is_own(tensor) and tensor.buffer not in live]
        if len(dead) == len(node.writes):
            draft.remove(node)
            continue
        buffers = {tensor.buffer for tensor in dead}
        if dead and isinstance(problem, Map | Reduce):
            results = [pair for pair in results_of(problem) if pair[0].buffer not in buffers]
            node = draft.fuse([node], assembled(problem, problem.inputs, results)) or node
        elif dead:
            names = {field.name for field in fields(problem) if field.default is None and field.name in _OPTIONAL}
            unwanted = {
                name: None
                for name in names & set(problem.outputs) & set(node.tensors)
                if node.tensors[name].buffer in buffers
            }
            node = (draft.fuse([node], replace(problem, **unwanted)) if unwanted else None) or node
        live.update(tensor.buffer for tensor in node.tensors.values())


PASSES: list[Callable[[Draft], None]] = [
    prune,
    read_in_place,
    prune,
    partial(apply_fusions, table=FUSIONS),
    move_halves,
    read_in_place,
    prune,
    partial(apply_fusions, table=SHORTCUTS),
    prune,
    choose_layouts,
    keep_rows,
    partial(apply_fusions, table=HEAD_FUSIONS),
    read_in_place,  # A change of order may now be a plain copy.
    prune,
    partial(apply_fusions, table=FUSIONS),
    partial(apply_fusions, table=NORM_FUSIONS),
    write_in_place,
    join_copies,
    read_in_place,
    prune,
    share_moments,
    fuse_maps,
    prune,
    partial(apply_fusions, table=CHAIN_FUSIONS + SUM_FUSIONS),
    partial(apply_fusions, table=CHAINS),
    batch_maps,
    restore_copies,
]


def optimised(graph: Graph) -> Graph:
    """A graph with the same results, but for the roundings that it skips. `Options.passes` turns this off."""
    if not all(task.options.passes for stage in graph.stages for task in stage.tasks):
        return graph
    draft = Draft(graph)
    for run in PASSES:
        run(draft)
    return draft.finish()
