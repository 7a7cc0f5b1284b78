"""Turns what the lookout has seen into cases, and sends each fault once, with what became of it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..._core.finding import Action, Finding
from ..._core.notes import NoteKind
from ..._diagnose import outcomes
from ..._diagnose.ledger import LISTED_REPEATS, REPORTS_WITH_EVIDENCE, Ledger, Reported
from ..._diagnose.policy import Course
from ..._publish import SyncPublisher
from .. import _guard
from .._guard import log
from .._sites import Model
from ._diagnosis import diagnose
from ._evidence import Case, send_evidence
from ._lookout import Lookout, Sighting
from ._ranks import world_size
from ._step import Edit, Step
from ._thread import Thread

_COVERAGE_SECONDS = 5.0
_DELIVERY_SECONDS = 10.0


@dataclass
class Fault:
    """`case` is None until it has been diagnosed, and stays so for a presumed repeat."""

    step: int
    sighting: Sighting | None = None
    case: Case | None = None
    reported: Reported | None = None
    is_diagnosed: bool = False
    is_sent: bool = False

    @property
    def finding(self) -> Finding | None:
        """That of the earlier fault, for a presumed repeat."""
        known = self.case or self.reported
        return replace(known.finding, step=self.step) if known else None


class Reporter:
    def __init__(
        self, publisher: SyncPublisher, lookout: Lookout, course: Course, start_step: int
    ) -> None:
        self.ledger = Ledger(start_step)
        # Gives the function that applies the edits of this step, if there were any.
        self.edit: Callable[[], Edit | None] = lambda: None
        self._publisher, self._lookout, self._course = publisher, lookout, course
        self._next_coverage = 0.0
        self._world_size = 1
        # The step at which each model came, if others were trained before it.
        self.first_steps: dict[Model, int] = {}

    def diagnose(self, fault: Fault, models: Sequence[Model], thread: Thread) -> None:
        if fault.is_diagnosed or fault.sighting is None:
            return
        fault.is_diagnosed = True
        alarm, computation, _ = fault.sighting
        # Whoever must decide, or is left with a stopped job, gets the facts of this very step.
        may_presume = self._course.policy in ("continue", "skip") and not alarm.has_raised
        fault.reported = self.ledger.presumed(alarm.symptoms) if may_presume else None
        if fault.reported is not None:
            return
        began = time.monotonic()
        entries = computation.entries()
        sites = [entry.site for entry in entries if entry.site]
        saved = [each for each in self._lookout.buffers.values() if each.is_current]
        step = Step(
            entries,
            computation.roots,
            models,
            buffers=[buffer for each in saved for buffer in each.saved],
            gradients=computation.gradients,
            log=computation.log,
            in_group=world_size() > 1,
            first_step=self.ledger.first_step or 0,
            edit=self.edit(),
        )
        fault.case = case = diagnose(alarm, step, thread)
        self.ledger.replayed(time.monotonic() - began)
        if case is None:
            return
        first_step = self.first_steps.get(sites[-1].model) if sites else None
        run_up = {
            name: [p for p in points if p[0] < fault.step]
            for name, points in self._lookout.run_up.items()
        }
        case.change(run_up={name: points for name, points in run_up.items() if points})
        case.add_details(
            *outcomes.circumstances(
                micro_batch=computation.micro_batch,
                is_eval=bool(sites) and not any(entry.training for entry in entries if entry.site),
                is_compiled=bool(case.finding.reproduced) and any(e.is_compiled for e in entries),
                model_step=fault.step - first_step if first_step else None,
                losses=[loss for _, loss in run_up.get("loss", ())],
            )
        )

    def send(self, fault: Fault, action: Action | None, text: str, *details: str) -> None:
        """May be called again for one fault, and then replaces what was sent."""
        case = fault.case
        if case is not None and fault.reported is None:
            case.change(step=fault.step, run=self._publisher.run, rank=self._publisher.rank)
            symptoms = fault.sighting.alarm.symptoms if fault.sighting else None
            fault.reported = self.ledger.enter(case.finding, symptoms)
        reported = self.ledger.latest = fault.reported
        if reported is None:
            return
        if case is None or reported.finding.step != fault.step:
            reported.repeat(fault.step)
            if self.edit() is not None:  # a new fault says so in its own report
                notice = {"text": outcomes.failed_edit_text(fault.step, text), "edit_failed": True}
                log.warning("dbgstream trap: %s", notice["text"])
                self._publisher.note(NoteKind.NOTICE, notice, step=fault.step)
            if action in (None, "stopped") or reported.count in (1, 10, 100, 1000):
                first = reported.finding.step
                log.warning(
                    "dbgstream trap: step %d has the fault of step %d; %s.",
                    fault.step,
                    first,
                    text or "the job goes on",
                )
            if case is not None:  # for whoever looks at a held job
                case.change(action=action, action_text=text)
                case.add_details(*details)
            elif action == "stopped":
                first_details = (f"It was taken for the fault of step {reported.finding.step}.",)
                fault.case = case = Case(
                    replace(
                        reported.finding,
                        step=fault.step,
                        details=first_details,
                        samples=(),
                        sample_text="",
                        dataset_indices=(),
                    )
                )
            if action != "stopped" or case is None:
                self.send_coverage(now=action == "stopped" or reported.count <= LISTED_REPEATS)
                return
        elif reported.is_sent:
            case.change(position=reported.finding.position)
        is_new = not reported.is_sent or reported.finding.step != fault.step
        if not fault.is_sent and len(self.ledger.reported) <= REPORTS_WITH_EVIDENCE and is_new:
            send_evidence(case, self._publisher)
        elif not fault.is_sent and not is_new:  # its output was bad, and now its loss is
            case.finding = reported.finding
        case.change(action=action, action_text=text)
        case.add_details(*details)
        if not is_new and case.finding.to_json() == reported.finding.to_json():
            fault.is_sent = True
            return
        if is_new:
            log.error("dbgstream trap: %s", case.finding)
        elif text:
            log.warning("dbgstream trap: in step %d, %s.", fault.step, text)
        if reported.finding.step == fault.step:
            reported.finding = case.finding
        fault.is_sent = reported.is_sent = True
        self._publisher.note(NoteKind.TRAP, case.finding.to_json(), step=fault.step)
        self.send_coverage(now=True)
        self._publisher.adapter.deliver(_DELIVERY_SECONDS)  # the job may well be about to die

    def send_coverage(self, *, now: bool = False, final: bool = False) -> None:
        if not (now or final or time.monotonic() >= self._next_coverage):
            return
        self._world_size = max(self._world_size, world_size())
        if not self._publisher.connected:  # it would only wait in the queue, and be out of date
            return
        self._next_coverage = time.monotonic() + _COVERAGE_SECONDS
        if _guard.failures:
            self.ledger.missed("dbgstream itself failed in some step: see the job's log.")
        coverage = replace(
            self.ledger.coverage(),
            final=final,
            world_size=self._world_size,
            skipped=self._course.skipped,
            scaler_skipped=self._course.scaler_skipped,
        )
        self._publisher.note(NoteKind.COVERAGE, coverage.to_json())
