"""Begins and ends a call of a module or of a compiled function, for all who care about it.

Whatever `enter` has begun is noted in the call's `Frame`, and is ended even if the call, or our
own code, raises. Nothing here raises into the job. `_hooks.py` has the patches that call it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._diagnose.record import Origin
from . import _compat
from ._guard import never_raises
from ._runtime import Quiet, runtime
from ._session import KEEP_BYTES
from ._sites import Call, Model, Site, unwrapped
from ._tree import leaves
from .capture._probes import Probes
from .capture._ranks import world_size
from .capture._tape import Entry
from .capture._thread import Habits, Thread
from .capture._trap import Trap
from .watch._edges import TracedCall
from .watch._watches import Arguments


@dataclass(slots=True)
class Frame:
    outer_quiet: Quiet | None
    call: Call | None = None
    trap: Trap | None = None
    edited_arguments: Arguments | None = None
    traced: TracedCall | None = None
    has_entry: bool = False
    is_probed: bool = False
    owns_probes: bool = False
    is_suspended: bool = False
    is_wrapper: bool = False


@never_raises
def enter(module: nn.Module, args: Any, kwargs: Any) -> Frame:
    frame = Frame(runtime.place.quiet)
    try:
        _enter(frame, module, args, kwargs)
    except BaseException as error:  # Ctrl-C too, after which a notebook goes on
        leave(frame, None, error)
        raise
    return frame


def _enter(frame: Frame, module: nn.Module, args: Any, kwargs: Any) -> None:
    place, thread, sites = runtime.place, runtime.thread(), runtime.sites
    parent, inner = place.call, unwrapped(module)
    if id(inner) not in sites:
        _find(inner, parent)
    frame.is_wrapper = inner is not module
    is_compiled = frame.is_wrapper and _wraps(module, _compat.is_compiled_wrapper)
    if frame.is_wrapper and (inside := sites.get(id(inner))):
        inside.model.is_replicated |= _wraps(module, _is_replicating)
    # Python never sees the call of a compiled model itself, so that of its wrapper stands in.
    stands_in = is_compiled and id(module) not in sites
    site = sites.get(id(inner if stands_in else module))
    is_outermost = thread.entry is None and not _compat.in_backward()
    call = None
    if site is not None and not (parent and parent.stand_in and parent.site is site):
        session = runtime.sessions[site.model.owner]
        frame.call = call = session.enter(site, parent, args, kwargs)
    if call is not None:
        call.stand_in = stands_in
        if parent is None and (call.survey or session.watches.open):
            frame.edited_arguments = session.watches.offer_arguments(call, args, kwargs)
            args, kwargs = frame.edited_arguments or (args, kwargs)
        place.call = call
        if is_outermost and session.trap and (is_compiled or not frame.is_wrapper):
            if entry := _begin_entry(frame, session.trap, inner, [call.site.model], args, kwargs):
                entry.iteration = call.number
                if is_compiled or _compat.is_compiled_in_place(module):
                    thread.enter_compiled(inner.modules())
        elif call.recomputed and thread.probes is None and runtime.probing:
            thread.probes, frame.owns_probes = Probes(Origin.UNSEEN), True
        # The points of compiled watches ask whose call they are in.
        is_busy = session.watches.open or session.idle.compiled_watches or call.survey
        is_quiet = not (is_busy or thread.looks_inside) and len(runtime.sessions) == 1
        place.quiet = Quiet(session.gates, session.epoch, thread) if is_quiet else None
    if thread.looks_inside:
        thread.enter(module, call, args, kwargs)
        frame.is_probed = call is not None and thread.probes is not None
    if is_outermost and not frame.has_entry:
        _enter_without_entry(frame, module, site)
    if (current := place.call) is not None and current.survey:
        edges = runtime.sessions[current.site.model.owner].watches.edges
        frame.traced = edges.enter(module, call, args, kwargs)


def _find(module: nn.Module, parent: Call | None) -> None:
    if parent is None:
        runtime.finder.module_called(module)
    elif session := runtime.sessions.get(parent.site.model.owner):
        session.on_unregistered_module(module)


def _enter_without_entry(frame: Frame, module: nn.Module, site: Site | None) -> None:
    """The ops of a module without weights, such as a loss, are recorded one by one."""
    if site is None and _compat.first_parameter(module) is None:
        for _, trap in runtime.traps():
            trap.see_loose_module(module)
        return
    thread = runtime.thread()
    thread.last_results, frame.is_suspended = [], True
    thread.recorder.suspend()


def _begin_entry(
    frame: Frame, trap: Trap | None, function: Any, models: Sequence[Model], args: Any, kwargs: Any
) -> Entry | None:
    """None inside reentrant checkpointing, which is an entry of its own."""
    thread = runtime.thread()
    may_be_checkpointed = thread.recorder.is_wanted and not torch.is_grad_enabled()
    if may_be_checkpointed and thread.tape.enter_function():
        if trap is not None:
            trap.trainees.called(thread, models)
        return None
    thread.tape.keep_bytes = KEEP_BYTES
    if trap is None:
        habits = Habits()
    else:
        with trap.lock:
            trap.before_call(thread, function, models)
            habits = trap.suspects.habits_of(function)
    entry = thread.begin(function, runtime.sites.get(id(function)), habits, args, kwargs)
    frame.trap, frame.has_entry = trap, True
    return entry


@never_raises
def enter_compiled(function: Callable[..., Any], args: Any, kwargs: Any) -> Frame | None:
    """A compiled function is one entry, since Python sees none of the modules that it calls."""
    thread, frame, traps = runtime.thread(), Frame(runtime.place.quiet), runtime.traps()
    if thread.entry or runtime.place.call or _compat.in_backward() or _compat.transform():
        return None
    if not (traps or runtime.finder.sets_traps):
        return None
    for session, _ in traps:
        session.begin_outermost(None)
    models = traps[0][0].models if traps else []
    if _begin_entry(frame, traps[0][1] if traps else None, function, models, args, kwargs):
        modules = (site.module() for model in models for site in model.sites.values())
        thread.enter_compiled(each for each in modules if each is not None)
    return frame


@never_raises
def leave(frame: Frame, output: Any, error: BaseException | None) -> Any:
    """Returns the output if a pause has edited it, else None."""
    place, thread, call = runtime.place, runtime.thread(), frame.call
    place.quiet, edited = frame.outer_quiet, None
    tensors: list[tuple[str, Tensor]] = []
    try:
        if call is not None:
            place.call = call.parent
            if session := runtime.sessions.get(call.site.model.owner):
                tensors, edited = session.leave(call, output)
            if frame.is_probed and thread.probes is not None:
                thread.probes.leave(tensors)
    finally:
        output = output if edited is None else edited
        if frame.traced is not None:
            frame.traced.end(tensors)
        if frame.owns_probes and thread.probes is not None:
            thread.probed.append(thread.probes)
            thread.probes = None
        if frame.is_suspended:
            thread.recorder.resume()
        if frame.is_suspended and frame.is_wrapper:
            _follow_wrapper(thread, output)
        if frame.has_entry:
            _end_entry(thread, frame.trap, output, error)
    return edited


def _end_entry(thread: Thread, trap: Trap | None, output: Any, error: BaseException | None) -> None:
    entry = thread.entry
    assert entry is not None
    results = thread.end(output, is_finished=error is None)
    thread.last_results = list(map(thread.tape.find, results))
    for tensor in results:
        if tensor.requires_grad:
            thread.recorder.has_graph = True
            thread.recorder.want(True)
            break
    if trap is not None:
        with trap.lock:
            trap.after_call(thread, entry, output, error)


def _follow_wrapper(thread: Thread, output: Any) -> None:
    """DistributedDataParallel and FSDP may return copies of what their module did."""
    results, thread.last_results = thread.last_results, []
    tensors = [tensor for _, tensor in leaves(output, "", objects=2)] if results else []
    if len(tensors) == len(results):
        for tensor, result in zip(tensors, results, strict=True):
            if result is not None and thread.tape.find(tensor) is None:
                thread.tape.remember(tensor, result)


def _wraps(module: nn.Module, test: Callable[[nn.Module], bool]) -> bool:
    """Whether one of the wrappers around the model passes the test."""
    while (inner := unwrapped(module)) is not module:
        if test(module):
            return True
        module = next(child for child in module.children() if unwrapped(child) is inner)
    return False


def _is_replicating(module: nn.Module) -> bool:
    is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
    return is_ddp and module.process_group.size() == world_size()  # type: ignore[operator]
