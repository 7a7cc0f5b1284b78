"""The finding of a rank that no trap reported on, from its recorded events."""

from dataclasses import replace

from .._core.events import RunInfo
from .._core.finding import Finding
from .._core.source import Source
from .blame import blame
from .why_events import EventReader, pass_of
from .wording import describe, listed, unseen_steps_text

_RUN_UP_STEPS = 20


def trace_events(source: Source, run: RunInfo, rank: int) -> tuple[Finding, str] | None:
    """The finding, and the publisher whose events show it."""
    reader = EventReader(source, run.run, rank)
    fault = reader.first_fault()
    if fault is None:
        return None
    record = reader.record(fault)
    cause = blame(record)
    origin = reader.seen_as[cause.value]
    event = origin.event
    # Events do not tell which pass the harm came in, only where the first bad tensor is.
    finding = describe(replace(record, pass_=pass_of(event.name)), cause)

    inputs, unwatched = reader.inputs_of(origin)
    details = []
    if not event.request:  # the steps before a request are not its past
        details.append(unseen_steps_text(cause.value, event.step, *reader.steps_seen(event)))
    if record.guessed_inputs:
        details += [f"Just before it came {seen.exhibit()}." for seen in inputs]
        details.append("This is the first of the watched tensors; one before it may be to blame.")
    elif unwatched:
        details.append(f"Not watched, so perhaps to blame: {listed(unwatched, 5)}.")
    if run.dropped or run.evicted_events:
        details.append("Some events of this run were lost, and an earlier fault may be in them.")
    earlier = range(0 if event.request else event.step)[-_RUN_UP_STEPS:]
    run_up = {seen.event.name: reader.sizes(seen, earlier) for seen in (origin, *inputs[:2])}
    finding = replace(
        finding,
        run=event.run,
        rank=rank,
        op=event.op,
        request=event.request,
        position=origin.index,
        details=(*finding.details, *filter(None, details)),
        inputs=() if record.guessed_inputs else tuple(seen.exhibit() for seen in inputs),
        run_up={f"largest |{name}|": sizes for name, sizes in run_up.items() if sizes},
    )
    return finding, event.publisher
