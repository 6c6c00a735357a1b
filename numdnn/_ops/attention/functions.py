"""Scaled dot-product attention."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

from ..._errors import ArgumentError, ArgumentTypeError
from ..._runtime.calling import execute
from ..._runtime.description import Description, Op, flag
from ...backend import Tensor, accumulator_dtype
from ...backend.planner import scratch
from ...backend.tensor import Shape
from ..arguments import check_float, check_given, check_matches, integer, real
from ..elementwise.mapping import compute, operands
from ..elementwise.problems import Transform, Zero
from ..gradients import Form, gradient, wanted, with_gradient
from ..registry import register
from .folding import Folding
from .problems import Attention, AttentionBackward

_CORNERS = ("upper_left", "lower_right")


class AttentionGradients(NamedTuple):
    """The gradients of attention's arguments: None for one that was absent, is boolean or is not needed."""

    q: Any
    k: Any
    v: Any
    mask: Any


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    out: Any = None,
    accumulate: bool = False,
    save: bool = False,
) -> Any:
    """`softmax(scale * q @ k.T + mask) @ v`, without storing the scores. A query that has no key gives zeros.

    A key that `causal` or `window` hides takes no part. One that `mask` hides has a weight of 0, as in PyTorch,
    so a NaN or an infinity in it still gives NaN.

    q: `(..., heads, queries, size)`. The leading axes of `q`, `k` and `v` broadcast.
    k: `(..., key_heads, keys, size)`. Each key head serves `heads // key_heads` neighbouring heads.
    v: `(..., key_heads, keys, value_size)`.
    mask: None, or what broadcasts to `(..., heads, queries, keys)`: floats to add, or booleans that are True for the
        keys to keep.
    causal: True or "upper_left" hides the keys after key `i` from query `i`. With "lower_right" the last query stands
        at the last key, as with a cache of keys.
    scale: by default, `size ** -0.5`.
    window: `(left, right)`: a query sees so many keys before and after its own place. None is no limit.
    dropout: the share of the weights that are set to 0. The others are divided by `1 - dropout`.
    seed: for dropout, an integer, or an array of one on the device. Each new integer is planned anew, so give a loop
        an array.
    """
    seeds = (None, seed) if isinstance(seed, numbers.Number | str) else (seed, None)
    attributes = causal, scale, window, dropout, seeds[1], False
    return execute(_ATTENTION, (q, k, v, mask, seeds[0]), attributes, out, accumulate, save)


class _Settings(NamedTuple):
    """The problems' fields that are not tensors."""

    scale: float
    left: int | None
    right: int | None
    dropout: float
    seed_offset: int
    unguarded: bool


