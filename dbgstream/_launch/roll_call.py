"""Tells one start of a job from the next, where the environment is the same for both.

A rank that appears a second time belongs to a new start. Each start is a numbered round, kept as
symbolic links, which are made atomically even on a network file system and need no lock:

    KEY/ROUND         -> the launch's id
    KEY/ROUND.RANK    -> the process that is that rank
    KEY/is-PROCESS    -> the launch's id

A thousand ranks may do this at once, so none of them reads the links of the others.
"""

import hashlib
import itertools
import os
import shutil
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
        self._links = directory / ".launches" / hashlib.sha256(os.fsencode(key)).hexdigest()[:16]
        for path in (directory, self._links.parent, self._links):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def launch_of(self, process: str) -> str | None:
        """The launch that this process is already part of."""
        with suppress(FileNotFoundError):
            return os.readlink(self._links / f"is-{process}")
        return None

    def count_in(self, rank: int, process: str, launch: str) -> str:
        """`launch` for the first start, then `launch-2` and so on, as other hosts count too."""
        return self._enter(1, rank, process, lambda n: launch if n == 1 else f"{launch}-{n}")

    def join(self, rank: int, process: str) -> str:
        """The id of the latest start if that is recent and lacks this rank, else `process`."""
        # In this order: a rank that opens the next round meanwhile also makes the directory new.
        latest = max(map(int, filter(str.isdecimal, os.listdir(self._links))), default=1)
        if _age(self._links) > JOIN_SECONDS:
            latest += 1
        return self._enter(latest, rank, process, lambda _: process)

    def _enter(self, first: int, rank: int, process: str, propose: Callable[[int], str]) -> str:
        """Takes this rank's place in the first round that has it free."""
        for number in itertools.count(first):
            with suppress(FileExistsError):
                os.symlink(propose(number), self._links / str(number))
                self._forget_old_rounds()
            with suppress(FileExistsError):
                os.symlink(process, self._links / f"{number}.{rank}")
                break
        launch = os.readlink(self._links / str(number))
        with suppress(FileExistsError):
            os.symlink(launch, self._links / f"is-{process}")
        return launch

    def _forget_old_rounds(self) -> None:
        for directory in self._links.parent.iterdir():
            with suppress(OSError):  # another launch may be doing the same
                if _age(directory) > _KEEP_SECONDS:
                    shutil.rmtree(directory)
        for link in self._links.iterdir():
            with suppress(OSError):
                if _age(link) > _KEEP_SECONDS:
                    link.unlink()


def _age(path: Path) -> float:
    return time.time() - path.lstat().st_mtime
