"""One publisher's trap, through a step's forward and backward passes. `updates` has the rest.

Everything runs in the job's threads, under `lock`. No other trap is ever called under it.
"""

import re
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core.policies import Policy
from ..._diagnose.outcomes import Outcome
from ..._diagnose.policy import Course, Event
from ..._publish import SyncPublisher
from .. import _compat
from .._sites import Model
from . import _checks
from ._diagnosis import Alarm
from ._lookout import BackwardPass, Computation, Lookout, Sighting, given_up, loss_of
from ._reporter import Reporter
from ._rescue import parameters_of
from ._state import TensorState
from ._suspects import Suspects, is_device_assert
from ._tape import Entry, held_by
from ._thread import Thread
from ._trainees import Trainees
from ._updates import Updates

_MOST_UNREAD_PASSES = 64
# The errors that a NaN is known to cause. Others, such as running out of memory, get no replay.
_ABOUT_NAN = re.compile(r"(?i)\bnans?\b|\binf\b|finite|invalid values|between 0 and 1|definite")


class Trap:
    """`models` is its session's own list, and `thread` gives the calling thread's tape."""

    def __init__(
        self,
        publisher: SyncPublisher,
        models: list[Model],
        policy: Policy,
        keep_bytes: int,
        start_step: int,
        thread: Callable[[], Thread],
    ) -> None:
        self.lock = threading.RLock()
        self.course = course = Course(policy)
        self.lookout = lookout = Lookout()
        self.trainees = trainees = Trainees(models)
        self.reporter = reporter = Reporter(publisher, lookout, course, start_step)
        self.suspects = Suspects(publisher, course, lookout, reporter, trainees, thread)
        self.updates = Updates(publisher, course, lookout, reporter, trainees, self.suspects)
        self.decider = self.updates.decider
        self._publisher, self._keep_bytes = publisher, keep_bytes
        self._unscaled: Tensor | None = None
        self.may_train: Callable[[], bool] = lambda: True
        self.decider.follow_group()
        self.decider.show()
        reporter.send_coverage(now=True)

    @property
    def _step(self) -> int:
        return self._publisher.current_step

    def models_changed(self, added: Model | None) -> None:
        self.trainees.models_changed(added)
        for table in (self.lookout.buffers, self.reporter.first_steps):
            for model in table.keys() - self.trainees.models:
                del table[model]
        if added is not None and self.reporter.ledger.trained:
            self.reporter.first_steps[added] = self._step
            self.reporter.ledger.forget_causes()

    # The forward pass

    def before_call(self, thread: Thread, function: Any, models: Sequence[Model]) -> None:
        """A module that is called again has begun a new batch, whatever became of the last."""
        if outputs := self.lookout.outputs_of(thread):
            earlier = [each for each in outputs if each.entry.function is function]
            if thread.recorder.tested and any(each.entry.modes.grad for each in earlier):
                self._judge_given_up(thread)
            elif any(not (each.entry.modes.grad or each.is_final) for each in earlier):
                self.suspects.read(earlier)
        if torch.is_grad_enabled():
            self.trainees.called(thread, models)
            self.updates.has_run = True
        elif not self.trainees.awaits_backward and self.suspects.current is None:
            thread.begin_evaluation(function)
        if torch.is_grad_enabled() or getattr(function, "training", False):
            self.lookout.save_buffers(models, every_one=self.course.policy != "continue")
            self.decider.follow_group()
        if self.course.policy != "continue":
            for module in self.suspects.habits_of(function).stateful:
                self.see_loose_module(module, buffers=False)
        thread.tape.keep_bytes = self._keep_bytes

    def after_call(
        self, thread: Thread, entry: Entry, output: Any, error: BaseException | None
    ) -> None:
        suspects = self.suspects
        if error is None:
            for _, dtype in entry.modes.autocast:
                suspects.uses_float16 |= dtype is torch.float16
            habits = suspects.habits_of(entry.function)
            # Where a backward pass is all but sure to follow, the output may never need a look.
            is_lazy = self.updates.follow_backward and entry.training and entry.modes.grad
            self.lookout.see_output(self._step, thread, entry, habits, output, is_lazy)
            is_training = self.reporter.ledger.trained or self.may_train()
            if due := self.lookout.due_outputs(thread, is_training):
                suspects.read(due)
        elif is_device_assert(error):
            suspects.report_device_assert(entry)
        elif isinstance(error, Exception) and _ABOUT_NAN.search(str(error)):
            computation = Computation(thread, [], entry, log=list(thread.tape.log))
            suspects.report_alone(Sighting(Alarm(self._step, has_raised=True), computation))

    def see_loose_module(self, module: nn.Module, buffers: bool = True) -> None:
        """One with no parameters, such as a loss, may keep running statistics too."""
        if self.course.policy != "continue" and module not in self.lookout.loose_state:
            self.lookout.loose_state[module] = TensorState(module, buffers)

    def _judge_given_up(self, thread: Thread) -> None:
        if sighting := given_up(self._step, thread):
            self.lookout.forget_outputs(self.lookout.outputs_of(thread))
            self.suspects.report_alone(sighting, Outcome.GIVEN_UP)
            self.updates.given_up()

    # The backward pass

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        self.updates.scaler = weakref.ref(scaler)
        self._unscaled = loss if isinstance(loss, Tensor) else None

    def after_backward(
        self, computation: Computation, roots: Sequence[Any], optimizers: Sequence[Optimizer]
    ) -> None:
        thread, updates, lookout = computation.thread, self.updates, self.lookout
        trainers = self.trainees.trainers(optimizers)
        unscaled, self._unscaled = self._unscaled, None
        updates.has_run = True
        computation.micro_batch, updates.passes = updates.passes, updates.passes + 1
        backward = BackwardPass(
            step=self._step,
            computation=computation,
            parameters=parameters_of(trainers) if trainers else self.trainees.weights(),
            sent=self._inputs_from_other_ranks(computation),
            loss=loss_of(roots if unscaled is None else [unscaled]),
            is_scaled=unscaled is not None,
            probes=thread.gradient_probes,
        )
        lookout.see_backward(backward)
        self.trainees.awaits_backward, self.reporter.ledger.trained = False, True
        if (
            _checks.reads_are_free(backward.scalars)
            or len(lookout.passes) > _MOST_UNREAD_PASSES
            or not any(each in updates.met for each in trainers)
        ):
            self.suspects.read(lookout.outputs_of(thread))
        fault = self.suspects.current
        # Under a policy it can wait: an optimizer that we do not know of yet may still step.
        if fault and not trainers and not backward.is_scaled and self.course.policy == "continue":
            updates.resolve_without_optimizer(fault)

    def _inputs_from_other_ranks(self, computation: Computation) -> list[Tensor]:
        """In a pipeline their gradients go back, and may be all that is bad on this rank."""
        if self.decider.ranks is None or self.decider.is_replicated:
            return []
        given = held_by(entry for entry in computation.entries() if entry.site)
        return [
            each.tensor for each in given if each.tensor is not None and each.tensor.requires_grad
        ]

    # Between steps

    def end_step(self, thread: Thread) -> None:
        suspects = self.suspects
        if suspects.current is not None or self.lookout.passes:
            self.settle(thread)
        if suspects.current is not None and not (self.updates.met or self.updates.scaler):
            self.updates.resolve_without_optimizer(suspects.current)
        elif suspects.current is not None:  # the weights were updated in a way that we do not see
            is_dropped = suspects.may_be_scaled(suspects.current)
            suspects.close(Event.DROPPED if is_dropped else Event.BAD_WEIGHTS)
        self.lookout.end_step()
        self.trainees.end_step(thread)
        self.updates.end_step()

    def settle(self, thread: Thread, is_ending: bool = False) -> None:
        """Reports all that is known. Another thread's step cannot be replayed while it runs on."""
        if thread.entry is not None or thread.replay is not None or _compat.in_backward():
            return
        lookout, suspects = self.lookout, self.suspects
        if not (lookout.outputs or lookout.passes or suspects.current):
            return

        def is_at_rest(other: Thread) -> bool:
            return other is thread or is_ending or other.has_ended

        if any(each.entry.modes.grad for each in lookout.outputs_of(thread)):
            self._judge_given_up(thread)
        if all(is_at_rest(each.computation.thread) for each in lookout.passes):
            suspects.read([each for each in lookout.outputs if is_at_rest(each.thread)])
        fault = suspects.current
        if (
            fault is None
            or fault.sighting is None
            or fault.is_sent
            or suspects.may_be_scaled(fault)
        ):
            return
        if fault.is_diagnosed or is_at_rest(fault.sighting.computation.thread):
            suspects.diagnose(fault)
            self.reporter.send(fault, "continued", "")

    def finish(self, thread: Thread) -> None:
        try:
            self.settle(thread, is_ending=True)
        finally:
            self.reporter.send_coverage(final=True)
            self.decider.leave_group()
            self.reporter.share.show_trap(None, self.course.skipped)
