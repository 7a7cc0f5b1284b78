"""How a user's commands find that user's listeners on this host.

`run`, `attach` and `serve` each leave an entry, for as long as they listen. It is written twice:
beside the sockets, and in the home, for a batch job or a service that has a /tmp of its own.
An entry holds the page's token, so only directories that are private are written or believed.
"""

import dataclasses
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from .._wire import places


@dataclass(frozen=True)
class Entry:
    pid: int
    socket: str
    # The page's link, with the token.
    page: str | None = None
    # These three are a launch's. A listener that serves any job, as `serve` does, has no `run`.
    run: str | None = None
    working_directory: str | None = None
    # Other listeners that the job sends to.
    also: tuple[str, ...] = ()

    @property
    def reachable_socket(self) -> str:
        """The socket, as seen from here even if its process has another /tmp."""
        through_process = f"/proc/{self.pid}/root{self.socket}"
        if not os.path.exists(self.socket) and os.path.exists(through_process):
            return through_process
        return self.socket


def new_socket() -> Path:
    """A path for one launch's socket. Raises OSError if there is no place for it."""
    directory = places.socket_directory()
    places.make_private(directory)
    return directory / f"{places.home_prefix()}{secrets.token_hex(6)}.sock"


@contextmanager
def announced(entry: Entry) -> Iterator[bool]:
    """Yields whether the entry could be written anywhere."""
    name = f"{places.home_prefix()}live-{secrets.token_hex(6)}.json"
    written = []
    try:
        for directory in _directories():
            with suppress(OSError):
                places.make_private(directory)
                draft = directory / f".{name}"
                draft.touch(0o600)
                draft.write_text(json.dumps(dataclasses.asdict(entry)))
                written.append(draft.rename(directory / name))
        yield bool(written)
    finally:
        for path in written:
            with suppress(OSError):
                path.unlink()


def entries() -> list[Entry]:
    """Oldest first. A listener that was killed may still have one: see `forget`."""
    return list(dict.fromkeys(entry for _, entry in _files()))


def forget(entry: Entry) -> None:
    """Removes what is left of a listener that refuses connections, once its process has gone."""
    if psutil.pid_exists(entry.pid):
        return
    with suppress(OSError):
        for path, found in _files():
            if (found.pid, found.socket) == (entry.pid, entry.socket):
                path.unlink()
        remove_socket(Path(entry.socket))


def remove_socket(path: Path) -> None:
    """Only one from `new_socket`: any other may have been taken over by the next listener."""
    if path.parent == places.socket_directory() and path != places.default_socket():
        path.unlink(missing_ok=True)
        Path(f"{path}.lock").unlink(missing_ok=True)


def _directories() -> list[Path]:
    return list(dict.fromkeys([places.socket_directory(), places.host_directory()]))


def _files() -> list[tuple[Path, Entry]]:
    found = {}
    for directory in filter(places.is_private, _directories()):
        for path in directory.glob(f"{places.home_prefix()}live-*.json"):
            # It may have just gone, or be of another version.
            with suppress(OSError, ValueError, TypeError, KeyError):
                fields = json.loads(path.read_text())
                entry = Entry(**fields | {"also": tuple(fields["also"])})
                found[path.stat().st_mtime, path] = entry
    return [(path, found[written, path]) for written, path in sorted(found)]
