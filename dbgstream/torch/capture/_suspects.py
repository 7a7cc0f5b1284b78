"""Reads the lookout's checks, and keeps the step's suspect until its fate is known.

A bad pass is diagnosed at once, while the state that a replay needs is fresh, unless a loss scaler
or the job's own code is likely to deal with it. A fault that no update follows is reported here.
"""

import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..._core.finding import Action
from ..._diagnose import outcomes
from ..._diagnose.blame import Kind
from ..._diagnose.outcomes import Outcome
from ..._diagnose.policy import Course, Event, State
from ..._diagnose.record import LOSS, Scope
from ..._publish import SyncPublisher
from ._evidence import Case, unread
from ._lookout import Lookout, Output, Sighting
from ._reporter import Fault, Reporter
from ._tape import Entry, held_by
from ._thread import Habits, Thread
from ._trainees import Trainees

_step = attrgetter("step")


class Suspects:
    """`thread` gives the calling thread's tape."""

    def __init__(
        self,
        publisher: SyncPublisher,
        course: Course,
        lookout: Lookout,
        reporter: Reporter,
        trainees: Trainees,
        thread: Callable[[], Thread],
    ) -> None:
        self.current: Fault | None = None
        # Whether the job made the last bad gradients finite again by itself.
        self.was_repaired = False
        self.uses_float16 = False
        # Whether reported gradients may still be there, in a job that never clears them.
        self.are_stale = False
        self._publisher, self._course, self._lookout = publisher, course, lookout
        self._reporter, self._trainees, self._thread = reporter, trainees, thread
        self._habits: weakref.WeakKeyDictionary[Any, Habits] = weakref.WeakKeyDictionary()

    def habits_of(self, function: Any) -> Habits:
        return self._habits.get(function) or self._habits.setdefault(function, Habits())

    def read(self, outputs: list[Output], extra: Sequence[Tensor] = ()) -> list[float]:
        """Judges all unread passes and these outputs. Returns the values of `extra`."""
        has_passes = bool(self._lookout.passes)
        if not (has_passes or outputs or extra):
            return []
        steps = {*map(_step, outputs), *map(_step, self._lookout.passes)}
        try:
            sightings, numbers = self._lookout.read(outputs, extra)
        except RuntimeError as error:
            if not is_device_assert(error):
                raise
            self.report_device_assert(outputs[-1].entry if outputs else None)
            return []
        for step in steps:
            self._reporter.ledger.checked(step)
        has_bad_pass = bool(sightings) and any(each.backward for each in sightings)
        self.are_stale &= has_bad_pass or not has_passes
        for sighting in sightings:
            if sighting.backward is not None:
                self._see_bad_pass(sighting)
            elif not has_bad_pass:
                self.report_alone(sighting)
        self._reporter.send_coverage()
        return numbers

    def _see_bad_pass(self, sighting: Sighting) -> None:
        is_forward = sighting.alarm.pass_ == "forward"
        # The first one counts, unless it is only the overflow that a scaler expects.
        if self.current is not None and not (is_forward and self.may_be_scaled(self.current)):
            return
        if self.are_stale and not is_forward:
            return
        if self._is_still_ruined() and self._course.policy == "continue":
            return
        self.current = fault = Fault(sighting.alarm.step, sighting)
        self._course.see(Event.BAD_PASS)
        if is_forward or not (self.was_repaired or self.may_be_scaled(fault)):
            self.diagnose(fault)

    def may_be_scaled(self, fault: Fault) -> bool:
        """Some libraries scale the loss themselves, and then only float16 gives them away."""
        sighting = fault.sighting
        if sighting is None or sighting.backward is None or sighting.alarm.pass_ == "forward":
            return False
        has_halves = any(each.dtype is torch.float16 for each in sighting.backward.parameters)
        return sighting.backward.is_scaled or self.uses_float16 or has_halves

    def _is_still_ruined(self) -> bool:
        """The job may have loaded a checkpoint, or gone on to another model."""
        trainees = self._trainees
        if self._course.state is State.RUINED and not trainees.bad_weights(trainees.weights()):
            self._course.see(Event.GOOD_WEIGHTS)
        return self._course.state is State.RUINED

    def diagnose(self, fault: Fault) -> None:
        if fault.is_diagnosed:
            return
        for model in self._trainees.models:
            self._publisher.declare(model.scan())
        self._reporter.diagnose(fault, self._trainees.models, self._thread())
        finding = fault.case.finding if fault.case else None
        if finding and not finding.reproduced and finding.cause != Kind.RECEIVED:
            for habits in self._habits.values():
                habits.is_probed = True

    def close(self, event: Event) -> None:
        fault, self.current = self.current, None
        if fault and fault.sighting and fault.sighting.alarm.gradient_probes:
            fault.sighting.alarm.gradient_probes.release()
        self._course.see(event)

    def report_alone(self, sighting: Sighting, outcome: Outcome = Outcome.NO_UPDATE) -> None:
        """A fault that no update follows."""
        if self._is_still_ruined():
            return
        fault = Fault(sighting.alarm.step, sighting)
        self.diagnose(fault)
        # Its own rank reports a real one. A pipeline tries its stages on `torch.empty`.
        if fault.case is None or fault.case.finding.cause != Kind.RECEIVED:
            action: Action = "skipped" if outcome is Outcome.GIVEN_UP else "continued"
            self._reporter.send(fault, action, outcome.value)

    def report_device_assert(self, entry: Entry | None) -> None:
        step = self._publisher.current_step
        scope = entry.site.blamed() if entry and entry.site else Scope(LOSS)
        held = held_by([entry] if entry else [])
        inputs = tuple(unread(each.name, each.tensor) for each in held if each.tensor is not None)
        finding = outcomes.device_assert(step, scope, entry.line if entry else None, inputs)
        self._reporter.send(Fault(step, case=Case(finding)), "continued", "")


def is_device_assert(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "device-side assert" in str(error)
