"""Reading recordings: any number of folders, as one.

- Each query searches for folders anew, and fixes then which launch each name means.
- Ranks belong to one run if their name and their launch agree, whichever folders hold them.
- A folder that cannot be read is left out and reported, unless it is all that its directory has.
"""

import heapq
import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from .._core.errors import Closed, InvalidArgument, RecordingError
from .._core.events import Name, Note, RunInfo, TensorEvent, check_text
from .._core.notes import NoteKind
from .._core.paths import StrPath
from .._core.runs import Launch, label_launches, narrow_labels
from .._core.selection import Selection, step_range
from .._core.source import Source
from .._core.vitals import Vitals
from . import reader, series_reader
from .files import real_path
from .folder import Folder, Rank
from .segments import SegmentReader
from .selection import Part
from .tree import Tree

T = TypeVar("T")

log = logging.getLogger("dbgstream")

# Past this many folders, those whose turn has not come hold no events in memory.
_FEW_FOLDERS = 8


class _Listing(NamedTuple):
    """What there is to read, as a query begins."""

    ranks: dict[Folder, list[Rank]]
    labels: dict[Launch, str]  # oldest first: what each launch is called in results
    problems: list[str]


class Recording(Source):
    """What listeners have recorded in some directories and their subdirectories, read as one.

    Any thread or process may read, also while a listener writes: each query sees what was
    acknowledged before it began. Queries block, so call them in a thread from asyncio code.
    """

    def __init__(self, *directories: StrPath) -> None:
        if not directories:
            raise InvalidArgument("a Recording needs at least one directory")
        self._trees = [Tree(root) for root in dict.fromkeys(map(real_path, directories))]
        self._closed = False
        self._only_folders: set[Folder] = set()
        self._damage: dict[Folder, str] = {}  # that only a query came across
        self._logged: set[str] = set()
        self._list()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Recording({', '.join(repr(str(tree.root)) for tree in self._trees)})"

    def close(self) -> None:
        """Refuses further queries. Iterators that were started go on to their end."""
        self._closed = True

    def runs(self) -> list[RunInfo]:
        """Every launch of every run, oldest first, with the totals of all its ranks."""
        listing = self._list()
        by_launch: dict[Launch, list[Rank]] = {launch: [] for launch in listing.labels}
        for ranks in listing.ranks.values():
            for rank in ranks:
                by_launch[_launch_of(rank)].append(rank)
        return [_total(listing.labels[launch], ranks) for launch, ranks in by_launch.items()]

    def problems(self) -> list[str]:
        """Why some folders are left out of the results. Each is also logged, once."""
        listing = self._list()
        damage = [self._damage[folder] for folder in listing.ranks if folder in self._damage]
        return listing.problems + damage

    def names(
        self, pattern: str = "*", *, run: str | None = None, rank: int | None = None
    ) -> list[Name]:
        """The names that jobs declared or sent, in that order: one entry per run and rank."""
        selection = Selection(pattern, run=run, rank=rank)
        found = {
            (name.run, name.rank, name.name, name.slot, name.op): name
            for part in parts_of(self, selection)
            for name in read_part(self, part, reader.names, selection)
        }
        return list(found.values())

    def select(self, selection: Selection) -> Iterator[TensorEvent]:
        """`events`, with its arguments in one object."""
        return self._events(parts_of(self, selection), selection)

    def notes(
        self,
        kind: str | None = None,
        *,
        run: str | None = None,
        rank: int | None = None,
        step: int | range | None = None,
        request: str | None = None,
    ) -> list[Note]:
        """Gaps, graphs, run metadata and trap reports, in order of arrival.

        If a note's blob is evicted or damaged, it is empty and `data["missing"]` says which.
        """
        if kind is not None:
            check_text("kind", kind)
        selection = Selection(run=run, rank=rank, steps=step_range(step), request=request)
        query = partial(reader.notes, kind=kind)
        lists = [list(read_part(self, p, query, selection)) for p in parts_of(self, selection)]
        return list(heapq.merge(*lists, key=attrgetter("wall_time")))

    def select_vitals(self, selection: Selection) -> list[Vitals]:
        """Every matching series of every run and rank, oldest run first. See `vitals`."""
        parts = parts_of(self, selection)
        started = {rank.run: rank.started for part in parts for rank in part.ranks.values()}
        pieces = (read_part(self, part, series_reader.pieces, selection) for part in parts)
        found = series_reader.assemble(chain.from_iterable(pieces), selection)
        return sorted(found, key=lambda series: (started[series.run], series.rank))

    def _events(self, parts: list[Part], selection: Selection) -> Iterator[TensorEvent]:
        with closing(SegmentReader()) as payloads:
            query = partial(reader.events, payloads=payloads)
            streams = [read_part(self, part, query, selection) for part in parts]
            if len(parts) > _FEW_FOLDERS:
                glance = replace(selection, values=False, limit=1)
                streams = [
                    _after_placeholder(read_part(self, part, query, glance), stream)
                    for part, stream in zip(parts, streams, strict=True)
                ]
            merged = heapq.merge(*streams, key=attrgetter("wall_time"), reverse=selection.reverse)
            events = (event for event in merged if type(event) is not _Placeholder)
            yield from islice(events, selection.limit)

    def _list(self) -> _Listing:
        if self._closed:
            raise Closed(f"{self!r} is closed")
        listing = _Listing({}, {}, [])
        seen: set[str] = set()
        only_folders = set()
        roots = {str(tree.root) for tree in self._trees}
        for tree in self._trees:
            folders, problems = tree.search()
            if len(folders) == 1:
                only_folders.add(folders[0])
            errors = []
            for folder in folders:
                path = str(folder.path)
                if path not in seen:
                    seen.add(path)
                    try:
                        listing.ranks[folder] = _ranks(folder, None if path in roots else tree)
                    except RecordingError as error:
                        errors.append(error)
            if len(errors) == len(folders):
                raise errors[0]
            listing.problems.extend([*problems, *map(str, errors)])
        self._only_folders = only_folders
        for problem in listing.problems:
            self._log(problem)
        ranks = sorted(chain.from_iterable(listing.ranks.values()), key=attrgetter("started"))
        listing.labels.update(label_launches(map(_launch_of, ranks)))
        return listing

    def _log(self, problem: str) -> None:
        if problem not in self._logged:
            self._logged.add(problem)
            log.warning("dbgstream: part of the recording is left out: %s", problem)


