"""Finds the user's line behind an op."""

import os
import sys
from functools import lru_cache
from pathlib import Path
from types import FrameType

from ..._diagnose.record import Line
from .._compat import Operation

_PACKAGES = tuple(
    f"{os.sep}{folder}{os.sep}"
    for folder in (f"tensorflow{os.sep}python", f"keras{os.sep}src", "tf_keras")
)
_OURS = str(Path(__file__).parents[2]) + os.sep
_STANDARD = os.path.dirname(os.__file__)


@lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    if file.startswith((_OURS, "<frozen")) or os.path.dirname(file) == _STANDARD:
        return False
    return not any(package in file for package in _PACKAGES)


def line_of(op: Operation) -> Line | None:
    """TensorFlow has already led the lines of AutoGraph's code back to their source."""
    for frame in reversed(list(op.traceback or ())):
        if is_users(frame.filename):
            return Line(frame.filename, frame.lineno)
    return None


def current_line() -> tuple[str, int] | None:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if is_users(file := frame.f_code.co_filename):
            return file, frame.f_lineno
        frame = frame.f_back
    return None
