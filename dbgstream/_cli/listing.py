"""`ls`: the tensors that jobs offer, and their vitals."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, NamedTuple

from typer import Option

from .._core.errors import NotFound, Unsupported
from .._core.events import Name
from .._core.patterns import PatternIndex
from .._core.refs import label
from .._core.rules import STRENGTH, ActiveRule, selects_job, selects_output
from .._core.selection import Selection
from .._core.source import Source
from .._core.status import Status
from .._core.vitals import VitalName, split_series
from .._core.wording import counted
from .._store import Recording
from .describe import NAME, spans, tensor_type
from .matching import no_match
from .options import Json, Pattern, Rank, Records, Run, Token, Url
from .requests import print_requests
from .sources import open_source
from .terminal import print_json, print_table, say, warn

_MOST_ROWS = 100
_MOST_VITALS = 12
_NUMBER = re.compile(r"(?<![^./_])\d+(?=[./]|$)")
_SEPARATOR = re.compile(r"[./]")


class _Row(NamedTuple):
    name: str
    type: str = ""
    kind: str = ""
    watched: str = ""
    run: str = ""
    ranks: str = ""
    unavailable: str = ""


def ls(
    pattern: Pattern = "*",
    everything: Annotated[
        bool, Option("--all", help="Fold nothing, and list the names that cannot fire too.")
    ] = False,
    only_vitals: Annotated[
        bool, Option("--vitals", help="List the series of vitals, not the tensors.")
    ] = False,
    only_requests: Annotated[
        bool, Option("--requests", help="List the requests whose ids match, not the tensors.")
    ] = False,
    run: Run = None,
    rank: Rank = None,
    record: Records = None,
    url: Url = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """List the tensors that jobs offer, opened or not."""
    with open_source(record, url, token, everywhere=True) as source:
        if only_requests:
            wanted = Selection(run=run, rank=rank, request=pattern)
            print_requests(source, wanted, everything, as_json)
            return
        vitals = source.vital_names(pattern, run=run, rank=rank)
        if only_vitals:
            _list_vitals(vitals, pattern, everything, as_json)
            return
        offered = source.names(pattern, run=run, rank=rank)
        live = None if isinstance(source, Recording) else source.status()
        known = offered or source.names(run=run) or source.names()
        runs = _newest_first(source, live, offered)
    # Whoever asks only for names that cannot fire is told why.
    names = [name for name in offered if everything or not name.unavailable] or offered
    if as_json:
        print_json(names)
    if not names and (as_json or not vitals):
        if (pattern, run, rank) != ("*", None, None):
            raise no_match(pattern, known, run, rank)
        warn("No job has offered a tensor yet.")
    if as_json:
        return
    if names:
        rules = live.rules if live else ()
        _print_rows(_rows(sorted(names, key=lambda name: runs[name.run]), rules), everything)
    hidden = {label(name) for name in offered} - {label(name) for name in names}
    if hidden:
        warn(f"Left out {counted(len(hidden), 'name')} that cannot fire; --all says why.")
    if names and vitals:
        say()
    _summarize_vitals(vitals)


def _newest_first(source: Source, live: Status | None, names: Sequence[Name]) -> dict[str, int]:
    """Each run's place in the list: those that are connected, then the recorded ones."""
    runs = [name.run for name in names]
    with suppress(Unsupported):
        runs += [info.run for info in source.runs()]
    if live:
        runs += [job.run for job in live.jobs if job.connected]
    return {run: place for place, run in enumerate(dict.fromkeys(reversed(runs)))}


def _rows(names: Sequence[Name], rules: Sequence[ActiveRule]) -> list[_Row]:
    # Runs and ranks mostly offer the same tensors, and share a row where they do.
    index = PatternIndex((rule.pattern, rule) for rule in rules)
    jobs: dict[_Row, dict[str, list[int]]] = {}
    for name in names:
        modes = [
            rule.mode
            for rule in index.find(name.name)
            if selects_job(rule, name.run, name.rank) and selects_output(rule, name)
        ]
        row = _Row(
            label(name),
            tensor_type(name.dtype, name.shape) or "?",
            name.kind,
            max(modes, key=STRENGTH.__getitem__, default=""),
            unavailable=name.unavailable,
        )
        jobs.setdefault(row, {}).setdefault(name.run, []).append(name.rank)
    return _with_jobs(jobs)


