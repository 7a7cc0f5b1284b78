"""What the analyses read from."""

from collections.abc import Iterator
from typing import Protocol, runtime_checkable

from .events import Name, Note, RunInfo, TensorEvent
from .selection import Selection, step_range


@runtime_checkable
class Source(Protocol):
    """The reading methods of `Recording`. A class that inherits this one gets `events`."""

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
        slot: int | None = None,
        op: str | None = None,
        values: bool = True,
        nonfinite: bool = False,
        reverse: bool = False,
        limit: int | None = None,
    ) -> Iterator[TensorEvent]:
        """The matching events in order of arrival, in constant memory.

        `name` is exact, even if it holds a `*`. `values=False` reads statistics only.
        `nonfinite` keeps events with a NaN or an infinity. `reverse` starts with the newest.
        Several directories are interleaved by `wall_time`, each keeping its own order.
        """
        steps = step_range(step)
        return self.select(
            Selection(pattern, name, run, rank, steps, slot, op, values, nonfinite, reverse, limit)
        )

    def notes(
        self,
        kind: str | None = None,
        *,
        run: str | None = None,
        rank: int | None = None,
        step: int | range | None = None,
    ) -> list[Note]: ...
