"""The trap and the vitals of a framework whose adapter sees each step as a whole.

- Of every step that it has begun, the adapter says that it was `healthy` or that it `failed`, in
  the order of the steps. While the trap does not act, that may be some steps late.
- Only `Stopped` is raised. An adapter's callback that fails costs the all-clear, and nothing else.
"""

import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from .._core import frameworks
from .._core import vitals as series
from .._core.finding import Action
from .._core.notes import NoteKind
from .._core.policies import Policy, TrapRequest
from .._diagnose import outcomes
from .._diagnose.outcomes import Outcome
from .._diagnose.policy import Course, Event, State
from .._diagnose.record import LOSS, Scope
from .._diagnose.symptoms import wording
from .._diagnose.symptoms.samples import Layer, Sample, Weight
from .._launch.settings import Settings
from .._publish import SyncPublisher
from . import guard
from .batches import keep_batch
from .cases import Case, unexplained
from .decider import Decider, Verdict, save_file
from .guard import log, log_failure, never_raises
from .historian import Historian
from .reporter import RUN_UP_STEPS, Fault, Reporter
from .sharing import Share, launch
from .steps import Failure, Readings


class Driver:
    """Get one from `driver_of` or `driver_for_run`."""

    def __init__(self, publisher: SyncPublisher, framework: str) -> None:
        self.publisher = publisher
        self.wants_sample = False  # whether the step that has begun is to be given to `sample`
        self._share = Share(publisher, framework)
        self._lock = threading.RLock()
        self._course = Course("continue")
        self._reporter = Reporter(self._share, self._course, publisher.current_step)
        self._decider = Decider(self._course, self._reporter)
        self._historian: Historian | None = None
        self._is_on = self._was_on = self._skip_is_asked = False
        self._request: TrapRequest | None = None
        self._settlers: dict[Callable[[], object], None] = {}
        self._is_advancing = False
        self._obstacle = ""
        self._scaler_remarks: list[str] = []
        self._notices: set[str] = set()
        self._run_up: dict[int, dict[str, deque[tuple[int, float]]]] = {}
        self._sample_is_due = True
        self._sampled_step: int | None = None
        publisher.add_barrier(self._settle)
        publisher.adapter.on_close(self.finish)
        publisher.adapter.on_trap_request(self._answer, framework)

    def configure(
        self,
        policy: Policy | None,
        *,
        vitals: bool = False,
        skip_spikes: bool = False,
        mute: Iterable[str] = (),
    ) -> Self:
        """A policy sets the trap. Skipping spikes takes one that acts, and vitals."""
        if skip_spikes and (policy or self.policy) in (None, "continue"):
            policy = "skip"
        if (vitals or skip_spikes) and self._historian is None:
            self._historian = Historian(self._share)
        if self._historian is not None:
            self._historian.mute(mute)
        self._decider.skips_spikes |= skip_spikes
        if policy is not None:
            self._set_trap(policy)
        return self

    def save_in(self, directory: str | None) -> None:
        """Where a stopped job saves its state, in place of the working directory."""
        self._decider.directory = directory

    @property
    def policy(self) -> Policy | None:
        """None while the trap is off."""
        return self._course.policy if self._is_on else None

    @property
    def acts(self) -> bool:
        """Whether the adapter must be able to undo the update of a step that begins now."""
        return self._is_on and self._course.policy != "continue"

    @property
    def skips_spikes(self) -> bool:
        return self._decider.skips_spikes

    @property
    def has_vitals(self) -> bool:
        return self._historian is not None

    @property
    def first_step(self) -> int:
        """For a `StepRecord`: the first step that was checked."""
        first = self._reporter.ledger.first_step
        return self.publisher.current_step if first is None else first

    @property
    def layers_to_trace(self) -> frozenset[str]:
        """Those whose `Weight.is_used` the next sample should tell."""
        return frozenset(self._historian.monitor.weights.to_trace if self._historian else ())

    # Steps

    def begin_step(self, trains: bool = True) -> int:
        """Returns the step's number. The trap is set and lifted only here."""
        if self._request is not None:
            self._follow_request()
        if trains and self._share.take_step():  # another framework has trained in this one
            self.advance()
        self.wants_sample = trains and self._sample_is_due and self._historian is not None
        if self.wants_sample:
            self._sample_is_due = False
        return self.publisher.current_step

    def advance(self, steps: int = 1) -> None:
        """Goes to the next step, without waiting for late verdicts."""
        self._is_advancing = True
        try:
            self.publisher.step(self.publisher.current_step + steps)
        finally:
            self._is_advancing = False

    def on_settle(self, settle: Callable[[], object]) -> None:
        """Has `settle` give the verdicts that are due, when the job flushes, steps or closes."""
        self._settlers[settle] = None

    def _settle(self) -> None:
        for settle in () if self._is_advancing else list(self._settlers):
            never_raises(settle)()

    # Verdicts

    @never_raises
    def healthy(self, step: int, readings: Readings | None = None, *, trained: bool = True) -> bool:
        """True if the adapter must undo the update all the same: it is a spike, or was refused."""
        with self._lock:
            self._check_off(step, trained)
            if not trained:
                return False
            readings = readings or Readings()
            self._see_readings(step, readings)
            historian = self._historian
            is_asked, self._skip_is_asked = self._skip_is_asked, False
            is_spike = False
            if is_asked:
                self._decider.count_skip(step)
            elif historian is not None and self.acts and self._decider.skips_spikes:
                is_spike = historian.monitor.wants_skip()
            if historian is not None and is_spike:
                historian.monitor.skipped()
            if not is_asked:
                self._course.count_good_update()
            self._course.see(Event.GOOD_WEIGHTS)
            self._end_step(step, readings, is_spike)
            return is_asked or is_spike

    @never_raises
    def scaler_skipped(
        self, step: int, scale: float | None, loss: float | None = None, of: Readings | None = None
    ) -> bool:
        """Gradients overflowed under a loss scaler. True if that persists: then call `failed`."""
        with self._lock:
            self._check_off(step, trained=True)
            self._scaler_remarks = self._decider.count_scaler_skip(step, scale)
            if self._scaler_remarks and self._is_on:
                return True
            readings = replace(of or Readings(), loss=loss, gradient_norm=None, loss_scale=scale)
            self._end_step(step, readings)
            return False

    def failed(self, failure: Failure) -> Literal["continue", "skip"]:
        """Reports the fault and applies the policy, which may hold the job or raise `Stopped`."""
        with self._lock:
            self._check_off(failure.step, failure.has_update)
            try:
                is_skipped = self._is_on and self._resolve(failure)
            finally:
                self._skip_is_asked, self._scaler_remarks = False, []
                if failure.has_update:
                    self._end_step(failure.step, failure.readings)
            return "skip" if is_skipped else "continue"

    @never_raises
    def sample(
        self,
        step: int,
        layers: Sequence[Layer] = (),
        weights: Sequence[Weight] = (),
        *,
        seconds: float = 0.0,
        is_scaled: bool = False,
    ) -> None:
        """Best given before the step's verdict. `seconds` is what the measuring cost the job."""
        with self._lock:
            if (historian := self._historian) is not None:
                historian.send_sample(Sample(step, historian.age, [*layers], [*weights]), is_scaled)
                historian.schedule.spent(seconds)
                self._sampled_step = step

    def _check_off(self, step: int, trained: bool) -> None:
        if self._is_on:
            ledger = self._reporter.ledger
            # An evaluation has the number of the next step, which may never come.
            if trained or not ledger.trained:
                ledger.checked(step)
            ledger.trained |= trained
            self._reporter.send_coverage()

    def _see_readings(self, step: int, readings: Readings) -> None:
        loss, norm = readings.loss, readings.gradient_norm
        for name, value in (("loss", loss), ("gradient norm", norm)):
            if value is not None:
                run_up = self._run_up.setdefault(readings.position, {})
                run_up.setdefault(name, deque(maxlen=RUN_UP_STEPS)).append((step, value))
        if self._historian is not None:
            self._historian.monitor.see_pass(
                step,
                readings.task,
                loss,
                norm,
                lambda: keep_batch(readings.batch().items(), step, self.publisher),
            )

    @never_raises
    def _end_step(self, step: int, readings: Readings, is_spike: bool = False) -> None:
        historian = self._historian
        if historian is None:
            return
        values = {
            series.LOSS: readings.loss,
            series.GRADIENT_NORM: readings.gradient_norm,
            series.LEARNING_RATE: readings.learning_rate,
            series.LOSS_SCALE: readings.loss_scale,
        }
        at = readings.position
        known = {series.numbered(k, at): v for k, v in values.items() if v is not None}
        known |= {series.numbered(series.LOSS, k): v for k, v in readings.other_losses.items()}
        if is_spike:
            known[series.SKIPPED_SPIKE] = 1.0
        if readings.adds_to_step:
            historian.monitor.see_update()
            self.publisher.adapter.send_vitals(step, known)
            return
        seconds = historian.lap()
        if readings.seconds is not None:
            seconds = readings.seconds
        historian.send_step(step, known, seconds)
        historian.count_step(was_sampled=self._sampled_step == step)
        if historian.schedule.is_due(historian.age, seconds, historian.monitor.wants_sample):
            self._sample_is_due = True

    # A fault

    @never_raises
    def _resolve(self, failure: Failure) -> bool:
        """True if the update was skipped."""
        course, ledger = self._course, self._reporter.ledger
        acts = self.acts and failure.has_update and failure.can_undo
        if not failure.had_bad_weights:
            course.see(Event.GOOD_WEIGHTS)
        elif course.state is State.RUINED and not acts:
            return False  # it is still the fault that spoiled them
        fault = Fault(failure.step, symptoms=failure.symptoms)
        run_up = self._run_up.get(failure.readings.position, {})
        self._reporter.explain(fault, lambda: _explain(failure), run_up, may_presume=True)
        course.see(Event.BAD_WEIGHTS if failure.had_bad_weights else Event.BAD_PASS)
        if not failure.has_update:
            self._reporter.send(fault, "continued", "")
            course.see(Event.DROPPED)
            return False
        decision, outcome = self._verdict(fault, failure, acts)
        if decision != "continue":
            failure.undo()
        is_applied = decision == "continue" and failure.dropped_by is None
        course.see(Event.APPLIED if is_applied else Event.DROPPED)
        if decision == "stop":
            save = functools.partial(self._save, failure)
            why = course.hopeless(fault.step)
            raise self._decider.report_stop(fault, save, why, *self._scaler_remarks)
        if decision == "skip":
            self._decider.count_skip(fault.step)
        action: Action = "continued" if is_applied else "skipped"
        self._reporter.send(fault, action, outcome.value, *self._scaler_remarks)
        if is_applied:
            course.see(Event.BAD_WEIGHTS if failure.spoils_weights else Event.GOOD_WEIGHTS)
        if is_applied and failure.spoils_weights and ledger.latest is not None:
            ledger.latest.spoiled_weights(fault.step)
            self._reporter.send_coverage(now=True)
        return decision == "skip"

    def _verdict(self, fault: Fault, failure: Failure, acts: bool) -> Verdict:
        if acts and self._scaler_remarks:
            return Verdict("stop", Outcome.STOPPED)
        if failure.can_undo and self._skip_is_asked:
            return Verdict("skip", Outcome.SKIPPED)
        if acts and failure.dropped_by != "job":
            return self._decider.choose(fault, failure.lookup, self.publisher.adapter.break_timeout)
        if failure.dropped_by == "scaler":
            return Verdict("continue", Outcome.DROPPED_BY_SCALER)
        if failure.dropped_by:
            return Verdict("continue", Outcome.DROPPED_BY_JOB)
        is_hopeless = failure.had_bad_weights
        return Verdict("continue", Outcome.APPLIED_BY_CHOICE if is_hopeless else Outcome.APPLIED)

    def _save(self, failure: Failure) -> str:
        directory = self._decider.directory
        if failure.save is not None:
            return failure.save(directory)
        arrays = {name: frameworks.to_array(each)[1] for name, each in failure.state().items()}
        # NumPy would read bfloat16 and its kin back as raw bytes. float32 holds them exactly.
        plain: dict[str, Any] = {
            k: v.astype(np.float32) if v.dtype.kind == "V" else v for k, v in arrays.items()
        }
        prefix = f"stopped-step{failure.step}-"
        return save_file(directory, prefix, ".npz", lambda file: np.savez(file, **plain))

    # What the adapter cannot do

    def missed(self, sentence: str) -> None:
        """Something went unchecked, so that `why` gives no all-clear."""
        self._reporter.ledger.missed(sentence)

    def unseen(self, sentence: str) -> None:
        """Something that `check` cannot judge."""
        if self._historian is not None:
            self._historian.unseen[sentence] = None

    def notice(self, text: str) -> None:
        """Tells the job's log and its listeners, once."""
        if text not in self._notices:
            self._notices.add(text)
            log.warning("dbgstream: %s", text)
            self.publisher.note(NoteKind.NOTICE, {"text": text})

    def refuse(self, reason: str) -> None:
        """No update can be undone, for a reason that begins in lower case and has no full stop."""
        self._obstacle = reason
        if self.acts:
            self._decider.refuse(reason)

    # Setting and lifting the trap

    def _set_trap(self, policy: Policy) -> None:
        if self._was_on and not self._is_on:
            self.missed("The trap was lifted for some steps.")
        self._is_on = self._was_on = True
        self._decider.change(policy)
        self.publisher.adapter.on_skip_request(self._ask_to_skip, self._share.framework)
        self._reporter.send_coverage(now=True)

    def _answer(self, request: TrapRequest) -> str | None:
        """In the senders' thread. The change waits for the next step."""
        if request.on and request.on_fault not in (None, "continue") and self._obstacle:
            return self._obstacle
        self._request = request
        policy = (request.on_fault or self.policy or "continue") if request.on else None
        self._share.show_trap(policy, self._course.skipped)
        return None

    def _follow_request(self) -> None:
        request, self._request = self._request, None
        self._settle()
        if request is not None and request.on:
            self._set_trap(request.on_fault or self.policy or "continue")
        elif request is not None and self._is_on:
            self.missed(f"The trap was lifted at step {self.publisher.current_step}.")
            self._lift()

    def _ask_to_skip(self) -> str | None:
        """From a pause's prompt. Returns a refusal, or None."""
        if not self.acts:
            return "the state from before this step is kept only under the policy `skip` or `pause`"
        self._skip_is_asked = True
        return None

    def _lift(self) -> None:
        self._is_on = False
        self.publisher.adapter.on_skip_request(None, self._share.framework)
        self._reporter.send_coverage(final=True)
        self._share.show_trap(None, self._course.skipped)

    @never_raises
    def finish(self) -> None:
        """Gives the last verdicts and lifts the trap. Closing the publisher calls this."""
        self._settle()
        if self._is_on:
            self._lift()
        if self._historian is not None:
            if guard.failures:
                self.unseen(wording.FAILED)
            self._historian.send_checkup(is_final=True)
        self.publisher.adapter.on_trap_request(None, self._share.framework)
        _drivers.pop((id(self.publisher), self._share.framework), None)


