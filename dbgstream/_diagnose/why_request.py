"""The verdict on one request of a server, which leaves no trace while its gates are closed."""

from .._core.events import RunInfo
from .._core.notes import NoteKind
from .._core.source import Source
from .._core.wording import counted
from .why_coverage import RunCoverage


def runs_with_request(source: Source, runs: list[RunInfo]) -> list[RunInfo]:
    """Those that `source`, which is narrowed, has an event or a finding of. Newest first."""
    reported = {note.run for note in source.notes(NoteKind.TRAP)}
    return [
        info
        for info in reversed(runs)
        if info.run in reported or any(source.events(run=info.run, values=False, limit=1))
    ]


def doubts(whole: Source, info: RunInfo, request: str) -> list[str]:
    """Why a request without a finding may yet have had a fault."""
    seen = sum(1 for _ in whole.events(run=info.run, request=request, values=False))
    sentences = [f"Only what was watched of it was seen: {counted(seen, 'tensor')}."]
    if not seen:
        sentences = ["Nothing of it is recorded: its gates were closed, or no request has that id."]
    coverage = RunCoverage(whole, info)
    if not coverage.has_trap:
        sentences.append("No trap has reported from this run.")
    elif whole.notes(NoteKind.TRAP, run=info.run):
        sentences.append(
            "Other requests had faults. A trap only counts those that repeat one, or come too fast "
            "to be explained, and this may be among them."
        )
    if info.dropped or info.evicted_events:
        sentences.append(f"{info.dropped:,} were dropped, and {info.evicted_events:,} evicted.")
    return [*sentences, *coverage.lost(), *coverage.holes()]
