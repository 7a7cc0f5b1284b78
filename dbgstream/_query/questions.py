"""The queries that read much and return little, so a listener answers them where the data is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar, cast

from .._core.events import check_index
from .._core.selection import Selection
from .._core.source import Source, vitals_of_main_job
from .._core.vitals import Vitals
from .._store import Recording
from .health import HealthMap, health_map
from .history import History, history
from .naming import one_job
from .neighbours import Neighbourhood, neighbourhood
from .occurrences import Found, load, locate
from .requests import RequestPage, list_requests

T = TypeVar("T")


@dataclass(frozen=True)
class Question(ABC, Generic[T]):
    """Each kind reads only the fields that its query takes."""

    selection: Selection
    iteration: int | None = None
    occurrence: int | None = None
    buckets: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "buckets", check_index("buckets", self.buckets, 1))
        for field in ("iteration", "occurrence"):
            if getattr(self, field) is not None:
                object.__setattr__(self, field, check_index(field, getattr(self, field), 0, 63))

    @abstractmethod
    def answer(self, recording: Recording) -> T: ...


class AskEvent(Question[Found]):
    def answer(self, recording: Recording) -> Found:
        iteration, occurrence = self.iteration, self.occurrence
        found = locate(recording, self.selection, iteration=iteration, occurrence=occurrence)
        return load(recording, found)


class AskHistory(Question[History]):
    def answer(self, recording: Recording) -> History:
        return history(recording, one_job(recording, self.selection), self.buckets, self.iteration)


class AskHealthMap(Question[HealthMap]):
    def answer(self, recording: Recording) -> HealthMap:
        return health_map(recording, self.selection, self.buckets)


class AskNeighbours(Question[Neighbourhood]):
    def answer(self, recording: Recording) -> Neighbourhood:
        names = recording.names(run=self.selection.run, rank=self.selection.rank)
        return neighbourhood(names, recording, self.selection, self.occurrence)


class AskVitals(Question[list[Vitals]]):
    def answer(self, recording: Recording) -> list[Vitals]:
        return recording.select_vitals(self.selection)


class AskMainVitals(AskVitals):
    def answer(self, recording: Recording) -> list[Vitals]:
        return vitals_of_main_job(recording, self.selection)


class AskRequests(Question[RequestPage]):
    """The selection's `limit` is that of the page."""

    def answer(self, recording: Recording) -> RequestPage:
        limit = self.selection.limit
        return list_requests(recording, self.selection, 100 if limit is None else limit)


class AskProblems(Question[list[str]]):
    def answer(self, recording: Recording) -> list[str]:
        return recording.problems()


class Answering(Source, Protocol):
    """A source whose recordings are with listeners in other processes."""

    def ask(self, question: Question[T]) -> T: ...


def ask(source: Source, question: Question[T]) -> T:
    """`source` is a `Recording` or else `Answering`."""
    if isinstance(source, Recording):
        return question.answer(source)
    return cast(Answering, source).ask(question)
