"""Why a run went wrong: the report of its trap, or else what its events show."""

import inspect
from collections import defaultdict
from dataclasses import replace

from .._core.errors import InvalidArgument, NotFound
from .._core.events import check_text
from .._core.finding import Finding
from .._core.source import Source
from .why_traced import trace_events

__all__ = ["Finding", "why"]

_GROUPS_SHOWN = 3


def why(source: Source, *, run: str | None = None) -> Finding | None:
    """The first fault of `run`, or of the newest run that has one. None if there is none."""
    readable = isinstance(source, Source) and not isinstance(source, type)
    if not readable or inspect.iscoroutinefunction(source.runs):
        raise InvalidArgument(
            "why takes a Recording, such as dbgstream.Recording(DIRECTORY) or listener.recording, "
            f"not {type(source).__name__}"
        )
    if run is not None:
        check_text("run", run)
    runs = source.runs()
    if run is not None and run not in (known := [info.run for info in runs]):
        listed = ", ".join(map(repr, known[-10:])) or "none"
        raise NotFound(f"there is no run {run!r}; the runs are: {listed}")
    for info in reversed(runs):
        if run not in (None, info.run):
            continue
        findings = [
            replace(Finding.from_json(note.data), run=note.run, rank=note.rank)
            for note in source.notes("trap", run=info.run)
        ]
        harmless = {
            (note.rank, note.step, note.data.get("position"))
            for note in source.notes("contained", run=info.run)
        }
        contained = [f for f in findings if _moment(f) in harmless]
        findings = [f for f in findings if _moment(f) not in harmless] or [*contained]
        # A rank that only received the NaN says nothing of its origin, but events may.
        if all(finding.cause == "received" for finding in findings):
            for rank in set(info.ranks) - {finding.rank for finding in findings}:
                findings += (trace_events(source, info, rank) or ())[:1]
        if findings:
            first = _first(findings)
            asides = [*_edits(source, first), *_harmless(first, contained)]
            first = replace(first, details=(*first.details, *asides))
            if run is None and info is not runs[-1]:
                older = (
                    f"This is from the run {info.run!r}; the newest, {runs[-1].run!r}, has none."
                )
                first = replace(first, details=(*first.details, older))
            return first
    return None


def _moment(finding: Finding) -> tuple[int, int, int]:
    return finding.rank, finding.step, finding.position


def _first(findings: list[Finding]) -> Finding:
    """The finding that came first in the job's own order, for the ranks' clocks may differ."""
    findings.sort(key=lambda f: (f.step, f.cause == "received", f.position, f.rank))
    first = findings[0]
    others: dict[int, Finding] = {}
    for finding in findings:
        if finding.rank != first.rank:
            others.setdefault(finding.rank, finding)
    groups = defaultdict(list)
    for rank, other in sorted(others.items()):
        what = f"failed too, in {other.module} ({other.pass_})"
        if other.cause == "received":
            what = "received the bad values from elsewhere"
        groups[f"{what} at step {other.step}"].append(rank)
    details = [f"{_ranks(ranks)} {what}." for what, ranks in groups.items()][:_GROUPS_SHOWN]
    if first.cause == "received":
        details.append(
            "No rank here saw the fault begin: add the recordings of the other ranks, "
            "or look at what changes gradients between the backward pass and the update."
        )
    if later := [finding for finding in findings[1:] if finding.rank == first.rank]:
        faults = ", ".join(f"{finding.module} at step {finding.step}" for finding in later)
        details.append(f"Later faults: {faults}.")
    briefs = tuple(
        {"rank": rank, "step": f.step, "module": f.module, "pass": f.pass_, "cause": f.cause}
        for rank, f in sorted(others.items())
    )
    return replace(first, details=(*first.details, *details), other_ranks=briefs)


def _edits(source: Source, first: Finding) -> list[str]:
    notes = source.notes("edit", run=first.run, rank=first.rank, step=first.step)
    names = list(dict.fromkeys(str(note.data.get("name")) for note in notes))
    return [f"In this step a pause edited {', '.join(names[:_GROUPS_SHOWN])}."] * bool(names)


def _harmless(first: Finding, contained: list[Finding]) -> list[str]:
    if _moment(first) in map(_moment, contained):
        return ["It looks harmless: the model's output, the loss and the weights stayed finite."]
    faults = list(dict.fromkeys(f"{f.module} at step {f.step}" for f in contained))
    return [f"NaN that looked harmless: {', '.join(faults[:_GROUPS_SHOWN])}."] * bool(faults)


def _ranks(ranks: list[int]) -> str:
    if len(ranks) > 8:
        return f"{len(ranks)} ranks"
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
