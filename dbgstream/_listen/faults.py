"""Jobs that the trap holds at a fault, as the user of a `Listener` or a `Client` sees them."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

from .._core.errors import NotFound, PauseEnded, Unsupported
from .._core.events import EVIDENCE, TensorEvent, check_choice, check_index, check_text, full_name
from .._core.finding import Finding
from .._core.policies import DECISIONS, Decision, TrapRequest
from .._core.selection import Selection
from .._core.status import FaultStatus, TrapAnswer

# A fault waits for minutes, so asking now and then will do, and leaves nothing to clean up.
POLL_SECONDS = 0.1


class FaultReport(NamedTuple):
    status: FaultStatus
    finding: Finding
    ended: bool = False
    decision: Decision | None = None


class TrapService(Protocol):
    """One listener's way to the traps of its jobs, in this process or over a connection."""

    async def set_trap(self, request: TrapRequest, run: str | None) -> list[TrapAnswer]: ...

    async def list_faults(self) -> list[FaultStatus]: ...

    async def get_fault(self, fault: str) -> FaultReport: ...

    async def read_tensor(self, fault: str, name: str, rank: int) -> TensorEvent: ...

    async def decide(self, fault: str, decision: Decision) -> None: ...


class Fault:
    """A job held before its update. Ranks that are held at the same step are one fault.

    It lasts until someone decides or the job's deadline passes, whoever comes and goes.
    """

    def __init__(
        self,
        report: FaultReport,
        service: TrapService,
        select: Callable[[Selection], AsyncIterator[TensorEvent]],
    ) -> None:
        self._report, self._service, self._select = report, service, select

    @property
    def finding(self) -> Finding:
        """That of the rank where the fault began."""
        return self._report.finding

    @property
    def status(self) -> FaultStatus:
        return self._report.status

    @property
    def ended(self) -> bool:
        """Whether `decide` or `wait_ended` has seen the job go on."""
        return self._report.ended

    async def tensor(self, name: str, *, rank: int | None = None) -> TensorEvent:
        """A weight or `NAME/grad` as the job has it now, or evidence that the trap has saved.

        `rank` is that of the finding unless it is given.
        """
        check_text("name", name)
        finding = self.finding
        rank = finding.rank if rank is None else check_index("rank", rank)
        try:
            return await self._service.read_tensor(self.status.id, name, rank)
        except (NotFound, PauseEnded):
            run = full_name(self.status.run, self.status.launch)
            saved = Selection(name=name, run=run, rank=rank, op=EVIDENCE, reverse=True, limit=1)
            with suppress(Unsupported):  # a listener that keeps nothing
                for event in [event async for event in self._select(saved.at(finding.step))]:
                    return event
            raise

    async def decide(self, decision: Decision) -> None:
        """Has the job `skip` the update, `continue` with it or `stop`, and returns once it has.

        Raises `PauseEnded` if it went another way, and `Unavailable` if it does not answer.
        """
        check_choice("decision", decision, DECISIONS)
        await self._service.decide(self.status.id, decision)
        self._report = self._report._replace(ended=True, decision=decision)

    async def wait_ended(self) -> Decision | None:
        """Returns how the job went on, once it has. None if it left without saying."""
        while not self._report.ended:
            await asyncio.sleep(POLL_SECONDS)
            self._report = await self._service.get_fault(self.status.id)
        return self._report.decision

    def __repr__(self) -> str:
        return f"<Fault of {self.status.run!r} at step {self.status.step}>"
