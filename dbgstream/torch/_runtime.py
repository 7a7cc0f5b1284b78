"""The state of this process: what is attached, each thread's place, and who is told of an event.

Nothing here raises into the job but `Stopped`. `_hooks.py` has the patches that call it.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._diagnose.record import Origin
from . import _compat
from ._guard import never_raises
from ._session import KEEP_BYTES, Session
from ._sites import Call, Model, Site, unwrapped
from ._tree import leaves
from .capture._loaders import Loaders
from .capture._lookout import Computation
from .capture._probes import GradientProbes, Probes
from .capture._ranks import world_size
from .capture._thread import Habits, Thread
from .capture._trap import Trap
from .vitals._vitals import Vitals
from .watch._edges import TracedCall
from .watch._watches import Arguments


class Finder:
    """Told of modules and optimizers that nothing has attached. `dbgstream run` sets its own."""

    sets_traps = False

    def module_called(self, module: nn.Module) -> None:
        pass

    def optimizer_stepping(self, optimizer: Optimizer) -> None:
        pass

    def code_compiled(self) -> None:
        pass

    def forked(self) -> None:
        pass

    def exiting(self) -> None:
        pass


class Place(threading.local):
    """Where a thread is. While `quiet` has a session's epoch, inner calls need no attention."""

    call: Call | None = None
    quiet: tuple[Session, int] | None = None
    thread: Thread | None = None
    updates = 0  # calls of any optimizer


class Frame:
    """What was begun for one call, and must be ended."""

    __slots__ = (
        "call",
        "edited_arguments",
        "has_entry",
        "is_probed",
        "is_suspended",
        "is_wrapper",
        "outer_quiet",
        "owns_probes",
        "traced",
        "trap",
    )

    def __init__(self, outer_quiet: tuple[Session, int] | None) -> None:
        self.call: Call | None = None
        self.trap: Trap | None = None
        self.edited_arguments: Arguments | None = None
        self.traced: TracedCall | None = None
        self.outer_quiet = outer_quiet
        self.has_entry = self.is_probed = self.owns_probes = self.is_suspended = False
        self.is_wrapper = False


