"""Where a user's sockets and private files are.

A batch job, a login shell and a service must all find the same places, so none of them depends
on XDG_RUNTIME_DIR or TMPDIR. A home may be shared between hosts, and a socket may not.
"""

import hashlib
import os
import socket
import stat
from pathlib import Path

import platformdirs

SHARED_TEMPORARY = Path("/tmp")
_SOCKET_PATH_BYTES = 103  # on macOS; Linux has four more


def _chosen_home() -> Path | None:
    home = os.environ.get("DBGSTREAM_HOME", "").strip()
    return Path(home).expanduser().absolute() if home else None


def state_directory() -> Path:
    return _chosen_home() or platformdirs.user_state_path("dbgstream")


def host_directory() -> Path:
    """This host's part of the state directory."""
    return state_directory() / "hosts" / socket.gethostname()


def _temporary_directory() -> Path:
    return SHARED_TEMPORARY / f"dbgstream-{os.getuid()}"


def socket_directory() -> Path:
    """Local to this host and short, unless another user has taken that name. It may not exist."""
    directory = _temporary_directory()
    if os.path.lexists(directory):
        return directory if is_private(directory) else host_directory()
    return directory if os.access(SHARED_TEMPORARY, os.W_OK) else host_directory()


def is_private(directory: Path) -> bool:
    """Whether it is a real directory, in which only this user can put anything."""
    try:
        found = directory.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022


def make_private(directory: Path) -> None:
    """Creates it and its parents, for this user alone."""
    if not directory.parent.exists():
        make_private(directory.parent)
    directory.mkdir(mode=0o700, exist_ok=True)
    if not is_private(directory):
        raise PermissionError(f"{directory} belongs to another user, or others can write to it")


def home_prefix() -> str:
    """Starts the names in `socket_directory`, so that each DBGSTREAM_HOME has its own."""
    home = _chosen_home()
    return f"{hashlib.sha256(bytes(home)).hexdigest()[:8]}-" if home else ""


def default_socket() -> Path:
    """Where `dbgstream serve` listens, and where a publisher with no URL looks."""
    if home := _chosen_home():
        inside = home / "listener.sock"
        if len(bytes(inside)) <= _SOCKET_PATH_BYTES:
            return inside
    return socket_directory() / f"{home_prefix()}listener.sock"


def is_our_choice(path: Path) -> bool:
    """Whether dbgstream picked this socket, so that it must be this user's own."""
    return path == default_socket() or path.parent == _temporary_directory()
