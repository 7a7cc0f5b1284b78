"""A tapped value, converted and summarized at most once, and only if some gate needs it."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._core import arrays, dtypes, frameworks, limits
from .._core.arrays import Bytes
from .._core.dtypes import Array
from .._core.errors import Closed, Unsupported
from .._core.events import STATS_ONLY, UNSUPPORTED, Name
from .._core.rules import STATS
from .._core.stats import Stats, summarize
from .._wire.native import entries
from .._wire.native.entries import Header
from .._wire.native.ring import SMALLEST, Ring, RingSpan
from .._wire.workers import Workers
from .large import copy_in_slices

T = TypeVar("T")


class Sample:
    __slots__ = (
        *("_array", "_bytes", "_dtype", "_is_private", "_stats", "_strict"),
        *("is_abandoned", "problem", "value"),
    )

    def __init__(self, value: Any, strict: bool) -> None:
        self.value, self._strict = value, strict
        self._array: Array | None = None
        self._stats: Stats | None = None
        self._bytes: Bytes | None = None
        self._dtype = self.problem = ""
        self._is_private = False  # whether `_array` is a copy that nobody else has
        self.is_abandoned = False  # its caller has gone on, and may be changing the value

    def array(self) -> Array | None:
        """None for a value that cannot travel, unless the call is strict."""
        if self._array is None and not self.problem:
            try:
                self._dtype, self._array = frameworks.to_array(self.value)
            except Unsupported as error:
                if self._strict:
                    raise
                text = f"{UNSUPPORTED}: {error}"[: limits.NAME_BYTES // 4]
                self.problem = text.encode(errors="replace").decode()
        return self._array

    def prepare_to_wait(self) -> None:
        """Other tasks run meanwhile, and may free the memory under a view."""
        array = self._array
        # NumPy keeps its own memory alive. Other libraries can free theirs in place.
        if array is not None and not (array.flags.owndata or isinstance(self.value, np.ndarray)):
            self._array, self._is_private = array.copy(), True

    async def load(self, copiers: Workers) -> None:
        """`array`, for a large value on an event loop. Afterwards any thread may work on it."""
        if self._array is not None or self.problem:
            return
        if isinstance(self.value, np.ndarray | list | tuple):
            is_plain = type(self.value) is np.ndarray and self.value.dtype in dtypes.PLAIN
            if not is_plain:
                await self.in_thread(copiers, self.array)
        view = self.array()
        if view is not None and not (view.flags.owndata or isinstance(self.value, np.ndarray)):
            self._array = None
            self._array, self._is_private = await copy_in_slices(self.value, view), True

    async def in_thread(self, copiers: Workers, function: Callable[[], T]) -> T:
        try:
            return await copiers.run(function)
        except asyncio.CancelledError:
            self.is_abandoned = True
            task = asyncio.current_task()
            if task and not task.cancelling():  # the copy was cancelled, and not its caller
                raise Closed("the publisher is closed") from None
            raise

    def stats(self) -> Stats | None:
        self._ask_device()
        if self._stats is None and (array := self.array()) is not None:
            self._stats = summarize(array)
        return self._stats

    def _ask_device(self) -> None:
        """Takes the statistics without a copy to the host, where that is cheaper."""
        if self._stats is None and self._array is None and not self.problem:
            self._stats = frameworks.device_stats(self.value)

    def describe(self, name: Name, device: str, strength: int) -> tuple[Header, int]:
        """The header of its entry, and the size of the entry's bytes."""
        key = name.name, name.slot, name.op, device
        if strength == STATS:
            self._ask_device()
            if self._stats and self._array is None:
                dtype, shape = frameworks.describe(self.value)
                header = Header(*key, dtype, shape or (), entries.STATS, STATS_ONLY)
                return header, entries.STATS_BYTES
        array = self.array()
        if array is None:
            dtype, shape = frameworks.describe(self.value)
            arrays.check_shape(shape or ())
            return Header(*key, dtype[:200], shape or (), entries.NOTHING, self.problem), 0
        if not array.size:
            arrays.check_shape(array.shape)
        if strength == STATS:
            header = Header(*key, self._dtype, array.shape, entries.STATS, STATS_ONLY)
            return header, entries.STATS_BYTES
        size = arrays.stored_size(array)
        arrays.check_size(size)
        return Header(*key, self._dtype, array.shape), size

    def snapshot(self, header: Header, ring: Ring | None = None) -> Bytes | RingSpan:
        if header.form == entries.STATS:
            stats = self.stats()
            assert stats
            return entries.pack_stats(stats)
        array = self._array
        if array is None:
            return b""
        large = array.nbytes >= SMALLEST and array.dtype != np.object_
        if ring and large and (span := ring.store(array)):
            return span
        if self._bytes is None:
            # NumPy's own copy gets huge pages, and lets go of the interpreter meanwhile.
            if large:
                self._bytes = arrays.byte_view(array if self._is_private else array.copy())
            else:
                self._bytes = arrays.to_bytes(array)
        return self._bytes
