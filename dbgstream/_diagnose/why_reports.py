"""The first fault of a run, with what the recording knows of it and its trap could not."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from .._core.events import EVICTED, EVIDENCE, IDENTITY, NOT_LOADED, Note, RunInfo
from .._core.finding import SECOND_HAND, Coverage, Exhibit, Finding
from .._core.notes import NoteKind
from .._core.refs import TensorRef
from .._core.source import Source
from .._core.wording import counted
from .blame import Kind
from .why_coverage import RunCoverage
from .why_traced import trace_events
from .wording import listed, ranks_text

_SHOWN = 3
# What traps wrote of their evidence in recordings of format 1, before any could be evicted.
_CLAIMS = (
    f"Saved under the op {EVIDENCE}: ",
    "Too large to save, or lost: ",
    "No listener confirmed: ",
)


class Fault(NamedTuple):
    finding: Finding
    publisher: str
    from_trap: bool = True
    # The trap of a recording of format 1 took it back.
    harmless: bool = False


def faults_of(source: Source, run: RunInfo) -> list[Fault]:
    """Every fault, in the job's own order, for the ranks' clocks may differ. Harmless ones last."""
    harmless = {
        (note.rank, note.step, note.data.get("position"))
        for note in source.notes(NoteKind.CONTAINED, run=run.run)
    }
    # A finding that is sent while the job is held comes again with the decision.
    latest: dict[tuple[str, int, int, int], Fault] = {}
    for note in source.notes(NoteKind.TRAP, run=run.run):
        finding = replace(Finding.from_json(note.data), run=note.run, rank=note.rank)
        finding = replace(finding, request=finding.request or note.request)
        moment = (finding.rank, finding.step, finding.position)
        latest[note.publisher, *moment] = Fault(finding, note.publisher, True, moment in harmless)
    faults = list(latest.values())
    telling = [fault for fault in faults if not fault.harmless] or faults
    if all(fault.finding.cause in SECOND_HAND for fault in telling):
        for rank in set(run.ranks) - {fault.finding.rank for fault in telling}:
            if traced := trace_events(source, run, rank):
                faults.append(Fault(*traced, from_trap=False))
    return sorted(faults, key=_order)


def _order(fault: Fault) -> tuple[bool, int, bool, int, int]:
    finding = fault.finding
    second_hand = finding.cause in SECOND_HAND
    return fault.harmless, finding.step, second_hand, finding.position, finding.rank


def report(source: Source, run: RunInfo, faults: list[Fault], coverage: RunCoverage) -> Finding:
    """The first of `faults`, with a word on the others."""
    first = faults[0]
    finding = first.finding
    counts = coverage.of(first.publisher)
    if first.from_trap:
        finding = _with_evidence(source, run, first)
    if first.from_trap and counts:
        finding = _with_repeats(finding, counts)
    others = [fault.finding for fault in faults[1:] if fault.harmless == first.harmless]
    finding = _with_others(finding, others)
    details = [*_edits(source, first), *_harmless(faults), *coverage.lost(), *coverage.holes()]
    for other in others:
        if other.action == "stopped" and other.rank == finding.rank:
            details.append(f"At step {other.step}, {other.action_text}.")
    if not first.from_trap and counts and _has_checked(counts, finding.step):
        details.append("The trap checked this step, and has reported no harm from it.")
    return _adding(finding, details)


def _adding(finding: Finding, details: list[str]) -> Finding:
    return replace(finding, details=(*finding.details, *details))


def _has_checked(counts: Coverage, step: int) -> bool:
    if counts.first_step is None or counts.last_step is None or counts.gaps:
        return False
    return counts.first_step <= step <= counts.last_step


def _with_evidence(source: Source, run: RunInfo, fault: Fault) -> Finding:
    """Sets `saved` by what the recording holds now."""
    finding = fault.finding
    events = source.events(
        run=finding.run, rank=finding.rank, step=finding.step, op=EVIDENCE, values=False
    )
    exhibits = [*finding.inputs, *finding.evidence, *finding.parameters]
    # A tensor inside a module is only described.
    exhibits += [finding.tensor] if finding.tensor and finding.tensor.saved else []
    # Why each value is missing, or None if it is not.
    fates: dict[tuple[str, int], str | None] = {}
    for exhibit in exhibits:
        was_there = exhibit.saved and run.evicted_events
        fates[exhibit.name, exhibit.slot] = EVICTED if was_there else "not in the recording"
    for event in events:
        if event.publisher == fault.publisher:
            missing = None if event.missing == NOT_LOADED else event.missing
            fates[event.name, event.slot] = missing and missing.partition(":")[0]
    names = defaultdict(list)
    for (name, _), missing in fates.items():
        names[missing].append(name)
    details = [detail for detail in finding.details if not detail.startswith(_CLAIMS)]
    if saved := names.pop(None, None):
        details.append(f"Saved under the op {EVIDENCE}: {listed(saved, 6)}.")
    details += [f"Values {missing}: {listed(group, 6)}." for missing, group in names.items()]

    def marked(exhibit: Exhibit) -> Exhibit:
        return replace(exhibit, saved=fates.get((exhibit.name, exhibit.slot), "") is None)

    return replace(
        finding,
        details=tuple(details),
        tensor=marked(finding.tensor) if finding.tensor else None,
        inputs=tuple(map(marked, finding.inputs)),
        parameters=tuple(map(marked, finding.parameters)),
        evidence=tuple(map(marked, finding.evidence)),
    )


def _with_repeats(finding: Finding, counts: Coverage) -> Finding:
    details = []
    so_far = "" if counts.final else " so far"
    for repeats in counts.repeats:
        if (repeats.step, repeats.position) != (finding.step, finding.position):
            continue
        finding = replace(finding, repeats=repeats.steps)
        text = f"The same fault came again in {counted(repeats.count, 'later step')}{so_far}"
        if repeats.count == len(repeats.steps) <= 8:
            details.append(f"{text}: {listed(repeats.steps)}.")
        elif repeats.steps:
            details.append(f"{text}, from {repeats.steps[0]} to {repeats.steps[-1]}.")
        if repeats.fatal_step is not None:
            details.append(f"At step {repeats.fatal_step} it was fatal: it spoiled the weights.")
    if counts.skipped:
        details.append(f"The trap skipped {counted(counts.skipped, 'update')}{so_far}.")
    if counts.scaler_skipped:
        skipped = counted(counts.scaler_skipped, "update")
        details.append(f"The loss scaler skipped {skipped}{so_far}.")
    return _adding(finding, details)


def _with_others(first: Finding, others: list[Finding]) -> Finding:
    by_rank: dict[int, Finding] = {}
    for finding in others:
        if finding.rank != first.rank:
            by_rank.setdefault(finding.rank, finding)
    groups = defaultdict(list)
    for rank, other in sorted(by_rank.items()):
        what = f"failed too, in {other.module} ({other.pass_})"
        if other.cause == Kind.RECEIVED:
            what = "received the bad values from elsewhere"
        elif other.cause == Kind.UNSEEN:
            what = "had bad values of unknown origin"
        groups[f"{what} at step {other.step}"].append(rank)
    details = [f"{ranks_text(ranks).capitalize()} {what}." for what, ranks in groups.items()]
    del details[_SHOWN:]
    if first.cause == Kind.RECEIVED:
        details.append(
            "No rank here saw the fault begin: add the recordings of the other ranks, "
            "or look at what changes gradients between the backward pass and the update."
        )
    # A request that repeats a fault has a report of its own, and is counted with the first.
    distinct = {(first.module, first.cause): first}
    for finding in others:
        distinct.setdefault((finding.module, finding.cause), finding)
    news = [f for f in others if f.request is None or distinct[f.module, f.cause] is f]
    if later := [_brief(finding) for finding in news if finding.rank == first.rank]:
        details.append(f"Later faults: {listed(later)}.")
    briefs = tuple(
        {"rank": rank, "step": f.step, "module": f.module, "pass": f.pass_, "cause": f.cause}
        for rank, f in sorted(by_rank.items())
    )
    return replace(_adding(first, details), other_ranks=briefs)


def _brief(finding: Finding) -> str:
    request = f" (request {finding.request!r})" if finding.request else ""
    return f"{finding.module} at step {finding.step}{request}"


def _harmless(faults: list[Fault]) -> list[str]:
    if faults[0].harmless:
        return ["It looks harmless: the model's output, the loss and the weights stayed finite."]
    briefs = list(dict.fromkeys(_brief(fault.finding) for fault in faults if fault.harmless))
    return [f"NaN that looked harmless: {listed(briefs, _SHOWN)}."] if briefs else []


def _edits(source: Source, fault: Fault) -> list[str]:
    """What the edits of the failed step have to do with the fault."""
    finding = fault.finding
    notes = source.notes(NoteKind.EDIT, run=finding.run, rank=finding.rank, step=finding.step)
    edits = [note for note in notes if note.publisher == fault.publisher]
    if not edits:
        return []
    names = list(dict.fromkeys(str(note.data.get("name")) for note in edits))
    details = [f"In this step a pause edited {listed(names, _SHOWN)}."]
    if fault.harmless:
        return details
    events = source.events(
        run=finding.run, rank=finding.rank, step=finding.step, values=False, nonfinite=True
    )
    bad = [e for e in events if e.publisher == fault.publisher and e.op != EVIDENCE]
    # A pause records the tensor as it was before the edit.
    before = [event for event in bad if event.seq < edits[-1].seq]
    if not fault.from_trap and len(before) == len(bad):
        return [*details, "Nothing that was watched after the edit was bad."]
    already_bad = {TensorRef.of(event) for event in before}
    others = [note for note in edits if _edited(note) not in already_bad]
    if spoilt := [str(note.data.get("name")) for note in others if note.data.get("nonfinite")]:
        made = f"The edit put NaN or an infinity into {listed(spoilt, _SHOWN)}"
        return [*details, f"{made}, so the fault may be the edit's and not the job's."]
    if before:
        return [*details, "The edit did not save the step."]
    return [*details, "The edit did not save the step, and may itself have led to the fault."]


def _edited(note: Note) -> tuple[object, object, object]:
    return note.data.get("name"), note.data.get("slot", 0), note.data.get("op", IDENTITY)
