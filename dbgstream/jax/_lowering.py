"""What a tap compiles to: a call that asks the gate, and a branch that sends the value."""

from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from ._compat import Placement, define_direct_callback
from ._site import SHUT, Site

_NUMBER = jax.ShapeDtypeStruct((), np.int32)
_direct_callback = define_direct_callback("dbgstream_call")


def stage_tap(placement: Placement, x: Any, *, site: Site) -> Any:
    """Traced once for each tap in a function that is compiled."""
    if not site.declare(placement, x):
        return x
    call = _direct_callback if placement.is_one_device else io_callback
    dtype, shape, axes = x.dtype, x.shape, placement.mapped_axes
    # `enable_x64` may hold in this thread only, and callbacks would then narrow the value.
    wide = dtype.name in ("float64", "int64", "uint64", "complex128")
    # JAX 0.6 cannot call back with less than a byte. Each of these values is exact in float32.
    narrow = dtype.name in ("int2", "uint2", "int4", "uint4", "float4_e2m1fn")

    def ask(slot: Any = 0) -> Any:
        return np.int32(site.ask(int(slot)))

    def send(value: Any, number: Any, slot: Any = 0) -> Any:
        crossed = np.asarray(value)
        if wide:
            value = crossed.reshape(-1).view(dtype).reshape(shape)
        else:
            value = crossed.astype(dtype, copy=False)
        result = site.send(value, int(slot), int(number))
        if wide:
            return result.reshape(-1).view(np.uint32).reshape(crossed.shape)
        return result.astype(crossed.dtype, copy=False)

    def opened() -> Any:
        crossing = _to_words(x) if wide else x
        if narrow:
            crossing = x.astype(np.float32)
        like = jax.ShapeDtypeStruct(crossing.shape, crossing.dtype)
        sent = call(send, like, crossing, number, *slot)
        sent = _from_words(sent, dtype) if wide else sent.astype(dtype)
        # Always `sent`, but sharded as `x`, as the other branch is.
        return sent if placement.is_one_device else jax.numpy.where(number == SHUT, x, sent)

    slot = [jax.lax.axis_index(tuple(axes))] if axes else []
    number = call(ask, _NUMBER, *slot)
    return jax.lax.cond(number == SHUT, lambda: x, opened)


def _to_words(x: Any) -> Any:
    parts = jax.numpy.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x
    return jax.lax.bitcast_convert_type(parts, np.uint32)


def _from_words(words: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind != "c":
        return jax.lax.bitcast_convert_type(words, dtype)
    parts = jax.lax.bitcast_convert_type(words, np.float64)
    return jax.lax.complex(parts[..., 0], parts[..., 1])
