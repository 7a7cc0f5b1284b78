"""Finds what to do with a bad update, asking a person if need be, and stops a job."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from .._core.errors import Stopped
from .._core.finding import Skipped
from .._core.notes import NoteKind
from .._core.policies import Decision, Policy
from .._diagnose import outcomes
from .._diagnose.outcomes import Outcome
from .._diagnose.policy import Course, Hopeless, State
from .._publish.hold import Lookup
from .guard import log
from .reporter import Fault, Reporter

_POLL_SECONDS = 0.2

# Takes this rank's proposal, if it has one yet, and returns the first of any rank.
Agree = Callable[[str | None], str | None]


class Verdict(NamedTuple):
    decision: Decision
    outcome: Outcome


class Decider:
    def __init__(self, course: Course, reporter: Reporter) -> None:
        self.directory: str | None = None  # where a stopped job saves its state
        self.skips_spikes = False
        self._course, self._reporter = course, reporter
        self._publisher = reporter.share.publisher

    def change(self, policy: Policy) -> None:
        """From any thread."""
        self._course.policy = policy
        self.show()

    def show(self) -> None:
        self._reporter.share.show_trap(self._course.policy, self._course.skipped)

    def refuse(self, reason: str) -> None:
        """Falls back to `continue`, since the policy cannot be made safe."""
        text = outcomes.refusal_text(self._course.policy, reason)
        log.error("dbgstream: %s", text)
        self._publisher.note(NoteKind.NOTICE, {"text": text})
        self._course.policy = "continue"
        self.show()

    def count_skip(self, step: int) -> None:
        self._course.count_skip(step)
        self.show()
        skipped = Skipped(self._course.skips_in_a_row, by="policy")
        self._publisher.note(NoteKind.SKIPPED, skipped.to_json(), step=step)

    def count_scaler_skip(self, step: int, scale: float | None) -> list[str]:
        """Returns a sentence once the scaler has shown that it cannot help."""
        is_exhausted = self._course.count_scaler_skip(scale)
        in_a_row = self._course.scaler_skips_in_a_row
        self._publisher.note(NoteKind.SKIPPED, Skipped(in_a_row, scale).to_json(), step=step)
        return [outcomes.scaler_text(in_a_row, scale)] if is_exhausted else []

    def choose(
        self, fault: Fault, lookup: Lookup, seconds: float, agree: Agree | None = None
    ) -> Verdict:
        """Under `pause` it waits up to `seconds`, and `lookup` finds the tensors asked for."""
        course = self._course
        decision, is_unattended = course.decide(fault.step), False
        if decision is None:
            decision, is_unattended = self._hold(fault, lookup, seconds, agree)
        elif agree is not None and course.policy != "continue":
            decision = cast(Decision, agree(decision))
        if decision == "skip":
            outcome = Outcome.SKIPPED_UNATTENDED if is_unattended else Outcome.SKIPPED
        elif decision == "stop":
            outcome = Outcome.STOPPED
        elif course.policy == "pause" or course.hopeless(fault.step) is Hopeless.BAD_WEIGHTS:
            outcome = Outcome.APPLIED_BY_CHOICE
        else:
            outcome = Outcome.APPLIED
        return Verdict(decision, outcome)

    def _hold(
        self, fault: Fault, lookup: Lookup, seconds: float, agree: Agree | None
    ) -> tuple[Decision, bool]:
        """Also tells whether the deadline has decided."""
        why = self._course.hopeless(fault.step)
        warning = [outcomes.HOPELESS[why]] if why else []
        self._reporter.send(fault, None, Outcome.HELD.value, *warning)
        finding = fault.finding
        if finding is None:
            return self._course.unattended(fault.step), True
        deadline = time.monotonic() + seconds

        def find(name: str) -> object | None:
            tensor = lookup(name)
            if tensor is None and fault.case is not None:
                tensor = fault.case.tensors.get(name)
            return tensor

        with self._publisher.adapter.hold(finding, seconds, find) as hold:
            decision, is_late = None, False
            while decision is None:
                decision = hold.wait(_POLL_SECONDS)
                if decision == "skip" and why is Hopeless.BAD_WEIGHTS:
                    decision = "stop"
                if decision is None and time.monotonic() >= deadline:
                    decision, is_late = self._course.unattended(fault.step), True
                if agree is not None:
                    agreed = agree(decision and f"{decision} {is_late}")
                    choice, _, late = (agreed or "").partition(" ")
                    decision, is_late = cast(Decision, choice) or None, late == str(True)
            hold.end(decision)
        return decision, is_late

    def report_stop(
        self, fault: Fault, save: Callable[[], str] | str, why: Hopeless | None, *details: str
    ) -> Stopped:
        """Returns the error to raise. `save` returns a path, or is the reason not to save."""
        path, problem = None, ""
        if self._course.state is State.RUINED:
            problem = "the weights are no longer good"
        elif isinstance(save, str):
            problem = save
        else:
            try:
                path = save()
            except Exception as error:  # a full disk, or the job's own code for saving
                problem = f"{type(error).__name__}: {error}"
        text = outcomes.saved_text(path, problem)
        reasons = [outcomes.HOPELESS[why]] if why and self._course.policy != "stop" else []
        self._reporter.send(fault, "stopped", text, *details, *reasons)
        finding = fault.finding
        headline = [finding.lines()[0]] if finding else []
        return Stopped(" ".join([*headline, *reasons, f"{text[0].upper()}{text[1:]}."]), path)


def save_file(
    directory: str | None, prefix: str, suffix: str, write: Callable[[BinaryIO], object]
) -> str:
    """Returns the path of a new file, which has its suffix only once it is whole."""
    descriptor, partial = tempfile.mkstemp(".partial", prefix, directory or os.getcwd())
    try:
        with open(descriptor, "wb") as file:
            write(file)
            file.flush()
            os.fsync(descriptor)
        return str(Path(partial).rename(Path(partial).with_suffix(suffix)))
    finally:
        Path(partial).unlink(missing_ok=True)
