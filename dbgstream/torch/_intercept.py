"""The few places where PyTorch calls us, for as long as any model is attached.

Module calls are seen by wrapping `Module.__call__`. Hooks on the modules would be copied,
pickled and scripted with them, and would switch off the fused transformer kernels. Global hooks
see no keyword inputs, and make torch.compile warn.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ._harmless import harmless, not_compiled, stack
from ._overhear import stand_ins
from ._session import SESSIONS, SITES, Session
from ._sites import Call

_is_compiling = torch.compiler.is_compiling
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__
_undo: list[Callable[[], None]] = []


class Finder:
    """Told of modules and optimizers that nothing has attached. `dbgstream run` sets its own."""

    def module_called(self, module: Any) -> None:
        pass

    def optimizer_stepping(self, optimizer: Any) -> None:
        pass

    def code_compiled(self) -> None:
        pass


finder = Finder()


class _Thread(threading.local):
    call: Call | None = None


_thread = _Thread()


def install() -> None:
    if _undo:
        return
    _wrap(torch.nn.Module, "__call__", _around_module)
    _wrap(torch.autograd, "_engine_run_backward", _around_backward)
    _wrap(torch, "compile", _around_compile)
    _hear_of_compilations()
    _wrap(torch.amp.GradScaler, "scale", _around_scale)
    _wrap(torch.amp.GradScaler, "update", _around_update)
    _undo.append(register_optimizer_step_pre_hook(_before_update).remove)
    _undo.append(register_optimizer_step_post_hook(_after_update).remove)


def overhear_loss_tests() -> None:
    for owner, name, stand_in in stand_ins(_loss_tested):
        if vars(owner).get(name) is not stand_in:
            _replace(owner, name, stand_in)


def uninstall_if_idle() -> None:
    while _undo and not SESSIONS and type(finder) is Finder:
        _undo.pop()()


def _wrap(owner: Any, name: str, around: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    _replace(owner, name, functools.wraps(original)(not_compiled(around(original))))


def _replace(owner: Any, name: str, ours: Any) -> None:
    original = vars(owner).get(name)
    setattr(owner, name, ours)

    def undo() -> None:
        if vars(owner).get(name) is not ours:  # another library has wrapped ours, now idle
            return
        if original is None:  # it was inherited
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    _undo.append(undo)


def _around_module(original: Any) -> Any:
    def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return original(module, *args, **kwargs)
        call = _enter(module, args, kwargs)
        if call is None:
            return original(module, *args, **kwargs)
        output = None
        try:
            output = original(module, *args, **kwargs)
        finally:
            edited = _leave(call, output)
        return output if edited is None else edited

    return __call__


@harmless
def _enter(module: Any, args: Any, kwargs: Any) -> Call | None:
    parent = _thread.call
    site, known = SITES.get(id(module)), module
    if site is None:
        if "_orig_mod" in module._modules:  # what torch.compile returns
            known = module._orig_mod
        if id(known) not in SITES:
            if parent is None:
                finder.module_called(known)
            else:
                parent.site.session.stranger_called(known)
        site = SITES.get(id(known))
        if site is None:
            return None
    if parent is not None and parent.stand_in and parent.site is site:
        return None
    call = site.session.enter(site, parent, args, kwargs)
    if call is not None:
        call.stand_in = known is not module
        _thread.call = call
    return call


@harmless
def _leave(call: Call, output: Any) -> Any:
    _thread.call = call.parent
    return call.site.session.leave(call, output)


def _around_compile(original: Any) -> Any:
    def compile(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not _is_compiling():
            _hear_of_compilations()
        return result

    return compile


@harmless
def _hear_of_compilations() -> None:
    """Compiled code calls nothing of ours. The compiler forgets callbacks when it is reset."""
    compiler = sys.modules.get("torch._dynamo")
    if compiler and _compiled not in compiler.callback_handler.end_callbacks:
        compiler.on_compile_end(_compiled)


@harmless
def _compiled(details: Any) -> None:
    finder.code_compiled()
    _tell(Session.warn_of_compilation)


def _around_backward(original: Any) -> Any:
    def _engine_run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        _tell(Session.before_backward, outputs)
        try:
            return original(outputs, *args, **kwargs)
        finally:
            _tell(Session.after_backward, kwargs.get("accumulate_grad", True))

    return _engine_run_backward


@not_compiled
def _loss_tested(tensor: Any) -> None:
    if _thread.call is None:
        _tell(Session.loss_tested, tensor)


def _around_scale(original: Any) -> Any:
    def scale(scaler: Any, outputs: Any) -> Any:
        if scaler._enabled and not _is_compiling():
            _tell(Session.loss_scaled, scaler, outputs)
        return original(scaler, outputs)

    return scale


def _around_update(original: Any) -> Any:
    def update(scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler._enabled and not _is_compiling():
            _tell(Session.scaler_updating, scaler)
        return original(scaler, *args, **kwargs)

    return update


@not_compiled
def _before_update(optimizer: Any, args: Any, kwargs: Any) -> None:
    _outside_graph(_tell_of_optimizer)(Session.before_update, optimizer)


@not_compiled
def _after_update(optimizer: Any, args: Any, kwargs: Any) -> None:
    _outside_graph(_tell_of_optimizer)(Session.after_update, optimizer)


@not_compiled
def _outside_graph(function: Any) -> Any:
    """A compiled training step must still count. Its graph breaks at an optimizer anyway."""
    return torch.compiler.disable(function) if _is_dynamo_compiling() else function


@harmless
def _tell_of_optimizer(method: Any, optimizer: Any) -> None:
    # A subclass's `step` that calls its base's runs the hooks twice. The stack tells, and unlike
    # a count of ours it is right again after a step has raised.
    steps = [frame for frame in stack() if frame.f_code is _HOOKED_STEP]
    if len(steps) <= 1 or sum(frame.f_locals["self"] is optimizer for frame in steps) <= 1:
        finder.optimizer_stepping(optimizer)
        _tell(method, optimizer)


def settle() -> None:
    """For a publisher to call when the job steps, flushes or closes it."""
    _tell(Session.settle)


@harmless
def _tell(method: Any, *arguments: Any) -> None:
    for session in list(SESSIONS.values()):
        method(session, *arguments)
