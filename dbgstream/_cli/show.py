"""`show`: one tensor, over time and close up, and the vitals of that name."""

import shlex
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument

from .._core.errors import InvalidArgument, NotFound
from .._core.events import STATS_ONLY, Name, TensorEvent
from .._core.jsonable import jsonable
from .._core.refs import TensorRef, label
from .._core.selection import Selection
from .._core.source import Source
from .._core.stats import summarize
from .._core.vitals import Vitals
from .._core.wording import counted
from .._query import values
from .._query.naming import first_of, jobs_offering, one_job, pattern_for, tensor_meant
from .._query.occurrences import counted_events, numbered
from .._query.questions import AskEvent, ask
from . import describe, detail
from .describe import NAME, tensor_type
from .history import print_history
from .matching import cannot_fire, no_match
from .options import Json, Rank, Records, Request, Run, Steps, Token, Url, whole
from .requests import no_such_request
from .sources import open_source
from .terminal import print_json, say
from .vitals import print_vitals, vitals_of


def show(
    name: Annotated[
        str, Argument(metavar="NAME", help="A tensor, layer or vital, as `ls` prints it.")
    ],
    index: Annotated[
        str | None, Argument(metavar="SLICE", help="Print these elements, such as '[0, 2:5]'.")
    ] = None,
    step: Steps = None,
    iteration: Annotated[int | None, whole("--iteration", "Only this pass through a loop.")] = None,
    rows: Annotated[int, whole("--rows", "Fold the steps into at most N rows.", lowest=2)] = 16,
    run: Run = None,
    rank: Rank = None,
    request: Request = None,
    record: Records = None,
    url: Url = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Show a tensor's vitals and statistics over steps, then its last value."""
    where = None if index is None else values.parse_index(index)
    with open_source(record, url, token, everywhere=run is not None) as source:
        scope = Selection(run=run, rank=rank, request=request).at(step)
        listed_vitals = []
        if where is None and iteration is None and request is None:
            listed_vitals = vitals_of(source, name.strip(), scope)
        vitals = [series for series in listed_vitals if len(series)]
        try:
            tensor, attached = _resolve(source, name, run, rank)
            wanted = scope.only(tensor)
            selection = one_job(source, wanted)
            if first_of(source, selection) is None:
                raise _nothing_to_show(source, wanted, tensor.name)
        except NotFound:
            if not listed_vitals:
                raise
            _show_only_vitals(name.strip(), vitals, rows, as_json)
            return
        if vitals and selection.run != vitals[0].run:  # two launches never mix
            ages = [info.run for info in source.runs()]
            if vitals[0].run in ages[ages.index(str(selection.run)) :]:
                _show_only_vitals(name.strip(), vitals, rows, as_json)
                return
            vitals = []
        if attached and where is None:
            where = values.parse_index(attached)
        found = ask(source, AskEvent(selection, iteration=iteration))
        event = found.event
        if where is not None and event.value is None:
            raise _no_value(event)
        if as_json:
            listed = [
                {"step": each.step, "iteration": each.iteration, "stats": each.stats}
                for number, each in numbered(counted_events(source, selection))
                if iteration in (None, number)
            ]
            series = {"vitals": vitals} if vitals else {}
            print_json(jsonable(event) | {"history": listed} | _as_data(event, where) | series)
            return
        if vitals:
            print_vitals(name.strip(), vitals, rows)
            say()
        elsewhere = _elsewhere(source, wanted.at(None), event)
        say((label(event), f"bold {NAME}"), "  ", describe.job(event), (elsewhere, "dim"))
        # A slice is printed without the history, which can be long.
        if where is None:
            print_history(source, selection, iteration, rows, event.step)
    say()
    if iteration is None and found.occurrence < found.occurrences - 1:
        which = "the worst" if event.stats and event.stats.nonfinite else "one"
        say(f"This is {which} of several in its step; --iteration picks another.")
    _print_event(event, where)


def _show_only_vitals(name: str, vitals: list[Vitals], rows: int, as_json: bool) -> None:
    if not vitals:
        raise NotFound(f"the vitals of {name!r} have no such step")
    if as_json:
        print_json({"name": name, "run": vitals[0].run, "rank": vitals[0].rank, "vitals": vitals})
    else:
        print_vitals(name, vitals, rows)


def _resolve(source: Source, text: str, run: str | None, rank: int | None) -> tuple[TensorRef, str]:
    """The one tensor that `text` means, and a slice that was typed on its end."""
    head, bracket, tail = text.rpartition("[")
    readings = [(text, ""), (text.strip(), "")]
    if head and tail.rstrip().endswith("]"):
        readings.append((head.strip(), bracket + tail))
    for wanted, index in readings:
        tensor = tensor_meant(wanted, source.names(pattern_for(wanted), run=run, rank=rank))
        if tensor is None and "*" in wanted:
            matching = source.names(wanted, run=run, rank=rank)
            distinct = list(dict.fromkeys(name.name for name in matching))
            if len(distinct) > 1:
                raise InvalidArgument(
                    f"{wanted!r} matches {counted(len(distinct), 'name')}, such as "
                    f"{', '.join(map(repr, distinct[:3]))}: show takes one"
                )
            tensor = tensor_meant(distinct[0], matching) if distinct else None
        if tensor:
            return tensor, index
    vitals = [Name(each.name, run=each.run, rank=each.rank) for each in source.vital_names(run=run)]
    raise no_match(wanted, [*(source.names(run=run) or source.names()), *vitals], run, rank)


def _nothing_to_show(source: Source, wanted: Selection, name: str) -> NotFound:
    selection = one_job(source, wanted.at(None))
    first = first_of(source, selection)
    last = first_of(source, replace(selection, reverse=True))
    if (first is None or last is None) and wanted.request:
        if first_of(source, Selection(run=wanted.run, rank=wanted.rank, request=wanted.request)):
            return NotFound(f"the request {wanted.request!r} has no {name!r}")
        return no_such_request(wanted.request)
    if first is None or last is None:
        job = next(iter(jobs_offering(source, wanted)), wanted)
        offered = source.names(name, run=job.run, rank=job.rank)
        reason = cannot_fire([n for n in offered if (n.name, n.slot) == (name, wanted.slot)])
        if reason:
            return NotFound(reason)
        error = NotFound(f"{name!r} is offered, but nothing of it is kept")
        error.add_note(_how_to_open(name))
        return error
    known = f"its steps are {describe.span(first.step, last.step)}"
    if first.step > last.step:  # the job has gone back to a checkpoint
        known = f"it came first at step {first.step} and last at step {last.step}"
    return NotFound(f"{name!r} has no such step; {known}")


def _how_to_open(name: str) -> str:
    return f"To get its values from now on: dbgstream watch {shlex.quote(name)} --mode values"


def _no_value(event: TensorEvent) -> NotFound:
    error = NotFound(f"step {event.step} of {event.name!r} has no value: {event.missing}")
    if event.missing == STATS_ONLY:
        error.add_note(_how_to_open(event.name))
    return error


def _elsewhere(source: Source, wanted: Selection, event: TensorEvent) -> str:
    """The other ranks and runs that have something of this tensor to show."""
    ranks: set[int] = set()
    runs = set()
    for job in jobs_offering(source, wanted):
        if job.run != event.run:
            if job.run not in runs and first_of(source, job):
                runs.add(job.run)
        elif job.rank is not None and job.rank != event.rank and first_of(source, job):
            ranks.add(job.rank)
    others = []
    if ranks:
        others.append(f"--rank {describe.spans(ranks)}")
    if runs:
        others.append(f"{counted(len(runs), 'other')} with --run")
    return f"  (also {' and '.join(others)})" if others else ""


def _print_event(event: TensorEvent, where: values.Index | None) -> None:
    loop = f", iteration {event.iteration}" if event.iteration else ""
    device = f" on {event.device}" if event.device else ""
    request = f", request {event.request!r}" if event.request else ""
    say(
        (f"Step {event.step}{request}{loop}", "bold"),
        f": {tensor_type(event.dtype, event.shape)}{device}",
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
