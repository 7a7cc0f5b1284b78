"""Which evidence matters most.

One fault makes every rank fail, and each saves much the same. Only the *origin* explains it: the
finding with the lowest step, then one that saw the bad values begin, then the
lowest position. Its evidence arrives before it does. So evidence is stored by rank and step, in
segments of its own, and ranked only when something must go.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._core.finding import SECOND_HAND
from .._core.notes import NoteKind
from .._core.runs import Launch
from .index import Connection, decoding
from .segments import Owner

REPORT_KINDS = (NoteKind.TRAP, NoteKind.CONTAINED)
_NEVER = 1 << 63


class Report(NamedTuple):
    """A trap's note: a finding, or word that the finding at that place was harmless."""

    kind: str
    run: int
    step: int
    is_second_hand: bool
    position: int

    @classmethod
    def of(cls, kind: str, run: int, step: int, data: Mapping[str, Any]) -> "Report":
        position = data.get("position")
        is_second_hand = data.get("cause") in SECOND_HAND
        return cls(kind, run, step, is_second_hand, position if isinstance(position, int) else 0)


class Ranked(NamedTuple):
    """The evidence of one launch, the most valuable first."""

    origin: list[Owner]  # with the evidence that may yet turn out to be the origin's
    rest: list[Owner]
    has_finding: bool


class _Rank(NamedTuple):
    launch: Launch
    number: int
    last_step: int | None
    nan_step: int | None


class _Precedence(NamedTuple):
    """Sorts findings as `why` does."""

    is_harmless: bool
    step: int
    is_second_hand: bool
    position: int
    rank: int


class Evidence:
    """Caches the stored reports, so it must `forget` them after a rollback or their eviction."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._reports: dict[int, Report] = {}  # by note id, ascending

    def forget(self) -> None:
        self._reports.clear()

    def rank(self, owners: Iterable[Owner], coming: Iterable[Report] = ()) -> dict[Launch, Ranked]:
        """`owners` have a `run`, and are in order of arrival. `coming` are not stored yet."""
        owners = list(owners)
        if not owners:
            return {}
        ranks = self._ranks(owner.run for owner in owners)
        findings: dict[tuple[int | None, int | None], _Precedence] = {}
        for report, precedence in _findings([*self._stored().values(), *coming], ranks).items():
            place = report.run, report.step
            findings[place] = min(precedence, findings.get(place, precedence))
        by_launch = defaultdict(list)
        for owner in owners:
            by_launch[ranks[owner.run].launch].append(owner)
        return {launch: _ranked(group, findings, ranks) for launch, group in by_launch.items()}

    def repeats(self) -> set[int]:
        """The ids of the findings that are not the origin in their launch."""
        reports = self._stored()
        ranks = self._ranks(report.run for report in reports.values())
        findings = _findings(list(reports.values()), ranks)
        origins: dict[Launch, Report] = {}
        for report in sorted(findings, key=findings.__getitem__):
            origins.setdefault(ranks[report.run].launch, report)
        repeats = findings.keys() - origins.values()
        return {note_id for note_id, report in reports.items() if report in repeats}

    @decoding()
    def _stored(self) -> dict[int, Report]:
        rows = self._db.execute(
            "SELECT id, kind, run, step, data FROM notes INDEXED BY notes_by_kind"
            " WHERE kind IN (?, ?) AND id > ? ORDER BY id",
            (*REPORT_KINDS, next(reversed(self._reports), 0)),
        )
        for note_id, kind, run, step, data in rows.fetchall():
            self._reports[note_id] = Report.of(kind, run, step, json.loads(data))
        return self._reports

    def _ranks(self, ids: Iterable[int | None]) -> dict[int | None, _Rank]:
        rows = self._db.execute(
            "SELECT id, run, launch, rank, last_step, nan_step FROM runs"
            f" WHERE id IN ({','.join(map(str, set(ids)))})"
        )
        return {
            run_id: _Rank(Launch(run, launch), number, last_step, nan_step)
            for run_id, run, launch, number, last_step, nan_step in rows
        }


def _findings(
    reports: list[Report], ranks: Mapping[int | None, _Rank]
) -> dict[Report, _Precedence]:
    harmless = {(r.run, r.step, r.position) for r in reports if r.kind == NoteKind.CONTAINED}
    return {
        r: _Precedence(
            (r.run, r.step, r.position) in harmless,
            r.step,
            r.is_second_hand,
            r.position,
            ranks[r.run].number,
        )
        for r in reports
        if r.kind == NoteKind.TRAP and r.run in ranks
    }


def _ranked(
    owners: list[Owner],
    findings: Mapping[tuple[int | None, int | None], _Precedence],
    ranks: Mapping[int | None, _Rank],
) -> Ranked:
    explained, awaited, unexplained, first_nans = [], [], [], []
    for owner in owners:
        last_step = ranks[owner.run].last_step
        if owner.step is None:
            first_nans.append(owner)
        elif (owner.run, owner.step) in findings:
            explained.append(owner)
        elif last_step is None or last_step <= owner.step:
            awaited.append(owner)  # its rank has not moved on, so its finding may still come
        else:
            unexplained.append(owner)

    def step_of(owner: Owner) -> int:
        step = ranks[owner.run].nan_step if owner.step is None else owner.step
        return _NEVER if step is None else step

    explained.sort(key=lambda owner: findings[owner.run, owner.step])
    for group in (awaited, unexplained, first_nans):
        group.sort(key=step_of)
    origin = explained[:1] or [*awaited, *unexplained, *first_nans][:1]
    if explained and awaited:
        finding = findings[explained[0].run, explained[0].step]
        if finding.is_harmless or step_of(awaited[0]) < finding.step:
            origin.insert(0, awaited[0])
    ordered = [*awaited, *first_nans, *explained, *unexplained]
    return Ranked(origin, [owner for owner in ordered if owner not in origin], bool(explained))
