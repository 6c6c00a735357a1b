"""Where the scratch that outlives a stage is kept: in a few blocks, which the caller allocates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from .._runtime.choosing import Task
from .._runtime.description import relocate
from ..backend import Tensor
from ..backend.planner import SCRATCH_ALIGNMENT, Scratch
from .graph import Graph

_MOST_PIECES = 4  # Of a stage. Each is one more call.
_WORTH_FREEING = 64 << 20  # Bytes.


class Block(NamedTuple):
    """A buffer that is written from one piece on, and read up to another. Pieces are counted through all stages."""

    first: int
    last: int


class Placed(NamedTuple):
    stages: list[list[list[Task]]]  # Each stage's pieces. A piece is one plan, whose scratch is its own.
    blocks: dict[Block, int]  # The bytes of each.


def placed(graph: Graph) -> Placed:
    """A stage that is the last to read much, as a backward pass is, comes in pieces, so that it can free as it goes."""
    lives = _lives([stage.tasks for stage in graph.stages])
    endings = {buffer: life.last for buffer, life in lives.items() if life.first < life.last}
    stages = [_cut(stage.tasks, number, endings) for number, stage in enumerate(graph.stages)]
    blocks: dict[Block, int] = {}
    homes: dict[Hashable, Tensor] = {}
    for buffer, block in _lives([piece for pieces in stages for piece in pieces]).items():
        if block.first < block.last:
            start = blocks.get(block, 0)
            homes[buffer] = Tensor((), (), "uint8", buffer=block, offset=start)
            blocks[block] = start + buffer.nbytes + -buffer.nbytes % SCRATCH_ALIGNMENT
    moved = [[[Task(relocate(p, homes), options) for p, options in piece] for piece in pieces] for pieces in stages]
    return Placed(moved, blocks)


def _lives(parts: Sequence[Sequence[Task]]) -> dict[Scratch, Block]:
    """The first and the last part that uses each buffer."""
    lives: dict[Scratch, Block] = {}
    for number, tasks in enumerate(parts):
        for buffer in (tensor.buffer for task in tasks for tensor in task.problem.tensors.values()):
            if isinstance(buffer, Scratch):
                lives[buffer] = Block(lives.get(buffer, (number,))[0], number)
    return lives


def _cut(tasks: Sequence[Task], stage: int, endings: dict[Scratch, int]) -> list[list[Task]]:
    """Into pieces that each finish with about as many of the bytes whose life ends in this stage."""
    freed: Counter[int] = Counter()
    for buffer, life in _lives([[task] for task in tasks]).items():
        freed[life.last] += buffer.nbytes * (endings.get(buffer) == stage)
    share, pieces, gathered = max(freed.total() / _MOST_PIECES, _WORTH_FREEING), [list[Task]()], 0
    for turn, task in enumerate(tasks):
        if gathered >= share and len(pieces) < _MOST_PIECES:
            pieces, gathered = [*pieces, []], 0
        pieces[-1].append(task)
        gathered += freed[turn]
    return pieces
