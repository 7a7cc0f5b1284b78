"""The few places where PyTorch calls us, for as long as any model is attached.

Module calls are seen by wrapping `Module.__call__`. Hooks on the modules would be copied,
pickled and scripted with them, and would switch off the fused transformer kernels. Global hooks
see no keyword inputs, and make torch.compile warn.
"""

import functools
import os
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._adapt.guard import is_taken_over, log
from . import _calls, _compat, _training
from ._compat import not_compiled
from ._guard import never_raises
from ._patches import Patches
from ._runtime import Finder, runtime
from .capture._replay import Finished
from .watch._compiled import add_points, points

patches = Patches()
_is_compiling = torch.compiler.is_compiling
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_place = runtime.place


def install() -> None:
    if not _is_usable():
        return
    if not patches:
        patches.wrap(nn.Module, "__call__", _around_module)
        patches.wrap(*_compat.RUN_BACKWARD, _around_backward)
        patches.wrap(torch, "compile", _around_compile)
        patches.wrap(Optimizer, "zero_grad", _around_zero_grad)
        patches.wrap(nn.Module, "zero_grad", _around_zero_grad)
        patches.wrap(*_compat.LOADER_RESET, _around_loader_reset)
        patches.wrap(*_compat.LOADER_NEXT_INDEX, _around_next_index)
        patches.wrap(*_compat.LOADER_NEXT, _around_next_batch)
        patches.wrap(os, "_exit", _around_exit)
        patches.on_undo(register_optimizer_step_pre_hook(_before_step).remove)
        patches.on_undo(register_optimizer_step_post_hook(_after_step).remove)
        _hear_of_compilations()
    # FSDP's scaler overrides `scale`, and is imported late.
    for scaler in (torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__()):
        for name, around in (("scale", _around_scale), ("step", _around_scaler_step)):
            if name in vars(scaler):
                patches.wrap(scaler, name, around)


@functools.cache
def _is_usable() -> bool:
    """Says so, once, if this PyTorch is not among those tested."""
    if not _compat.OLDEST <= _compat.VERSION <= _compat.NEWEST:
        outcome = "sees nothing" if _compat.VERSION < _compat.OLDEST else "may miss things"
        tested = " to ".join(
            f"{major}.{minor}" for major, minor in (_compat.OLDEST, _compat.NEWEST)
        )
        log.warning(
            "dbgstream supports PyTorch %s, and %s in %s.", tested, outcome, torch.__version__
        )
    return _compat.VERSION >= _compat.OLDEST


def uninstall_if_idle() -> None:
    if not runtime.sessions and type(runtime.finder) is Finder:
        patches.undo()
        points.turn_off()


def _around_module(original: Any) -> Any:
    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_dynamo_compiling():
            output = original(module, *args, **kwargs)
            if points.is_on:
                add_points(module, output)
            return output
        # Nearly every call ends here, so this calls nothing.
        quiet = _place.quiet
        if quiet is not None and quiet.gates.epoch == quiet.epoch and quiet.thread.replay is None:
            return original(module, *args, **kwargs)
        if _is_compiling() or is_taken_over():
            return original(module, *args, **kwargs)
        thread = _place.thread
        if thread is not None and thread.replay is not None:
            return thread.replay.call_module(original, module, args, kwargs)
        frame = _calls.enter(module, args, kwargs)
        if frame is None:
            return original(module, *args, **kwargs)
        if frame.edited_arguments is not None:
            args, kwargs = frame.edited_arguments
        try:
            output = original(module, *args, **kwargs)
        except BaseException as error:
            _calls.leave(frame, None, error)
            raise
        edited = _calls.leave(frame, output, None)
        return output if edited is None else edited

    return __call__


not_compiled(is_taken_over)