def launches_of(recording: Recording) -> list[Launch]:
    """Oldest first."""
    return list(recording._list().labels)


def reopened(recording: Recording) -> Recording:
    """Another reader of the same directories, which stays open when this one closes."""
    return Recording(*(tree.root for tree in recording._trees))


def folders_of(recording: Recording) -> list[Path]:
    return [folder.path for folder in recording._list().ranks]


def parts_of(recording: Recording, selection: Selection) -> list[Part]:
    """The folders that hold the selection's run and rank, and what they hold of them."""
    listing = recording._list()
    labels = narrow_labels(listing.labels, selection.run)
    parts = []
    for folder, ranks in listing.ranks.items():
        rows = [rank for rank in ranks if rank.id]
        chosen = {
            rank.id: rank._replace(run=labels[_launch_of(rank)])
            for rank in rows
            if _launch_of(rank) in labels and selection.rank in (None, rank.rank)
        }
        if chosen:
            parts.append(Part(folder, chosen, len(chosen) == len(rows)))
    return parts


def read_part(
    recording: Recording,
    part: Part,
    query: Callable[[Part, Selection], Iterable[T]],
    selection: Selection,
) -> Generator[T, None, None]:
    """The results of one of `reader`'s queries, up to where the folder turns out damaged."""
    try:
        yield from query(part, selection)
    except RecordingError as error:
        if part.folder in recording._only_folders:
            raise
        recording._damage[part.folder] = str(error)
        recording._log(str(error))


def latest_graphs(recording: Recording, run: str, rank: int) -> Generator[Note, None, None]:
    """Newest first, and each read only when it is asked for."""
    selection = Selection(run=run, rank=rank, reverse=True)
    for part in parts_of(recording, selection):
        yield from read_part(recording, part, partial(reader.notes, kind=NoteKind.GRAPH), selection)


def _ranks(folder: Folder, found_in: Tree | None) -> list[Rank]:
    """In a subdirectory, its path stands in for a missing launch id: it may be any job's."""
    ranks = folder.ranks()
    if found_in is None or all(rank.launch for rank in ranks):
        return ranks
    place = str(folder.path.relative_to(found_in.root)).encode(errors="replace").decode()
    return [rank._replace(launch=rank.launch or place) for rank in ranks]


def _launch_of(rank: Rank) -> Launch:
    return Launch(rank.run, rank.launch)


class _Placeholder(TensorEvent):
    """Stands for a stream that has not started."""


def _after_placeholder(
    glance: Generator[TensorEvent, None, None], stream: Iterator[TensorEvent]
) -> Generator[TensorEvent, None, None]:
    """Holds a stream's place in a merge with the time of its first event, and starts it then."""
    with closing(glance):
        first = next(glance, None)
    if first is not None:
        yield _Placeholder("", wall_time=first.wall_time)
        yield from stream


def _total(label: str, ranks: list[Rank]) -> RunInfo:
    steps = [s for rank in ranks for s in (rank.first_step, rank.last_step) if s is not None]
    vitals_steps = [step for rank in ranks for step in rank.vitals_steps]
    return RunInfo(
        run=label,
        ranks=tuple(sorted({rank.rank for rank in ranks if rank.id})),
        first_step=min(steps, default=None),
        last_step=max(steps, default=None),
        events=sum(rank.events for rank in ranks),
        dropped=sum(rank.dropped for rank in ranks),
        evicted_values=sum(rank.evicted_values for rank in ranks),
        evicted_events=sum(rank.evicted_events for rank in ranks),
        started=min(rank.started for rank in ranks),
        launch=ranks[0].launch,
        first_vitals_step=min(vitals_steps, default=None),
        last_vitals_step=max(vitals_steps, default=None),
    )
