"""What a tap compiles to: a call that asks the gate, and a branch that sends the value.

The same program runs whether the gate is open or closed. Closed, only one number crosses to
the host.
"""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .._core.errors import Error
from .._core.events import Name
from ._site import SHUT, Site

# Those of `jax.debug.callback`: JAX keeps them when unused, and allows them in every
# transformation. It has no public way to register an effect of our own.
EFFECTS = jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects

_NUMBER = jax.ShapeDtypeStruct((), np.int32)


def lower_tap(context: Any, operand: Any, *, site: Site) -> Any:
    devices = context.module_context.axis_context
    alone = getattr(devices, "num_devices", None) == 1
    call = _direct_call if alone else io_callback
    # Inside `shard_map` each device runs the tap on its own shard, which gets its own slot.
    mesh = devices.mesh.shape if hasattr(devices, "mesh") else {}
    axes = tuple(mesh)
    (aval,) = context.avals_in
    with suppress(Error):  # a name past a limit must not fail the job; its gate reports it
        site.dbg.declare(
            Name(site.name, slot, dtype=aval.dtype.name, shape=aval.shape)
            for slot in range(math.prod(mesh.values()))
        )
    if axes and devices.manual_axes != set(axes):
        text = (
            f"{site.name!r} cannot fire: JAX has no callbacks in a shard_map over some axes of "
            "the mesh only. Map over all of them, or tap outside it."
        )
        logging.getLogger("dbgstream").warning("%s", text)
        site.dbg.note("notice", {"text": text})
        return [operand]

    # `enable_x64` may hold in this thread only, and callbacks would then narrow the value.
    wide = aval.dtype.name in ("float64", "int64", "uint64", "complex128")

    def ask(slot: Any = 0) -> Any:
        return np.int32(site.ask(int(slot)))

    def send(value: Any, number: Any, slot: Any = 0) -> Any:
        crossed = np.asarray(value)
        value = crossed.reshape(-1).view(aval.dtype).reshape(aval.shape) if wide else crossed
        result = site.dbg.tap(site.name, value, int(slot), iteration=int(number))
        return result.reshape(-1).view(np.uint32).reshape(crossed.shape) if wide else result

    def tapped(x: Any) -> Any:
        slot = [jax.lax.axis_index(axes)] if axes else []
        number = call(ask, _NUMBER, *slot)

        def opened() -> Any:
            crossing = _to_words(x) if wide else x
            like = jax.ShapeDtypeStruct(crossing.shape, crossing.dtype)
            sent = call(send, like, crossing, number, *slot)
            sent = _from_words(sent, x.dtype) if wide else sent
            # Always `sent`, but sharded as `x`, as the other branch is.
            return sent if alone else jax.numpy.where(number == SHUT, x, sent)

        return jax.lax.cond(number == SHUT, lambda: x, opened)

    return mlir.lower_fun(tapped, multiple_results=False)(context, operand)


def _to_words(x: Any) -> Any:
    parts = jax.numpy.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x
    return jax.lax.bitcast_convert_type(parts, np.uint32)


def _from_words(words: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind != "c":
        return jax.lax.bitcast_convert_type(words, dtype)
    parts = jax.lax.bitcast_convert_type(words, np.float64)
    return jax.lax.complex(parts[..., 0], parts[..., 1])


def _direct_call(function: Callable[..., Any], result: Any, *operands: Any) -> Any:
    """`io_callback` for one device, without its round trip through JAX arrays."""
    aval = jax.core.ShapedArray(result.shape, result.dtype)
    return _direct.bind(*operands, function=function, aval=aval)


def _lower_direct(context: Any, *operands: Any, function: Callable[..., Any], aval: Any) -> Any:
    results, _, _ = mlir.emit_python_callback(
        context,
        lambda *values: (function(*values),),
        None,
        operands,
        context.avals_in,
        [aval],
        has_side_effect=True,
        returns_token=False,
    )
    return results


_direct = Primitive("dbgstream_call")
_direct.def_effectful_abstract_eval(lambda *_, function, aval: (aval, EFFECTS))
mlir.register_lowering(_direct, _lower_direct, cacheable=False)
