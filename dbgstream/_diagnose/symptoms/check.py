"""The symptoms of a recorded run, and how much of it was examined."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..._core import markup
from ..._core.errors import InvalidArgument, NotFound
from ..._core.events import Note, RunInfo, check_text
from ..._core.notes import NoteKind
from ..._core.plot import plot
from ..._core.runs import find_run
from ..._core.source import Source
from ..._core.symptom import Checksums, Checkup, Symptom, check_kinds
from ..._core.vitals import Vitals
from ..._core.wording import counted
from ..wording import listed, ranks_text, steps_text
from .curves import curves_of
from .replicas import Report, compare
from .trends import WARM_UP

__all__ = ["Examination", "Symptom", "check", "examine"]

T = TypeVar("T")
_MOST_PLOTTED = 10


@dataclass(frozen=True)
class Examination:
    """`judged` says what was examined, and is empty if nothing was. `unseen` has sentences."""

    symptoms: tuple[Symptom, ...] = ()
    judged: str = ""
    unseen: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        """The report. Its first line stands alone."""
        if self.symptoms:
            where = f" in {self.judged}" if self.judged else ""
            headline = f"{counted(len(self.symptoms), 'symptom')}{where}:"
        elif self.judged:
            headline = f"No symptom in {self.judged}."
        else:
            headline = "There is nothing to judge by."
        details = [line for each in self.symptoms for line in each.lines()]
        return [headline, *(f"  {line}" for line in (*details, *self.unseen))]

    def _repr_html_(self, curves: Mapping[Symptom, list[Vitals]] | None = None) -> str:
        cards = []
        for symptom in self.symptoms:
            series = (curves or {}).get(symptom, [])
            plots = [plot(each.name, each.steps, each.values, [symptom.step]) for each in series]
            cards.append(symptom._repr_html_(*plots))
        return markup.card(self.lines()[0], *cards, markup.lines(self.unseen))


class _Symptoms(list[Symptom]):
    """In a notebook it shows each symptom's curve, and what was judged even if it is empty."""

    examination: Examination
    curves: Mapping[Symptom, list[Vitals]]

    def _repr_html_(self) -> str | None:
        is_unchanged = tuple(self) == self.examination.symptoms
        return self.examination._repr_html_(self.curves) if is_unchanged else None


def check(
    source: Source, run: str | None = None, *, mute: str | Iterable[str] = ()
) -> list[Symptom]:
    """The symptoms of `run`, or of the newest launch, in order of steps.

    An empty list is no all-clear: `examine` says what was judged.
    """
    examination = examine(source, run, mute=mute)
    found = _Symptoms(examination.symptoms)
    found.examination = examination
    found.curves = {each: curves_of(source, each) for each in found[:_MOST_PLOTTED]}
    return found


def examine(
    source: Source, run: str | None = None, *, mute: str | Iterable[str] = ()
) -> Examination:
    """The symptoms of `check`, with what was examined and what was not."""
    muted = check_kinds(mute)
    runs = _chosen(source, run)
    if not runs:
        return Examination(unseen=("Nothing has been recorded.", *source.problems()))
    parts = [_examine_run(source, info, muted) for info in runs]
    if len(parts) == 1:
        return parts[0]
    named = list(zip(runs, parts, strict=True))
    judged = [f"{info.run!r}, {part.judged}" for info, part in named if part.judged]
    return Examination(
        tuple(each for part in parts for each in part.symptoms),
        "; ".join(judged),
        tuple(f"{info.run!r}: {text}" for info, part in named for text in part.unseen),
    )


def _chosen(source: Source, run: str | None) -> list[RunInfo]:
    if not isinstance(source, Source):
        raise InvalidArgument(f"check takes a Recording, not a {type(source).__name__}")
    runs = source.runs()
    if run is not None:
        check_text("run", run)
        if info := find_run(runs, run):
            return [info]
        names = listed([repr(each.run) for each in runs]) or "none"
        raise NotFound(f"there is no run {run!r}; the runs are: {names}")
    newest = max(runs, key=lambda each: each.started, default=None)
    if newest is None:
        return []
    return [
        each for each in runs if each is newest or (each.launch and each.launch == newest.launch)
    ]


def _parsed(
    notes: list[Note], parse: Callable[[Mapping[str, Any]], T], unseen: list[str]
) -> Iterator[tuple[Note, T]]:
    """Anyone may send a note of any kind."""
    for note in notes:
        try:
            yield note, parse(note.data)
        except (KeyError, TypeError, ValueError, OverflowError):
            unseen.append(f"A note of kind {str(note.kind)!r} cannot be read.")


def _examine_run(source: Source, info: RunInfo, muted: tuple[str, ...]) -> Examination:
    unseen = source.problems()

    def read(kind: str, parse: Callable[[Mapping[str, Any]], T]) -> list[tuple[Note, T]]:
        return list(_parsed(source.notes(kind, run=info.run), parse, unseen))

    told = read(NoteKind.SYMPTOM, Symptom.from_json)
    latest = {
        note.publisher: (note, each) for note, each in read(NoteKind.CHECKUP, Checkup.from_json)
    }
    checksums = read(NoteKind.CHECKSUMS, Checksums.from_json)
    comparison = compare(Report(note.step, note.rank, each) for note, each in checksums)
    # Replicas show the same symptom, which is listed for the lowest rank.
    distinct: dict[object, Symptom] = {}
    for note, each in sorted(told, key=lambda pair: pair[0].rank):
        key = each.kind, each.names, (each.step, each.samples) if each.kind == "spike" else None
        distinct.setdefault(key, replace(each, rank=note.rank))
    found = [replace(each, run=info.run) for each in (*distinct.values(), *comparison.symptoms)]
    symptoms = tuple(sorted((e for e in found if e.kind not in muted), key=lambda e: e.step))

    checkups = [each for _, each in latest.values() if each.steps]
    if not checkups:
        unseen.append("No vitals of a training step were recorded: `dbgstream run` sends them.")
        return Examination(symptoms, "", tuple(dict.fromkeys(unseen)))
    ranks = {note.rank for note, each in latest.values() if each.steps}
    unseen += [text for each in checkups for text in each.unseen]
    if max(each.steps for each in checkups) < WARM_UP:
        unseen.append(f"Most symptoms take up to {WARM_UP} steps to show.")
    if silent := set(info.ranks) - ranks:
        unseen.append(f"Nothing is known of {ranks_text(silent)}.")
    if (checksums or len(ranks) > 1) and not comparison.steps:
        unseen.append("No weights were compared between ranks.")
    if sum(each.symptoms for each in checkups) > len(told):
        unseen.append("The job found symptoms that are not in the recording: its log has them.")
    if not all(each.final for each in checkups):
        unseen.append("The job still runs, or was killed. Symptoms of later steps are listed too.")
    if muted:
        unseen.append(f"Muted: {', '.join(muted)}.")
    steps = steps_text(min(e.first_step for e in checkups), max(e.last_step for e in checkups))
    samples = counted(min(each.samples for each in checkups), "sample")
    of_ranks = f" of {ranks_text(ranks)}" if len(ranks) > 1 else ""
    judged = f"{steps}{of_ranks}, with {samples} of the layers"
    return Examination(symptoms, judged, tuple(dict.fromkeys(unseen)))
