"""Finds the steps of a program that `dbgstream run` or `attach` has entered."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from .._adapt import driver_for_run, never_raises
from .._diagnose.record import Line
from .._launch.settings import Settings
from . import _compat
from ._compat import Function, Tensor
from ._notes import hooks
from ._notes.hooks import Request
from ._notes.layers import Site
from ._notes.lines import current_line
from ._replay.tracer import Call
from ._state import Snapshot, handles_of
from ._steps.compiled import Program, Trainer, look, program_of
from ._steps.eager import Tapes
from ._steps.judge import Judge, Step
from ._steps.updates import Update

_OTHER_THREAD = (
    "Steps in a second thread were not checked. A distribution strategy runs eager replicas in "
    "threads: put the step in a tf.function."
)


class _Job:
    """Steps are followed in one thread at a time, the `trainer`."""

    def __init__(self, settings: Settings, optimizers: "weakref.WeakSet[Any]") -> None:
        self.judge = Judge(driver_for_run(settings, "tensorflow"), optimizers)
        self.tapes = Tapes(self.judge)
        self.trainer: threading.Thread | None = None
        self.is_updating = self.is_calling = False

    def is_between_steps(self) -> bool:
        is_busy = self.is_calling or self.tapes.unused or self.judge.undecided()
        return self.trainer is None or not self.trainer.is_alive() or not is_busy


class Discovery:
    """The `Observer` of the hooks. It connects when a layer or a tape is first used."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._job: _Job | None = None
        self._lock = threading.RLock()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    def forked(self) -> None:
        self._job, self._lock = None, threading.RLock()

    @never_raises
    def _connect(self) -> _Job:
        with self._lock:
            if self._job is None:
                self._job = _Job(self._settings, self._optimizers)
            return self._job

    def _own(self) -> _Job | None:
        """The job, unless another thread is training."""
        job = self._job
        return job if job and job.trainer in (None, threading.current_thread()) else None

    def _claim(self) -> _Job | None:
        job = self._job or self._connect()
        if job is None or job.trainer is threading.current_thread():
            return job
        with self._lock:
            replica = tf.distribute.get_replica_context()
            if job.is_between_steps() and (replica is None or replica.num_replicas_in_sync == 1):
                job.trainer = threading.current_thread()
            else:
                job.judge.driver.missed(_OTHER_THREAD)
                job.judge.driver.notice(_OTHER_THREAD)
                return None
        return job

    # Functions

    def around_function(self, call: Any, function: Function, args: Sequence[Tensor]) -> Any:
        program = program_of(function, args)
        if program is None:
            return call(function, *args)
        job = self._own()
        if program.trained and _compat.no_tape_records() and not _compat.thread.is_replaying:
            if job := self._claim():
                job.is_calling = True
                try:
                    return self._train(job, call, function, program, args)
                finally:
                    job.is_calling = False
        elif job is not None and program.optimizers and job.tapes.journal is None:
            return _update(job, lambda: call(function, *args), _compiled_update(program, args))
        elif job or (program.has_labels and self._job is None and (job := self._connect())):
            return self._call(job, call, function, program, args)
        return call(function, *args)

    def _train(
        self, job: _Job, call: Any, function: Function, program: Program, args: Sequence[Tensor]
    ) -> Any:
        step = self._begin(job, function, program, args)
        trainer = program.trainer
        if trainer is None:
            return call(function, *args)
        count = trainer.results + len(trainer.variant.extras)
        outputs = _compat.call_variant(function, trainer.variant.function, args, count)
        if step is not None:
            extras = outputs[trainer.results :]
            never_raises(trainer.after_call)(job.judge, step, function.graph, args, extras)
        return outputs[: trainer.results]

    @never_raises
    def _begin(
        self, job: _Job, function: Function, program: Program, args: Sequence[Tensor]
    ) -> Step | None:
        if not program.was_tried:
            program.was_tried = True
            program.trainer = Trainer(function, program, args, job.judge.driver)
        if program.trainer is None:
            return None
        program.offer(job.judge.watches, function.graph)
        step = job.tapes.begin_step(program.owner)
        program.trainer.before_call(step, args)
        return step

    def _call(
        self, job: _Job, call: Any, function: Function, program: Program, args: Sequence[Tensor]
    ) -> Any:
        """A model's forward or backward pass under an eager tape, or an evaluation."""
        journal = job.tapes.journal
        replay = self._prepare_look(job, function, program, args)
        with journal.muted() if journal else nullcontext():
            outputs = call(function, *args)
            if journal is not None:
                never_raises(journal.add_call)(function, args, outputs)
            if replay is not None:
                sampler = job.judge.step.sampler if journal and job.judge.step else None
                never_raises(look)(job.judge.watches, sampler, program, replay)
        return outputs

    @never_raises
    def _prepare_look(
        self, job: _Job, function: Function, program: Program, args: Sequence[Tensor]
    ) -> Call | None:
        step, watches = job.judge.step if job.tapes.recording else None, job.judge.watches
        if _compat.thread.is_replaying:
            return None
        if step is not None:
            program.save(step.before, args)
        is_watched = not watches.open.isdisjoint(program.offer(watches, function.graph))
        if not (is_watched or (step and step.sampler and program.has_labels)):
            return None
        before = Snapshot()
        program.save(before, args)
        return Call(function.graph, args, before.values, is_xla=program.is_xla)

    # Tapes

    def around_enter(self, enter: Any, tape: Any) -> Any:
        job = None if _compat.thread.is_replaying else self._claim()
        if job is not None and job.tapes.entering(tape):
            return _compat.enter_persistent(tape, enter)
        return enter(tape)

    def tape_left(self, tape: Any) -> None:
        if (job := self._own()) and not _compat.thread.is_replaying:
            job.tapes.left(tape)

    def around_gradient(self, compute: Callable[[], Any], request: Request) -> Any:
        job = self._own()
        return job.tapes.around_gradient(compute, request) if job else compute()

    def around_op_gradient(self, compute: Any, args: tuple[Any, ...]) -> Any:
        job = self._own()
        return job.tapes.around_op_gradient(compute, args) if job else compute(*args)

    def loss_scaled(self, loss: Tensor, scaled: Tensor) -> None:
        if job := self._own():
            job.tapes.loss_scaled(loss, scaled)

    def layer_returned(self, site: Site, output: Any) -> Any:
        job = self._job or self._connect()
        if job is None or _compat.thread.is_replaying:
            return output
        result = never_raises(job.tapes.layer_returned)(site, output, job is self._own())
        return output if result is None else result

    def allows_write(self, variable: Any) -> bool:
        job = self._own()
        if job is None or job.is_updating:
            return True
        return never_raises(job.tapes.allows_write)(variable) is not False

    # Updates

    def optimizer_made(self, optimizer: Any) -> None:
        self._optimizers.add(optimizer)

    def around_update(
        self, apply: Callable[[], Any], optimizer: Any, gradients: Any, variables: Any
    ) -> Any:
        job = self._own()
        if job is None or job.is_updating:
            return apply()
        self._optimizers.add(optimizer)
        return _update(job, apply, _eager_update(optimizer, gradients, variables))


