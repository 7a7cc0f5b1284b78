"""What the traps of a run have checked, and what nothing has.

Each publisher speaks for itself: forked workers and the jobs of a sweep share a run and a rank,
and one that ended well says nothing of another.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from .._core.events import Note, RunInfo
from .._core.finding import BadRequest, Coverage
from .._core.notes import NoteKind
from .._core.source import Source
from .._core.wording import counted
from .wording import ranks_text, steps_text

_SENTENCES_SHOWN = 5


@dataclass(frozen=True)
class Checked:
    """Steps that a trap checked on each of `ranks`. Unless `trained`, none had a backward pass."""

    ranks: tuple[int, ...]
    first_step: int
    last_step: int
    trained: bool

    def __str__(self) -> str:
        text = f"{steps_text(self.first_step, self.last_step)} on {ranks_text(self.ranks)}"
        return text if self.trained else f"{text} (outputs only: there was no backward pass)"


class _Trap(NamedTuple):
    rank: int
    coverage: Coverage


class RunCoverage:
    """The latest word of each trap in a run. The methods that give sentences name a blind spot."""

    def __init__(self, source: Source, run: RunInfo) -> None:
        self._run = run
        latest = {note.publisher: note for note in source.notes(NoteKind.COVERAGE, run=run.run)}
        self._traps = {
            publisher: _Trap(note.rank, Coverage.from_json(note.data))
            for publisher, note in latest.items()
        }
        self._lost: list[Note] = source.notes(NoteKind.LOST, run=run.run)
        self._problems = source.problems()

    @property
    def has_trap(self) -> bool:
        return bool(self._traps)

    def bad_requests(self) -> list[tuple[int, BadRequest]]:
        """Each with its rank."""
        return [(x.rank, bad) for x in self._traps.values() for bad in x.coverage.bad_requests]

    def of(self, publisher: str) -> Coverage | None:
        trap = self._traps.get(publisher)
        return trap.coverage if trap else None

    def checked(self) -> tuple[Checked, ...]:
        """Spans of one rank that touch are joined, and so are ranks with the same span."""
        spans = [
            Checked((rank,), coverage.first_step, coverage.last_step, coverage.trained)
            for rank, coverage in self._traps.values()
            if coverage.first_step is not None and coverage.last_step is not None
        ]
        joined: list[Checked] = []
        for span in sorted(spans, key=lambda span: (span.ranks, span.trained, span.first_step)):
            if joined and _continues(joined[-1], span):
                before = joined.pop()
                last_step = max(before.last_step, span.last_step)
                joined.append(Checked(span.ranks, before.first_step, last_step, span.trained))
            else:
                joined.append(span)
        ranks: dict[tuple[int, int, bool], list[int]] = defaultdict(list)
        for span in joined:
            ranks[span.first_step, span.last_step, span.trained] += span.ranks
        return tuple(Checked(tuple(group), *steps) for steps, group in ranks.items())

    def lost(self) -> list[str]:
        what = (
            "ended without a goodbye (a crash, a kill, os._exit or Pool.terminate) at or after step"
        )
        unseen = "what it did last was not seen"
        return _by_rank(
            [(note.rank, f"the job {what} {note.step}; {unseen}.") for note in self._lost]
        )

    def holes(self) -> list[str]:
        """What could hide a fault, or an earlier fault than one that was found."""
        remarks = []
        for rank, coverage in self._traps.values():
            if coverage.first_step is not None and coverage.first_step > coverage.start_step:
                missed = steps_text(coverage.start_step, coverage.first_step - 1)
                remarks.append((rank, f"the trap was set late, so {missed} went unchecked."))
            remarks += [(rank, gap) for gap in coverage.gaps]
        if self._traps:
            trapped = {trap.rank for trap in self._traps.values()}
            size = max(trap.coverage.world_size for trap in self._traps.values())
            for rank in {*range(size), *self._run.ranks} - trapped:
                if rank in self._run.ranks:
                    remarks.append((rank, "no trap reported from there."))
                else:
                    remarks.append((rank, f"not in this recording, though the job has {size}."))
        unread = [f"Part of the recording was not read: {problem}." for problem in self._problems]
        return [*_by_rank(remarks), *_first_few(unread)]

    def unfinished(self, job_ended: bool) -> list[str]:
        """Why a run with no finding may yet have had a fault after the steps that were checked."""
        lost = {note.publisher for note in self._lost}
        silent = "the job is still running, or its end was not recorded."
        if job_ended:
            silent = "the trap's last report did not arrive, so later steps were not seen."
        remarks = []
        for publisher, (rank, coverage) in self._traps.items():
            if not coverage.final and publisher not in lost:
                remarks.append((rank, silent))
            if coverage.repeats or coverage.skipped:
                remarks.append((rank, "the trap counted a fault, but its report is not here."))
        checked = self.checked()
        idle = {trap.rank for trap in self._traps.values()}
        idle -= {rank for span in checked for rank in span.ranks}
        remarks += [(rank, "the trap was set, but has checked no step.") for rank in idle]
        sentences = _by_rank(remarks)
        if checked and self.is_final and self._run.last_step is not None:
            last = max(span.last_step for span in checked)
            # What a job taps after its loop has the number of the next step.
            if self._run.last_step > last + 1:
                missed = steps_text(last + 1, self._run.last_step)
                sentences.append(f"The job went on without its trap: {missed} went unchecked.")
        return sentences

    @property
    def is_final(self) -> bool:
        return all(trap.coverage.final for trap in self._traps.values())

    def scaler_skips(self) -> list[str]:
        """No blind spot, but an all-clear must not hide them."""
        most = max((trap.coverage.scaler_skipped for trap in self._traps.values()), default=0)
        if not most:
            return []
        return [f"The loss scaler skipped {counted(most, 'update')} whose gradients overflowed."]


def _continues(before: Checked, span: Checked) -> bool:
    alike = (before.ranks, before.trained) == (span.ranks, span.trained)
    return alike and span.first_step <= before.last_step + 1


def _by_rank(remarks: list[tuple[int, str]]) -> list[str]:
    """Each remark once, with all the ranks that it is about."""
    ranks = defaultdict(list)
    for rank, text in sorted(remarks):
        ranks[text].append(rank)
    return _first_few(
        [f"{ranks_text(group).capitalize()}: {text}" for text, group in ranks.items()]
    )


def _first_few(sentences: list[str]) -> list[str]:
    if len(sentences) <= _SENTENCES_SHOWN + 1:
        return sentences
    return [*sentences[:_SENTENCES_SHOWN], f"And {len(sentences) - _SENTENCES_SHOWN} more."]
