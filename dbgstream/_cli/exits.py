"""How a command ends: one line on stderr for every error that a user can cause, and a code."""

import asyncio
import functools
import inspect
import os
import sys
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import typer

from .._core import errors
from .terminal import warn


class Code(IntEnum):
    OK = 0
    NO = 1  # a negative answer, as from grep and diff
    USAGE = 2
    UNAVAILABLE = 3
    UNAUTHORIZED = 4
    FAILED = 5
    INTERRUPTED = 130
    CLOSED_PIPE = 141


_CODES: dict[type[Exception], Code] = {
    errors.NotFound: Code.NO,
    errors.InvalidArgument: Code.USAGE,
    errors.OutOfRange: Code.USAGE,
    errors.Unsupported: Code.USAGE,
    errors.LimitExceeded: Code.USAGE,
    errors.Unavailable: Code.UNAVAILABLE,
    errors.Unauthorized: Code.UNAUTHORIZED,
    errors.Error: Code.FAILED,
    OSError: Code.FAILED,
}


def guarded(command: Callable[..., Any]) -> Callable[..., None]:
    """Makes a function, or a coroutine function, a command."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            if inspect.iscoroutinefunction(command):
                asyncio.run(command(**arguments))
            else:
                command(**arguments)
        except (Exception, KeyboardInterrupt, BaseExceptionGroup) as error:
            code = _report(error)
            if code is None:
                raise
            raise typer.Exit(code) from None

    return run


def _report(error: BaseException) -> int | None:
    """The exit code for an expected error. A bug has none, and keeps its traceback."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, typer.Exit):
        return error.exit_code
    if isinstance(error, KeyboardInterrupt):
        return Code.INTERRUPTED
    if isinstance(error, BrokenPipeError):
        # Python flushes stdout at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Code.CLOSED_PIPE
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), None)
    if code is not None:
        complain(error)
    return code


def complain(error: BaseException) -> None:
    """Prints an error, then the hints that were added to it with `add_note`."""
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    warn(("error: ", "bold red"), text)
    for hint in getattr(error, "__notes__", ()):
        warn(hint)
