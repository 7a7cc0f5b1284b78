"""Around an optimizer's update: confirms the suspect, applies the policy, checks the weights.

Once one optimizer's update has been skipped, so are those of the others that follow in that step.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..._adapt.decider import Verdict
from ..._core.finding import Action
from ..._diagnose import outcomes
from ..._diagnose.outcomes import Outcome
from ..._diagnose.policy import Course, Event, Hopeless, State
from ..._publish import SyncPublisher
from ._bounds import Bounds
from ._checks import badness, read, total_norms
from ._decider import Decider
from ._diagnosis import diagnose_update
from ._evidence import Case
from ._lookout import Lookout
from ._ranks import Trouble
from ._reporter import Fault, Reporter
from ._rescue import SkippedUpdate, gradients_of, parameters_of
from ._suspects import Suspects
from ._thread import Thread
from ._trainees import Trainees


class Updates:
    def __init__(
        self,
        publisher: SyncPublisher,
        course: Course,
        lookout: Lookout,
        reporter: Reporter,
        trainees: Trainees,
        suspects: Suspects,
    ) -> None:
        self.decider = Decider(course, reporter)
        self.met: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.passes = 0  # backward passes since the last update
        self.follow_backward = False  # whether the last one had any
        self.scaler: weakref.ref[Any] | None = None
        self._publisher, self._course, self._lookout = publisher, course, lookout
        self._reporter, self._trainees, self._suspects = reporter, trainees, suspects
        self._ruined: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._bounds = Bounds()
        self._skip_is_asked = self._has_told_of_scaler = False
        # In this step: whether an update has been left out, and whether one has been made.
        self._has_left_out = self._has_updated = False
        # The optimizers that have been skipped since the last fault.
        self._skipping: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._skipped: SkippedUpdate | None = None
        self._is_skipping_step = False
        # Whether a model has run since the last skip, so that there may be new gradients.
        self.has_run = True

    @property
    def _step(self) -> int:
        return self._publisher.current_step

    @property
    def _acts(self) -> bool:
        return self._course.policy != "continue"

    def ask_to_skip(self) -> str | None:
        """From a pause's prompt. Returns a refusal, or None."""
        ranks = self.decider.ranks
        if ranks is not None and not ranks.shares_alarms:
            return "the other ranks would not know of it; use the policy `pause` or `skip`"
        refusal = self.decider.refusal("skip")
        self._skip_is_asked = refusal is None
        return refusal

    def before(self, thread: Thread, optimizer: Optimizer, everyone: Sequence[Optimizer]) -> None:
        """May hold the job, or raise `Stopped`. `everyone` are all of the job's optimizers."""
        parameters = parameters_of([optimizer])
        if optimizer not in self.met:
            self._meet(optimizer, parameters)
        self.decider.begin_update()
        self._bounds.gradient_norm = math.inf
        is_again = optimizer in self._skipping
        if (is_again and not self.has_run) or (self._is_skipping_step and not is_again):
            self._skip(optimizer)
            return
        self._skipping.clear()
        self._is_skipping_step = False
        # Code between the backward pass and the update may spoil gradients too.
        norms = total_norms(gradients_of(parameters)) if self._acts else []
        # Without `backward()`, gradients came from `autograd.grad`, and only outputs were seen.
        outputs = self._lookout.outputs_of(thread)
        due = [each for each in outputs if not (each.entry.modes.grad and self.passes)]
        norm = sum(self._suspects.read(due, norms))
        is_spoiled = not math.isfinite(norm)
        if norms:
            self._bounds.gradient_norm = norm
        elif self.passes and thread.recorder.is_undisturbed:
            self._bounds.gradient_norm = self._lookout.gradient_norm
        self.notice_dropped(everyone, before_pass=self.passes - 1)
        # A fused optimizer is called even when its scaler has found an overflow, and does nothing.
        found_inf = getattr(optimizer, "found_inf", None)
        if (self._suspects.current or is_spoiled) and found_inf is not None and found_inf:
            self.scaler_skipped(everyone)
            self._skipped = SkippedUpdate([])
            return
        fault = self._confirmed(parameters) or self._spoiled(optimizer, parameters, is_spoiled)
        fault, is_spike = self._with_other_ranks(fault, self._is_spike())
        if fault is not None:
            self._resolve(fault, optimizer, everyone)
        elif self._skip_is_asked:
            self._count_skip()
            self._skip(optimizer)
        elif is_spike and (observer := self._lookout.observer):
            observer.skipped()
            self._skip(optimizer)
        self._skip_is_asked = False

    def _is_spike(self) -> bool:
        observer, ranks = self._lookout.observer, self.decider.ranks
        if not (self.decider.skips_spikes and self._acts and observer):
            return False
        return (ranks is None or ranks.shares_alarms) and observer.wants_skip()

    def _meet(self, optimizer: Optimizer, parameters: list[Any]) -> None:
        self.met.add(optimizer)
        self._trainees.forget(optimizer)
        self.decider.follow_group()
        self.decider.meet(optimizer, self._trainees.is_replicated(optimizer))
        if not math.isfinite(sum(read(total_norms(parameters)))):
            self._trainees.allow_infinities(parameters)

    def _confirmed(self, parameters: list[Any]) -> Fault | None:
        """The suspect, if an update of these parameters would still let it in."""
        fault = self._suspects.current
        if fault is None or fault.sighting is None or fault.sighting.backward is None:
            return None
        alarm, backward = fault.sighting.alarm, fault.sighting.backward
        is_bad = _has_bad_gradients(backward.parameters)
        if is_bad and alarm.pass_ == "backward" and not _has_bad_gradients(parameters):
            # They are another optimizer's, and may be left over from an update that was dropped.
            is_real = fault.case is not None and fault.case.finding.reproduced
            if not is_real or self._suspects.may_be_scaled(fault):
                return None
        is_bad |= alarm.is_in_other_shards and not self._suspects.was_repaired
        if is_bad or alarm.pass_ == "forward" or _has_bad_gradients(backward.sent):
            fault.step, alarm.has_bad_gradients = self._step, is_bad
            return fault
        self._suspects.was_repaired = True
        self._suspects.close(Event.REPAIRED)
        return None

    def _spoiled(self, optimizer: Optimizer, parameters: list[Any], may_be: bool) -> Fault | None:
        bad = [each for each in parameters if _has_bad_gradients([each])] if may_be else []
        if not bad:
            return None
        self._course.see(Event.BAD_PASS)
        return self._fault_of_update(optimizer, bad, bool(self.passes))

    def _with_other_ranks(self, fault: Fault | None, is_spike: bool) -> tuple[Fault | None, bool]:
        ranks = self.decider.ranks
        if ranks is None or not ranks.shares_alarms:
            return fault, is_spike
        own = Trouble.SPIKE if is_spike else Trouble.NONE
        if fault or self._skip_is_asked:
            own = Trouble.BAD_STEP
        worst = ranks.worst(Trouble.BAD_WEIGHTS if self._ruined else own, self._step)
        if worst is None:
            self.decider.refuse("the ranks do not update their weights in step with each other")
            return fault, False
        self._skip_is_asked = False  # the policy decides, as it does on the other ranks
        if worst is Trouble.BAD_WEIGHTS:
            self._course.see(Event.BAD_WEIGHTS)
        if worst >= Trouble.BAD_STEP and fault is None:
            fault = Fault(self._step, case=Case(outcomes.on_another_rank(self._step)))
        return fault, worst is Trouble.SPIKE

    def _resolve(
        self,
        fault: Fault,
        optimizer: Optimizer | None,
        everyone: Sequence[Optimizer],
    ) -> None:
        """Applies the policy. With no `optimizer`, a scaler has already left the update out."""
        self._suspects.diagnose(fault)
        decision, outcome = self._verdict(fault, optimizer, everyone)
        # A rank that alone has seen the fault cannot skip, but can put its buffers back.
        restores = decision != "continue" or (self._acts and outcome is Outcome.APPLIED_BY_RANKS)
        details = self._settle_buffers(fault, restores)
        if decision == "stop":
            why = self._course.hopeless(fault.step)
            self._suspects.close(Event.DROPPED)
            try:
                self.decider.stop(fault, self._trainees.models, everyone, why, *details)
            finally:
                SkippedUpdate(everyone).end()  # the job may catch the error and go on
        if decision == "skip":
            self._count_skip()
        is_applied = decision == "continue" and optimizer is not None
        action: Action = "continued" if is_applied else "skipped"
        text = outcome.value if optimizer else Outcome.DROPPED_BY_SCALER.value
        self._reporter.send(fault, action, text, *details)
        if decision == "skip" and optimizer is not None:
            self._skip(optimizer)
        self._suspects.close(Event.APPLIED if is_applied else Event.DROPPED)

    def _verdict(
        self,
        fault: Fault,
        optimizer: Optimizer | None,
        everyone: Sequence[Optimizer],
    ) -> Verdict:
        if ranks := self.decider.ranks:
            is_in_gradients = fault.sighting is None or fault.sighting.alarm.has_bad_gradients
            is_shared = ranks.shares_alarms or (self.decider.is_replicated and is_in_gradients)
            if (optimizer is None or not is_shared) and (self._acts or not is_in_gradients):
                return Verdict("continue", Outcome.APPLIED_BY_RANKS)  # the others have seen nothing
        if self._skip_is_asked:
            return Verdict("skip", Outcome.SKIPPED)
        weights = parameters_of(self._trainees.trainers(everyone)) if self._acts else []
        if self._trainees.bad_weights(weights):  # then skipping is no help
            self._course.see(Event.BAD_WEIGHTS)
        return self.decider.decide(fault, self._trainees.models)

    def _settle_buffers(self, fault: Fault | None, restores: bool) -> list[str]:
        """Returns a sentence about those that the fault has spoiled, if it has any."""
        spoiled = self._lookout.spoiled_buffers() if fault else []
        for state in self._lookout.loose_state.values() if restores else ():
            state.restore()
        for buffers in self._lookout.buffers.values():
            if restores:
                buffers.restore()
            else:
                buffers.known_bad.update(spoiled)
        return [outcomes.buffers_text(spoiled, restores)] if spoiled else []

    def _count_skip(self) -> None:
        self._has_left_out = True
        self.decider.count_skip(self._step)

    def _skip(self, optimizer: Optimizer) -> None:
        self._skipping.add(optimizer)
        self._is_skipping_step, self.has_run = True, False
        self._skipped = self._skipped or SkippedUpdate([optimizer])
        self._settle_buffers(None, restores=True)

    def after(self, optimizer: Optimizer, everyone: Sequence[Optimizer]) -> None:
        course, ledger = self._course, self._reporter.ledger
        skipped, self._skipped = self._skipped, None
        was_checked, self.passes = bool(self.passes), 0
        self.follow_backward = was_checked
        ledger.checked(self._step)
        self._trainees.updated(optimizer)
        with_gradients = self._lookout.with_gradients if was_checked and len(everyone) == 1 else []
        self._lookout.with_gradients = []
        if skipped is not None:
            skipped.end()
            return
        state, was_ruined = course.state, optimizer in self._ruined
        # An update touches only the weights that have gradients.
        weights = (not was_ruined and with_gradients) or parameters_of([optimizer])
        is_routine = state is State.HEALTHY and weights is with_gradients
        is_bounded = self._bounds.vouch_for(optimizer, weights if is_routine else ())
        norm = 0.0 if is_bounded else sum(read(total_norms(weights)))
        self._bounds.weights_read(norm)
        bad = [] if math.isfinite(norm) else self._trainees.bad_weights(weights)
        if not bad:
            self._ruined.discard(optimizer)
            self._has_updated = True
            if was_ruined or state is State.HARMED or not self._ruined:
                course.see(Event.GOOD_WEIGHTS)
            return
        self._ruined.add(optimizer)
        course.see(Event.BAD_WEIGHTS)
        if state is State.HARMED and ledger.latest:
            ledger.latest.spoiled_weights(self._step)
            self._reporter.send_coverage(now=True)
        elif state in (State.HEALTHY, State.SUSPECT) and not was_ruined:
            fault, ranks = self._fault_of_update(optimizer, bad, was_checked), self.decider.ranks
            # Ranks that share their alarms hear of it, and stop, in their next update.
            if self._acts and not (ranks and ranks.shares_alarms):
                self.decider.stop(fault, self._trainees.models, everyone, Hopeless.BAD_UPDATE)
            self._reporter.send(fault, "continued", "")

    def _fault_of_update(self, optimizer: Optimizer, bad: list[Tensor], was_checked: bool) -> Fault:
        latest = self._reporter.ledger.latest
        if latest is not None and latest.finding.step == self._step:  # it began in an output
            return Fault(self._step, case=Case(latest.finding), reported=latest, is_sent=True)
        models, in_group = self._trainees.models, self.decider.ranks is not None
        case = diagnose_update(
            self._step, optimizer, bad, models, was_checked=was_checked, in_group=in_group
        )
        return Fault(self._step, case=case)

    def end_step(self) -> None:
        if self._has_updated and not self._has_left_out:
            self._course.count_good_update()
        self._has_left_out = self._has_updated = self._is_skipping_step = False
        self.passes = 0

    # Steps that never reach an optimizer

    def scaler_skipped(self, everyone: Sequence[Optimizer]) -> None:
        self._suspects.read([])
        fault = self._suspects.current
        if fault is not None and fault.sighting and fault.sighting.alarm.pass_ == "forward":
            self._count_scaler_skip()
            self._resolve(fault, None, everyone)
        elif fault is not None:
            self._dropped(fault, everyone, by_scaler=True)

    def notice_dropped(self, everyone: Sequence[Optimizer], before_pass: int) -> None:
        """The job may have thrown away the gradients of a suspect that came before that pass."""
        fault = self._suspects.current
        if fault is None or fault.sighting is None or fault.sighting.backward is None:
            return
        is_earlier = fault.sighting.computation.micro_batch < before_pass or fault.step < self._step
        alarm = fault.sighting.alarm
        were_bad = is_earlier and alarm.has_bad_gradients and not alarm.is_in_other_shards
        if were_bad and not _has_bad_gradients(fault.sighting.backward.parameters):
            self._dropped(fault, everyone, by_scaler=self._suspects.may_be_scaled(fault))

    def _dropped(self, fault: Fault, everyone: Sequence[Optimizer], *, by_scaler: bool) -> None:
        """A scaler's skips are no fault until they persist."""
        persists = self._count_scaler_skip() if by_scaler else []
        if persists and self._has_told_of_scaler:
            fault.is_diagnosed, fault.reported = True, self._reporter.ledger.latest
        self._has_told_of_scaler = bool(persists)
        if persists or not by_scaler:
            self._suspects.diagnose(fault)
        self._suspects.close(Event.DROPPED)
        if persists and self._acts:
            self.decider.stop(fault, self._trainees.models, everyone, None, *persists)
        if persists or not by_scaler:
            restores = self._acts and bool(self._lookout.spoiled_buffers())
            outcome = Outcome.DROPPED_BY_SCALER if by_scaler else Outcome.DROPPED_BY_JOB
            details = [*persists, *self._settle_buffers(fault, restores)]
            self._reporter.send(fault, "skipped", outcome.value, *details)

    def _count_scaler_skip(self) -> list[str]:
        """Returns a sentence once the scaler has shown that it cannot help."""
        scaler = self.scaler() if self.scaler else None
        scale = scaler.get_scale() if scaler else None
        self._has_left_out = True
        return self.decider.count_scaler_skip(self._step, scale)

    def given_up(self) -> None:
        """The job has left a bad loss out by itself, but not what that did to its buffers."""
        if self._acts and self._lookout.spoiled_buffers():
            self._settle_buffers(None, restores=True)

    def resolve_without_optimizer(self, fault: Fault) -> None:
        """Nothing tells when such a job updates its weights, so nothing can be skipped."""
        self._suspects.diagnose(fault)
        if self._acts:
            self.decider.refuse("the job updates its weights without a torch.optim optimizer")
        self._reporter.send(fault, "continued", "", *self._settle_buffers(fault, restores=False))
        self._suspects.are_stale = True
        self._suspects.close(Event.BAD_WEIGHTS)  # until they are seen to be good


def _has_bad_gradients(parameters: Sequence[Any]) -> bool:
    return any(map(badness, gradients_of(parameters)))