def _around_compile(original: Any) -> Any:
    def compile(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if _is_compiling():
            return result
        _hear_of_compilations()
        function = args[0] if args else kwargs.get("model")
        is_modules = isinstance(
            getattr(function, "__self__", None), nn.Module
        ) and function.__name__ in ("_call_impl", "forward")  # type: ignore[union-attr]
        if function is None or is_modules or not isinstance(result, FunctionType):
            return result
        return _seen(result, function)

    return compile


def _seen(compiled: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compiled)
    @not_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return function(*args, **kwargs)
        thread = _place.thread
        is_unseen = is_taken_over() or (thread and thread.replay)
        frame = None if is_unseen else _calls.enter_compiled(compiled, args, kwargs)
        if frame is None:
            return compiled(*args, **kwargs)
        try:
            output = compiled(*args, **kwargs)
        except BaseException as error:
            _calls.leave(frame, None, error)
            raise
        _calls.leave(frame, output, None)
        return output

    return call


@never_raises
def _hear_of_compilations() -> None:
    """Compiled code calls nothing of ours."""
    _compat.after_each_compilation(runtime.code_compiled)


def _around_backward(original: Any) -> Any:
    def _engine_run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if is_taken_over():
            return original(roots, *args, **kwargs)
        thread = runtime.thread()
        if thread.replay is not None:
            return thread.replay.run_backward(original, roots, *args, **kwargs)
        # `autograd.grad` leaves no gradients for an optimizer, and may be part of a loss.
        is_training = kwargs.get("accumulate_grad", True)
        gradients = args[0] if args else kwargs.get("grad_tensors", ())
        computation = _training.before_backward(roots, gradients, is_training)
        thread.recorder.suspend()
        try:
            result = original(roots, *args, **kwargs)
        finally:
            thread.recorder.resume()
        _training.after_backward(computation, roots, is_training)
        return result

    return _engine_run_backward


def _unrecorded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    recorder = runtime.thread().recorder
    recorder.suspend()
    try:
        return function(*args, **kwargs)
    finally:
        recorder.resume()


not_compiled(_unrecorded)


def _around_zero_grad(original: Any) -> Any:
    def zero_grad(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return original(owner, *args, **kwargs)
        if _place.thread is not None and _place.thread.replay is not None:
            return None  # the gradients are the job's
        return _unrecorded(original, owner, *args, **kwargs)

    return zero_grad


def _around_loader_reset(original: Any) -> Any:
    def _reset(iterator: Any, *args: Any, **kwargs: Any) -> Any:
        runtime.loaders.began(iterator)
        return original(iterator, *args, **kwargs)

    return _reset


def _around_next_index(original: Any) -> Any:
    def _next_index(iterator: Any) -> Any:
        indices = original(iterator)
        runtime.loaders.asked(iterator, indices)
        return indices

    return _next_index


def _around_next_batch(original: Any) -> Any:
    def __next__(iterator: Any) -> Any:
        try:
            batch = _unrecorded(original, iterator)
        except BaseException:
            runtime.loaders.failed(iterator)
            raise
        _batch_returned(iterator, batch)
        return batch

    return __next__


@never_raises
def _batch_returned(iterator: Any, batch: Any) -> None:
    runtime.loaders.returned(iterator, batch)


def _around_scale(original: Any) -> Any:
    def scale(scaler: Any, outputs: Any) -> Any:
        if not _is_compiling() and scaler.is_enabled() and not runtime.thread().replay:
            _training.loss_scaled(scaler, outputs)
        return original(scaler, outputs)

    return scale


def _around_scaler_step(original: Any) -> Any:
    def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        updates = _place.updates
        result = original(scaler, optimizer, *args, **kwargs)
        if _place.updates == updates:  # it has found an overflow
            _training.scaler_skipped(scaler, optimizer)
        return result

    return step


def _around_exit(original: Any) -> Any:
    def _exit(status: int) -> None:
        try:
            runtime.exiting()
        finally:
            original(status)

    return _exit


@not_compiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    return _outside_graph(_begin_step)(optimizer, args, kwargs)


@not_compiled
def _begin_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if runtime.thread().replay is not None:
        raise Finished
    if is_taken_over() or not _training.before_step(optimizer):
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _training.before_update(optimizer)
        return None

    @not_compiled
    def checked() -> Any:
        """The gradients exist only once the closure has run, as under Lightning."""
        runtime.thread().recorder.is_undisturbed = False
        loss = closure()
        _training.before_update(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], checked, *args[2:]), kwargs
    return args, kwargs | {"closure": checked}


@not_compiled
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    _outside_graph(_training.after_step)(optimizer)


@not_compiled
def _outside_graph(function: Any) -> Any:
    """A compiled training step must still count. Its graph breaks at an optimizer anyway."""
    return torch.compiler.disable(function) if _is_dynamo_compiling() else function


os.register_at_fork(after_in_child=runtime.forked)
