"""Sends each fault once, with what became of it, and says which steps were checked."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace

from .._core.finding import Action, Finding
from .._core.notes import NoteKind
from .._diagnose import outcomes
from .._diagnose.ledger import LISTED_REPEATS, REPORTS_WITH_EVIDENCE, Ledger, Reported
from .._diagnose.policy import Course
from . import guard
from .cases import Case, send_evidence
from .guard import log
from .sharing import Share

RUN_UP_STEPS = 20
_COVERAGE_SECONDS = 5.0
_DELIVERY_SECONDS = 10.0


@dataclass
class Fault:
    """`case` is None until it has been diagnosed, and stays so for a presumed repeat."""

    step: int
    _: KW_ONLY
    symptoms: Hashable = None
    case: Case | None = None
    reported: Reported | None = None
    is_sent: bool = False

    @property
    def finding(self) -> Finding | None:
        """That of the earlier fault, for a presumed repeat."""
        known = self.case or self.reported
        return replace(known.finding, step=self.step) if known else None


class Reporter:
    def __init__(self, share: Share, course: Course, start_step: int) -> None:
        self.share = share
        self.ledger = Ledger(start_step)
        self._publisher, self._course = share.publisher, course
        self._next_coverage = 0.0
        self._world_size = 1
        share.on_update(NoteKind.COVERAGE, lambda: self.send_coverage(now=True))

    def has_edits(self) -> bool:
        """Whether a pause has edited a tensor in this step."""
        return False

    def count_ranks(self) -> int:
        return 1

    def explain(
        self,
        fault: Fault,
        replay: Callable[[], Case | None],
        run_up: Mapping[str, Iterable[tuple[int, float]]],
        may_presume: bool,
    ) -> None:
        """Gives the fault its case, or takes it for a repeat if replays have been too many."""
        # Whoever must decide, or is left with a stopped job, gets the facts of this very step.
        if may_presume and self._course.policy in ("continue", "skip"):
            fault.reported = self.ledger.presumed(fault.symptoms)
        if fault.reported is not None:
            return
        began = time.monotonic()
        fault.case = case = replay()
        self.ledger.replayed(time.monotonic() - began)
        if case is None:
            return
        before = {name: [p for p in points if p[0] < fault.step] for name, points in run_up.items()}
        case.change(run_up={name: points for name, points in before.items() if points})
        case.add_details(*outcomes.divergence([loss for _, loss in before.get("loss", ())]))

    def send(self, fault: Fault, action: Action | None, text: str, *details: str) -> None:
        """May be called again for one fault, and then replaces what was sent."""
        case = fault.case
        if case is not None and fault.reported is None:
            case.change(step=fault.step, run=self._publisher.run, rank=self._publisher.rank)
            fault.reported = self.ledger.enter(case.finding, fault.symptoms)
        reported = self.ledger.latest = fault.reported
        if reported is None:
            return
        if case is None or reported.finding.step != fault.step:
            reported.repeat(fault.step)
            if self.has_edits():  # a new fault says so in its own report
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
        if final:
            self.share.on_update(NoteKind.COVERAGE, None)
        self._world_size = max(self._world_size, self.count_ranks())
        if not self._publisher.connected:  # it would only wait in the queue, and be out of date
            return
        self._next_coverage = time.monotonic() + _COVERAGE_SECONDS
        if guard.failures:
            self.ledger.missed("dbgstream itself failed in some step: see the job's log.")
        coverage = replace(
            self.ledger.coverage(),
            final=final,
            world_size=self._world_size,
            skipped=self._course.skipped,
            scaler_skipped=self._course.scaler_skipped,
        )
        self.share.send_coverage(coverage)
