"""Taps on four devices. Exits with a tap still to run."""

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import dbgstream
from dbgstream.jax import tap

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
    mapped = jax.shard_map(
        lambda x, name=name: tap(name, 2 * x, dbg),
        mesh=mesh,
        in_specs=spec,
        out_specs=spec,
        axis_names=axes,
    )
    assert np.array_equal(jax.jit(mapped)(x), 2 * whole)

slow = jax.jit(lambda x: x @ x)
last = jax.jit(lambda x: tap("last", x.sum(), dbg))
large = np.ones((1000, 1000), np.float32)
last.lower(large).compile()
last(slow(large))
