"""The arguments of a failed step, which the step itself copies to the host before it updates them.

Each device copies its own shards and gets a ticket for them. Ticket 0 means that there was no
room, or no alarm.
"""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import NamedSharding, PartitionSpec

from ..._adapt import never_raises
from ..._core import limits
from ..._core.dtypes import Array
from .host_call import HostCall, fits

_WAITING_BYTES = limits.GIB  # beyond the copies of one step
_MOST_TICKETS = 1 << 20  # a report holds them in float32

_lock = threading.Lock()
_waiting: dict[int, list[Array]] = {}
_tickets = itertools.cycle(range(1, _MOST_TICKETS))


@never_raises
def _store(arrays: list[Array]) -> int:
    devices, *shards = arrays
    size = sum(each.nbytes for each in shards)
    with _lock:
        waiting = sum(each.nbytes for copy in _waiting.values() for each in copy)
        is_first = len(_waiting) < devices.view(np.int32)[0]
        if 2 * size > psutil.virtual_memory().available:
            return 0
        if not is_first and waiting + size > _WAITING_BYTES:
            return 0
        ticket = next(_tickets)
        _waiting[ticket] = [each.copy() for each in shards]
    return ticket


_call = HostCall("dbgstream_copy", lambda arrays: _store(arrays) or 0)


@jax.tree_util.register_static
class Copier:
    """For one compiled step, whose arguments have these types and shardings."""

    def __init__(self, avals: Sequence[Any], shardings: Sequence[Any]) -> None:
        self._avals = avals
        named = [each for each in shardings if isinstance(each, NamedSharding)]
        self._mesh: Any = next((each.mesh for each in named if each.mesh.size > 1), None)
        self._specs = [
            each.spec if isinstance(each, NamedSharding) and each.mesh == self._mesh else PartitionSpec()
            for each in shardings
        ]
        self._stored: list[Any] = []
        self._key_kinds: dict[int, Any] = {}

    def stage(self, arguments: Sequence[Any], alarm: Any) -> Any:
        """Traces the copying. Returns a ticket for each device."""
        mesh = self._mesh
        devices = 1 if mesh is None else mesh.size

        def send(*shards: Any) -> Any:
            ticket = _call([np.int32(devices), *shards])[None]
            return ticket if mesh is None else jax.lax.all_gather(ticket, mesh.axis_names, tiled=True)

        def copy() -> Any:
            plain = [self._plain(at, each) for at, each in enumerate(arguments)]
            self._stored = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in plain]
            if mesh is None:
                return send(*plain)
            specs = {"in_specs": tuple(self._specs), "out_specs": PartitionSpec()}
            return jax.shard_map(send, mesh=mesh, check_vma=False, **specs)(*plain)

        return jax.lax.cond(alarm, copy, lambda: jnp.zeros(devices, np.int32))

    def claim(self, tickets: Sequence[float]) -> list[Any] | None:
        """The arguments, whole and on the host. None unless this process has every shard."""
        with _lock:
            copies = [_waiting.pop(int(ticket), None) for ticket in tickets]
        whole = [each for each in copies if each is not None]
        if len(whole) < len(copies) or jax.process_count() > 1:
            return None
        return [self._joined(at, shards) for at, shards in enumerate(zip(*whole, strict=True))]

    def _plain(self, at: int, value: Any) -> Any:
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            self._key_kinds[at] = jax.random.key_impl(value)
            return jax.random.key_data(value)
        return value if fits(value.dtype) else value.astype(np.float32)

    def _joined(self, at: int, shards: Sequence[Array]) -> Any:
        shape, dtype = self._stored[at].shape, self._stored[at].dtype
        if self._mesh is None:
            array = shards[0].view(dtype).reshape(shape)
        else:
            array = np.empty(shape, dtype)
            places = NamedSharding(self._mesh, self._specs[at]).devices_indices_map(shape)
            for device, shard in zip(self._mesh.devices.flat, shards, strict=True):
                array[places[device]] = shard.view(dtype).reshape(array[places[device]].shape)
        if at in self._key_kinds:
            return jax.random.wrap_key_data(array, impl=self._key_kinds[at])
        return array.astype(self._avals[at].dtype, copy=False)
