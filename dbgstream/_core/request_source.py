"""A source, narrowed to some requests."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .events import Name, Note, RunInfo, TensorEvent
from .notes import NoteKind
from .selection import Selection
from .source import Source
from .vitals import Vitals


class RequestSource(Source):
    """Has only the events and findings of matching requests, and all that describes their jobs."""

    def __init__(self, whole: Source, pattern: str) -> None:
        self._whole, self._pattern = whole, pattern

    def runs(self) -> list[RunInfo]:
        return self._whole.runs()

    def problems(self) -> list[str]:
        return self._whole.problems()

    def names(self, pattern: str = "*", **filters: Any) -> list[Name]:
        return self._whole.names(pattern, **filters)

    def select(self, selection: Selection) -> Iterator[TensorEvent]:
        return self._whole.select(replace(selection, request=selection.request or self._pattern))

    def notes(self, kind: str | None = None, **filters: Any) -> list[Note]:
        if kind in (NoteKind.TRAP, NoteKind.EDIT):
            filters = {"request": self._pattern, **filters}
        return self._whole.notes(kind, **filters)

    def select_vitals(self, selection: Selection) -> list[Vitals]:
        return self._whole.select_vitals(selection)
