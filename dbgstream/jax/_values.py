"""The `Framework` of JAX."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core import arrays, dtypes, stats
from .._core.arrays import Shape
from .._core.dtypes import Array
from .._core.errors import Unsupported
from .._core.stats import Stats
from . import _compat


def describe(value: Any) -> tuple[str, Shape | None]:
    is_known = all(isinstance(size, int) for size in value.shape)
    return str(value.dtype), tuple(value.shape) if is_known else None


def is_on_device(value: Any) -> bool:
    """Only a GPU: a TPU has no true float64."""
    if _compat.is_tracer(value) or value.nbytes <= stats.SMALL_READ:
        return False
    return all(device.platform == "gpu" for device in value.devices())


def summarize(value: Any) -> Stats:
    dtypes.named(str(value.dtype))
    if not (value.is_fully_addressable or value.is_fully_replicated):
        raise Unsupported("part of it is on another host")
    # Shard by shard, since a reduction of the whole would be a collective.
    shards = {str(shard.index): shard.data for shard in value.addressable_shards}
    # The job's thread may be tracing or have a mesh set. A new thread has neither.
    with ThreadPoolExecutor(1) as thread:
        tables = thread.submit(_read_tables, shards.values()).result()
    return stats.pool_rows(value.size, (row for table in tables for row in table.tolist()))


def to_array(value: Any) -> tuple[str, Array]:
    if _compat.is_tracer(value):
        raise Unsupported("a traced JAX value has no data yet: use dbgstream.jax.tap")
    return arrays.normalize(np.asarray(value))


def restore(original: Any, edited: Array) -> Any:
    if original.weak_type:  # or it would start to promote what it is multiplied with
        return original.at[...].set(edited)
    return jax.device_put(edited.copy(), original.sharding)


def _read_tables(shards: Iterable[Any]) -> list[Array]:
    with _compat.enable_x64():
        return list(jax.device_get([_reduce(shard) for shard in shards if shard.size]))


def _reduce_blocks(shard: Any) -> Any:
    """A row for each block."""
    flat, size = shard.reshape(-1), min(shard.size, stats.DEVICE_BLOCK)
    whole_blocks, rest = divmod(shard.size, size)

    def reduce_from(start: Any) -> Any:
        return stats.reduce_on_device(jnp, _widen(jax.lax.dynamic_slice(flat, [start], [size])))

    table = jax.lax.map(reduce_from, jnp.arange(whole_blocks) * size)
    if rest:
        return jnp.vstack([table, stats.reduce_on_device(jnp, _widen(flat[-rest:]))])
    return table


_reduce = jax.jit(_reduce_blocks)


def _widen(block: Any) -> Any:
    if jnp.iscomplexobj(block):
        return jax.lax.complex(_widen(block.real), _widen(block.imag))
    if block.dtype not in (jnp.float32, jnp.bfloat16):
        return block.astype(jnp.float64)
    # XLA may flush subnormal numbers to zero as it converts, so they are read from their bits.
    kind = jnp.finfo(block.dtype)
    bits = jax.lax.bitcast_convert_type(block, f"int{kind.bits}").astype(jnp.int64)
    magnitude = bits & (2 ** (kind.bits - 1) - 1)
    subnormal = jnp.where(bits < 0, -magnitude, magnitude).astype(jnp.float64)
    subnormal *= 2.0 ** (kind.minexp - kind.nmant)
    return jnp.where(magnitude < 2**kind.nmant, subnormal, block.astype(jnp.float64))
