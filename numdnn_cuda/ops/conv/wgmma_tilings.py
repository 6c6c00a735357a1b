"""The tiles of Hopper's convolutions, and the microseconds that each would take on a busy H200."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from numdnn.backend.problems.conv import Conv

from ...arguments import Divisor
from ...gpu import Gpu
from ...skeletons.blocking import ceil_div
from ...skeletons.contraction.geometry import Correlation, Tile
from ...skeletons.contraction.pipeline_geometry import Stages, run_across
from ...target import WARP
from ...tensor_map import PANEL
from .roles import Roles
from .wgmma_geometry import NARROW, REACH, SIZE, Form
from .wgmma_maps import count_patches

# The copy engine's time for a row, more if it ends outside its array, and for 128 bytes that lie wholly outside.
_ROW, _CUT_ROW, _MISSING_ROW = 0.0009, 0.0011, 0.0048
_RAGGED_ROW = 0.012  # More for a short row of a small weight, which all multiprocessors ask for at once.
_LATENCY = 0.8  # From the release of a stage until it is full again.


class Tiling(NamedTuple):
    rows: int
    columns: int
    stages: int
    step: float  # A multiprocessor's time for the products of a stage.
    resident: int = 1
    run: int = PANEL  # The input channels that one copy brings.
    patched: bool = False

    @property
    def tile(self) -> Tile:
        return Tile(self.rows, self.columns, 2 * self.rows + WARP, self.stages)

    @property
    def form(self) -> Form:
        return Form(self.tile, self.run, self.patched)

    @property
    def ring_bytes(self) -> int:
        return Stages.of(self.tile).end

    def stage_time(self, sharing: int, copied: float, cut: float, lost: float = 0) -> float:
        """With so many blocks `sharing` a multiprocessor, so many rows of each kind, and time `lost` besides."""
        copying = copied * _ROW + cut * _CUT_ROW + lost
        return max(self.step, copying, _LATENCY / (sharing * (self.stages - 1)) * (not self.patched))

    def name(self, *kinds: str) -> str:
        way = ["patch"] if self.patched else ["narrow"] if self.run < PANEL else []
        return "/".join(["gemm/wgmma", *kinds, *way, f"{self.rows}x{self.columns}x{self.stages}"])

    def __str__(self) -> str:
        return self.name()


class Split(NamedTuple):
    """How the blocks of a weight gradient share its tiles and the pixels."""

    time: float
    across: int
    down: int
    span: int  # Pixels.
    parts: int

    @property
    def blocks(self) -> int:
        return self.across * self.down * self.parts

    def correlation(self, roles: Roles, layers: int = 1) -> Correlation:
        """Only one plane in every so many `layers` is counted."""
        filters, channels = roles.y.shape[1], roles.weight.shape[2]
        pixels = roles.y.size // (filters * layers)
        return Correlation(Divisor.of(self.across), Divisor.of(self.down), filters, channels, pixels, self.span)


FORWARD = (
    Tiling(128, 128, 5, 0.32),
    Tiling(128, 256, 3, 0.66),
    Tiling(256, 64, 4, 0.40),
    Tiling(128, 64, 3, 0.25, resident=2),
    Tiling(64, 64, 6, 0.135, resident=2),
)
# These are for one group of halves, and suit fewer layers.
FITTED = (
    Tiling(192, 128, 4, 0.47),
    Tiling(128, 160, 5, 0.38),
    Tiling(128, 96, 6, 0.24),
    Tiling(128, 32, 5, 0.24, resident=2),
    Tiling(192, 160, 7, 0.29, run=NARROW),
    Tiling(256, 96, 7, 0.25, run=NARROW),
    Tiling(128, 64, 7, 0.125, resident=2, run=NARROW),
    Tiling(256, 96, 2, 1.95, run=NARROW, patched=True),
    Tiling(256, 64, 3, 1.28, run=NARROW, patched=True),
    Tiling(256, 32, 3, 1.06, run=NARROW, patched=True),
    Tiling(128, 32, 3, 0.65, resident=2, run=NARROW, patched=True),
)
IN_PARTS = (
    Tiling(64, 64, 6, 0.135, resident=2),
    Tiling(64, 128, 8, 0.225),
    Tiling(128, 128, 6, 0.32),
    Tiling(128, 256, 4, 0.61),
)
BACKWARD = (
    Tiling(128, 128, 6, 0.32),
    Tiling(128, 256, 4, 0.59),
    Tiling(128, 192, 5, 0.45),
    Tiling(128, 64, 8, 0.20),
    Tiling(64, 192, 6, 0.275),
    Tiling(64, 64, 6, 0.125, resident=2),
)
FITTED_BACKWARD = (
    Tiling(64, 128, 8, 0.20),
    Tiling(128, 128, 3, 0.32, resident=2),
    Tiling(192, 192, 4, 0.64),
    Tiling(128, 160, 6, 0.43, run=NARROW),
    Tiling(64, 128, 4, 0.25, resident=2, run=NARROW),
    Tiling(64, 288, 8, 0.305, run=NARROW, patched=True),
    Tiling(32, 288, 8, 0.305, run=NARROW, patched=True),
)


def shortlist(ranked: Iterable[Tiling]) -> list[Tiling]:
    """Of the fitted ones, only the first of each kind is worth compiling and timing."""
    kept: dict[object, Tiling] = {}
    for tiling in ranked:
        kept.setdefault(tiling if tiling in (*FORWARD, *BACKWARD) else (tiling.run, tiling.patched), tiling)
    return list(kept.values())


def count_tiles(problem: Conv, tiling: Tiling) -> tuple[int, int]:
    """Down the pixels, and across the filters."""
    filters = problem.y.shape[1]
    pixels = count_patches(problem.y) * PANEL if tiling.patched else problem.y.size // filters
    return ceil_div(pixels, tiling.rows), ceil_div(filters, tiling.columns)


def steps_of(problem: Conv, tiling: Tiling) -> int:
    """The stages of halves that a tile takes."""
    taps = problem.window.size[0] if tiling.patched else problem.window.taps
    return taps * ceil_div(problem.weight.shape[2], tiling.run)


def keeps_filters(problem: Conv, tiling: Tiling) -> bool:
    """Whether each stage has the same filters on every lap, in a block that keeps to one column."""
    return tiling.stages % steps_of(problem, tiling) == 0


def _filter_rows(problem: Conv, tiling: Tiling) -> tuple[int, float]:
    """Those that a stage copies, and the time lost on the ones that lie outside the weight."""
    filters, taps, run = problem.y.shape[1], SIZE * SIZE if tiling.patched else 1, run_across(tiling.columns)
    missing = taps * (-filters % tiling.columns) / ceil_div(filters, tiling.columns) * tiling.run / PANEL * _MISSING_ROW
    if problem.weight.strides[1] != 1:
        return taps * tiling.columns, missing
    rows, is_ragged = taps * tiling.run * tiling.columns // run, filters < PANEL and filters % NARROW > 0
    return rows, 0.3 * missing + is_ragged * tiling.run * _RAGGED_ROW / problem.window.taps**0.5


def tile_time(problem: Conv, tiling: Tiling, sharing: int, panels: int = 0) -> float:
    """For halves, with so many blocks `sharing` a multiprocessor. `panels` are those of a part."""
    channels, every = problem.weight.shape[2], ceil_div(problem.weight.shape[2], tiling.run)
    rows, lost = (0, 0.0) if keeps_filters(problem, tiling) and not panels else _filter_rows(problem, tiling)
    rows += tiling.rows // PANEL * REACH * REACH if tiling.patched else tiling.rows
    stage = tiling.stage_time(sharing, rows, rows / every * (channels % tiling.run > 0), lost)
    steps = steps_of(problem, tiling) // every * (panels or every)
    return steps * stage + _epilogue_time(problem, tiling) / sharing**0.5


def _epilogue_time(problem: Conv, tiling: Tiling) -> float:
    """With one block on a multiprocessor nothing hides it, nor the wait for a residual."""
    return 0.25 + tiling.rows * tiling.columns / 28000 + 0.6 * (problem.residual is not None)


def forward_time(problem: Conv, gpu: Gpu, tiling: Tiling, depth: int) -> float:
    """For other dtypes, of which a stage has `depth` channels."""
    (down, across), steps = count_tiles(problem, tiling), problem.window.taps * ceil_div(problem.weight.shape[2], depth)
    each = steps * tiling.step + _epilogue_time(problem, tiling) / tiling.resident**0.5
    return ceil_div(down * across, gpu.multiprocessors) * each
