"""`status` and `ls`: what a listener or a recording holds."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from .._core.errors import RecordingError, Unsupported
from .._core.events import Name, Note, RunInfo
from .._core.jsonable import jsonable
from .._core.notes import NoteKind
from .._core.patterns import PatternIndex
from .._core.refs import label
from .._core.rules import STRENGTH, ActiveRule, selects_job
from .._core.status import JobStatus, Status
from .._core.wording import counted
from . import describe
from .describe import BAD, NAME, span, spans, tensor_type
from .matching import caution, no_match
from .options import Json, Pattern, Rank, Records, Run, Token, Url
from .sources import LiveSource, open_source
from .terminal import Line, Part, print_json, print_table, say, warn

if TYPE_CHECKING:
    from .._core.source import Source

_LOST = "ended without a goodbye (a crash, a kill or a broken connection)"


def status(
    record: Records = None, url: Url = None, token: Token = None, as_json: Json = False
) -> None:
    """Show jobs, rules, pauses and recorded runs."""
    runs: list[RunInfo] = []
    lost: list[Note] = []
    with open_source(record, url, token, everywhere=True) as source:
        live = source.status() if isinstance(source, LiveSource) else None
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
        held = {pause.publisher: "paused" for pause in live.pauses}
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
            f"step {pause.step}, at ",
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
    return [
        info.run,
        spans(info.ranks),
        "" if info.first_step is None else span(info.first_step, info.last_step or 0),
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


def ls(
    pattern: Pattern = "*",
    run: Run = None,
    rank: Rank = None,
    record: Records = None,
    url: Url = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """List the tensors that jobs offer, opened or not."""
    with open_source(record, url, token, everywhere=True) as source:
        names = source.names(pattern, run=run, rank=rank)
        rules = source.status().rules if isinstance(source, LiveSource) else ()
        known = names or source.names(run=run) or source.names()
        runs = _newest_first(source, names)
    if as_json:
        print_json(names)
    if not names and (pattern, run, rank) != ("*", None, None):
        raise no_match(pattern, known, run, rank)
    if not names:
        warn("No job has offered a tensor yet.")
    elif not as_json:
        _print_names(sorted(names, key=lambda name: runs[name.run]), rules)


def _newest_first(source: "Source", names: Sequence[Name]) -> dict[str, int]:
    """Each run's place in the list: those that are connected, then the recorded ones."""
    runs = [name.run for name in names]
    with suppress(Unsupported):
        runs += [info.run for info in source.runs()]
    if isinstance(source, LiveSource):
        runs += [job.run for job in source.status().jobs if job.connected]
    return {run: place for place, run in enumerate(dict.fromkeys(reversed(runs)))}


def _print_names(names: Sequence[Name], rules: Sequence[ActiveRule]) -> None:
    # Runs and ranks mostly offer the same tensors, and share a row where they do.
    index = PatternIndex((rule.pattern, rule) for rule in rules)
    rows: dict[tuple[str, ...], dict[str, list[int]]] = {}
    for name in names:
        modes = [
            rule.mode
            for rule in index.find(name.name)
            if selects_job(rule, name.run, name.rank)
            and rule.slot in (None, name.slot)
            and rule.op in (None, name.op)
        ]
        key = (
            label(name),
            tensor_type(name.dtype, name.shape) or "?",
            name.kind,
            max(modes, key=STRENGTH.__getitem__, default=""),
        )
        rows.setdefault(key, {}).setdefault(name.run, []).append(name.rank)
    many_runs = len({name.run for name in names}) > 1
    many_ranks = any(name.rank for name in names)
    lines: list[Line] = []
    for (text, *rest), runs in rows.items():
        run, ranks = next(iter(runs.items()))
        if len(runs) > 1:
            run += f" and {len(runs) - 1:,} more"
        jobs = run if many_runs else "", spans(ranks) if many_ranks else ""
        lines.append([(text, NAME), *rest, *jobs])
    print_table(["NAME", "TYPE", "KIND", "WATCHED", "RUN", "RANKS"], lines)
