"""Shared memory for large tensors on one Linux host.

The job owns an anonymous memory file, which the kernel frees with its last user, however
that one dies. The listener maps it through /proc, which only the same user may do, and
copies each tensor out before it acknowledges; only then does the job reuse the space.
"""

import bisect
import ctypes
import fcntl
import hmac
import mmap
import os
import secrets
import sys
import threading

import numpy as np

from ..._core import limits
from ..._core.dtypes import Array

# Smaller tensors cost less inside a batch.
SMALLEST = 32 * limits.KIB
_NAME = "dbgstream-ring"
_ALIGN = 4096
_SECRET_BYTES = 32
# From Linux's headers. A Python built for an old C library, as conda's is, lacks these names.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS, _F_SEAL_SHRINK = 1033, 1034, 2


class RingSpan:
    """One tensor's bytes in the ring."""

    __slots__ = ("offset", "ring", "size")

    def __init__(self, ring: "Ring", offset: int, size: int) -> None:
        self.ring, self.offset, self.size = ring, offset, size

    def __len__(self) -> int:
        return self.size

    def view(self) -> memoryview:
        return memoryview(self.ring.memory)[self.offset : self.offset + self.size]


class Ring:
    """The job's side, for any thread. Pages cost nothing until used, and the lowest are reused."""

    def __init__(self, size: int) -> None:
        self.descriptor = _memory_file(_MFD_CLOEXEC | _MFD_ALLOW_SEALING)
        try:
            os.fchmod(self.descriptor, 0o600)
            os.ftruncate(self.descriptor, _ALIGN + size)
            # A file that shrank under the listener's mapping would kill it with SIGBUS.
            fcntl.fcntl(self.descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
            self.memory: mmap.mmap | bytearray = mmap.mmap(self.descriptor, _ALIGN + size)
        except BaseException:
            os.close(self.descriptor)
            raise
        self.memory[:_SECRET_BYTES] = self.secret = secrets.token_bytes(_SECRET_BYTES)
        self._free = [(_ALIGN, _ALIGN + size)]
        self.lock = threading.RLock()

    def store(self, array: Array) -> RingSpan | None:
        """Copies a numeric array in, unless there is no room."""
        with self.lock:
            memory, start = self.memory, self._take(_aligned(array.nbytes))
        if start is None:
            return None
        np.ndarray(array.shape, array.dtype, memory, start)[...] = array
        return RingSpan(self, start, array.nbytes)

    def _take(self, size: int) -> int | None:
        # No call between finding the space and taking it: a signal handler may store too.
        for index, (start, end) in enumerate(self._free):
            if start + size <= end:
                self._free[index : index + 1] = [(start + size, end)] if start + size < end else []
                return start
        return None

    def release(self, span: RingSpan) -> None:
        start, end = span.offset, span.offset + _aligned(span.size)
        with self.lock:
            if not self.memory:
                return
            first = last = bisect.bisect(self._free, (start, end))
            if last < len(self._free) and self._free[last][0] == end:
                end, last = self._free[last][1], last + 1
            if first and self._free[first - 1][1] == start:
                start, first = self._free[first - 1][0], first - 1
            self._free[first:last] = [(start, end)]

    def close(self) -> None:
        """Lets go of the mapping instead of closing it, since a thread may still be copying."""
        with self.lock:
            was_open, self._free, self.memory = bool(self.memory), [], bytearray()
        if was_open:
            os.close(self.descriptor)

    def disown(self) -> None:
        """In a forked child, which would keep the memory alive. The lock may be held for ever."""
        self.lock = threading.RLock()
        self.close()


def _memory_file(flags: int) -> int:
    """`os.memfd_create`, from the C library that is running, where Python was built without it."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(_NAME, flags)
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError("anonymous memory files need Linux, with glibc 2.27 or later")
    descriptor: int = create(_NAME.encode(), flags)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _aligned(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


def map_ring(pid: int, descriptor: int, secret: bytes) -> mmap.mmap | None:
    """The listener's side. None unless that really is the ring of whoever sent `secret`."""
    if sys.platform != "linux":
        return None
    path = f"/proc/{pid}/fd/{descriptor}"
    try:
        if not os.readlink(path).startswith(f"/memfd:{_NAME}"):
            return None
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            if not fcntl.fcntl(file, _F_GET_SEALS) & _F_SEAL_SHRINK:
                return None
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return None
    return memory if hmac.compare_digest(memory[:_SECRET_BYTES], secret) else None
