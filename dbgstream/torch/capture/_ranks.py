"""Makes the ranks of a job do the same thing at a fault, since weights that part do so silently.

Where DistributedDataParallel averages all gradients, every rank meets a fault in the same update,
and they agree through the process group's key-value store: no collective, and nothing in healthy
steps. Anywhere else only some ranks may see it, and a policy costs one all-reduce in each update.
"""

import itertools
import math
import time
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist

from .. import _compat

_MEETING_SECONDS = 60.0
_WAIT_SECONDS = 120
_POLL_SECONDS = 0.02
_TRAPS_KEY = "dbgstream/ranks with a trap"
_meetings = itertools.count()


class Trouble(IntEnum):
    NONE = 0
    SPIKE = 1
    BAD_STEP = 2
    BAD_WEIGHTS = 3


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


class Ranks:
    """Of the default process group, for one trap."""

    # How many of this process's traps have joined, by store.
    _joined: dict[Any, int] = {}  # noqa: RUF012

    def __init__(self) -> None:
        self.size = world_size()
        self._group = dist.group.WORLD
        self._store = _compat.default_store()
        self._joined[self._group] = self._joined.get(self._group, 0) + 1
        if self._joined[self._group] == 1:
            self._store.add(_TRAPS_KEY, 1)
        self._shared_updates = 0
        self._prefix = ""
        self._channel: Any = None

    @property
    def is_alive(self) -> bool:
        return world_size() > 1 and dist.group.WORLD is self._group

    @property
    def shares_alarms(self) -> bool:
        return bool(self._prefix)

    def leave(self) -> None:
        self._joined[self._group] -= 1
        if not self._joined[self._group]:
            del self._joined[self._group]
            with suppress(RuntimeError):  # the store goes with rank 0
                if self.is_alive:
                    self._store.add(_TRAPS_KEY, -1)

    def all_have_traps(self) -> bool:
        return bool(self._store.add(_TRAPS_KEY, 0) >= self.size)

    def start_sharing_alarms(self) -> bool:
        """True on every rank or on none: true if all come here within a minute."""
        prefix = f"dbgstream/meeting {next(_meetings)}"
        everyone = self._gather(prefix, min(_MEETING_SECONDS, self.timeout() / 2))
        if self._first(f"{prefix}/verdict", str(everyone)) == str(True):
            # Of our own, so that it can never be paired with one of the job's collectives.
            store = dist.PrefixStore(prefix, self._store)  # type: ignore[attr-defined]
            timeout = timedelta(seconds=min(_WAIT_SECONDS, self.timeout() / 2))
            self._channel = dist.ProcessGroupGloo(store, rank(), self.size, timeout)
            self._prefix = prefix
        return self.shares_alarms

    def worst(self, own: Trouble, step: int) -> Trouble | None:
        """The collective. None, and no more of them, if the ranks are not at the same update."""
        self._shared_updates += 1
        numbers = torch.tensor([int(own), step, -step], device="cpu")
        with suppress(RuntimeError):  # another rank has not come, or has given up
            self._channel.allreduce([numbers], dist.ReduceOp.MAX).wait()
            trouble, latest, earliest = numbers.tolist()
            if latest == -earliest:
                return Trouble(trouble)
        self._prefix, self._channel = "", None
        return None

    def moment(self) -> str:
        """A key that is the same on all ranks in the same update."""
        if self.shares_alarms:
            return f"{self._prefix}/update {self._shared_updates}"
        return f"dbgstream/collective {_compat.world_sequence()}"

    def agree(self, key: str, proposal: str | None) -> str | None:
        """The first proposal of any rank wins. None if there has been none."""
        if proposal is not None:
            return self._first(key, proposal)
        return str(self._store.get(key).decode()) if self._store.check([key]) else None

    def announce_policy(self, policy: str) -> None:
        """For a policy that was changed in the running job, and may reach only some ranks."""
        self._store.set("dbgstream/policy", policy)

    def announced_policy(self) -> str | None:
        return self.agree("dbgstream/policy", None)

    def wait_for_all(self, key: str, seconds: float) -> None:
        """A launcher kills the other ranks as soon as one has ended."""
        with suppress(RuntimeError):  # the store goes with rank 0
            self._gather(key, seconds)

    def timeout(self) -> float:
        """That of the job's own collectives."""
        try:
            return _compat.group_timeout()
        except (AttributeError, RuntimeError):  # a backend that does not say
            return math.inf

    def _first(self, key: str, proposal: str) -> str:
        return str(self._store.compare_set(key, "", proposal).decode())

    def _gather(self, key: str, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        count = self._store.add(key, 1)
        while count < self.size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            count = self._store.add(key, 0)
        return bool(count >= self.size)
