"""Taps on four devices. Exits with a tap still to run."""

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import dbgstream
from dbgstream.jax import _values, tap

set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh


def shard_map(function, spec, axes):
    options = {"mesh": mesh, "in_specs": spec, "out_specs": spec}
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, axis_names=axes, **options)
    from jax.experimental.shard_map import shard_map

    return shard_map(function, auto=frozenset(mesh.axis_names) - axes, **options)


dbg = dbgstream.connect_sync()
dbg.ready()
mesh = jax.make_mesh((2, 2), ("i", "j"), axis_types=(AxisType.Auto,) * 2)
both, one = PartitionSpec(("i", "j")), PartitionSpec("i")
whole = np.arange(8.0)
x = jax.device_put(whole, NamedSharding(mesh, both))

gradient = jax.jit(jax.grad(lambda x: (tap("whole", 2 * x, dbg) ** 2).sum()))(x)
assert np.array_equal(gradient, 8 * whole)
assert gradient.sharding.spec == both

for name, spec, axes in (("shard", both, {"i", "j"}), ("partial", one, {"i"})):
    mapped = shard_map(lambda x, name=name: tap(name, 2 * x, dbg), spec, axes)
    assert np.array_equal(jax.jit(mapped)(x), 2 * whole)

numbered = shard_map(lambda x: x + tap("device", jax.lax.axis_index("i"), dbg), both, {"i", "j"})
jax.jit(numbered)(whole)

# Statistics come from each distinct shard once, also under a mesh that the job has set.
with set_mesh(mesh):
    for spec in (both, one):
        found = _values.summarize(jax.device_put(whole, NamedSharding(mesh, spec)))
        assert (found.count, found.zeros, found.mean, found.max) == (8, 1, 3.5, 7)

slow = jax.jit(lambda x: x @ x)
last = jax.jit(lambda x: tap("last", x.sum(), dbg))
large = np.ones((1000, 1000), np.float32)
last.lower(large).compile()
last(slow(large))
