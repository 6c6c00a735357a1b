"""Views, copies, casts and constants."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ....backend import Tensor
from ....backend.planner import Scratch
from ..site import Site, require, rule
from ..traced import value_of

MOST_PARTS = 8  # Of an axis, that are worth a copy each.


@rule("alias detach")
def same(site: Site, x: Tensor) -> None:
    site.results = [x]


@rule("""
    view.default _unsafe_view _reshape_alias permute t transpose.int expand squeeze unsqueeze slice.Tensor select.int
    split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes unbind.int diagonal.default unfold
""")
def view(site: Site, x: Tensor, *_: Any) -> None:
    """Every value has the strides that it was traced with, so the trace says what any view of it is."""
    start = value_of(site.node.all_input_nodes[0]).storage_offset()
    shifts = [site.sizes.number(y.storage_offset() - start) for y in tree_leaves(value_of(site.node))]
    site.results = [x.view(y.shape, y.strides, shift) for y, shift in zip(site.results, shifts, strict=True)]


@rule("as_strided")
def as_strided(site: Site, x: Tensor, shape: Any, strides: Any, offset: int | None) -> None:
    require(not offset and not x.offset and x.is_dense(x.order), "it does not begin where a dense tensor does")
    require(offset is None or isinstance(x.buffer, Scratch), "it counts from the start of the caller's storage")
    require(site.result.span[1] <= x.nbytes, "it reaches beyond its input")
    site.results = [x.view(shape, strides)]


@rule(torch.ops.prims.convert_element_type.default)
@rule("clone _to_copy lift_fresh_copy")
def copy(site: Site, x: Tensor, *_: Any) -> None:
    site.copy(site.original(x, site.result.dtype), site.result)


@rule("copy.default fill.Tensor")
def overwritten(site: Site, _: Tensor, source: Tensor, *__: Any) -> None:
    require(source.ndim <= site.result.ndim, "its source has more axes")
    site.copy(source, site.result)


@rule("copy_.default")
def update(site: Site, x: Tensor, source: Tensor, _: bool) -> None:
    """How a graph ends that changes one of its inputs."""
    if (source, source.buffer, source.offset) != (x, x.buffer, x.offset):
        require(source.buffer != x.buffer and source.ndim <= x.ndim, "it copies within one tensor")
        site.copy(source, x)
    site.results = [x]


def _fill(site: Site, value: float, part: Tensor | None = None) -> None:
    require(not isinstance(value, complex), "a number is complex")
    site.fill(value, part or site.result)


for _names, _value in {
    "zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty": lambda *_: 0,
    "ones ones_like new_ones": lambda *_: 1,
    "scalar_tensor": lambda value, *_: value,
    "full.default full_like fill.Scalar": lambda _, value, *__: value,
    "new_full": lambda _, __, value, *___: value,
    "empty_strided new_empty_strided": lambda *_: 0,
}.items():
    rule(_names)(lambda site, *arguments, value=_value: _fill(site, value(*arguments)))


@rule("cat.default")
def cat(site: Site, parts: list[Tensor], axis: int) -> None:
    site.concatenate(parts, axis, site.result)


@rule("constant_pad_nd")
def pad(site: Site, x: Tensor, padding: list[int], value: float) -> None:
    sides = list(zip(padding[::2], padding[1::2], strict=True))
    left = (size + min(before, 0) + min(after, 0) for size, (before, after) in zip(x.shape[::-1], sides, strict=False))
    require(all(count > 0 for count in left), "nothing of its input is left")
    require(not isinstance(value, complex), "a number is complex")
    site.pad(x, sides[::-1], value, site.result)


def every(x: Tensor, axis: int, start: int, step: int) -> Tensor:
    """`x[start::step]` along an axis."""
    count = len(range(start, x.shape[axis], step))
    return x.slice(axis, start if count else 0, count, step)


def _scatter(site: Site, x: Tensor | None, source: Tensor, axis: int, chosen: slice) -> None:
    """`x`, or zeros, with `source` at the chosen indices. No element is written twice unless those have long gaps."""
    size = site.result.shape[axis]
    indices = range(size)[chosen]
    others, step = [range(size)], indices.step
    if indices and step == 1:
        others = [range(indices.start), range(indices.stop, size)]
    elif indices and step <= MOST_PARTS and indices == range(indices.start % step, size, step):
        others = [range(start, size, step) for start in range(min(step, size)) if start != indices.start]
    for rest in ((axis, other.start, len(other), other.step) for other in others):
        site.copy(x.slice(*rest), site.result.slice(*rest)) if x else _fill(site, 0, site.result.slice(*rest))
    site.copy(source, site.result.slice(axis, indices.start, len(indices), indices.step))


@rule("slice_scatter")
def slice_scatter(site: Site, x: Tensor | None, source: Tensor, axis: int, *bounds: int | None) -> None:
    _scatter(site, x, source, axis, slice(*bounds))


@rule("select_scatter")
def select_scatter(site: Site, x: Tensor | None, source: Tensor, axis: int, index: int) -> None:
    shape = list(site.result.shape)
    shape[axis] = 1
    _scatter(site, x, source.reshape(*shape), axis, slice(index, index + 1 or None))


rule("slice_backward")(lambda site, dy, _, *others: slice_scatter(site, None, dy, *others))
rule("select_backward")(lambda site, dy, _, *others: select_scatter(site, None, dy, *others))


@rule("as_strided_scatter")
def as_strided_scatter(site: Site, x: Tensor, source: Tensor, shape: Any, strides: Any, offset: int | None) -> None:
    """The gradient of a global average pool's `as_strided`, which covers its input."""
    y, part = site.result, site.result.view(shape, strides)
    covers = not offset and part.size == y.size and part.is_dense(part.order) and y.is_dense(y.order)
    require(covers and x.strides == y.strides, "it does not cover its input")
    site.copy(source, part)


@rule("flip")
def flip(site: Site, x: Tensor, axes: list[int]) -> None:
    for axis in axes if x.ndim else ():
        x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)
    site.copy(x, site.result)


@rule("roll.default")
def roll(site: Site, x: Tensor, shifts: list[int], axes: list[int]) -> None:
    """Each axis cuts every copy in two."""
    require(x.ndim and axes, "it has no axes to roll")
    require(len({axis % x.ndim for axis in axes}) == len(axes), "it names an axis twice")
    copies = [(x, site.result)]
    for shift, axis in zip(shifts, axes, strict=True):
        moved, stays = shift % x.shape[axis], -shift % x.shape[axis] or x.shape[axis]
        halves = (0, moved, stays), (stays, 0, moved)
        copies = [(a.slice(axis, old, n), b.slice(axis, new, n)) for a, b in copies for old, new, n in halves]
    for source, target in copies:
        site.copy(source, target)


@rule("repeat")
def repeat(site: Site, x: Tensor, counts: list[int]) -> None:
    site.repeat(x, counts, site.result)
