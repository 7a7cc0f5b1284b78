"""What befell a run: its faults, its skipped updates and its symptoms, each at its step."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .._core import vitals
from .._core.errors import NotFound
from .._core.events import RunInfo
from .._core.finding import SECOND_HAND, Finding
from .._core.notes import NoteKind
from .._core.runs import find_run
from .._core.selection import Selection
from .._core.source import Source
from .._core.symptom import Symptom
from .._diagnose.why_coverage import RunCoverage
from .._diagnose.why_reports import faults_of, report

_STRETCHES = 300
# Finding a fault in recorded events takes time. A trap's report is looked for in every run.
_RUNS_SCANNED = 20
_STEPS_TO_BE_STUCK = 3


@dataclass(frozen=True)
class Mark:
    """`kind` is fault, skip or symptom. It stands for `count` such, up to `last_step`."""

    kind: str
    step: int
    rank: int
    text: str
    last_step: int
    count: int = 1


def _run(source: Source, run: str) -> RunInfo:
    info = find_run(source.runs(), run)
    if info is None:
        raise NotFound(f"there is no run {run!r}")
    return replace(info, run=run)


def findings(source: Source, run: str) -> list[Finding]:
    """Every fault that `why` knows of, in order, each with its repeats and without details."""
    info = _run(source, run)
    faults = faults_of(source, info)
    if not faults:
        return []
    coverage = RunCoverage(source, info)
    found = []
    for fault in [fault for fault in faults if fault.harmless == faults[0].harmless]:
        finding, counts = fault.finding, coverage.of(fault.publisher)
        again = {(r.step, r.position): r.steps for r in (counts.repeats if counts else ())}
        found.append(replace(finding, repeats=again.get((finding.step, finding.position), ())))
    return found


def finding_at(source: Source, run: str, step: int, rank: int | None = None) -> Finding | None:
    """As `why`, of the fault at `step`: the one that it repeats, or else the last before it."""
    info = _run(source, run)
    known = [each for each in findings(source, run) if each.step <= step]
    if not known:
        return None
    chosen = max(
        known,
        key=lambda each: (step in (each.step, *each.repeats), each.rank == rank, each.step),
    )
    faults = faults_of(source, info)
    moments = [(each.step, each.rank, each.position) for each, *_ in faults]
    place = moments.index((chosen.step, chosen.rank, chosen.position))
    return report(source, info, faults[place:], RunCoverage(source, info))


def faulty_ranks(source: Source) -> dict[str, list[int]]:
    """By the full name of each run with a fault, the ranks on which one began."""
    runs = source.runs()
    reported = {note.run for note in source.notes(NoteKind.TRAP)}
    found = {}
    for age, info in enumerate(reversed(runs)):
        if info.run in reported or (info.events and age < _RUNS_SCANNED):
            faults = [fault.finding for fault in faults_of(source, info)]
            if faults := [each for each in faults if each.cause not in SECOND_HAND] or faults:
                found[info.full_name] = sorted({each.rank for each in faults})
    return found


def marks(source: Source, selection: Selection, symptoms: Sequence[Symptom]) -> list[Mark]:
    """Of all ranks of the selection's run. Neighbours of one kind are joined, to stay few."""
    assert selection.run is not None
    faults = findings(source, selection.run)
    kinds = {
        "fault": [(at, f.rank, f.summary) for f in faults for at in (f.step, *f.repeats)],
        "skip": _skips(source, replace(selection, rank=None)),
        "symptom": [(each.step, each.rank, each.summary) for each in symptoms],
    }
    return [mark for kind, all in kinds.items() for mark in _joined(kind, all, selection.steps)]


def _skips(source: Source, selection: Selection) -> Iterator[tuple[int, int, str]]:
    for series in source.select_vitals(replace(selection, name=vitals.SKIPPED_SPIKE)):
        for step in series.steps[series.values > 0].tolist():
            yield step, series.rank, "The update was skipped as a spike."
    for note in source.notes(NoteKind.SKIPPED, run=selection.run, step=selection.steps):
        who = "The trap" if note.data.get("by") == "policy" else "The loss scaler"
        yield note.step, note.rank, f"{who} skipped the update."


def _joined(kind: str, items: Iterable[tuple[int, int, str]], within: range) -> list[Mark]:
    by_step: dict[int, Mark] = {}
    for step, rank, text in items:
        if step in within:
            by_step.setdefault(step, Mark(kind, step, rank, text, step))
    steps = sorted(by_step)
    joined: dict[int, Mark] = {}
    for step in steps:
        stretch = (step - steps[0]) // ((steps[-1] - steps[0]) // _STRETCHES + 1)
        first = joined.get(stretch)
        joined[stretch] = (
            replace(first, last_step=step, count=first.count + 1) if first else by_step[step]
        )
    return list(joined.values())


def is_stuck(source: Source, finding: Finding) -> bool:
    """Whether the fault reached the weights, and the loss has not been finite of late."""
    if finding.action != "continued":
        return False
    wanted = Selection(name=vitals.LOSS, run=finding.run, rank=finding.rank, limit=100)
    for series in source.select_vitals(wanted):
        if len(series):
            last = int(series.steps[-1])
            recent = replace(wanted, limit=None).at(range(last - _STEPS_TO_BE_STUCK + 1, last + 1))
            return not any(np.isfinite(s.values).any() for s in source.select_vitals(recent))
    return False
