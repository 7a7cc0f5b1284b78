"""Paths as people give them."""

import os
from pathlib import Path

from .errors import InvalidArgument

StrPath = str | os.PathLike[str]

# Where `dbgstream run` and notebooks record unless they are told otherwise.
RUNS = Path("dbgstream-runs")


def user_path(path: StrPath) -> Path:
    """With `~` expanded, which the shell leaves alone in quotes and after `--flag=`."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgument(f"a path must be text or a Path, not a {type(path).__name__}")
    if not os.fspath(path):  # an unset variable must not mean the current directory
        raise InvalidArgument("the path is empty; the current directory is `.`")
    return Path(os.path.expanduser(path))
