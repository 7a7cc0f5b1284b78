"""`show`: one tensor, over time and close up."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from .._core.errors import InvalidArgument, NotFound
from .._core.events import IDENTITY, STATS_ONLY, Name, TensorEvent
from .._core.jsonable import jsonable
from .._core.refs import label
from .._core.stats import summarize
from .._core.wording import counted
from .._query import values
from .._query.occurrences import badness, first_worst, with_value
from . import describe, detail
from .describe import BAD, NAME, tensor_type
from .history import History
from .matching import no_match
from .options import Json, Rank, Records, Run, Steps, Token, Url, whole
from .sources import open_source
from .terminal import print_json, say

if TYPE_CHECKING:
    from .._core.source import Source


def show(
    name: Annotated[str, Argument(metavar="NAME", help="A tensor's name, as `ls` prints it.")],
    index: Annotated[
        str | None, Argument(metavar="SLICE", help="Print these elements, such as '[0, 2:5]'.")
    ] = None,
    step: Steps = None,
    iteration: Annotated[int | None, whole("--iteration", "Only this pass through a loop.")] = None,
    rows: Annotated[int, whole("--rows", "Fold the steps into at most N rows.", lowest=2)] = 16,
    run: Run = None,
    rank: Rank = None,
    record: Records = None,
    url: Url = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Show a tensor's statistics over steps, then its last value."""
    where = None if index is None else values.parse_index(index)
    with open_source(record, url, token) as source:
        candidates, attached = _resolve(source, name, run, rank)
        if attached and where is None:
            where = values.parse_index(attached)
        key = _choose(source, candidates, step)
        history, listed, last = History(rows), [], None
        # A slice is printed without the history, which can be long.
        newest = where is not None and iteration is None and not as_json
        limit = 1 if newest else None
        events = source.events(**key, step=step, values=False, reverse=newest, limit=limit)
        for event, number in _numbered(events):
            if iteration in (None, number):
                history.add(event, number)
                last = event
                if as_json:
                    listed.append({f: getattr(event, f) for f in ("step", "iteration", "stats")})
        if last is None:
            raise NotFound(f"{name!r} has no iteration {iteration} there")
        chosen = last
        if iteration is None:
            worst = first_worst(source, key | {"step": chosen.step})
            chosen = worst if worst and badness(worst) > badness(chosen) else chosen
        is_last = chosen is last
        event = with_value(source, key, chosen, is_late=is_last)
        elsewhere = "" if as_json else _elsewhere(source, candidates, event)
    if where is not None and event.value is None:
        raise _no_value(event)
    if as_json:
        print_json(jsonable(event) | {"history": listed} | _as_data(event, where))
        return
    say((label(event), f"bold {NAME}"), "  ", describe.job(event), (elsewhere, "dim"))
    if where is None and history.events > 1:
        say()
        history.print()
        if (bad := history.first_bad) and bad.step != event.step:
            say(
                (f"First not finite at step {bad.step}", BAD), f": add --step {bad.step} to see it."
            )
    say()
    if not is_last:
        say("This is the worst of several in its step; --iteration picks another.")
    _print_event(event, where)


def _resolve(
    source: "Source", text: str, run: str | None, rank: int | None
) -> tuple[list[Name], str]:
    """Every job's entry for the one tensor that `text` means, and a slice typed on its end."""
    head, bracket, tail = text.rpartition("[")
    readings = [(text, ""), (text.strip(), "")]
    if head and tail.rstrip().endswith("]"):
        readings.append((head.strip(), bracket + tail))
    for wanted, index in readings:
        # Names may hold colons and stars themselves, so ask widely and compare exactly.
        offered = source.names(wanted.partition(":")[0] + "*", run=run, rank=rank)
        found = (
            [n for n in offered if label(n) == wanted]
            or [
                n
                for n in offered
                if wanted in (n.name, f"{n.name}:{n.slot}", f"{n.name}:{n.slot}:{n.op}")
            ]
            or (source.names(wanted, run=run, rank=rank) if "*" in wanted else [])
        )
        distinct = list(dict.fromkeys(n.name for n in found))
        if len(distinct) > 1 and "*" in wanted:
            raise InvalidArgument(
                f"{wanted!r} matches {counted(len(distinct), 'name')}, such as "
                f"{', '.join(map(repr, distinct[:3]))}: show takes one"
            )
        if found:
            # Evidence that a trap saved goes by the same name, and may be all there is.
            same = [n for n in offered if n.name == wanted and n not in found]
            return found + same, index
    raise no_match(readings[-1][0], source.names(), run, rank)


