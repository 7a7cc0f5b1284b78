"""Which of the trap's cases are sent, and the word that one of them looks harmless."""

from typing import TYPE_CHECKING

from .._core.finding import Finding
from ._evidence import Case, send_case
from ._fates import Fate
from ._harmless import log

if TYPE_CHECKING:
    from .._publish import SyncPublisher

REPORTS = 10  # of faults, and as many again of NaNs that look harmless


class Reports:
    def __init__(self, publisher: "SyncPublisher") -> None:
        self._publisher = publisher
        self._signatures: set[tuple[str, str, str]] = set()
        self._harmless = 0
        self._unsettled: Finding | None = None  # sent, and its fate is not known yet
        self._untried: Finding | None = None
        self._withheld: Case | None = None  # sent only if it does harm

    @property
    def are_used_up(self) -> bool:
        return len(self._signatures) >= REPORTS

    def offer(self, case: Case, *, has_done_harm: bool) -> None:
        if case.finding.pass_ == "forward":
            self.clear_untried()
        self._untried = None  # a bad gradient that persists may be its doing
        if _signature(case.finding) in self._signatures:
            return
        if self._harmless >= REPORTS and not has_done_harm:
            self._withheld = case
            return
        self._signatures.add(_signature(case.finding))
        self._unsettled = case.finding
        send_case(case, self._publisher)

    def settle(self, fate: Fate) -> None:
        if fate is Fate.OPEN:
            return
        withheld, self._withheld = self._withheld, None
        if withheld and fate in (Fate.HARMFUL, Fate.NONE):
            self.offer(withheld, has_done_harm=True)
        finding, self._unsettled = self._unsettled, None
        if finding and fate in (Fate.HARMLESS, Fate.UNTRIED):
            self._signatures.discard(_signature(finding))
            self._harmless += 1
            self._untried = finding
            if fate is Fate.HARMLESS:
                self.clear_untried()

    def clear_untried(self) -> None:
        if finding := self._untried:
            self._untried = None
            self._publisher.note("contained", {"position": finding.position}, step=finding.step)
            log.warning("dbgstream trap: the NaN of step %d looks harmless", finding.step)


def _signature(finding: Finding) -> tuple[str, str, str]:
    return finding.module, finding.pass_, finding.cause
