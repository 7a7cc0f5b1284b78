"""`status`: what a listener or a recording holds."""

import time

from .._core.errors import RecordingError, Unsupported
from .._core.events import Note, RunInfo
from .._core.jsonable import jsonable
from .._core.notes import NoteKind
from .._core.refs import label
from .._core.rules import ActiveRule
from .._core.status import JobStatus, Status
from .._core.wording import counted
from .._store import Recording
from . import describe
from .describe import BAD, NAME, span, spans
from .matching import caution
from .options import Json, Records, Token, Url
from .sources import open_source
from .terminal import Line, Part, print_json, print_table, say

_LOST = "ended without a goodbye (a crash, a kill or a broken connection)"


def status(
    record: Records = None, url: Url = None, token: Token = None, as_json: Json = False
) -> None:
    """Show jobs, rules, pauses and recorded runs."""
    runs: list[RunInfo] = []
    lost: list[Note] = []
    with open_source(record, url, token, everywhere=True) as source:
        live = None if isinstance(source, Recording) else source.status()
        try:
            runs, lost = source.runs(), source.notes(NoteKind.LOST)
        except Unsupported:
            pass  # a listener that keeps nothing
        except RecordingError as error:
            if not live:
                raise
            caution(str(error))  # its jobs and pauses matter all the more
    if as_json:
        print_json((jsonable(live) or {}) | {"runs": runs, "lost": lost})
        return
    if live:
        _print_live(live)
    if live and runs:
        say()
    if runs:
        headers = ["RECORDED RUN", "RANKS", "STEPS", ">TENSORS", ">DROPPED", "EVICTED", "STARTED"]
        print_table(headers, map(_run_row, runs))
    elif not live:
        say("The recording is empty.")
    for note in lost:
        if not (live and any(job.publisher == note.publisher for job in live.jobs)):
            say((f"{describe.job(note)}: it {_LOST} at step {note.step} or later", BAD))


def _print_live(live: Status) -> None:
    say("Listening on ", ", ".join(live.urls))
    if live.record:
        say("Recording to ", live.record)
    if live.record_error:
        say((f"The recording cannot be written: {live.record_error}", BAD))
    say()
    if live.jobs:
        jobs = sorted(live.jobs, key=lambda job: not job.connected)
        held = {pause.publisher: "paused" for pause in live.pauses if not pause.request}
        held |= {publisher: "held" for fault in live.faults for publisher in fault.publishers}
        print_table(
            [
                "RUN",
                ">RANK",
                "STATE",
                ">STEP",
                ">TENSORS",
                ">PER SEC",
                ">DROPPED",
                "TRAP",
                "PROCESS",
            ],
            [_job_row(job, held.get(job.publisher)) for job in jobs],
        )
    else:
        say("No job has connected. Start one with `dbgstream run train.py`, or add taps to it.")
    for job in live.jobs:
        if job.lost:
            say((f"{describe.job(job)}: it {_LOST} at step {job.step} or later", BAD))
        for notice in job.notices:
            say((f"{describe.job(job)}: {notice}", "yellow"))
    say()
    if live.rules:
        print_table([">RULE", "PATTERN", "MODE", "ONLY", "UNTIL"], map(_rule_row, live.rules))
    else:
        say("No rules, so every gate is closed. Open some with `dbgstream watch PATTERN`.")
    if live.pauses:
        say()
    for pause in live.pauses:
        say(
            ("Paused", "bold yellow"),
            f" for {max(time.time() - pause.since, 0):.0f} s: {describe.job(pause)}, ",
            f"{describe.moment(pause)}, at ",
            (label(pause), NAME),
        )
    for fault in live.faults:
        say()
        left = describe.time_left(fault.seconds_left)
        say(("Held", "bold yellow"), f": {describe.held_ranks(fault)}, {left}")
        say(f"  {fault.summary}")
        say("  Look and decide with `dbgstream break`.")


def _losses(count: int) -> Part:
    return (f"{count:,}", BAD) if count else "0"


def _job_row(job: JobStatus, held: str | None) -> Line:
    absent = "idle or gone" if job.protocol == "tfdbg" else "gone"
    state = ("running", "green") if job.connected else (absent, "dim")
    if job.lost:
        state = ("lost", BAD)
    trap = [job.trap or "", f"{job.skipped:,} skipped" if job.skipped else ""]
    return [
        job.run,
        str(job.rank),
        (held, "bold yellow") if held else state,
        str(job.step),
        f"{job.received:,}",
        f"{job.rate:,.0f}",
        _losses(job.dropped),
        ", ".join(filter(None, trap)),
        f"{job.pid} on {job.host}" if job.pid else job.protocol,
    ]


def _rule_row(rule: ActiveRule) -> Line:
    until = "its client leaves" if rule.attached else ""
    return [str(rule.id), (rule.pattern, NAME), rule.mode, describe.limits_of(rule), until]


def _run_row(info: RunInfo) -> Line:
    evicted = {"value": info.evicted_values, "whole tensor": info.evicted_events}
    ends = info.first_step, info.last_step, info.first_vitals_step, info.last_vitals_step
    steps = [step for step in ends if step is not None]
    return [
        info.run,
        spans(info.ranks),
        span(min(steps), max(steps)) if steps else "",
        f"{info.events:,}",
        _losses(info.dropped),
        ", ".join(counted(count, noun) for noun, count in evicted.items() if count),
        _clock(info.started),
    ]


def _clock(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):  # the job chose the number
        return str(seconds)
