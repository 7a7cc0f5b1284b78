"""Keeps our code from being noticed by the job: no exceptions, no tracing, no recorded ops."""

import functools
import logging
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger("dbgstream")
_frames = torch._C._dynamo.eval_frame
_dispatch_modes = torch._C._len_torch_dispatch_stack
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_failures: set[tuple[str, type]] = set()


def not_compiled(function: F, *, callees: bool = False) -> F:
    """Keeps torch.compile from starting a graph at this function. It can still be inlined."""
    actions = _frames._FrameAction
    strategy = _frames._FrameExecStrategy(
        actions.SKIP, actions.SKIP if callees else actions.DEFAULT
    )
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def harmless(function: F) -> F:
    """For whatever the job calls into. After a failure, logged once, the result is None."""

    @functools.wraps(function)
    def guarded(*arguments: Any) -> Any:
        try:
            if not _dispatch_modes():
                return function(*arguments)
            # Selective checkpointing and profilers count the ops that they see.
            with torch._C._DisableTorchDispatch():
                return function(*arguments)
        except Exception as error:
            if (key := (function.__qualname__, type(error))) not in _failures:
                _failures.add(key)
                log.exception("dbgstream missed something in this step; the job goes on")
            return None

    return cast(F, not_compiled(guarded, callees=True))


def stack() -> Iterator[FrameType]:
    """Not `traceback.walk_stack`, which works out a line number for every frame."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def tracer() -> str:
    """What is recording or transforming the job's ops just now, if anything."""
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform"
    if torch._C._get_tracing_state():
        return "torch.jit.trace"
    if _dispatch_modes() and torch._C._get_dispatch_mode(_FAKE):
        return "fake tensors"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph"
    return ""