def _choose(source: "Source", candidates: Sequence[Name], step: range | None) -> dict[str, Any]:
    """The filters for the newest run and lowest rank that has something to show."""
    age = {info.run: position for position, info in enumerate(source.runs())}
    keys = [
        _filters(n)
        for n in sorted(
            candidates, key=lambda n: (-age.get(n.run, -1), n.op != IDENTITY, n.rank, n.slot)
        )
    ]
    for key in keys:
        if list(source.events(**key, step=step, values=False, limit=1)):
            return key
    name = candidates[0].name
    for key in keys:
        ends = [
            e.step
            for back in (False, True)
            for e in source.events(**key, values=False, reverse=back, limit=1)
        ]
        if ends:
            first, last = ends[0], ends[-1]
            known = f"its steps are {describe.span(first, last)}"
            if first > last:  # the job has gone back to a checkpoint
                known = f"it came first at step {first} and last at step {last}"
            raise NotFound(f"{name!r} has no such step; {known}")
    error = NotFound(f"{name!r} is offered, but nothing of it is kept")
    error.add_note(_how_to_open(name))
    raise error


def _filters(name: Name) -> dict[str, Any]:
    return {field: getattr(name, field) for field in ("name", "slot", "op", "run", "rank")}


def _numbered(events: Iterable[TensorEvent]) -> Iterator[tuple[TensorEvent, int]]:
    """With its iteration, or if the job gave none, its place in its step."""
    for _, of_step in groupby(events, attrgetter("step")):
        for place, event in enumerate(of_step):
            yield event, place if event.iteration is None else event.iteration


def _how_to_open(name: str) -> str:
    return f"To get its values from now on: dbgstream watch {shlex.quote(name)} --mode values"


def _no_value(event: TensorEvent) -> NotFound:
    error = NotFound(f"step {event.step} of {event.name!r} has no value: {event.missing}")
    if event.missing == STATS_ONLY:
        error.add_note(_how_to_open(event.name))
    return error


def _elsewhere(source: "Source", candidates: Sequence[Name], event: TensorEvent) -> str:
    """The other ranks and runs that have something of this tensor to show."""

    def is_kept(name: Name) -> bool:
        return bool(list(source.events(**_filters(name), values=False, limit=1)))

    ranks: set[int] = set()
    runs: set[str] = set()
    for name in candidates:
        if name.run != event.run:
            if name.run not in runs and is_kept(name):
                runs.add(name.run)
        elif name.rank != event.rank and name.rank not in ranks and is_kept(name):
            ranks.add(name.rank)
    others = [f"--rank {describe.spans(ranks)}"] * bool(ranks) + [
        f"{counted(len(runs), 'other')} with --run"
    ] * bool(runs)
    return f"  (also {' and '.join(others)})" if others else ""


def _print_event(event: TensorEvent, where: values.Index | None) -> None:
    loop = f", iteration {event.iteration}" if event.iteration else ""
    say(
        (f"Step {event.step}{loop}", "bold"),
        f": {tensor_type(event.dtype, event.shape)}",
        f" on {event.device}" * bool(event.device),
    )
    if event.value is not None and (where is not None or not event.shape):
        detail.print_slice(event.value, where or ())
        return
    if event.stats:
        detail.print_stats(event.stats)
    if event.value is None or event.stats is None:
        say(f"No value: {event.missing}.")
        if event.missing == STATS_ONLY:
            say(_how_to_open(event.name))
        return
    if event.stats.nonfinite:
        say()
        detail.print_nonfinite(event.value, event.stats)
    if event.stats.min < event.stats.max and event.stats.count > 16:
        say()
        detail.print_histogram(event.value, event.stats)
    say()
    detail.print_values(event.value)


def _as_data(event: TensorEvent, where: values.Index | None) -> dict[str, Any]:
    if event.value is None:
        return {"histogram": None, "nonfinite": None, "value": None}
    part = None if where is None else values.take(event.value, where)
    return detail.as_data(event.value, event.stats or summarize(event.value)) | {"value": part}
