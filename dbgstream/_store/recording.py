"""Reading recordings."""

import heapq
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Self

from .._core.errors import Closed, InvalidArgument
from .._core.events import Name, Note, RunInfo, TensorEvent, check_text
from .._core.paths import StrPath
from .._core.selection import Selection, step_range
from .._core.source import Source
from . import reader
from .files import real_path

_by_time = attrgetter("wall_time")


class Recording(Source):
    """What listeners have recorded in one directory, or in several read as one.

    Any thread or process may read, also while a listener writes: each query sees what was
    acknowledged before it began. Queries block, so call them in a thread from asyncio code.
    """

    def __init__(self, *directories: StrPath) -> None:
        if not directories:
            raise InvalidArgument("a Recording needs at least one directory")
        self._directories = tuple(dict.fromkeys(map(real_path, directories)))
        self._closed = False
        for directory in self._directories:
            with reader.connected(directory):
                pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Recording({', '.join(repr(str(path)) for path in self._directories)})"

    def close(self) -> None:
        """Refuses further queries. Iterators that were started go on to their end."""
        self._closed = True

    def runs(self) -> list[RunInfo]:
        """Every run, oldest first, with the totals of all its ranks."""
        ranks = [rank for path in directories_of(self) for rank in reader.ranks(path)]
        by_run: dict[str, list[RunInfo]] = {}
        for rank in sorted(ranks, key=attrgetter("started")):
            by_run.setdefault(rank.run, []).append(rank)
        return [_total(parts) for parts in by_run.values()]

    def names(
        self, pattern: str = "*", *, run: str | None = None, rank: int | None = None
    ) -> list[Name]:
        """The names that jobs declared or sent, in that order: one entry per run and rank."""
        selection = Selection(pattern, run=run, rank=rank)
        found = {
            (name.run, name.rank, name.name, name.slot, name.op): name
            for path in directories_of(self)
            for name in reader.names(path, selection)
        }
        return list(found.values())

    def select(self, selection: Selection) -> Iterator[TensorEvent]:
        """`events`, with its arguments in one object."""
        streams = [reader.events(path, selection) for path in directories_of(self)]
        return _interleaved(streams, selection.reverse, selection.limit)

    def notes(
        self,
        kind: str | None = None,
        *,
        run: str | None = None,
        rank: int | None = None,
        step: int | range | None = None,
    ) -> list[Note]:
        """Gaps, graphs, run metadata and trap reports, in order of arrival.

        If a note's blob is evicted or damaged, it is empty and `data["missing"]` says which.
        """
        if kind is not None:
            check_text("kind", kind)
        selection = Selection(run=run, rank=rank, steps=step_range(step))
        lists = [list(reader.notes(path, kind, selection)) for path in directories_of(self)]
        return list(heapq.merge(*lists, key=_by_time))


def directories_of(recording: Recording) -> tuple[Path, ...]:
    if recording._closed:
        raise Closed(f"{recording!r} is closed")
    return recording._directories


def latest_graphs(recording: Recording, run: str, rank: int) -> Generator[Note, None, None]:
    """Newest first, and each read only when it is asked for."""
    for path in directories_of(recording):
        yield from reader.notes(path, "graph", Selection(run=run, rank=rank), reverse=True)


def _interleaved(
    streams: list[Generator[TensorEvent, None, None]], reverse: bool, limit: int | None
) -> Iterator[TensorEvent]:
    with ExitStack() as stack:
        for stream in streams:
            stack.enter_context(closing(stream))
        yield from islice(heapq.merge(*streams, key=_by_time, reverse=reverse), limit)


def _total(parts: list[RunInfo]) -> RunInfo:
    steps = [s for part in parts for s in (part.first_step, part.last_step) if s is not None]
    return RunInfo(
        run=parts[0].run,
        ranks=tuple(sorted({rank for part in parts for rank in part.ranks})),
        first_step=min(steps, default=None),
        last_step=max(steps, default=None),
        events=sum(part.events for part in parts),
        dropped=sum(part.dropped for part in parts),
        evicted_values=sum(part.evicted_values for part in parts),
        evicted_events=sum(part.evicted_events for part in parts),
        started=parts[0].started,
    )
