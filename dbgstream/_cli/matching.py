"""What to say when a name, a pattern or a filter matches nothing."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio

from .._core.errors import NotFound, Unavailable
from .._core.events import Name
from .._core.patterns import close_names
from .._core.refs import split_slot
from .._core.rules import Rule, selects_job, selects_output
from .._core.wording import counted
from .describe import job as job_label
from .describe import spans
from .terminal import warn

if TYPE_CHECKING:
    from .._listen import Client


def no_match(
    pattern: str, known: Sequence[Name], run: str | None = None, rank: int | None = None
) -> NotFound:
    """Names the part of the question that failed. `known` is every name there is."""
    if not known:
        return NotFound(f"nothing matches {pattern!r}: no job has offered a tensor yet")
    runs = list(dict.fromkeys(name.run for name in known))
    if run is not None and run not in runs:
        choices = close_names(run, runs) or runs[-10:]
        return NotFound(f"there is no run {run!r}; there is {', '.join(map(repr, choices))}")
    known = [name for name in known if run in (None, name.run)]
    ranks = {name.rank for name in known}
    if rank is not None and rank not in ranks:
        return NotFound(f"there is no rank {rank}; there is {spans(ranks)}")
    error = NotFound(f"no tensor matches {pattern!r}")
    slotted = split_slot(pattern)
    close = close_names(pattern, (name.name for name in known if rank in (None, name.rank)))
    if slotted and any((name.name, name.slot) == (slotted.name, slotted.slot) for name in known):
        error.add_note(
            f"Patterns leave out the slot: use {slotted.name!r}. "
            f"`watch`, `tail` and `break` then take --slot {slotted.slot}."
        )
    elif close:
        error.add_note(f"Did you mean {' or '.join(map(repr, close))}?")
    else:
        error.add_note("`dbgstream ls` lists every name.")
    return error


def cannot_fire(names: Sequence[Name]) -> str | None:
    """Why none of these names can fire; None if one can."""
    if not names or not all(name.unavailable for name in names):
        return None
    others = len({name.name for name in names}) - 1
    rest = f". Nor can the {counted(others, 'other name')}" if others else ""
    return f"{names[0].name!r} cannot fire: {names[0].unavailable}{rest}"


async def check_matches(client: "Client", rule: Rule) -> int:
    """How many names the rule matches now. Only warns of none: a job may come later."""
    offered = await client.names(rule.pattern, run=rule.run, rank=rule.rank)
    fitting = [n for n in offered if selects_output(rule, n)]
    connected = {job.run for job in (await client.status()).jobs if job.connected}
    current = [n for n in fitting if n.run in connected or not connected]
    matching = {n.name for n in current}
    reason = cannot_fire(current)
    if reason:
        caution(reason)
    elif fitting and not matching:
        caution(f"only runs that have ended offered a tensor that matches {rule.pattern!r}")
    elif offered and not matching:
        caution(f"no tensor that matches {rule.pattern!r} has that slot and op")
    elif not matching:
        error = no_match(rule.pattern, await client.names(), rule.run, rule.rank)
        caution(str(error))
        for hint in getattr(error, "__notes__", ()):
            warn(hint)
    return len(matching)


async def relay_notices(client: "Client", rule: Rule, told: set[str]) -> None:
    """Prints why watches cannot fire, once each, until cancelled or the listener leaves."""
    with suppress(Unavailable):
        while True:
            await tell_notices(client, rule, told)
            await anyio.sleep(1)


async def tell_notices(client: "Client", rule: Rule, told: set[str]) -> None:
    """Prints the notices that are not in `told`. Those of jobs that were gone before stay out."""
    for job in (await client.status()).jobs:
        if job.connected:
            told.add(job.publisher)
        if job.publisher in told and selects_job(rule, job.run, job.rank):
            for notice in [notice for notice in job.notices if notice not in told]:
                told.add(notice)
                caution(f"{job_label(job)}: {notice}")


def caution(text: str) -> None:
    warn(("warning: ", "bold yellow"), text)
