"""Queries and statuses to and from their messages."""

from .._core.rules import ActiveRule
from .._core.selection import ALL_STEPS, Selection
from .._core.status import FaultStatus, JobStatus, PauseStatus, Status
from .._wire.messages import v1
from .._wire.native.calls import convert

RULE_HEADER = "dbgstream-rule"
_LAST_STEP = (1 << 63) - 1


def query_message(selection: Selection, kind: str | None = None) -> v1.Query:
    """`kind` is that of the notes to read."""
    steps = selection.steps
    start = stop = stride = None
    if steps != ALL_STEPS:
        start, stop, stride = (min(n, _LAST_STEP) for n in (steps.start, steps.stop, steps.step))
        stop = max(stop, start)
    return convert(
        selection, v1.Query, kind=kind, step_start=start, step_stop=stop, step_stride=stride
    )


def read_query(message: v1.Query) -> Selection:
    steps = ALL_STEPS
    if message.step_start is not None and message.step_stop is not None:
        steps = range(message.step_start, message.step_stop, message.step_stride or 1)
    return convert(message, Selection, steps=steps)


def status_message(status: Status) -> v1.Status:
    return convert(
        status,
        v1.Status,
        jobs=[convert(job, v1.JobStatus) for job in status.jobs],
        rules=[convert(rule, v1.Rule) for rule in status.rules],
        pauses=[convert(pause, v1.PauseStatus) for pause in status.pauses],
        faults=[convert(fault, v1.FaultStatus) for fault in status.faults],
    )


def read_status(message: v1.Status) -> Status:
    return convert(
        message,
        Status,
        jobs=tuple(convert(job, JobStatus) for job in message.jobs),
        rules=tuple(convert(rule, ActiveRule) for rule in message.rules),
        pauses=tuple(convert(pause, PauseStatus) for pause in message.pauses),
        faults=tuple(convert(fault, FaultStatus) for fault in message.faults),
    )
