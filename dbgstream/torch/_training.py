"""Tells the sessions, their traps and their vitals of backward passes, scalers and optimizers.

Nothing here raises into the job but `Stopped`. `_hooks.py` has the patches that call it.
"""

import sys
import threading
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._adapt.guard import is_taken_over
from . import _compat
from ._guard import never_raises
from ._runtime import runtime
from ._session import Session
from .capture._lookout import Computation
from .capture._probes import GradientProbes
from .capture._trap import Trap


@never_raises
def before_backward(roots: Any, gradients: Any, is_training: bool) -> Computation | None:
    """Returns the pass if a trap is to check it."""
    thread = runtime.thread()
    for session in list(runtime.sessions.values()):
        session.follow_gates()
    tensors = [root for root in roots if isinstance(root, Tensor)]
    if _compat.in_backward():  # reentrant checkpointing
        if (outer := runtime.probing) and outer.gradient_probes is not None:
            outer.gradient_probes.hook(tensors, thread.probed)
            thread.probed = []
        return None
    if not is_training or _compat.transform():
        return None
    for vitals in runtime.vitals():
        vitals.before_backward(tensors)
    if not (concerned := _concerned()):
        return None
    thread.recorder.tested.clear()
    for session, trap in concerned:
        if trap.suspects.current is not None:
            with trap.lock:
                trap.updates.notice_dropped(session.optimizers(), trap.updates.passes)
    if thread.probed:
        thread.gradient_probes, runtime.probing = GradientProbes(), thread
        thread.gradient_probes.hook(tensors, thread.probed)
        thread.probed = []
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


def _concerned() -> list[tuple[Session, Trap]]:
    """Those whose models have run. If none has, Python cannot have seen whose did."""
    traps, me = runtime.traps(), threading.get_ident()
    if len(traps) == 1 and traps[0][0].home == me:
        return traps
    called = [(s, trap) for s, trap in traps if runtime.thread() in trap.trainees.callers]
    return called or [(session, trap) for session, trap in traps if session.home == me]


@never_raises
def after_backward(computation: Computation | None, roots: Any, is_training: bool) -> None:
    if _compat.in_backward() or not is_training:
        return
    thread = runtime.thread()
    for session in list(runtime.sessions.values()):
        session.clock.gradients_computed(session.parameters)
    concerned = _concerned() if computation else []
    trapped = [session.vitals for session, _ in concerned]
    for vitals in runtime.vitals() if not _compat.transform() else ():
        if vitals.was_called or len(runtime.sessions) == 1:
            vitals.after_backward(roots, computation if vitals in trapped else None)
    try:
        for session, trap in concerned:
            assert computation is not None
            with trap.lock:
                trap.after_backward(computation, roots, session.optimizers())
    finally:
        if runtime.probing is thread:
            runtime.probing = None
        thread.end_backward()


@never_raises
def before_step(optimizer: Optimizer) -> bool:
    """False for the inner one, where a subclass's `step` calls its base's."""
    if _is_nested_step(optimizer) or _compat.transform():
        return False
    runtime.place.updates += 1
    runtime.finder.optimizer_stepping(optimizer)
    runtime.thread().recorder.want(False)
    for session in list(runtime.sessions.values()):
        session.before_update(optimizer)
    return True


@never_raises
def before_update(optimizer: Optimizer) -> None:
    """The gradients are final: `step` has been called, and its closure has run."""
    for session, trap in _updated_by(optimizer):
        with trap.lock:
            trap.updates.before(runtime.thread(), optimizer, session.optimizers() or [optimizer])
    for vitals in runtime.vitals():
        vitals.before_update(optimizer)


@never_raises
def after_step(optimizer: Optimizer) -> None:
    if is_taken_over() or _is_nested_step(optimizer):
        return
    if transform := _compat.transform():
        for _, trap in runtime.traps():
            trap.reporter.ledger.missed(f"Steps under {transform} were not checked.")
        return
    for session, trap in _updated_by(optimizer):
        with trap.lock:
            trap.updates.after(optimizer, session.optimizers() or [optimizer])
    for session in list(runtime.sessions.values()):
        session.after_update(optimizer)


def _updated_by(optimizer: Optimizer) -> list[tuple[Session, Trap]]:
    traps = runtime.traps()
    return [
        (s, t)
        for s, t in traps
        if optimizer in s.clock.optimizers or t.trainees.models_of(optimizer)
    ]


@never_raises
def loss_scaled(scaler: Any, loss: Any) -> None:
    for _, trap in runtime.traps():
        trap.loss_scaled(scaler, loss)
    for vitals in runtime.vitals():
        vitals.loss_scaled(scaler, loss)


@never_raises
def scaler_skipped(scaler: Any, optimizer: Optimizer) -> None:
    optimizer = innermost_optimizer(optimizer)
    runtime.finder.optimizer_stepping(optimizer)
    for session, trap in _updated_by(optimizer):
        with trap.lock:
            trap.loss_scaled(scaler, None)
            trap.updates.scaler_skipped(session.optimizers())
    for session in list(runtime.sessions.values()):
        session.before_update(optimizer)
        session.after_update(optimizer)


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
