"""The arguments of a failed step, which the step itself copies to the host before it updates them.

Each device copies its own shards and gets a ticket for them. Ticket 0 means that there was no
room, or no alarm.
"""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import jax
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
def _store(arguments: list[Array], results: list[Array]) -> None:
    ticket, shards = results[0].view(np.int32), arguments[1:]
    ticket[0] = 0
    size = sum(each.nbytes for each in shards)
    with _lock:
        waiting = sum(each.nbytes for copy in _waiting.values() for each in copy)
        is_owed = len(_waiting) < arguments[0].view(np.int32)[0]
        has_room = 2 * size < psutil.virtual_memory().available
        if has_room and (is_owed or waiting + size <= _WAITING_BYTES):
            number = next(_tickets)
            _waiting[number] = [each.copy() for each in shards]
            ticket[0] = number


@never_raises
def _fetch(arguments: list[Array], results: list[Array]) -> None:
    (ticket,), wanted = (each.view(np.int32).tolist() for each in arguments)
    for result, at in zip(results, wanted, strict=True):
        result[:] = _waiting[ticket][at]


_copy_call, _fetch_call = HostCall("dbgstream_copy", _store), HostCall("dbgstream_fetch", _fetch)


@jax.tree_util.register_static
class Copier:
    """For one compiled step, whose arguments have these types and shardings.

    If a copy `is_needed` to undo the step, then it is made however many others are waiting.
    """

    def __init__(self, avals: Sequence[Any], shardings: Sequence[Any], is_needed: bool) -> None:
        self._avals = avals
        meshes = (each.mesh for each in shardings if isinstance(each, NamedSharding))
        self._mesh: Any = next((each for each in meshes if each.size > 1), None)
        self._specs = [
            each.spec
            if self._mesh and getattr(each, "mesh", None) == self._mesh
            else PartitionSpec()
            for each in shardings
        ]
        self.devices: int = 1 if self._mesh is None else self._mesh.size
        self._owed = _MOST_TICKETS if is_needed else self.devices
        size = sum(each.size * each.dtype.itemsize for each in avals) * jax.local_device_count()
        # Whether the host has ample room, so that a skip can rely on the copy.
        self.fits: bool = 8 * size < psutil.virtual_memory().available
        self._stored: list[Any] = []
        self._shards: list[Any] = []
        self._key_kinds: dict[int, Any] = {}

    def stage_copy(self, arguments: Sequence[Any], one: Any) -> Any:
        """Traces the copying. Returns a ticket for each device."""

        def send(owed: Any, *shards: Any) -> Any:
            self._shards = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in shards]
            like = jax.ShapeDtypeStruct((1,), np.int32)
            (ticket,) = _copy_call([like], [owed, *shards])
            if self._mesh is None:
                return ticket
            return jax.lax.all_gather(ticket, self._mesh.axis_names, tiled=True)

        plain = [self._plain(at, each) for at, each in enumerate(arguments)]
        self._stored = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in plain]
        specs = PartitionSpec(), *self._specs
        return self._on_each_device(send, specs, PartitionSpec())(self._owed * one, *plain)

    def stage_fetch(self, tickets: Any, wanted: Sequence[int]) -> list[Any]:
        """Traces the way back of these arguments, which are no random keys."""

        def fetch(tickets: Any) -> list[Any]:
            own = tickets[0 if self._mesh is None else jax.lax.axis_index(self._mesh.axis_names)]
            like = [self._shards[at] for at in wanted]
            return list(_fetch_call(like, [own, np.array(wanted, np.int32)])) if wanted else []

        specs = [self._specs[at] for at in wanted]
        return list(self._on_each_device(fetch, PartitionSpec(), specs)(tickets))

    def _on_each_device(self, function: Any, in_specs: Any, out_specs: Any) -> Any:
        if self._mesh is None:
            return function
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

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
