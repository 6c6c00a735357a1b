"""What JAX's types say of a mesh of devices, which a custom call would drop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from .._errors import UnsupportedError


def varying_alike(arrays: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`arrays`, each marked as differing along every axis of a `shard_map` along which one of `others` does.

    The mark's gradient is the sum over the devices, which a replicated weight needs.
    """
    kinds = [jax.typeof(x).manual_axis_type for x in others]
    if any(kind.unreduced for kind in kinds):
        raise UnsupportedError("an argument is unreduced; sum it with jax.lax.psum first")
    axes = frozenset().union(*[kind.varying for kind in kinds])
    return [jax.lax.pcast(x, tuple(axes - jax.typeof(x).manual_axis_type.varying), to="varying") for x in arrays]


def placed_like(results: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    """A custom call's results, whose types know of no mesh, on that of its arguments."""
    for sharding in (jax.typeof(x).sharding for x in arguments):
        if sharding.mesh.explicit_axes:
            results = [jax.reshard(y, sharding.update(spec=PartitionSpec())) for y in results]
            break
    return varying_alike(results, arguments)


def typed_like(kind: Any, shape: Sequence[int], dtype: Any) -> Any:
    """The type of an unsplit result, on the mesh of an argument of the type `kind`, and varying as it does."""
    return kind.update(shape, dtype, False, sharding=kind.sharding.update(spec=PartitionSpec()))


def splits_of(x: Any) -> tuple[Any, ...]:
    """For each axis, the explicit axes of the mesh that it is split over, or None."""
    return tuple(jax.typeof(x).sharding.spec.partitions)


def split(x: Any, splits: Sequence[Any] = ()) -> Any:
    """`x` with its leading axes split so, and whole along the others."""
    sharding = jax.typeof(x).sharding
    wanted = sharding.update(spec=PartitionSpec(*splits, *[None] * (x.ndim - len(splits))))
    if wanted == sharding:
        return x
    is_concrete = not isinstance(x, jax.core.Tracer)
    return jax.reshard(x, wanted.update(mesh=x.sharding.mesh) if is_concrete else wanted)


def splits_like(y: Any, x: Any) -> tuple[Any, ...]:
    """The splits that a result inherits: those of the axes whose size the op has kept."""
    kept = zip(splits_of(x), x.shape, y.shape, strict=False)
    return tuple([axes if before == after else None for axes, before, after in kept])
