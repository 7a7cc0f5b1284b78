"""Why a run went wrong or, if nothing shows that it did, how much of it was checked."""

import inspect
from dataclasses import dataclass, replace

from .._core import markup
from .._core.errors import InvalidArgument, NotFound
from .._core.events import RunInfo, check_text
from .._core.finding import Finding
from .._core.notes import NoteKind
from .._core.request_ids import request_pattern
from .._core.request_source import RequestSource
from .._core.runs import find_run
from .._core.source import Source
from .._core.wording import counted
from .why_coverage import Checked, RunCoverage
from .why_events import EventReader
from .why_reports import Fault, faults_of, report
from .why_request import doubts, only_counted, runs_with_request
from .wording import listed

__all__ = ["Finding", "Verdict", "verdict", "why"]

# Looking through the events of older runs takes time. Traps' reports are found in all of them.
_OLDER_RUNS_SCANNED = 20


@dataclass(frozen=True)
class Verdict:
    """What is known of one run. No finding is not yet health: `clear` says that."""

    # None if the recording has no run.
    run: str | None
    finding: Finding | None = None
    # Whether the run is known to have had a trap, and the steps that it checked.
    trapped: bool = False
    checked: tuple[Checked, ...] = ()
    # What was not seen and why, each as a sentence.
    unseen: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    # Other runs that had a fault, newest first. Only looked for when no run was named.
    other_faults: tuple[str, ...] = ()
    # The id or pattern that was asked about. Such a verdict is never `clear`.
    request: str | None = None

    @property
    def clear(self) -> bool:
        """Whether every step of every rank was checked, to the end, and none had a fault."""
        return self.finding is None and bool(self.checked) and not self.unseen

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        """The report. Its first line stands alone."""
        if self.finding:
            lines = self.finding.lines()
        else:
            lines = [self._headline(), *(f"  {text}" for text in (*self.unseen, *self.remarks))]
        if self.other_faults:
            others = listed([repr(run) for run in self.other_faults])
            lines.append(f"This is about the run {self.run!r}. Other runs had a fault: {others}.")
        return lines

    def _repr_html_(self) -> str:
        headline, *rest = self.lines()
        if self.finding is None:
            return markup.card(headline, markup.lines(rest))
        added = self.lines()[len(self.finding.lines()) :]
        return self.finding._repr_html_() + "".join(map(markup.card, added))

    def _headline(self) -> str:
        if self.request:
            return f"No fault was seen in the request {self.request!r}. This is no all-clear:"
        steps = "; ".join(map(str, self.checked[:4]))
        if len(self.checked) > 4:
            steps += f"; and {len(self.checked) - 4} more"
        if self.clear:
            return f"All clear: the trap checked {steps}, and found no fault."
        if self.checked:
            return f"No fault so far, in {steps}. This is no all-clear:"
        return "No fault was seen, but no step is known to have been checked:"


def why(source: Source, *, run: str | None = None, request: str | None = None) -> Finding | None:
    """The first fault of `run`, or of the newest launch. None if none was seen.

    None is no all-clear: `verdict` says what was checked. With `request`, the first fault of a
    matching request, in the newest run that has one.
    """
    if request is not None:
        return verdict(source, run=run, request=request).finding
    info, faults = _choose(source, _runs(source, "why"), run)
    if info is None or not faults:
        return None
    return report(source, info, faults, RunCoverage(source, info))


def verdict(source: Source, *, run: str | None = None, request: str | None = None) -> Verdict:
    """The finding of `why`, with what was checked and what was not."""
    pattern = request_pattern(request)
    return _judge_request(source, run, pattern) if pattern else judge(source, run, job_ended=False)


def _judge_request(whole: Source, run: str | None, request: str) -> Verdict:
    runs, source = _runs(whole, "verdict"), RequestSource(whole, request)
    if not runs and run is None:
        return Verdict(None, unseen=("Nothing has been recorded.",), request=request)
    chosen = [run] if run is not None else [info.run for info in runs_with_request(source, runs)]
    found = [_choose(source, runs, name) for name in chosen or [runs[-1].run]]
    info, faults = next((each for each in found if each[1]), found[0])
    assert info
    coverage = RunCoverage(source, info)
    result = Verdict(info.run, trapped=coverage.has_trap, request=request)
    if faults:
        return replace(result, finding=report(source, info, faults, coverage))
    for each in [info] if run is not None else reversed(runs):
        if finding := only_counted(whole, each, request):
            return replace(result, run=each.run, trapped=True, finding=finding)
    return replace(result, unseen=tuple(doubts(whole, info, request)))


