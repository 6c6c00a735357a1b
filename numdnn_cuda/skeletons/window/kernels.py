"""The window skeleton for small square filters: a thread keeps a patch of outputs in registers.

Each source pixel under the patch is loaded once, and meets every output that it belongs to. All of
that is unrolled, so the taps that miss cost nothing, and a patch's loads are under way together.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from ...language import Pointer, Registers, join, load, store, unroll, within
from ...language.memory import ahead
from .geometry import Patch, Patches, Plane


class Spot(NamedTuple):
    """One pixel of an image. Its offset is kept in three parts, which its neighbours share."""

    image: int  # 64 bits; the others have 32.
    line: int
    along: int
    row: int
    column: int
    inside: bool


def _pixel_stepper(patch: Patch) -> Callable[[Plane], int]:
    return cuda.jit(lambda plane: 1 if patch.unit_pixels else plane.pixel, device=True)


def addresser(patch: Patch) -> Callable[[Pointer, Spot], Pointer]:
    """Makes `address(array, spot)`, which takes one instruction for each pixel, or none if they are adjacent."""

    @cuda.jit(device=True)
    def address(array: Pointer, spot: Spot) -> Pointer:
        line = ahead(array + spot.image, spot.line)
        return line + spot.along if patch.unit_pixels else ahead(line, spot.along)

    return address


def mover(patch: Patch) -> Callable[[Spot, Plane, int, int], Spot]:
    """Makes `moved(corner, plane, i, j)`: the pixel i rows down and j columns across from a patch's corner."""
    pixel_step = _pixel_stepper(patch)

    @cuda.jit(device=True)
    def moved(corner: Spot, plane: Plane, i: int, j: int) -> Spot:
        row, column = corner.row + i, corner.column + j
        inside = within(row, plane.height) & within(column, plane.width)
        return Spot(corner.image, corner.line + i * plane.row, j * pixel_step(plane), row, column, inside)

    return moved


def locator(patch: Patch) -> Callable[..., tuple[Spot, Spot]]:
    """Makes `locate(g, item, channel)`, which gives a patch's corners in the source and the target."""
    down, across, pixel_step = patch.step(0), patch.step(1), _pixel_stepper(patch)

    @cuda.jit(device=True)
    def corner(plane: Plane, image: int, channel: int, row: int, column: int) -> Spot:
        line = row * plane.row + column * pixel_step(plane)
        return Spot(image * plane.image + channel * plane.channel, line, 0, row, column, False)

    @cuda.jit(device=True)
    def locate(g: Patches, item: int, channel: int) -> tuple[Spot, Spot]:
        rest, q = divmod(item, g.across)
        image, p = divmod(rest, g.down)
        source = corner(g.source, image, channel, p * down - g.top, q * across - g.left)
        return source, corner(g.target, image, channel, p * patch.rows, q * patch.columns)

    return locate


def walker(patch: Patch, fetch: Callable[..., Any], meet: Callable[..., None]) -> Callable[..., None]:
    """Makes `walk(sources, plane, corner, state)`, the loop over a patch's sources.

    `fetch(sources, spot)` loads a pixel, and `meet(state, pixel, p, q, r, s)` is called for each
    output (p, q) that has it under tap (r, s), in row-major order of the sources.
    """
    down, across, moved = patch.reach(0), patch.reach(1), mover(patch)
    (by_source, by_output, top), left = patch.tap_rule(0), patch.tap_rule(1)[2]

    @cuda.jit(device=True)
    def walk(sources: Any, plane: Plane, corner: Spot, state: Any) -> None:
        for i in unroll(down):
            for j in unroll(across):
                pixel = fetch(sources, moved(corner, plane, i, j))
                for p in unroll(patch.rows):
                    r = by_source * i + by_output * p + top
                    if within(r, patch.size):
                        for q in unroll(patch.columns):
                            s = by_source * j + by_output * q + left
                            if within(s, patch.size):
                                meet(state, pixel, p, q, r, s)

    return walk


def writer(patch: Patch, put: Callable[..., None]) -> Callable[..., None]:
    """Makes `write(target, plane, corner, values)`, which calls `put(target, spot, vector)` for each output or pair."""
    run, moved = 2 if patch.paired else 1, mover(patch)

    @cuda.jit(device=True)
    def single(values: Registers, p: int, q: int) -> Any:
        return values[p, q]

    @cuda.jit(device=True)
    def pair(values: Registers, p: int, q: int) -> Any:
        return join(values[p, q], values[p, q + 1])

    take = pair if patch.paired else single

    @cuda.jit(device=True)
    def write(target: Any, plane: Plane, corner: Spot, values: Registers) -> None:
        for p in unroll(patch.rows):
            for index in unroll(patch.columns // run):
                put(target, moved(corner, plane, p, index * run), take(values, p, index * run))

    return write


def fetcher(patch: Patch, V: Any) -> Callable[[Pointer, Spot], Any]:
    """Makes the plain `fetch(array, spot)`, which gives zeros outside the image."""
    address = addresser(patch)
    return cuda.jit(lambda array, spot: load(V, address(array, spot), spot.inside), device=True)


def putter(patch: Patch) -> Callable[[Pointer, Spot, Any], None]:
    """Makes the plain `put(array, spot, vector)`."""
    address = addresser(patch)
    return cuda.jit(lambda array, spot, value: store(address(array, spot), value, spot.inside), device=True)
