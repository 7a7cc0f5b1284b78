"""Vitals in `show`: a series or all of a layer's, folded into rows without hiding an extreme."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .._core.dtypes import Array
from .._core.selection import Selection
from .._core.source import Source
from .._core.vitals import MEASURES, Vitals, main_job
from .._core.wording import counted
from . import describe
from .describe import BAD, NAME, number, span
from .terminal import Part, print_table, say


def vitals_of(source: Source, name: str, wanted: Selection) -> list[Vitals]:
    """One job's series of that name, those numbered after it, and the measures of that layer."""
    listing = replace(wanted, limit=0)
    found = source.select_vitals(replace(listing, pattern=f"{name}*"))
    found = [series for series in found if _belongs(series.name, name)]
    if not found:
        return []
    run, rank = main_job(found)
    names = {series.name for series in found if (series.run, series.rank) == (run, rank)}
    of_job = replace(wanted, run=run, rank=rank)
    ordered = sorted(names, key=lambda each: _place(each[len(name) + 1 :]))
    return [s for each in ordered for s in source.select_vitals(replace(of_job, name=each))]


def _belongs(series: str, name: str) -> bool:
    head, slash, ending = series.rpartition("/")
    is_part = bool(slash) and head == name and (ending in MEASURES or ending.isdecimal())
    return is_part or series == name


def _place(ending: str) -> tuple[int, int]:
    if ending in MEASURES:
        return 1, MEASURES.index(ending)
    return 0, int(ending or -1)


def print_vitals(name: str, found: Sequence[Vitals], rows: int) -> None:
    """Every series must have a value."""
    say((name, f"bold {NAME}"), "  ", describe.job(found[0]), ("  vitals", "dim"))
    say()
    stretches = _stretches(np.unique(np.concatenate([series.steps for series in found])), rows)
    cells = [
        [series.values[(series.steps >= first) & (series.steps <= last)] for series in found]
        for first, last in stretches
    ]
    lines: list[list[Part]]
    if len(found) == 1 and found[0].name == name and len(stretches) < len(found[0]):
        headers = [">MIN", ">MAX", ">MEAN", "NOT FINITE"]
        # What thinning keeps is no fair sample.
        lines = [_moments(values, with_mean=not found[0].skipped.any()) for (values,) in cells]
    else:
        headers = [_header(series.name, name) for series in found]
        lines = [list(map(_spread, row)) for row in cells]
    table = ([span(*steps), *line] for steps, line in zip(stretches, lines, strict=True))
    print_table(["STEP", *headers], table)
    _print_remarks(found)


def _stretches(steps: Array, rows: int) -> list[tuple[int, int]]:
    """The first and the last of the steps in each of at most `rows` equal stretches."""
    if len(steps) <= rows:
        return [(step, step) for step in steps.tolist()]
    width = int(steps[-1] - steps[0]) // rows + 1
    starts = np.flatnonzero(np.diff((steps - steps[0]) // width)) + 1
    return [(int(part[0]), int(part[-1])) for part in np.split(steps, starts)]


def _header(series: str, name: str) -> str:
    ending = series[len(name) + 1 :]
    if ending in MEASURES:
        return ">" + ending.replace("_", " ").upper()
    return f">{series}" if ending else ">VALUE"


def _bad(values: Array) -> str:
    counts = np.isnan(values), values == -np.inf, values == np.inf
    return describe.bad_counts(*(int(kind.sum()) for kind in counts))


def _moments(values: Array, with_mean: bool) -> list[Part]:
    finite = values[np.isfinite(values)]
    if not finite.size:
        return ["-", "-", "-" * with_mean, (_bad(values), BAD)]
    mean = number((finite / finite.size).sum()) if with_mean else ""
    return [number(finite.min()), number(finite.max()), mean, (_bad(values), BAD)]


def _spread(values: Array) -> Part:
    finite, bad = values[np.isfinite(values)], _bad(values)
    ends = [number(finite.min()), number(finite.max())] if finite.size else []
    text = " to ".join(dict.fromkeys(ends))
    if values.size == 1:
        bad = bad.removeprefix("1 ")
    return (", ".join(filter(None, [text, bad])), BAD) if bad else text


def _print_remarks(found: Sequence[Vitals]) -> None:
    say()
    if len(found) == 1:
        say(f"Last value: {found[0].values[-1]:.6g}, at step {found[0].steps[-1]}.")
    firsts = [s.steps[~np.isfinite(s.values)][:1].tolist() for s in found]
    if any(firsts):
        say((f"First not finite at step {min(filter(None, firsts))[0]}.", BAD))
    gaps = [gap for series in found for gap in series.gaps]
    if gaps:
        missing = counted(sum(int(series.skipped.sum()) for series in found), "value")
        steps = span(min(gap[0] for gap in gaps), max(gap[-1] for gap in gaps))
        say((f"Gaps: {missing} of steps {steps} thinned out or lost.", "yellow"))
