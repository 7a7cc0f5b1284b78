"""The verdict on one request of a server, which leaves no trace while its gates are closed."""

from .._core.events import RunInfo
from .._core.finding import Finding
from .._core.notes import NoteKind
from .._core.patterns import selects_request
from .._core.source import Source
from .._core.wording import counted
from .blame import Kind
from .why_coverage import RunCoverage


def runs_with_request(source: Source, runs: list[RunInfo]) -> list[RunInfo]:
    """Those that `source`, which is narrowed, has an event or a finding of. Newest first."""
    reported = {note.run for note in source.notes(NoteKind.TRAP)}
    return [
        info
        for info in reversed(runs)
        if info.run in reported or any(source.events(run=info.run, values=False, limit=1))
    ]


def only_counted(source: Source, info: RunInfo, request: str) -> Finding | None:
    """The first matching request that a trap saw go bad, and has made no report on."""
    counted_ones = RunCoverage(source, info).bad_requests()
    matching = [each for each in counted_ones if selects_request(request, each[1].request)]
    if not matching:
        return None
    rank, bad = min(matching, key=lambda each: each[1].step)
    detail = (
        "It came among many bad requests, so it was only counted: its feeds were not saved, and "
        "the node is not known. Send it again later, or ask `why` about the whole run."
    )
    return Finding(
        module=bad.name,
        pass_="forward",
        name=bad.name,
        step=bad.step,
        cause=Kind.UNSEEN.value,
        summary=f"the fetch {bad.name} held NaN or an infinity.",
        details=(detail,),
        action="continued",
        run=info.run,
        rank=rank,
        request=bad.request,
    )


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