def judge(source: Source, run: str | None, *, job_ended: bool) -> Verdict:
    """`verdict`, for a caller who may know that the job is no longer running."""
    runs = _runs(source, "verdict")
    info, faults = _choose(source, runs, run)
    if info is None:
        return Verdict(None, unseen=("Nothing has been recorded.", *source.problems()))
    result = _judge_run(source, info, faults, job_ended)
    if run is not None:
        return result
    result = replace(result, other_faults=_other_faults(source, runs, info))
    siblings = _newest_launch(runs)[1:]
    if result.finding or not siblings:
        return result
    doubtful = [each.run for each in siblings if not _judge_run(source, each, [], job_ended).clear]
    remark = f"This is {info.run!r}, the newest of the launch's {len(siblings) + 1} runs."
    if doubtful:
        names = listed([repr(name) for name in doubtful])
        unseen = f"{remark} These were not checked in full: {names}."
        return replace(result, unseen=(*result.unseen, unseen))
    return replace(result, remarks=(*result.remarks, f"{remark} The others are all clear."))


def _judge_run(source: Source, info: RunInfo, faults: list[Fault], job_ended: bool) -> Verdict:
    coverage = RunCoverage(source, info)
    result = Verdict(info.run, trapped=coverage.has_trap, checked=coverage.checked())
    unseen = [*coverage.lost(), *coverage.holes()]
    if faults:
        finding = report(source, info, faults, coverage)
        trapped = coverage.has_trap or any(fault.from_trap for fault in faults)
        return replace(result, finding=finding, trapped=trapped, unseen=tuple(unseen))
    unseen += coverage.unfinished(job_ended)
    if not coverage.has_trap:
        unseen += _without_trap(info)
    return replace(result, unseen=tuple(unseen), remarks=tuple(coverage.scaler_skips()))


def _runs(source: Source, caller: str) -> list[RunInfo]:
    readable = isinstance(source, Source) and not isinstance(source, type)
    if not readable or inspect.iscoroutinefunction(source.runs):
        raise InvalidArgument(
            f"{caller} takes a Recording, such as dbgstream.Recording(DIRECTORY) or "
            f"listener.recording, not {type(source).__name__}"
        )
    return source.runs()


def _choose(
    source: Source, runs: list[RunInfo], run: str | None
) -> tuple[RunInfo | None, list[Fault]]:
    """The run that is meant, and its faults."""
    if run is not None:
        check_text("run", run)
        info = find_run(runs, run)
        if info is None:
            known = ", ".join(repr(each.run) for each in runs[-10:]) or "none"
            raise NotFound(f"there is no run {run!r}; the runs are: {known}")
        # A full name goes on meaning this launch if another starts meanwhile.
        info = replace(info, run=run)
        return info, faults_of(source, info)
    if not runs:
        return None, []
    for info in _newest_launch(runs):
        if faults := faults_of(source, info):
            return info, faults
    return runs[-1], []


def _newest_launch(runs: list[RunInfo]) -> list[RunInfo]:
    """Its runs, newest first. A sweep makes many, and a fault in any is the launch's fault."""
    newest = runs[-1]
    if not newest.launch:
        return [newest]
    return [info for info in reversed(runs) if info.launch == newest.launch]


def _other_faults(source: Source, runs: list[RunInfo], chosen: RunInfo) -> tuple[str, ...]:
    reported = {note.run for note in source.notes(NoteKind.TRAP)}
    others = [info for info in reversed(runs) if info is not chosen]
    for info in others[:_OLDER_RUNS_SCANNED]:
        if not info.events or info.run in reported:
            continue
        if any(EventReader(source, info.run, rank).first_fault() for rank in info.ranks):
            reported.add(info.run)
    return tuple(info.run for info in others if info.run in reported)


def _without_trap(info: RunInfo) -> list[str]:
    sentences = ["No trap has reported from this run."]
    if info.events:
        watched = f"Only what was watched was seen: {counted(info.events, 'tensor')}"
        sentences.append(f"{watched}, from step {info.first_step} to step {info.last_step}.")
    else:
        sentences.append("No tensor was recorded.")
    if info.dropped or info.evicted_events:
        sentences.append(f"{info.dropped:,} were dropped, and {info.evicted_events:,} evicted.")
    return sentences