def _with_jobs(jobs: dict[_Row, dict[str, list[int]]]) -> list[_Row]:
    many_runs = len({run for runs in jobs.values() for run in runs}) > 1
    many_ranks = any(any(ranks) for runs in jobs.values() for ranks in runs.values())
    rows = []
    for row, runs in jobs.items():
        run, ranks = next(iter(runs.items()))
        if len(runs) > 1:
            run += f" and {len(runs) - 1:,} more"
        rows.append(
            row._replace(run=run if many_runs else "", ranks=spans(ranks) if many_ranks else "")
        )
    return rows


def _print_rows(rows: list[_Row], everything: bool) -> None:
    groups = {row: [row] for row in rows} if everything else _fold(rows)
    print_table(
        ["NAME", ">NAMES", "TYPE", "KIND", "WATCHED", "RUN", "RANKS", "CANNOT FIRE"],
        (
            [(row.name, NAME), f"{len(members):,}" if len(members) > 1 else "", *row[1:]]
            for row, members in groups.items()
        ),
    )
    if len(groups) < len(rows):
        warn(f"Folded {len(rows):,} names: give a row as the pattern, or pass --all.")


def _fold(rows: list[_Row]) -> dict[_Row, list[_Row]]:
    """Puts `*` for the numbers of repeated blocks, and then for ever longer ends of names."""
    groups = {row: [row] for row in rows}
    deepest = max(len(_SEPARATOR.findall(row.name)) for row in rows)
    for depth in (None, *range(min(deepest, 16), 0, -1)):
        if len(groups) <= _MOST_ROWS:
            break
        coarser = _group(rows, partial(_pattern, depth=depth))
        if len(coarser) > 1:  # one row would only repeat the question
            groups = coarser
    return groups


def _pattern(name: str, depth: int | None) -> str:
    pattern = _NUMBER.sub("*", name)
    ends = [found.end() for found in _SEPARATOR.finditer(pattern)]
    return pattern if depth is None or len(ends) < depth else pattern[: ends[depth - 1]] + "*"


def _group(rows: list[_Row], pattern_of: Callable[[str], str]) -> dict[_Row, list[_Row]]:
    by_pattern: dict[str, list[_Row]] = {}
    for row in rows:
        by_pattern.setdefault(pattern_of(row.name), []).append(row)
    groups = {}
    for pattern, members in by_pattern.items():
        name, *rest = (set(column) for column in zip(*members, strict=True))
        cells = (column.pop() if len(column) == 1 else "various" for column in rest)
        groups[_Row(name.pop() if len(name) == 1 else pattern, *cells)] = members
    return groups


def _list_vitals(vitals: list[VitalName], pattern: str, everything: bool, as_json: bool) -> None:
    if as_json:
        print_json(vitals)
    if not vitals:
        raise NotFound(f"no recorded vitals match {pattern!r}")
    jobs: dict[_Row, dict[str, list[int]]] = {}
    place = {run: at for at, run in enumerate(dict.fromkeys(series.run for series in vitals))}
    for series in sorted(vitals, key=lambda series: -place[series.run]):
        jobs.setdefault(_Row(series.name), {}).setdefault(series.run, []).append(series.rank)
    if not as_json:
        _print_rows(_with_jobs(jobs), everything)


def _summarize_vitals(vitals: Sequence[VitalName]) -> None:
    series = list(dict.fromkeys(split_series(each.name) for each in vitals))
    plain = [name for layer, name in series if layer is None]
    layers = {layer for layer, _ in series if layer is not None}
    measures = dict.fromkeys(measure for layer, measure in series if layer is not None)
    if len(plain) > _MOST_VITALS:
        plain[_MOST_VITALS:] = [f"{len(plain) - _MOST_VITALS:,} more (--vitals lists them)"]
    if plain:
        say(("Vitals", "bold"), ": ", (", ".join(plain), NAME))
    if layers:
        say((f"Vitals of {counted(len(layers), 'layer')}", "bold"), ": ", ", ".join(measures))
