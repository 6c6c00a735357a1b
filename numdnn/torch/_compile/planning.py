"""From a Lowering's stages, through the core's passes, to Launches."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

from ..._graph.blocks import placed
from ..._graph.graph import Graph, Stage, title_of
from ..._graph.passes import optimised
from ..._integration import Layout
from ..._runtime.calling import _tune
from ..._runtime.choosing import Offers, Task, choose, make_plan, missing_for
from ..._runtime.compiling import compile_missing
from ..._runtime.description import relocate
from ..._runtime.registry import device_named
from ...backend import ITEMSIZES, Device, Tensor
from ...backend.planner import SCRATCH_ALIGNMENT, Scratch
from ...backend.problems.group_norm import GroupNorm
from ...backend.problems.norm import BatchNorm
from .lowering import Lowering
from .steps import Call, Carve, Launch, Room, Slot, Step

_choose = partial(choose, tune=_tune)


def planned(lowering: Lowering) -> list[list[Step]]:
    """The steps of each direction."""
    stages = [part for direction in lowering.directions for part in direction.parts if isinstance(part, list)]
    launches = iter(_launches(lowering, stages) if stages else ())
    steps: list[list[Step]] = []
    for direction in lowering.directions:
        steps.append([])
        for part in direction.parts:
            if isinstance(part, Call):
                part.strides = lowering.strides.get(part.makes[0])
            steps[-1] += [part] if isinstance(part, Call) else next(launches)
    return steps


def _launches(lowering: Lowering, stages: list[list[Task]]) -> list[list[Step]]:
    device = device_named(str(lowering.device))
    homes = {buffer: Tensor((), (), "uint8", buffer=slot) for buffer, (slot, _) in lowering.homes.items()}
    stages = [[Task(relocate(problem, homes), options) for problem, options in stage] for stage in stages]
    readable = _norm_parameters(stages) - lowering.lent
    graph = Graph([Stage(tasks, readable) for tasks in stages], device)
    pieces, blocks = placed(optimised(graph))
    slots: dict[Hashable, Slot] = {block: lowering.slot() for block in blocks}
    fresh = dict(lowering.homes.values()) | {slots[b]: Room((n,), (1,), "uint8") for b, n in blocks.items()}
    pieces = [[[_unforced(task, device) for task in piece] for piece in stage if piece] for stage in pieces]
    _compile_together([piece for stage in pieces for piece in stage], device)
    steps: list[list[Step]] = []
    homes = {}
    for stage in pieces:
        steps.append([])
        for piece in stage:
            carves = _pool([slot for slot in _named(piece)[0] if slot in lowering.gradients], lowering, fresh, homes)
            piece = [Task(relocate(problem, homes), options) for problem, options in piece] if homes else piece
            steps[-1] += [_launch(piece, device, slots, fresh), *carves]
    return steps


def _pool(
    slots: list[Slot], lowering: Lowering, fresh: dict[Slot, Layout], homes: dict[Hashable, Tensor]
) -> list[Carve]:
    """Move the gradients that are still `fresh` to `homes` in one block for each dtype.

    Hundreds of allocations would take the host's time, and their changing addresses would defeat a CUDA graph.
    """
    carves = []
    for dtype in dict.fromkeys(fresh[slot].dtype for slot in slots if slot in fresh):
        block, parts, end = lowering.slot(), {}, 0
        for slot in [slot for slot in slots if slot in fresh and fresh[slot].dtype == dtype]:
            part = Tensor(*fresh[slot], buffer=block, offset=end)
            homes[slot], parts[slot] = part, (fresh.pop(slot), end // part.itemsize)
            end += part.nbytes + -part.nbytes % SCRATCH_ALIGNMENT
        fresh[block] = Room((end // ITEMSIZES[dtype],), (1,), dtype)
        carves.append(Carve(block, parts))
    return carves


def _named(tasks: Iterable[Task]) -> tuple[list[Any], set[Any]]:
    """The buffers that are not scratch, and those of them that are written."""
    uses = [
        (x.buffer, problem.writes(name))
        for problem, _ in tasks
        for name, x in problem.tensors.items()
        if not isinstance(x.buffer, Scratch)
    ]
    return list(dict(uses)), {buffer for buffer, writes in uses if writes}


def _norm_parameters(stages: list[list[Task]]) -> set[Hashable]:
    """A gradient may read these again, and so need not keep a norm's result."""
    tasks = [task for stage in stages for task in stage]
    norms = [problem for problem, _ in tasks if isinstance(problem, BatchNorm | GroupNorm)]
    buffers: set[Hashable] = {
        x.buffer for norm in norms for x in (norm.weight, norm.bias) if x and type(x.buffer) is Slot
    }
    return buffers - _named(tasks)[1]


def _compile_together(pieces: list[list[Task]], device: Device) -> None:
    """One plan's missing kernels compile side by side anyway. This has those of all the plans do so."""
    tasks = dict.fromkeys(task for piece in pieces for task in piece) if pieces[1:] else {}
    missing = [recipe for task in tasks for recipe in missing_for(task, _choose(task[0], device, task[1]), device)]
    if missing:
        compile_missing(missing, pieces[0][0].options.threads)


def _launch(tasks: list[Task], device: Device, blocks: dict[Hashable, Slot], fresh: dict[Slot, Layout]) -> Launch:
    """It takes from `fresh` the tensors that it is the first to name."""
    buffers, written = _named(tasks)
    buffers.sort(key=lambda buffer: blocks.get(buffer, buffer) in fresh)
    slots = [blocks.get(buffer, buffer) for buffer in buffers]
    plan = make_plan(tasks, device, buffers, _choose)
    own = {slot: fresh.pop(slot) for slot in slots if slot in fresh}
    launch = Launch(plan, device, slots, own, {blocks.get(buffer, buffer) for buffer in written})
    launch.problems += [title_of(problem) for problem, _ in tasks]
    return launch


def _unforced(task: Task, device: Device) -> Task:
    """A forced algorithm is for the problems that have it."""
    problem, options = task
    if options.algorithm is None or Offers(problem, device, options.backend).names_matching(options.algorithm):
        return task
    return Task(problem, options._replace(algorithm=None))
