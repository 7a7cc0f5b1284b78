"""Reads the reports of steps once they have run, and tells the driver what they mean."""

import math
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..._adapt import Driver, Readings, never_raises
from ..._core.errors import Stopped
from ..._diagnose.symptoms.schedule import LAST_FIXED_SAMPLE, is_milestone
from .checks import Report
from .copies import Copier
from .evaluations import Evaluations
from .faults import Fault, restored
from .plan import Plan
from .sampling import Sampler

_MOST_AHEAD = 32  # as far as JAX itself runs
_SHORTEST_GAP = 4
_HUGE_GRADIENTS = 3  # each takes a replay


@dataclass(slots=True)
class Run:
    """A step that has been dispatched. `results` are kept only if the host waits for it."""

    step: int
    plan: Plan
    task: str
    report: Any
    copier: Copier | None
    arguments: list[Any]  # those that it has not donated, and None for the others
    seconds: float | None = None
    sample: tuple[Sampler, Any] | None = None
    results: Any = None

    @property
    def is_whole(self) -> bool:
        return not any(each is None for each in self.arguments)


class Verdicts:
    """One for each driver, since steps are judged in order whichever function ran them."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._evaluations = Evaluations(driver)
        self._lock = threading.RLock()
        self._waiting: deque[Run] = deque()
        self._last_step: int | None = None
        self._last_time: float | None = None
        self._trained = self._sampled = self._huge_gradients = 0
        self._has_bad_weights = False
        self._stopped: Stopped | None = None
        driver.on_settle(self._settle_quietly)

    def begin_step(self, trains: bool) -> int:
        """Advances the step, unless the job has done so since the last one."""
        self.settle(ahead=_MOST_AHEAD - 1)
        if self._last_step == self.driver.publisher.current_step:
            self.driver.advance()
        step = self.driver.begin_step(trains)
        self._raise_if_stopped()
        return step

    def wants_sample(self) -> bool:
        """The first ones are counted here, because the driver hears of steps late."""
        age = self._trained
        is_fixed = age <= LAST_FIXED_SAMPLE and is_milestone(age)
        is_asked = self.driver.wants_sample and age - self._sampled >= _SHORTEST_GAP
        if self.driver.has_vitals and (is_fixed or is_asked):
            self._sampled = age
            return True
        return False

    def count(self, step: int) -> None:
        self._last_step = step
        self._trained += 1

    def add(self, run: Run) -> None:
        if run.plan.trains:
            now = time.perf_counter()
            run.seconds = None if self._last_time is None else now - self._last_time
            self._last_time = now
        self._waiting.append(run)

    def settle(self, ahead: int = 0) -> None:
        """Judges the steps that have ended, and waits until at most `ahead` are left."""
        with self._lock:
            self._raise_if_stopped()
            waiting = self._waiting
            while waiting and (len(waiting) > ahead or waiting[0].report.is_ready()):
                run = waiting.popleft()
                try:
                    self._judge(run)
                except Stopped:
                    self._forget_the_rest()
                    raise

    def release(self) -> None:
        """Before a call that donates: what a waiting step was given may be about to go."""
        if any(run.copier is None and run.is_whole for run in list(self._waiting)):
            self.settle()

    def _settle_quietly(self) -> None:
        """From the publisher, which lets no error through. The next step raises it."""
        try:
            self.settle()
        except Stopped as error:
            self._stopped = error

    def _raise_if_stopped(self) -> None:
        error, self._stopped = self._stopped, None
        if error is not None:
            raise error

    @never_raises
    def _forget_the_rest(self) -> None:
        while self._waiting:
            run = self._waiting.popleft()
            if run.copier is not None:
                run.copier.claim(Report.of(np.asarray(run.report).tolist()).tickets)

    @never_raises
    def _judge(self, run: Run) -> None:
        driver, plan = self.driver, run.plan
        with jax.transfer_guard("allow"):
            if not plan.trains:
                self._evaluations.judge(run.step, plan, run.task, run.report, run.arguments)
                return
            report = Report.of(np.asarray(run.report).tolist())
            if run.sample is not None:
                layers, weights = run.sample[0].read(run.sample[1])
                cost, is_scaled = 2 * (run.seconds or 0), bool(plan.scaling)
                driver.sample(run.step, layers, weights, seconds=cost, is_scaled=is_scaled)
            readings = _readings(run, report)
            is_bad = (
                report.bad_loss or report.bad_gradient or report.bad_buffer or report.bad_update
            )
            if is_bad or math.isinf(report.gradient_norm):
                arguments = run.copier.claim(report.tickets) if run.copier else None
                if run.is_whole:
                    arguments = run.arguments
                fault = Fault(plan, run.step, report, arguments, driver.first_step)
                if is_bad or self._has_spoiled_moments(plan, fault):
                    self._judge_alarm(run, report, readings, fault)
                    return
            self._has_bad_weights = False
            if driver.healthy(run.step, readings):
                _undo(run, run.arguments)

    def _has_spoiled_moments(self, plan: Plan, fault: Fault) -> bool:
        """After a huge gradient. Adam's square of it may be infinite while the weights are not."""
        self._huge_gradients += 1
        has_moments = len(plan.learned) > len(plan.checked)
        return has_moments and self._huge_gradients <= _HUGE_GRADIENTS and fault.shows_in_replay()

    def _judge_alarm(self, run: Run, report: Report, readings: Readings, fault: Fault) -> None:
        driver, plan, arguments = self.driver, run.plan, fault.arguments
        is_tested = plan.survey.tests_gradient and not (report.bad_update or report.was_skipped)
        is_scaled = is_tested and plan.scaling is not None
        is_harmless = not (report.bad_loss or report.bad_buffer or report.bad_update)
        if report.bad_gradient and is_harmless and not report.was_skipped:
            if is_scaled and not driver.scaler_skipped(run.step, report.loss_scale, report.loss):
                return
            if not is_tested and plan.survey.repairs_gradient:
                readings.gradient_norm = None
                driver.healthy(run.step, readings)
                return
        failure = fault.failure(readings, self._has_bad_weights)
        failure.dropped_by = ("scaler" if is_scaled else "job") if is_tested else None
        if not report.was_skipped:
            failure.can_undo = run.results is not None and arguments is not None
            failure.undo = lambda: _undo(run, arguments or [])
        is_skipped = driver.failed(failure) == "skip"
        self._has_bad_weights = failure.spoils_weights and not is_skipped
        if is_skipped and plan.handed_out and not plan.learned:
            driver.notice(
                f"{run.task} returns its gradients, so a skipped step returns zeros. An optimizer "
                "with momentum still moves: put the update into the same jitted function."
            )


def _undo(run: Run, arguments: list[Any]) -> None:
    if run.results is not None:
        run.results = restored(run.plan, run.results, arguments)


def _readings(run: Run, report: Report) -> Readings:
    plan = run.plan

    def batch() -> dict[str, Any]:
        kept = (at for at in sorted(plan.data) if run.arguments[at] is not None)
        return {plan.argument_names[at]: run.arguments[at] for at in kept}

    return Readings(
        report.loss if plan.is_marked or plan.returned_loss is not None else None,
        report.gradient_norm if plan.is_marked else None,
        None if math.isnan(report.learning_rate) else report.learning_rate,
        None if math.isnan(report.loss_scale) else report.loss_scale,
        run.task,
        batch,
        run.seconds,
    )


every: dict[Driver, Verdicts] = {}


def verdicts_of(driver: Driver) -> Verdicts:
    if driver not in every:
        every[driver] = Verdicts(driver)
        driver.publisher.adapter.on_close(lambda: every.pop(driver, None))
    return every[driver]
