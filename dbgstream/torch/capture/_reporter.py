"""Turns what the lookout has seen into cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..._adapt import reporter
from ..._adapt.sharing import Share
from ..._diagnose import outcomes
from ..._diagnose.policy import Course
from ..._publish import SyncPublisher
from .._sites import Model
from ._diagnosis import diagnose
from ._evidence import Case
from ._lookout import Lookout, Sighting
from ._ranks import world_size
from ._step import Edit, Step
from ._thread import Thread


@dataclass
class Fault(reporter.Fault):
    sighting: Sighting | None = None
    is_diagnosed: bool = False


class Reporter(reporter.Reporter):
    def __init__(
        self, publisher: SyncPublisher, lookout: Lookout, course: Course, start_step: int
    ) -> None:
        super().__init__(Share(publisher, "torch"), course, start_step)
        # Gives the function that applies the edits of this step, if there were any.
        self.edit: Callable[[], Edit | None] = lambda: None
        # The step at which each model came, if others were trained before it.
        self.first_steps: dict[Model, int] = {}
        self._lookout = lookout

    def has_edits(self) -> bool:
        return self.edit() is not None

    def count_ranks(self) -> int:
        return world_size()

    def diagnose(self, fault: Fault, models: Sequence[Model], thread: Thread) -> None:
        sighting = fault.sighting
        if fault.is_diagnosed or sighting is None:
            return
        fault.is_diagnosed, fault.symptoms = True, sighting.alarm.symptoms
        self.explain(
            fault,
            lambda: self._replay(fault.step, sighting, models, thread),
            self._lookout.run_up,
            may_presume=not sighting.alarm.has_raised,
        )

    def _replay(
        self, number: int, sighting: Sighting, models: Sequence[Model], thread: Thread
    ) -> Case | None:
        alarm, computation, _ = sighting
        entries = computation.entries()
        sites = [entry.site for entry in entries if entry.site]
        saved = [each for each in self._lookout.buffers.values() if each.is_current]
        step = Step(
            entries,
            computation.roots,
            models,
            buffers=[buffer for each in saved for buffer in each.saved],
            gradients=computation.gradients,
            log=computation.log,
            in_group=world_size() > 1,
            first_step=self.ledger.first_step or 0,
            edit=self.edit(),
        )
        case = diagnose(alarm, step, thread)
        if case is None:
            return None
        first_step = self.first_steps.get(sites[-1].model) if sites else None
        case.add_details(
            *outcomes.circumstances(
                micro_batch=computation.micro_batch,
                is_eval=bool(sites) and not any(entry.training for entry in entries if entry.site),
                is_compiled=bool(case.finding.reproduced) and any(e.is_compiled for e in entries),
                model_step=number - first_step if first_step else None,
            )
        )
        return case
