"""A program that prints how far numdnn.jax is from JAX under each way of using several devices."""

import json

import jax
import numpy as np
from jax import numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import numdnn
import numdnn.jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
random = np.random.default_rng(0)
X, W, B = (random.standard_normal(shape).astype("float32") for shape in ((8, 6), (4, 6), (4,)))


def ours(x, w, b):
    y = numdnn.jax.batch_norm(numdnn.jax.linear(x, w, b, activation="tanh"), None, None, b, training=True)
    return numdnn.jax.max_pool(y[:, :, None], 1, return_indices=True)[0][:, :, 0]


def theirs(x, w, b):
    y = jnp.tanh(x @ w.T + b)
    return (y - y.mean(0)) * jax.lax.rsqrt(y.var(0) + 1e-5) * b


def with_gradients(function):
    def total(*arrays):
        y = function(*arrays)
        return jnp.sin(y).sum(), y

    return jax.grad(total, (0, 1, 2), has_aux=True)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("i", "j"), (kind, kind))


def mapped(layer, check, specs=(P("i"), P(), P()), out=P("i"), **more):  # noqa: B008
    return jax.shard_map(layer, mesh=mesh_of(AxisType.Auto), in_specs=specs, out_specs=out, check_vma=check, **more)


def inside(layer, check):
    """Each device takes its own gradients."""
    return mapped(lambda *a: jax.tree.map(lambda g: g + 0 * a[0][0, 0], with_gradients(layer)(*a)), check)


def placed(kind, *specs):
    return [jax.device_put(a, NamedSharding(mesh_of(kind), spec)) for a, spec in zip((X, W, B), specs, strict=True)]


def explicit(function):
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        arrays = placed(AxisType.Explicit, P("i"), P(), P())
        results = function(*arrays)
    assert [jax.typeof(y).sharding.spec[0] for y in jax.tree.leaves(results)] == ["i", None, None, "i"]
    return results


def halves(layer):
    return lambda x, w, b: jax.vmap(layer, (0, None, None))(x.reshape(2, 4, 6), w, b)


def named(layer):
    return lambda x, w, b: jax.lax.pmean(with_gradients(layer)(x, w, b), "n")


BOTH = (P("i"), P("j"), P("j")), P("i", "j")
WAYS = {
    "shard_map": lambda f: jax.jit(with_gradients(mapped(f, True)))(X, W, B),
    "unchecked": lambda f: jax.jit(with_gradients(mapped(f, False)))(X, W, B),
    "two axes": lambda f: jax.jit(with_gradients(mapped(f, True, *BOTH)))(X, W, B),
    "one axis of two": lambda f: jax.jit(with_gradients(mapped(f, True, axis_names={"i"})))(X, W, B),
    "vmap in shard_map": lambda f: jax.jit(with_gradients(mapped(jax.vmap(f, (0, None, None)), True)))(
        X.reshape(2, 4, 6), W, B
    ),
    "grad in shard_map": lambda f: jax.jit(inside(f, True))(X, W, B),
    "grad in an unchecked one": lambda f: jax.jit(inside(f, False))(X, W, B),
    "pmap": lambda f: jax.pmap(named(f), "n", in_axes=(0, None, None))(X.reshape(2, 4, 6), W, B),
    "named vmap": lambda f: jax.jit(jax.vmap(named(f), (0, None, None), axis_name="n"))(X.reshape(2, 4, 6), W, B),
    "automatic": lambda f: jax.jit(with_gradients(f))(*placed(AxisType.Auto, P("i"), P("j"), P())),
    "explicit": lambda f: explicit(jax.jit(with_gradients(f))),
    "explicit vmap": lambda f: explicit(jax.jit(with_gradients(halves(f)))),
}
# Without `jit` JAX compiles each step apart, so these have few.
EAGER = {
    "eager shard_map": lambda f: mapped(jax.grad(lambda *a: f(*a).sum()), True, (P("i"), P("j")), P("i"))(X, W),
    "eager explicit": lambda f: explicit(with_gradients(lambda x, w, b: f(x, w) + b)),
}


def distance(way, *functions):
    try:
        pairs = zip(*(jax.tree.leaves(way(function)) for function in functions), strict=True)
        return max(float(np.abs(np.asarray(a) - np.asarray(b)).max()) for a, b in pairs)
    except Exception as error:
        return repr(error)


if __name__ == "__main__":
    with numdnn.options(backend="reference"):
        distances = {name: distance(way, ours, theirs) for name, way in WAYS.items()}
        pair = (lambda x, w: numdnn.jax.linear(x, w, activation="tanh")), lambda x, w: jnp.tanh(x @ w.T)
        print(json.dumps(distances | {name: distance(way, *pair) for name, way in EAGER.items()}, indent=0))
