"""Follows a job through its steps: takes what the lookout sees through the policy's states.

A bad pass makes the step a suspect. It is diagnosed at once, while the state that a replay needs is
fresh, unless a loss scaler or the job's own code is likely to deal with it. It is reported when its
fate is known: at the update, or when the job drops it, moves on or ends.

Everything runs in the job's threads, under one lock. No other trap is ever called under it.
"""

import math
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._core.finding import Action, Skipped
from ..._core.notes import NoteKind
from ..._core.policies import Policy
from ..._diagnose import outcomes
from ..._diagnose.blame import Kind
from ..._diagnose.outcomes import Outcome
from ..._diagnose.policy import Course, Event, Hopeless, State
from ..._diagnose.record import LOSS, Scope
from ..._publish import SyncPublisher
from .. import _compat
from .._sites import Model, takes_hooks
from . import _checks as checks
from . import _rescue as rescue
from ._checks import badness
from ._decider import Decider
from ._diagnosis import Alarm, diagnose_update
from ._evidence import Case, unread
from ._lookout import (
    MOST_UNREAD_PASSES,
    BackwardPass,
    Computation,
    Lookout,
    Output,
    Sighting,
    given_up,
    loss_of,
)
from ._ranks import Alarm as RankAlarm
from ._reporter import Fault, Reporter
from ._rescue import SkippedUpdate, gradients_of, parameters_of
from ._state import Buffers
from ._tape import Entry, held_by
from ._thread import Habits, Thread

# The errors that a NaN is known to cause. Others, such as running out of memory, get no replay.
_ABOUT_NAN = re.compile(r"(?i)\bnans?\b|\binf\b|finite|invalid values|between 0 and 1|definite")


