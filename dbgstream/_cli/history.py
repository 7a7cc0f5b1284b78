"""A tensor's statistics over steps, folded into a few rows without hiding a NaN."""

from collections.abc import Sequence

import numpy as np

from .._core.selection import Selection
from .._core.source import Source
from .._query.history import History, unpooled
from .._query.occurrences import counted_events, numbered
from .._query.questions import AskHistory, ask
from .describe import BAD, bad_counts, number, span
from .terminal import Line, print_table, say


def print_history(
    source: Source, selection: Selection, iteration: int | None, rows: int, shown_step: int
) -> None:
    """Prints nothing for a single event. `shown_step` is the one whose value follows."""
    whole = ask(source, AskHistory(selection, iteration=iteration, buckets=1))
    total = int(whole.events.sum())
    if total < 2:
        return
    say()
    if total <= rows and iteration is None:
        iterations, events = zip(*numbered(counted_events(source, selection)), strict=True)
        _print_rows(unpooled(events), iterations)
    else:
        # The tensor may have been watched for only a few of its run's steps.
        watched = selection.at(range(int(whole.first_step[0]), int(whole.last_step[0]) + 1))
        _print_rows(ask(source, AskHistory(watched, iteration=iteration, buckets=rows)), ())
    first_bad = min(whole.first_nan[0], whole.first_inf[0])
    if whole.nonfinite[0] and first_bad != shown_step:
        say((f"First not finite at step {first_bad}", BAD), f": add --step {first_bad} to see it.")


def _print_rows(history: History, iterations: Sequence[int]) -> None:
    columns = {">MIN": history.min, ">MAX": history.max, ">MEAN": history.mean, ">STD": history.std}
    if (history.count == 1).all():
        columns = {">VALUE": history.min}
    lines: list[Line] = [
        [
            span(history.first_step[row], history.last_step[row]),
            str(iterations[row]) if any(iterations) else "",
            *("-" if np.isnan(history.min[row]) else number(c[row]) for c in columns.values()),
            (bad_counts(history.nan[row], history.neg_inf[row], history.pos_inf[row]), BAD),
        ]
        for row in range(len(history.events))
    ]
    print_table(["STEP", ">ITERATION", *columns, "NOT FINITE"], lines)
