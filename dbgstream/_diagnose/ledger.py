"""A trap's account of its run: the faults that it has reported, and the steps checked."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from .._core.finding import Coverage, Finding, Repeats

MOST_REPORTS = 100
REPORTS_WITH_EVIDENCE = 10
LISTED_REPEATS = 20
_MOST_GAPS = 10
# Once this many faults have had the same symptoms, replays may take this share of the job's time.
_FREE_REPLAYS = 3
_REPLAY_SHARE = 0.02


@dataclass
class Reported:
    finding: Finding
    count: int = 0
    steps: list[int] = field(default_factory=list)
    fatal_step: int | None = None
    is_sent: bool = False

    def repeat(self, step: int) -> None:
        if step not in (self.finding.step, *self.steps[-1:]):
            self.count += 1
            self.steps = sorted({*self.steps, step})  # a server's steps come in any order
            del self.steps[LISTED_REPEATS - 1 : -1]

    def spoiled_weights(self, step: int) -> None:
        if step != self.finding.step and self.fatal_step is None:
            self.fatal_step = step


class Ledger:
    """A fault's `symptoms` are what is known of it without a replay."""

    def __init__(self, start_step: int) -> None:
        self.start_step = start_step
        self.reported: list[Reported] = []
        self.latest: Reported | None = None
        self.trained = False
        self.first_step: int | None = None
        self._last_step: int | None = None
        self._gaps: dict[str, None] = {}
        self._by_cause: dict[Hashable, Reported] = {}
        self._by_symptoms: dict[Hashable, tuple[Reported, int]] = {}
        self._next_replay = 0.0

    def checked(self, step: int) -> None:
        self.first_step = step if self.first_step is None else min(self.first_step, step)
        self._last_step = step if self._last_step is None else max(self._last_step, step)

    def missed(self, sentence: str) -> None:
        if len(self._gaps) < _MOST_GAPS:
            self._gaps[sentence] = None

    def forget_causes(self) -> None:
        """For a new model, whose faults are its own even if an earlier one had the same."""
        self._by_cause.clear()
        self._by_symptoms.clear()

    def presumed(self, symptoms: Hashable) -> Reported | None:
        """The fault that this one is taken for, if replays have been too many to try another."""
        reported, times = self._by_symptoms.get(symptoms, (None, 0))
        is_due = time.monotonic() >= self._next_replay
        return None if times < _FREE_REPLAYS or is_due else reported

    def replayed(self, seconds: float) -> None:
        self._next_replay = time.monotonic() + seconds / _REPLAY_SHARE

    def enter(self, finding: Finding, symptoms: Hashable) -> Reported | None:
        """The record of this fault, or of the earlier one that it repeats. None if it is full."""
        culprit = finding.culprit
        place = (culprit.op, culprit.file, culprit.line) if culprit else None
        cause = finding.module, finding.pass_, finding.cause, place
        reported = self._by_cause.get(cause)
        if reported is None:
            if len(self.reported) >= MOST_REPORTS:
                self.missed(f"Faults after the first {MOST_REPORTS} were not reported.")
                return None
            reported = self._by_cause[cause] = Reported(finding)
            self.reported.append(reported)
        earlier, times = self._by_symptoms.get(symptoms, (None, 0))
        self._by_symptoms[symptoms] = reported, times + 1 if earlier is reported else 1
        return reported

    def coverage(self) -> Coverage:
        repeats = tuple(
            Repeats(
                each.finding.step,
                each.finding.position,
                each.count,
                tuple(each.steps),
                each.fatal_step,
            )
            for each in self.reported
            if each.count
        )
        return Coverage(
            first_step=self.first_step,
            last_step=self._last_step,
            start_step=self.start_step,
            trained=self.trained,
            gaps=tuple(self._gaps),
            repeats=repeats,
        )
