"""What the analyses read from."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol, runtime_checkable

from .events import Name, Note, RunInfo, TensorEvent
from .selection import Selection, step_range
from .vitals import VitalName, Vitals, main_job, no_such_series


@runtime_checkable
class Source(Protocol):
    """The reading methods of `Recording`. A class that inherits this one gets those with a body."""

    def runs(self) -> list[RunInfo]: ...

    def problems(self) -> list[str]:
        """Why some of what was recorded is left out of the results."""
        return []

    def names(
        self, pattern: str = "*", *, run: str | None = None, rank: int | None = None
    ) -> list[Name]: ...

    def select(self, selection: Selection) -> Iterator[TensorEvent]:
        """`events`, with its arguments in one object."""

    def events(
        self,
        pattern: str = "*",
        *,
        name: str | None = None,
        run: str | None = None,
        rank: int | None = None,
        step: int | range | None = None,
        request: str | None = None,
        slot: int | None = None,
        op: str | None = None,
        values: bool = True,
        nonfinite: bool = False,
        reverse: bool = False,
        limit: int | None = None,
    ) -> Iterator[TensorEvent]:
        """The matching events in order of arrival, in constant memory.

        `name` is exact, even if it holds a `*`. `request` is an id or a pattern.
        `values=False` reads statistics only.
        `nonfinite` keeps events with a NaN or an infinity. `reverse` starts with the newest.
        Several directories are interleaved by `wall_time`, each keeping its own order.
        """
        where = pattern, name, run, rank, step_range(step), slot, op
        return self.select(Selection(*where, values, nonfinite, reverse, limit, request))

    def notes(
        self,
        kind: str | None = None,
        *,
        run: str | None = None,
        rank: int | None = None,
        step: int | range | None = None,
        request: str | None = None,
    ) -> list[Note]: ...

    def select_vitals(self, selection: Selection) -> list[Vitals]:
        """Every matching series of every run and rank, oldest run first.

        The selection's `limit` is that of `vitals`, and with 0 no value is read.
        """

    def vital_names(
        self, pattern: str = "*", *, run: str | None = None, rank: int | None = None
    ) -> list[VitalName]:
        """The series that are recorded: one entry per run and rank."""
        found = self.select_vitals(Selection(pattern, run=run, rank=rank, limit=0))
        return [VitalName(series.name, series.run, series.rank) for series in found]

    def vitals(
        self,
        name: str,
        run: str | None = None,
        rank: int | None = None,
        *,
        step: int | range | None = None,
        limit: int | None = None,
    ) -> Vitals:
        """One series, by default of the newest run and the lowest rank that have it.

        With `limit` it is thinned to about that many values, which hides no extreme or NaN.
        """
        wanted = Selection(name=name, run=run, rank=rank, steps=step_range(step), limit=limit)
        found = vitals_of_main_job(self, wanted)
        if not found:
            raise no_such_series(name, self.vital_names(run=run, rank=rank))
        return found[0]


def vitals_of_main_job(source: Source, wanted: Selection) -> list[Vitals]:
    """The selected series of the newest run and the lowest rank that have any."""
    found = source.select_vitals(replace(wanted, limit=0))
    if not found:
        return []
    run, rank = main_job(found)
    return source.select_vitals(replace(wanted, run=run, rank=rank))