class Runtime:
    def __init__(self) -> None:
        self.sites: dict[int, Site] = {}  # by the id of the module
        self.sessions: dict[int, Session] = {}  # by the id of the publisher
        self.finder = Finder()
        self.loaders = Loaders()
        self.place = Place()

    def thread(self) -> Thread:
        if self.place.thread is None:
            self.place.thread = Thread(self.loaders)
        return self.place.thread

    def traps(self) -> list[tuple[Session, Trap]]:
        return [(each, trap) for each in list(self.sessions.values()) if (trap := each.trap)]

    def _vitals(self) -> list[Vitals]:
        return [each.vitals for each in list(self.sessions.values()) if each.vitals]

    # Calls of modules

    @never_raises
    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Frame | None:
        place, thread = self.place, self.thread()
        parent, frame = place.call, Frame(place.quiet)
        inner = unwrapped(module)
        frame.is_wrapper = inner is not module
        is_compiled = inner is not module and _wraps(module, _is_compiled_wrapper)
        known = inner if is_compiled and id(module) not in self.sites else module
        if id(inner) not in self.sites:
            self._find(inner, parent)
        site = self.sites.get(id(known))
        if inner is not module and (inside := self.sites.get(id(inner))):
            inside.model.is_replicated |= _wraps(module, _is_replicating)
        is_outermost = thread.entry is None and not _compat.in_backward()
        if site is not None and not (parent and parent.stand_in and parent.site is site):
            session = self.sessions[site.model.owner]
            frame.call = call = session.enter(site, parent, args, kwargs)
            if call is not None:
                call.stand_in = known is not module
                if parent is None and (call.survey or session.watches.open):
                    frame.edited_arguments = session.watches.offer_arguments(call, args, kwargs)
                    args, kwargs = frame.edited_arguments or (args, kwargs)
                place.call = call
                if is_outermost and session.trap and (inner is module or is_compiled):
                    self._begin_entry(frame, session.trap, inner, [site.model], args, kwargs)
                    if frame.has_entry and thread.entry is not None:
                        thread.entry.iteration = call.number
                        thread.entry.is_compiled = is_compiled or _compat.is_compiled_in_place(
                            module
                        )
                elif call.recomputed and thread.probes is None and thread.gradient_probes:
                    thread.probes, frame.owns_probes = Probes(Origin.UNSEEN), True
                is_idle = not (session.watches.open or call.survey or thread.looks_inside)
                is_idle &= not session.idle.compiled_watches  # its points ask whose call it is
                place.quiet = (
                    (session, session.epoch) if is_idle and len(self.sessions) == 1 else None
                )
        if thread.looks_inside:
            # Python sees none of the calls inside compiled code.
            for each in (
                inner.modules()
                if frame.has_entry and thread.entry and thread.entry.is_compiled
                else ()
            ):
                thread.enter(each, None, (), {})
            thread.enter(module, frame.call, args, kwargs)
            frame.is_probed = frame.call is not None and thread.probes is not None
        # The ops of a module without weights, such as a loss, are recorded one by one.
        if is_outermost and not frame.has_entry:
            frame.is_suspended = site is not None or next(module.parameters(), None) is not None
            if frame.is_suspended:
                thread.last_results = []
                thread.recorder.suspend()
            else:
                for _, trap in self.traps():
                    trap.see_loose_module(module)
        if (current := place.call) is not None and current.survey:
            edges = self.sessions[current.site.model.owner].watches.edges
            frame.traced = edges.enter(module, frame.call, args, kwargs)
        return frame

    def _find(self, module: nn.Module, parent: Call | None) -> None:
        if parent is None:
            self.finder.module_called(module)
        elif session := self.sessions.get(parent.site.model.owner):
            session.on_unregistered_module(module)

    def _begin_entry(
        self,
        frame: Frame,
        trap: Trap | None,
        function: Any,
        models: Sequence[Model],
        args: Any,
        kwargs: Any,
    ) -> None:
        thread = self.thread()
        if (
            not torch.is_grad_enabled()
            and thread.recorder.is_wanted
            and thread.tape.enter_function()
        ):
            if trap is not None:
                trap.trainees.called(thread, models)
            return  # reentrant checkpointing, which is an entry of its own
        habits = Habits()
        thread.tape.keep_bytes = KEEP_BYTES
        if trap is not None:
            with trap.lock:
                trap.before_call(thread, function, models)
                habits = trap.suspects.habits_of(function)
        thread.begin(function, self.sites.get(id(function)), habits, args, kwargs)
        frame.trap, frame.has_entry = trap, True

    @never_raises
    def leave(self, frame: Frame, output: Any, error: BaseException | None) -> Any:
        """Returns the output if a pause has edited it, else None."""
        place, thread, call = self.place, self.thread(), frame.call
        place.quiet, edited = frame.outer_quiet, None
        tensors: list[tuple[str, Tensor]] = []
        try:
            if call is not None:
                place.call = call.parent
                session = self.sessions.get(call.site.model.owner)
                tensors, edited = session.leave(call, output) if session else ([], None)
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
                self._follow_wrapper(output)
            if frame.has_entry:
                self._end_entry(frame.trap, output, error)
        return edited

    def _end_entry(self, trap: Trap | None, output: Any, error: BaseException | None) -> None:
        thread = self.thread()
        entry = thread.entry
        assert entry is not None
        results = thread.end(output, is_finished=error is None)
        thread.last_results = [thread.tape.find(tensor) for tensor in results]
        if any(tensor.requires_grad for tensor in results):
            thread.recorder.has_graph = True
            thread.recorder.want(True)
        if trap is not None:
            with trap.lock:
                trap.after_call(thread, entry, output, error)

    def _follow_wrapper(self, output: Any) -> None:
        """DistributedDataParallel and FSDP may return copies of what their module did."""
        thread = self.thread()
        results, thread.last_results = thread.last_results, []
        tensors = [tensor for _, tensor in leaves(output, "", objects=2)] if results else []
        if len(tensors) == len(results):
            for tensor, result in zip(tensors, results, strict=True):
                if result is not None and thread.tape.find(tensor) is None:
                    thread.tape.remember(tensor, result)

    @never_raises
    def enter_compiled(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Frame | None:
        """A compiled function is one entry, since Python sees none of the modules that it calls."""
        thread, frame = self.thread(), Frame(self.place.quiet)
        traps = self.traps()
        if thread.entry or self.place.call or _compat.in_backward() or _compat.transform():
            return None
        if not (traps or self.finder.sets_traps):
            return None
        for session, _ in traps:
            session.begin_outermost(None)
        models = traps[0][0].models if traps else []
        self._begin_entry(frame, traps[0][1] if traps else None, function, models, args, kwargs)
        if thread.entry is not None:
            thread.entry.is_compiled = True
            for model in models if thread.looks_inside else ():
                for site in model.sites.values():
                    if (module := site.module()) is not None:
                        thread.enter(module, None, (), {})
        return frame

    # Backward passes

    @never_raises
    def before_backward(self, roots: Any, gradients: Any, is_training: bool) -> Computation | None:
        """Returns the pass if a trap is to check it."""
        thread = self.thread()
        for session in list(self.sessions.values()):
            session.follow_gates()
        tensors = [root for root in roots if isinstance(root, Tensor)]
        if _compat.in_backward():  # reentrant checkpointing
            if thread.gradient_probes is not None:
                thread.gradient_probes.hook(tensors, thread.probed)
                thread.probed = []
            return None
        for vitals in self._vitals() if is_training and not _compat.transform() else ():
            vitals.before_backward(tensors)
        if not is_training or _compat.transform() or not (concerned := self._concerned()):
            return None
        thread.recorder.tested.clear()
        for session, trap in concerned:
            with trap.lock:
                trap.updates.notice_dropped(session.optimizers(), trap.updates.passes)
        if thread.probed:
            thread.gradient_probes = GradientProbes()
            thread.gradient_probes.hook(tensors, thread.probed)
        tape = thread.tape
        if thread.entry is not None:  # a compiled function, or a module, that trains by itself
            return Computation(thread, [], thread.entry, [], list(tape.log))
        given = [None if each is None else tape.refer(each) for each in gradients]
        return Computation(
            thread,
            [tape.refer(each) for each in tensors],
            None,
            given[: len(tensors)],
            list(tape.log),
        )

    def _concerned(self) -> list[tuple[Session, Trap]]:
        """Those whose models have run. If none has, Python cannot have seen whose did."""
        traps, me = self.traps(), threading.get_ident()
        called = [(s, trap) for s, trap in traps if self.thread() in trap.trainees.callers]
        return called or [(session, trap) for session, trap in traps if session.home == me]

    @never_raises
    def after_backward(
        self, computation: Computation | None, roots: Any, is_training: bool
    ) -> None:
        if _compat.in_backward() or not is_training:
            return
        thread = self.thread()
        for session in list(self.sessions.values()):
            session.clock.gradients_computed(session.parameters)
        concerned = self._concerned() if computation else []
        trapped = [session.vitals for session, _ in concerned]
        for vitals in self._vitals() if not _compat.transform() else ():
            if vitals.was_called or len(self.sessions) == 1:
                vitals.after_backward(roots, computation if vitals in trapped else None)
        try:
            for session, trap in concerned:
                with trap.lock:
                    trap.after_backward(computation, roots, session.optimizers())  # type: ignore[arg-type]
        finally:
            thread.end_backward()

    # Optimizers

    @never_raises
    def before_step(self, optimizer: Optimizer) -> bool:
        """False for the inner one, where a subclass's `step` calls its base's."""
        if _is_nested_step(optimizer) or _compat.transform():
            return False
        self.place.updates += 1
        self.finder.optimizer_stepping(optimizer)
        self.thread().recorder.want(False)
        for session in list(self.sessions.values()):
            session.before_update(optimizer)
        return True

    @never_raises
    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are final: `step` has been called, and its closure has run."""
        for session, trap in self._updated_by(optimizer):
            with trap.lock:
                trap.updates.before(self.thread(), optimizer, session.optimizers() or [optimizer])
        for vitals in self._vitals():
            vitals.before_update(optimizer)

    @never_raises
    def after_step(self, optimizer: Optimizer) -> None:
        if _is_nested_step(optimizer):
            return
        if transform := _compat.transform():
            for _, trap in self.traps():
                trap.reporter.ledger.missed(f"Steps under {transform} were not checked.")
            return
        for session, trap in self._updated_by(optimizer):
            with trap.lock:
                trap.updates.after(optimizer, session.optimizers() or [optimizer])
        for session in list(self.sessions.values()):
            session.after_update(optimizer)

    def _updated_by(self, optimizer: Optimizer) -> list[tuple[Session, Trap]]:
        traps = self.traps()
        return [
            (s, t)
            for s, t in traps
            if optimizer in s.clock.optimizers or t.trainees.models_of(optimizer)
        ]

    @never_raises
    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        for _, trap in self.traps():
            trap.loss_scaled(scaler, loss)
        for vitals in self._vitals():
            vitals.loss_scaled(scaler, loss)

    @never_raises
    def scaler_skipped(self, scaler: Any, optimizer: Optimizer) -> None:
        optimizer = innermost_optimizer(optimizer)
        self.finder.optimizer_stepping(optimizer)
        for session, trap in self._updated_by(optimizer):
            with trap.lock:
                trap.loss_scaled(scaler, None)
                trap.updates.scaler_skipped(session.optimizers())
        for session in list(self.sessions.values()):
            session.before_update(optimizer)
            session.after_update(optimizer)

    # The process

    @never_raises
    def code_compiled(self, *details: Any) -> None:
        self.finder.code_compiled()
        for session in list(self.sessions.values()):
            session.idle.warn_of_compilation()

    @never_raises
    def exiting(self) -> None:
        """Before `os._exit`, which runs no handler, and with which a forked worker ends."""
        for session, _ in self.traps():
            session.end()
            session.publisher.adapter.deliver(5)
        self.finder.exiting()

    def forked(self) -> None:
        """In the child, where the publishers are silent and any lock may be held."""
        for session in self.sessions.values():
            session.trap = session.vitals = None
        if (thread := self.place.thread) is not None:
            thread.forget()
        self.finder.forked()


def _wraps(module: nn.Module, test: Callable[[nn.Module], bool]) -> bool:
    """Whether one of the wrappers around the model passes the test."""
    while (inner := unwrapped(module)) is not module:
        if test(module):
            return True
        module = next(child for child in module.children() if unwrapped(child) is inner)
    return False


def _is_compiled_wrapper(module: nn.Module) -> bool:
    return _compat.COMPILED_CHILD in _compat.own_children(module)


def _is_replicating(module: nn.Module) -> bool:
    is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
    return is_ddp and module.process_group.size() == world_size()  # type: ignore[operator]


def innermost_optimizer(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning wrap the optimizer whose step runs the hooks."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def _is_nested_step(optimizer: Optimizer) -> bool:
    """The stack tells, and unlike a count of ours it is right again after a step has raised."""
    frame: Any = sys._getframe(1)
    steps = []
    while frame is not None:
        if frame.f_code is _compat.HOOKED_STEP:
            steps.append(frame)
        frame = frame.f_back
    return len(steps) > 1 and sum(each.f_locals["self"] is optimizer for each in steps) > 1


runtime = Runtime()
