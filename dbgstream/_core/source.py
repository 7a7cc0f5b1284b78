"""What the analyses read from."""

from collections.abc import Iterator
from typing import Protocol, runtime_checkable

from .events import Name, Note, RunInfo, TensorEvent


@runtime_checkable
class Source(Protocol):
    """The reading methods of `Recording`, which says what each argument means."""

    def runs(self) -> list[RunInfo]: ...

    def names(
        self, pattern: str = "*", *, run: str | None = None, rank: int | None = None
    ) -> list[Name]: ...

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
    ) -> Iterator[TensorEvent]: ...

    def notes(
        self,
        kind: str | None = None,
        *,
        run: str | None = None,
        rank: int | None = None,
        step: int | range | None = None,
    ) -> list[Note]: ...