def _scores(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Shape:
    """Their shape, with an axis for the heads even if the arrays have none."""
    shapes = f"q has shape {q.shape}, k {k.shape} and v {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ArgumentError(f"{shapes}; each must be (..., heads, length, size)")
    (heads, queries, size), (key_heads, keys, key_size), values = ((1, *t.shape)[-3:] for t in (q, k, v))
    if size != key_size or not size:
        raise ArgumentError(f"{shapes}; the last axes of q and k must have one size, which is not 0")
    if values[:2] != (key_heads, keys):
        raise ArgumentError(f"{shapes}; k and v must have the same heads and length")
    if heads % key_heads if key_heads else heads:
        raise ArgumentError(f"{shapes}; the heads of k must divide those of q")
    try:
        batch = Form.spanning([t.view(t.shape[:-3], t.strides[:-3]) for t in (q, k, v)], q.dtype).shape
    except ArgumentError:
        raise ArgumentError(f"{shapes}; the axes before the heads do not broadcast together") from None
    scores = (*batch, heads, queries, keys)
    if mask is not None:
        dtypes = dict.fromkeys(("bool", q.dtype, accumulator_dtype(q.dtype)))
        if mask.dtype not in dtypes:
            raise ArgumentTypeError(f"mask is {mask.dtype}, and must be {' or '.join(dtypes)}")
        shown = scores[-max(q.ndim, k.ndim, v.ndim) :]
        pairs = zip(mask.shape[::-1], shown[::-1], strict=False)
        if mask.ndim > len(shown) or any(own not in (1, size) for own, size in pairs):
            raise ArgumentError(f"mask has shape {mask.shape}, which does not broadcast to the scores' {shown}")
    return scores


def _band(causal: Any, window: Any, queries: int, keys: int) -> tuple[int | None, int | None]:
    if isinstance(causal, str) and causal not in _CORNERS:
        raise ArgumentError(f"causal={causal!r} must be True, False, 'upper_left' or 'lower_right'")
    if window is not None and not (isinstance(window, tuple) and len(window) == 2):
        raise ArgumentTypeError(f"window={window!r} must be None or (left, right)")
    left, right = (None if side is None else integer("window", side, 0, 2**63 - 1) for side in window or (None, None))
    right = 0 if causal in _CORNERS or flag("causal", causal) else right
    shift = keys - queries if causal == "lower_right" else 0
    left = None if left is None or left - shift >= queries - 1 else left - shift
    return left, None if right is None or right + shift >= keys - 1 else right + shift


def _seeding(dropout: Any, seed: Tensor | None, number: Any) -> tuple[float, int]:
    if not 0 <= real("dropout", dropout) <= 1:
        raise ArgumentError(f"dropout={dropout!r} must be from 0 to 1")
    if seed is not None and seed.dtype not in ("int64", "int32"):
        raise ArgumentTypeError(f"seed is {seed.dtype}, and must be int64 or int32")
    if seed is not None and seed.size != 1:
        raise ArgumentError(f"seed has shape {seed.shape}, and must have one element")
    if dropout and seed is None and number is None:
        raise ArgumentError(f"dropout={dropout!r} needs a seed")
    offset = 0 if number is None else integer("seed", number, -(2**63), 2**64 - 1)
    return float(dropout), (offset + 2**63) % 2**64 - 2**63 if dropout else 0


def _inputs(call: Description, folding: Folding, settings: _Settings, **tensors: Tensor | None) -> dict[str, Any]:
    """The fields that both directions read."""
    seed = tensors.pop("seed")
    fields: dict[str, Any] = {name: t and folding.read(call, t, name == "mask") for name, t in tensors.items()}
    if seed is not None and settings.dropout:
        fields["seed"] = seed.reshape(1) if seed.dtype == "int64" else scratch((1,), "int64")
        if seed.dtype != "int64":
            compute(call, (1,), [seed.reshape(1)], (fields["seed"], operands(seed)[0]))
    return fields | settings._asdict() | {"precision": call.options.precision}


def _describe(
    call: Description, q: Tensor, k: Any, v: Any, mask: Tensor | None, seed: Tensor | None, *attributes: Any
) -> None:
    causal, scale, window, dropout, number, unguarded = attributes
    check_float(q)
    *rows, keys = scores = _scores(q, check_given("k", k, q), check_given("v", v, q), mask)
    scale = q.shape[-1] ** -0.5 if scale is None else real("scale", scale)
    settings = _Settings(scale, *_band(causal, window, *scores[-2:]), *_seeding(dropout, seed, number), unguarded)
    shape = (*rows, v.shape[-1])[-max(q.ndim, k.ndim, v.ndim) :]
    form = Form(shape, q.dtype, q.order if q.shape[:-1] == shape[:-1] else None)
    y, stats = call.result(*form), None
    if call.saving:
        stats = call.kept((*rows, 2), accumulator_dtype(q.dtype))
        if not call.outlives(y):
            total, y = y, call.kept(*form)
            call.run_last(Transform(x=y, y=total))
    folding = Folding.of(scores[:-3], (q, k, v, y), mask)
    if keys and y.size:
        inputs = _inputs(call, folding, settings, q=q, k=k, v=v, mask=mask, seed=seed)
        call.run(Attention(y=folding.write(call, y), stats=stats and folding.write(call, stats), **inputs))
    else:
        for tensor in filter(None, (y, stats)):
            call.run(Zero(y=tensor))
    if q.ndim == k.ndim == v.ndim and not dropout:
        call.stackable([q, k, v, mask if mask and mask.ndim == q.ndim else None], *attributes)
    forms = *map(Form.of, (q, k, v)), None if mask is None or mask.dtype == "bool" else Form.of(mask)
    call.save((q, k, v, mask, seed, y, stats), folding, settings, forms)


def _describe_backward(call: Description, dy: Tensor, *others: Any) -> None:
    q, k, v, mask, seed, y, stats, needs, folding, settings, forms = others
    check_matches(dy, y.shape, y.dtype)
    names = AttentionGradients._fields
    results = [gradient(call, form) for form in wanted(needs, **dict(zip(names, forms, strict=True)))]
    if not (k.size and y.size):
        for tensor in filter(None, results):
            call.run(Zero(y=tensor))
    elif any(results):
        pairs = zip(names, results, strict=True)
        fields: Any = {f"d{name}": tensor and folding.write(call, tensor, name == "mask") for name, tensor in pairs}
        fields |= _inputs(call, folding, settings, q=q, k=k, v=v, mask=mask, seed=seed, y=y, stats=stats, dy=dy)
        call.run(AttentionBackward(**fields))


_ATTENTION = with_gradient(
    Op("attention", _describe, ("q", "k", "v", "mask", "seed")),
    _describe_backward,
    "q k v mask seed result statistics",
    AttentionGradients,
)

register(attention, _ATTENTION)