@never_raises
def _eager_update(optimizer: Any, gradients: Any, variables: Any) -> Update | None:
    if variables is None:
        variables = _compat.trained_by(optimizer)
    if not isinstance(variables, list | tuple):  # it may be good for one reading only
        return None
    return Update(optimizer, handles_of(variables), _line(), variables, gradients)


def _compiled_update(program: Program, args: Sequence[Tensor]) -> Update:
    written, random = [args[at] for at in program.written], [args[at] for at in program.random]
    return Update(program.optimizers[0], written, _line(), random=random)


def _line() -> Line | None:
    line = current_line()
    return Line(*line) if line else None


def _update(job: _Job, apply: Callable[[], Any], update: Update | None) -> Any:
    judge = job.judge
    steps, late = judge.undecided(), Snapshot()
    # As the second update of a step whose first was undone.
    is_refused = not steps and judge.step is not None and judge.step.outcome == "undone"
    if update and (is_refused or (steps and steps[0].can_undo)):
        never_raises(update.save)(steps[0].before if steps else late)
    job.is_updating = True
    try:
        result = apply()
    finally:
        job.is_updating = False
    if update and (late.handles or any(step.can_undo and step.is_suspect for step in steps)):
        never_raises(update.keep_cleared)([late, *(step.before for step in steps)])
    never_raises(late.restore)()
    if update and steps:
        _after_update(job, steps[-1], update)
    return result


@never_raises
def _after_update(job: _Job, step: Step, update: Update) -> None:
    optimizer = update.optimizer
    step.is_updated, step.update = True, update
    step.optimized.update(map(_compat.number_of, update.written))
    scale = handles_of([optimizer.dynamic_scale]) if hasattr(optimizer, "dynamic_scale") else []
    with _compat.stop_recording():
        step.measure_weights([tf.convert_to_tensor(optimizer.learning_rate)], scale[:1])
    if step.sampler is not None:
        step.sampler.rate, step.sampler.optimized = step.readings.learning_rate, step.optimized
    if step.weights_are_finite:
        step.update = None  # it holds the gradients
    is_last = not job.tapes.unused and step.optimized >= step.trained.keys()
    if is_last or step.spoiled():
        job.judge.settle()


def start(settings: Settings) -> None:
    hooks.install()
    hooks.state.observer = discovery = Discovery(settings)
    os.register_at_fork(after_in_child=discovery.forked)
