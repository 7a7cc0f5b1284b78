"""Reads back the feeds that a trap has saved."""

from ..._core.dtypes import Array
from ..._core.errors import InvalidArgument, NotFound
from ..._core.events import EVIDENCE
from ..._core.finding import Finding
from ..._core.source import Source


def load_feeds(recording: Source, finding: Finding) -> dict[str, Array]:
    """The feeds of the run that `finding` is about, as `Executor.run` takes them."""
    if not isinstance(finding, Finding) or "feeds" not in finding.recipe:
        raise InvalidArgument(
            "load_feeds takes a recording, and what dbgstream.why finds in it after a fault "
            "under Executor(trap=True)"
        )
    names = finding.recipe["feeds"]
    events = recording.events(run=finding.run, rank=finding.rank, step=finding.step, op=EVIDENCE)
    saved: dict[str, Array] = {}
    for event in events:
        if event.value is not None and event.request == finding.request:
            saved.setdefault(event.name, event.value)
    missing = [repr(name) for name in names if name not in saved]
    if missing:
        raise NotFound(
            f"the recording lacks the feeds {', '.join(missing)} of step {finding.step}: "
            "they were evicted or dropped, or are no tensors"
        )
    return {name: saved[name] for name in names}