class Trap:
    """`models` is its session's own list."""

    def __init__(
        self,
        publisher: SyncPublisher,
        models: list[Model],
        policy: Policy,
        keep_bytes: int,
        start_step: int,
        thread: Callable[[], Thread],
    ) -> None:
        self._thread = thread
        self.lock = threading.RLock()
        self.keep_bytes = keep_bytes
        self.course = Course(policy)
        self.lookout = Lookout()
        self.reporter = Reporter(publisher, self.lookout, self.course, start_step)
        self.decider = Decider(publisher, self.course, self.reporter)
        self.skip_is_asked = False
        self._publisher, self._models = publisher, models
        self._habits: weakref.WeakKeyDictionary[Any, Habits] = weakref.WeakKeyDictionary()
        self._suspect: Fault | None = None
        self._called: dict[Model, None] = {}  # since the last backward pass
        self._callers: weakref.WeakSet[Thread] = weakref.WeakSet()  # in this step
        self._trained: dict[Model, None] = {}  # in this step
        self._owners: weakref.WeakKeyDictionary[Optimizer, set[Model]] = weakref.WeakKeyDictionary()
        self._met: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._masked: set[int] = set()  # the ids of weights that hold infinities on purpose
        self._passes = 0
        self._was_repaired = self._uses_float16 = self._has_told_of_skips = False
        self._scaler: Any = None
        # In this step: whether no update has been left out, and whether one has been made.
        self._is_flawless, self._has_updated = True, False
        self._ruined: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._unscaled: Tensor | None = None
        # While a step is being skipped: the optimizers that have had their turn.
        self._skipping: weakref.WeakSet[Optimizer] | None = None
        self._skipped: SkippedUpdate | None = None
        self.decider.follow_group()
        self.decider.show()
        self.reporter.send_coverage(now=True)

    @property
    def _step(self) -> int:
        return self._publisher.current_step

    def was_called(self, thread: Thread, models: Sequence[Model]) -> None:
        """With gradients."""
        self._called |= dict.fromkeys(models)
        self._callers.add(thread)

    def was_called_by(self, thread: Thread) -> bool:
        return thread in self._callers

    def owns(self, optimizer: Optimizer) -> bool:
        return bool(self._models_of(optimizer))

    def habits_of(self, function: Any) -> Habits:
        if function not in self._habits:
            self._habits[function] = Habits()
        return self._habits[function]

    def models_changed(self, added: Model | None) -> None:
        self._owners.clear()
        for table in (self.lookout.buffers, self._called, self._trained, self.reporter.first_steps):
            for model in table.keys() - self._models:
                del table[model]
        if added is not None and self.reporter.ledger.trained:
            self.reporter.first_steps[added] = self._step
            self.reporter.ledger.forget_causes()

    def ask_to_skip(self) -> str | None:
        """From a pause's prompt. Returns a refusal, or None."""
        ranks = self.decider.ranks
        if ranks is not None and not ranks.shares_alarms:
            return "the other ranks would not know of it; use the policy `pause` or `skip`"
        refusal = self.decider.refusal("skip")
        self.skip_is_asked = refusal is None
        return refusal

    # The forward pass

    def before_call(self, thread: Thread, function: Any, models: Sequence[Model]) -> None:
        pending = [
            e for e in self.lookout.outputs if e.thread is thread and e.entry.function is function
        ]
        if thread.recorder.tested and any(each.entry.modes.grad for each in pending):
            self._judge_given_up(thread)
        elif any(
            not e.entry.modes.grad and e.entry.site and not e.entry.site.is_model for e in pending
        ):
            self._read(pending)
        is_training = torch.is_grad_enabled() or getattr(function, "training", False)
        if not is_training and not self._called and self._suspect is None:
            if function in thread.evaluated:
                thread.tape.clear()
                thread.evaluated.clear()
            thread.evaluated.add(function)
        if torch.is_grad_enabled():
            self.was_called(thread, models)
        for model in models if is_training else ():
            if model.buffered:
                buffers = self.lookout.buffers.setdefault(model, Buffers())
                if not buffers.is_current:
                    buffers.save(model, every_one=self.course.policy != "continue")
        if is_training:
            self.decider.follow_group()
        thread.tape.keep_bytes = self.keep_bytes

    def after_call(
        self, thread: Thread, entry: Entry, output: Any, error: BaseException | None
    ) -> None:
        if error is not None:
            self._judge_error(thread, entry, error)
            return
        self._uses_float16 |= any(dtype is torch.float16 for _, dtype in entry.modes.autocast)
        self.lookout.see_output(self._step, thread, entry, self.habits_of(entry.function), output)
        if due := self.lookout.due_outputs(thread):
            self._read(due)

    def _judge_error(self, thread: Thread, entry: Entry, error: BaseException) -> None:
        if _is_device_assert(error):
            self._report_device_assert(entry)
        elif isinstance(error, Exception) and _ABOUT_NAN.search(str(error)):
            computation = Computation(thread, [], entry, log=list(thread.tape.log))
            self._report_alone(Sighting(Alarm(self._step, has_raised=True), computation))

    def _report_device_assert(self, entry: Entry | None) -> None:
        scope = entry.site.blamed() if entry and entry.site else Scope(LOSS)
        held = held_by([entry] if entry else [])
        inputs = tuple(unread(each.name, each.tensor) for each in held if each.tensor is not None)
        finding = outcomes.device_assert(self._step, scope, entry.line if entry else None, inputs)
        self.reporter.send(Fault(self._step, case=Case(finding)), "continued", "")

    def _judge_given_up(self, thread: Thread) -> None:
        if sighting := given_up(self._step, thread):
            self.lookout.outputs = [
                each for each in self.lookout.outputs if each.thread is not thread
            ]
            self._report_alone(sighting, Outcome.DROPPED_BY_JOB)

    def _report_alone(self, sighting: Sighting, outcome: Outcome = Outcome.NO_UPDATE) -> None:
        """A fault that no update follows."""
        if not self._is_still_ruined():
            fault = Fault(sighting.alarm.step, sighting)
            self._diagnose(fault)
            # Its own rank reports a real one. A pipeline tries its stages on `torch.empty`.
            if fault.case is not None and fault.case.finding.cause == Kind.RECEIVED:
                return
            action: Action = "skipped" if outcome is Outcome.DROPPED_BY_JOB else "continued"
            self.reporter.send(fault, action, outcome.value)

    def _diagnose(self, fault: Fault) -> None:
        for model in self._models if not fault.is_diagnosed else ():
            self._publisher.declare(model.scan())
        self.reporter.diagnose(fault, self._models, self._thread())
        if fault.case is not None and fault.case.finding.reproduced is False:
            for habits in self._habits.values():
                habits.is_probed = True

    # The backward pass

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        self._scaler = weakref.ref(scaler)
        self._unscaled = loss if isinstance(loss, Tensor) else None

    def before_backward(self, thread: Thread) -> None:
        thread.recorder.tested.clear()
        suspect = self._suspect
        backward = suspect.sighting.backward if suspect and suspect.sighting else None
        if suspect and backward and suspect.sighting.alarm.has_bad_gradients:  # type: ignore[union-attr]
            if not any(map(badness, gradients_of(backward.parameters))):
                self._dropped(suspect, by_scaler=self._may_be_scaled(suspect))

    def after_backward(
        self, computation: Computation, roots: Sequence[Any], optimizers: Sequence[Optimizer]
    ) -> None:
        thread, models = computation.thread, list(self._trained | self._called or self._models)
        self._trained |= dict.fromkeys(models)
        self._called = {}
        trainers = [each for each in optimizers if self._trains(each, models)]
        if trainers:
            parameters = parameters_of(trainers)
        else:
            every = (each.get() for model in models for each in model.parameters())
            parameters = [each for each in every if takes_hooks(each)]
        sent = []
        if self.decider.ranks is not None and not self.decider.is_replicated:
            given = held_by(entry for entry in computation.entries() if entry.site)
            sent = [
                h.tensor
                for h in given
                if h.tensor is not None and h.requires_grad and h.tensor.requires_grad
            ]
        buffers = {
            n: t
            for each in self.lookout.buffers.values()
            if each.is_current
            for n, t in each.to_check().items()
        }
        unscaled, self._unscaled = self._unscaled, None
        computation.micro_batch, self._passes = self._passes, self._passes + 1
        loss = loss_of(roots if unscaled is None else [unscaled])
        backward = BackwardPass(
            self._step,
            computation,
            parameters,
            sent,
            loss,
            unscaled is not None,
            thread.gradient_probes,
            buffers,
        )
        self.lookout.see_backward(backward)
        self.reporter.ledger.trained = True
        self._skipping = self._skipping if self._skipping and len(optimizers) > 1 else None
        will_update = any(each in self._met for each in trainers)
        unread = len(self.lookout.passes)
        if (
            not will_update
            or checks.reads_are_free(backward.scalars)
            or unread > MOST_UNREAD_PASSES
        ):
            self._read([each for each in self.lookout.outputs if each.thread is thread])
        suspect = self._suspect
        if suspect is not None and not trainers and not self._may_be_scaled(suspect):
            self._resolve_without_optimizer(suspect)

    def _trains(self, optimizer: Optimizer, models: Sequence[Model]) -> bool:
        """Also true of one that has only parameters outside the models."""
        owners = self._models_of(optimizer)
        return not owners or not owners.isdisjoint(models)

    def _models_of(self, optimizer: Optimizer) -> set[Model]:
        if optimizer not in self._owners:
            ids = set(map(id, parameters_of([optimizer])))
            owners = {
                m for m in self._models if any(id(each.get()) in ids for each in m.parameters())
            }
            # Sharding keeps other objects in the modules during a step.
            self._owners[optimizer] = owners | {m for m in self._models if m.is_sharded}
        return self._owners[optimizer]

    def _read(self, outputs: list[Output], extra: Sequence[Tensor] = ()) -> list[float]:
        steps = {each.step for each in (*outputs, *self.lookout.passes)}
        last = outputs[-1].entry if outputs else None
        try:
            sightings, numbers = self.lookout.read(outputs, extra)
        except RuntimeError as error:
            if not _is_device_assert(error):
                raise
            self._report_device_assert(last)
            return []
        for step in steps:
            self.reporter.ledger.checked(step)
        has_bad_pass = any(each.backward for each in sightings)
        for sighting in sightings:
            if sighting.backward is not None:
                self._see_bad_pass(sighting)
            elif not has_bad_pass:
                self._report_alone(sighting)
        self.reporter.send_coverage()
        return numbers

    def _see_bad_pass(self, sighting: Sighting) -> None:
        earlier = self._suspect
        # A bad loss is more than the overflow that a scaler expects.
        if earlier is not None and not (
            self._may_be_scaled(earlier) and sighting.alarm.pass_ == "forward"
        ):
            return
        if self._is_still_ruined() and self.course.policy == "continue":
            return
        self._suspect = fault = Fault(sighting.alarm.step, sighting)
        self.course.see(Event.BAD_PASS)
        is_expected = self._may_be_scaled(fault) or (
            self._was_repaired and sighting.alarm.pass_ == "backward"
        )
        if not is_expected:
            self._diagnose(fault)

    def _may_be_scaled(self, fault: Fault) -> bool:
        """Some libraries scale the loss themselves, and then only float16 gives them away."""
        sighting = fault.sighting
        if sighting is None or sighting.backward is None or sighting.alarm.pass_ == "forward":
            return False
        has_halves = any(each.dtype is torch.float16 for each in sighting.backward.parameters)
        return sighting.backward.is_scaled or self._uses_float16 or has_halves

    def _is_still_ruined(self) -> bool:
        """The job may have loaded a checkpoint, or gone on to another model."""
        if self.course.state is State.RUINED:
            models = self._called or self._trained or self._models
            weights = (each.get() for model in models for each in model.parameters())
            if not rescue.bad_weights((each for each in weights if each is not None), self._masked):
                self.course.see(Event.GOOD_WEIGHTS)
        return self.course.state is State.RUINED

    # The update

    def before_update(
        self, thread: Thread, optimizer: Optimizer, optimizers: Sequence[Optimizer]
    ) -> None:
        decider, course = self.decider, self.course
        parameters = parameters_of([optimizer])
        if optimizer not in self._met:
            self._meet(optimizer, parameters)
        decider.begin_update()
        if self._skipping is not None and (optimizer not in self._skipping or not self._passes):
            self._skip(optimizer)
            return
        self._skipping = None
        # Code between the backward pass and the update may spoil gradients too.
        acts = course.policy != "continue"
        extra = checks.total_norms(gradients_of(parameters)) if acts else []
        norms = self._read(
            [
                each
                for each in self.lookout.outputs
                if each.thread is thread and not each.entry.modes.grad
            ],
            extra,
        )
        fault = self._confirm(
            thread, optimizer, optimizers, is_spoiled=not math.isfinite(sum(norms))
        )
        device = _compat.local_shard(parameters[0]).device if parameters else torch.device("cpu")
        ranks = decider.ranks
        if ranks is not None and ranks.shares_alarms:
            own = RankAlarm.BAD_STEP if fault or self.skip_is_asked else RankAlarm.NONE
            worst = ranks.worst(
                RankAlarm.BAD_WEIGHTS if course.state is State.RUINED else own, device
            )
            if worst is RankAlarm.BAD_WEIGHTS:
                course.see(Event.BAD_WEIGHTS)
            if worst and fault is None:
                fault = Fault(self._step, case=Case(outcomes.on_another_rank(self._step)))
        if fault is not None:
            self._resolve(fault, optimizer, optimizers, device)
        elif self.skip_is_asked:
            self._count_skip()
            self._skip(optimizer)
        self.skip_is_asked = False

    def _meet(self, optimizer: Optimizer, parameters: list[Any]) -> None:
        self._met.add(optimizer)
        self._owners.pop(optimizer, None)
        self.decider.follow_group()
        self.decider.meet(optimizer, list(self._models_of(optimizer)))
        if not math.isfinite(sum(checks.read(checks.total_norms(parameters)))):
            self._masked.update(
                id(each) for each in parameters if badness(each) and not badness(each).nan
            )

    def _confirm(
        self,
        thread: Thread,
        optimizer: Optimizer,
        optimizers: Sequence[Optimizer],
        is_spoiled: bool,
    ) -> Fault | None:
        """The fault that this update would let in, if there still is one."""
        fault = self._suspect
        # A fused optimizer is called even when its scaler has found an overflow, and does nothing.
        found_inf = getattr(optimizer, "found_inf", None)
        if (fault or is_spoiled) and found_inf is not None and bool(found_inf):
            self.scaler_skipped(optimizers)
            self._skipped = SkippedUpdate([])
            return None
        if fault is None or fault.sighting is None or fault.sighting.backward is None:
            bad = [
                p
                for p in parameters_of([optimizer])
                if is_spoiled and p.grad is not None and badness(p.grad)
            ]
            if not bad:
                return None
            self.course.see(Event.BAD_PASS)
            return Fault(self._step, case=self._diagnose_update(optimizer, bad))
        alarm, _, backward = fault.sighting
        assert backward is not None
        fault.step = self._step
        is_bad = any(map(badness, gradients_of(backward.parameters)))
        if (
            is_bad
            and alarm.pass_ == "backward"
            and not any(map(badness, gradients_of(parameters_of([optimizer]))))
        ):
            # They are another optimizer's, and may be left over from an update that it has dropped.
            if not (fault.case and fault.case.finding.reproduced) or self._may_be_scaled(fault):
                return None
        if is_bad or alarm.pass_ == "forward" or any(map(badness, gradients_of(backward.sent))):
            alarm.has_bad_gradients = is_bad
            return fault
        self._was_repaired = True
        self._close(Event.REPAIRED)
        return None

    def _resolve(
        self,
        fault: Fault,
        optimizer: Optimizer | None,
        optimizers: Sequence[Optimizer],
        device: torch.device,
    ) -> None:
        """Applies the policy. With no `optimizer`, a scaler has already left the update out."""
        self._diagnose(fault)
        alarm = fault.sighting.alarm if fault.sighting else None
        decider, ranks = self.decider, self.decider.ranks
        # The other ranks have seen nothing, and go on.
        is_local = ranks is not None and (
            optimizer is None or not (ranks.shares_alarms or not alarm or alarm.has_bad_gradients)
        )
        if is_local:
            decision, outcome = "continue", Outcome.APPLIED_BY_RANKS
        elif self.skip_is_asked:
            decision, outcome = "skip", Outcome.SKIPPED
        else:
            if self.course.policy != "continue":
                self._check_weights_before(optimizers)
            decision, outcome = decider.decide(fault, self._models, device)
        restores = decision != "continue" or (is_local and self.course.policy != "continue")
        details = self._settle_buffers(alarm.buffers if alarm else (), restores)
        if decision == "stop":
            why = self.course.hopeless(fault.step)
            self._close(Event.DROPPED)
            try:
                decider.stop(fault, self._models, optimizers, why, *details)
            finally:
                SkippedUpdate(optimizers)  # the job may catch the error and go on
        if decision == "skip":
            self._count_skip()
        if optimizer is None:
            self.reporter.send(fault, "skipped", Outcome.DROPPED_BY_SCALER.value, *details)
        else:
            self.reporter.send(
                fault, "skipped" if decision == "skip" else "continued", outcome.value, *details
            )
        if decision == "skip" and optimizer is not None:
            self._skip(optimizer)
        self._close(Event.APPLIED if decision == "continue" and optimizer else Event.DROPPED)

    def _check_weights_before(self, optimizers: Sequence[Optimizer]) -> None:
        """Skipping is no help against weights that were bad from the start."""
        trained = [each for each in optimizers if self._trains(each, list(self._trained))]
        if rescue.bad_weights(parameters_of(trained), self._masked):
            self.course.see(Event.BAD_WEIGHTS)

    def _settle_buffers(self, spoiled: Sequence[str], restores: bool) -> list[str]:
        for buffers in self.lookout.buffers.values():
            if restores:
                buffers.restore()
            else:
                buffers.known_bad.update(spoiled)
        return [outcomes.buffers_text(spoiled, restores)] if spoiled else []

    def _resolve_without_optimizer(self, fault: Fault) -> None:
        """Nothing tells when such a job updates its weights, so nothing can be skipped."""
        self._diagnose(fault)
        spoiled = fault.sighting.alarm.buffers if fault.sighting else ()
        if self.course.policy != "continue":
            self.decider.refuse("the job updates its weights without a torch.optim optimizer")
        self.reporter.send(fault, "continued", "", *self._settle_buffers(spoiled, False))
        self._close(Event.BAD_WEIGHTS)  # until they are seen to be good

    def _count_skip(self) -> None:
        self.course.count_skip(self._step)
        self._is_flawless = False
        self.decider.show()
        self._publisher.note(
            NoteKind.SKIPPED, Skipped(self.course.skips_in_a_row, by="policy").to_json()
        )

    def _skip(self, optimizer: Optimizer) -> None:
        self._skipping = self._skipping or weakref.WeakSet()
        self._skipping.add(optimizer)
        self._skipped = self._skipped or SkippedUpdate([optimizer])
        self._settle_buffers((), restores=True)

    def scaler_skipped(self, optimizers: Sequence[Optimizer]) -> None:
        self._read([])
        fault = self._suspect
        if fault is not None and fault.sighting and fault.sighting.alarm.pass_ == "forward":
            self._note_scaler_skip()
            self._resolve(fault, None, optimizers, torch.device("cpu"))
        elif fault is not None:
            self._dropped(fault, by_scaler=True, optimizers=optimizers)

    def _note_scaler_skip(self) -> str:
        """Returns a sentence once the scaler has shown that it cannot help."""
        scaler = self._scaler and self._scaler()
        scale = scaler.get_scale() if scaler else None
        is_exhausted, self._is_flawless = self.course.count_scaler_skip(scale), False
        in_a_row = self.course.scaler_skips_in_a_row
        self._publisher.note(NoteKind.SKIPPED, Skipped(in_a_row, scale).to_json())
        return outcomes.scaler_text(in_a_row, scale) if is_exhausted else ""

    def _dropped(self, fault: Fault, by_scaler: bool, optimizers: Sequence[Optimizer] = ()) -> None:
        """The job has thrown the bad gradients away by itself."""
        persists = self._note_scaler_skip() if by_scaler else ""
        if persists and self._has_told_of_skips:
            fault.is_diagnosed, fault.reported = True, self.reporter.ledger.latest
        self._has_told_of_skips = bool(persists)
        if persists or not by_scaler:
            self._diagnose(fault)
            spoiled = fault.sighting.alarm.buffers if fault.sighting else ()
            details = [
                *filter(None, [persists]),
                *self._settle_buffers(spoiled, self.course.policy != "continue" and bool(spoiled)),
            ]
            if persists and self.course.policy != "continue":
                self._close(Event.DROPPED)
                self.decider.stop(fault, self._models, optimizers, None, *details)
            outcome = Outcome.DROPPED_BY_SCALER if by_scaler else Outcome.DROPPED_BY_JOB
            self.reporter.send(fault, "skipped", outcome.value, *details)
        self._close(Event.DROPPED)

    def _close(self, event: Event) -> None:
        fault, self._suspect = self._suspect, None
        if fault and fault.sighting and fault.sighting.alarm.gradient_probes:
            fault.sighting.alarm.gradient_probes.release()
        self.course.see(event)

    def after_update(self, optimizer: Optimizer, optimizers: Sequence[Optimizer]) -> None:
        course, skipped, self._skipped = self.course, self._skipped, None
        was_checked, self._passes = bool(self._passes), 0
        self.reporter.ledger.checked(self._step)
        if skipped is not None:
            skipped.end()
            return
        parameters = parameters_of([optimizer])
        # An update touches only those with gradients, but one that had none may be bad still.
        if course.state is not State.RUINED:
            parameters = [each for each in parameters if each.grad is not None] or parameters
        is_finite = math.isfinite(sum(checks.read(checks.total_norms(parameters))))
        bad = [] if is_finite else rescue.bad_weights(parameters, self._masked)
        state, was_ruined = course.state, optimizer in self._ruined
        if not bad:
            self._ruined.discard(optimizer)
            self._has_updated = True
            if was_ruined or state is State.HARMED or not self._ruined:
                course.see(Event.GOOD_WEIGHTS)
            return
        self._ruined.add(optimizer)
        course.see(Event.BAD_WEIGHTS)
        if state is State.HARMED and self.reporter.ledger.latest:
            self.reporter.ledger.latest.spoiled_weights(self._step)
            self.reporter.send_coverage(now=True)
        elif state in (State.HEALTHY, State.SUSPECT) and not was_ruined:
            fault = Fault(self._step, case=self._diagnose_update(optimizer, bad, was_checked))
            ranks = self.decider.ranks
            # Ranks that share their alarms hear of it, and stop, in their next update.
            if course.policy != "continue" and not (ranks and ranks.shares_alarms):
                self.decider.stop(fault, self._models, optimizers, Hopeless.BAD_UPDATE)
            self.reporter.send(fault, "continued", "")

    def _diagnose_update(
        self, optimizer: Optimizer, bad: list[Tensor], was_checked: bool = True
    ) -> Case:
        in_group = self.decider.ranks is not None
        return diagnose_update(
            self._step, optimizer, bad, self._models, was_checked=was_checked, in_group=in_group
        )

    # Between steps

    def end_step(self, thread: Thread) -> None:
        if self._suspect is not None or self.lookout.passes:
            self.settle(thread)
            if self._suspect is not None:  # its weights were updated in some way that we do not see
                self._close(
                    Event.DROPPED if self._may_be_scaled(self._suspect) else Event.BAD_WEIGHTS
                )
        for buffers in self.lookout.buffers.values():
            buffers.is_current = False
        self._trained, self._called, self._passes = {}, {}, 0
        self._callers.discard(thread)
        if self._is_flawless and self._has_updated:
            self.course.count_good_update()
        self._is_flawless, self._has_updated = True, False

    def settle(self, thread: Thread, is_ending: bool = False) -> None:
        """Reports all that is known. Another thread's step cannot be replayed while it runs on."""
        if thread.entry is not None or thread.replay is not None or _compat.in_backward():
            return
        if any(e.thread is thread and e.entry.modes.grad for e in self.lookout.outputs):
            self._judge_given_up(thread)
        threads = {each.computation.thread for each in self.lookout.passes}
        own = all(each is thread or each.has_ended for each in threads)
        if own or is_ending:
            self._read(
                [
                    e
                    for e in self.lookout.outputs
                    if e.thread is thread or is_ending or e.thread.has_ended
                ]
            )
        fault = self._suspect
        if fault and fault.sighting and not fault.is_sent and not self._may_be_scaled(fault):
            if fault.is_diagnosed or fault.sighting.computation.thread is thread or is_ending:
                self._diagnose(fault)
                self.reporter.send(fault, "continued", "")

    def finish(self, thread: Thread) -> None:
        try:
            self.settle(thread, is_ending=True)
        finally:
            self.reporter.send_coverage(final=True)
            self.decider.leave_group()
            self._publisher.adapter.set_trap_status(None, self.course.skipped)


def _is_device_assert(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "device-side assert" in str(error)