def _explain(failure: Failure) -> Case:
    try:
        return failure.explain()
    except Exception as error:  # the fault must be reported all the same
        log_failure("a replay", error)
        loss = failure.readings.loss
        is_backward = failure.has_update and loss is not None and math.isfinite(loss)
        return unexplained(
            failure.step,
            "backward" if is_backward else "forward",
            Scope(LOSS),
            obstacle=outcomes.raised_text(error),
        )


_drivers: dict[tuple[int, str], Driver] = {}  # by the id of the publisher, and the framework


def driver_of(publisher: SyncPublisher, framework: str) -> Driver:
    """The one driver of this framework on this publisher. A new one has no trap and no vitals."""
    key = id(publisher), framework
    if key not in _drivers:
        _drivers[key] = Driver(publisher, framework)
    return _drivers[key]


def driver_for_run(settings: Settings, framework: str) -> Driver:
    """The driver on the publisher that `run` or `attach` gives this process, set up as they ask."""
    publisher = launch.connect(settings)
    driver = _drivers.get((id(publisher), framework))
    if driver is None:
        driver = driver_of(publisher, framework)
        driver.save_in(settings.directory)
        driver.configure(
            settings.on_fault if settings.trap else None,
            vitals=settings.vitals,
            skip_spikes=settings.vitals and settings.skip_spikes,
            mute=settings.mute,
        )
    return driver
