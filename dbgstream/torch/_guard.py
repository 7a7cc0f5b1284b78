"""Keeps our code from being noticed by the job: no exceptions, no tracing, no recorded ops."""

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

import torch

from .._adapt.guard import log_failure
from .._core.errors import Stopped
from .._diagnose.record import Line
from . import _compat

F = TypeVar("F", bound=Callable[..., Any])

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_KERAS_FOLDER = os.path.join(os.sep, "keras", "src", "")
_NOT_THE_JOBS = (TORCH_FOLDER, OUR_FOLDER, functools.__file__.replace("functools", "contextlib"))


def never_raises(function: F) -> F:
    """For whatever the job calls into. After a failure, logged once, the result is None."""

    @functools.wraps(function)
    def guarded(*arguments: Any) -> Any:
        compiler = _compat.set_frame_callback(None)
        try:
            # Selective checkpointing and profilers count the ops that they see.
            with _compat.without_function_modes():
                if not _compat.dispatch_modes() or _compat.transform():
                    return function(*arguments)
                with _compat.without_dispatch_modes():
                    return function(*arguments)
        except Stopped:
            raise
        except Exception as error:
            log_failure(function.__qualname__, error)
            return None
        finally:
            _compat.set_frame_callback(compiler)

    return cast(F, _compat.not_compiled(guarded, callees=True))


def is_the_jobs(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not file.startswith(_NOT_THE_JOBS) and _KERAS_FOLDER not in file


def calling_line() -> Line | None:
    """The innermost line on the stack that is neither PyTorch's nor ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_NOT_THE_JOBS):
            return Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None
