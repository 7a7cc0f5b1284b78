"""Tells one start of a job from the next, where the environment is the same for both.

A rank that appears a second time belongs to a new start. Each start is a numbered round, kept as
symbolic links, which are made atomically even on a network file system and need no lock:

    KEY.ROUND        -> the launch's id
    KEY.ROUND.RANK   -> the process that is that rank
"""

import hashlib
import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# A round with a rank missing must not swallow that rank of a later start.
JOIN_SECONDS = 120
_KEEP_SECONDS = 7 * 24 * 3600


class RollCall:
    """The rounds of the jobs that share `key`. Raises OSError if `directory` is unusable."""

    def __init__(self, directory: Path, key: str) -> None:
        self._directory = directory / ".launches"
        self._key = hashlib.sha256(os.fsencode(key)).hexdigest()[:16]
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._directory.mkdir(mode=0o700, exist_ok=True)

    def launch_of(self, process: str) -> str | None:
        """The launch that this process is already part of."""
        for link in self._directory.glob(f"{self._key}.*.*"):
            if os.readlink(link) == process:
                return os.readlink(link.with_suffix(""))
        return None

    def count_in(self, rank: int, process: str, launch: str) -> str:
        """`launch` for the first start, then `launch-2` and so on, as other hosts count too."""
        return self._enter(rank, process, lambda n: launch if n == 1 else f"{launch}-{n}", None)

    def join(self, rank: int, process: str) -> str:
        """The id of the latest start if that is recent and lacks this rank, else `process`."""
        return self._enter(rank, process, lambda _: process, JOIN_SECONDS)

    def _enter(
        self, rank: int, process: str, propose: Callable[[int], str], patience: float | None
    ) -> str:
        first = 1
        if patience is not None:
            links = list(self._directory.glob(f"{self._key}.*"))
            first = max((int(link.name.split(".")[1]) for link in links), default=1)
            if links and min(map(_age, links)) > patience:
                first += 1
        for number in itertools.count(first):
            header = self._directory / f"{self._key}.{number}"
            with suppress(FileExistsError):
                header.symlink_to(propose(number))
                self._forget_old_rounds()
            with suppress(FileExistsError):
                self._directory.joinpath(f"{header.name}.{rank}").symlink_to(process)
                break
        return os.readlink(header)

    def _forget_old_rounds(self) -> None:
        for link in self._directory.iterdir():
            with suppress(FileNotFoundError):  # another launch may be doing the same
                if _age(link) > _KEEP_SECONDS:
                    link.unlink()


def _age(link: Path) -> float:
    return time.time() - link.lstat().st_mtime
