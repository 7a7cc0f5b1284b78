"""Finds what to do with a bad update, asking a person or the other ranks if need be, and stops."""

import time
from collections.abc import Sequence
from typing import NamedTuple, NoReturn, cast

from torch import Tensor
from torch.optim import Optimizer

from ..._core.errors import Stopped
from ..._core.notes import NoteKind
from ..._core.policies import Decision, Policy
from ..._core.refs import is_gradient, primal_of
from ..._diagnose import outcomes
from ..._diagnose.outcomes import Outcome
from ..._diagnose.policy import Course, Hopeless, State
from ..._publish import SyncPublisher
from .. import _compat
from .._guard import log
from .._sites import Model
from . import _rescue as rescue
from ._ranks import Ranks, rank, world_size
from ._reporter import Fault, Reporter

_POLL_SECONDS = 0.2
_SAVING_SECONDS = 600.0


class Verdict(NamedTuple):
    decision: Decision
    outcome: Outcome


class Decider:
    def __init__(self, publisher: SyncPublisher, course: Course, reporter: Reporter) -> None:
        self.directory: str | None = None
        self.skips_spikes = False
        self.ranks: Ranks | None = None
        # Whether DistributedDataParallel shows every rank the same gradients. None until known.
        self.is_replicated: bool | None = None
        self._publisher, self._course, self._reporter = publisher, course, reporter
        self._obstacle = ""
        self._is_changed = False

    def follow_group(self) -> None:
        if self.ranks is not None and not self.ranks.is_alive:
            self.leave_group()
        if self.ranks is None and world_size() > 1:
            self.ranks = Ranks()

    def leave_group(self) -> None:
        if self.ranks is not None:
            self.ranks.leave()
        self.ranks, self.is_replicated = None, None

    def refusal(self, policy: Policy | None) -> str | None:
        """Why the running job cannot change to this policy. None as a policy lifts the trap."""
        shares = self.ranks is not None and self.ranks.shares_alarms
        if policy in (None, "continue"):
            return (
                "its ranks check each update together, and cannot stop that at one moment"
                if shares
                else None
            )
        if self.is_replicated is False and not shares:
            return "its ranks see different gradients, so the policy must be given at the start"
        return self._obstacle if self._obstacle and policy != "stop" else None

    def change(self, policy: Policy) -> None:
        """From any thread."""
        self._course.policy, self._is_changed = policy, True
        self.show()

    def show(self) -> None:
        self._publisher.adapter.set_trap_status(self._course.policy, self._course.skipped)

    def meet(self, optimizer: Optimizer, is_replicated: bool) -> None:
        """Before an optimizer's first update: refuses a policy that cannot be made safe."""
        obstacle = rescue.cannot_skip(optimizer)
        if _compat.in_backward():
            obstacle = (
                "the optimizer steps during the backward pass, before all gradients are known"
            )
        self._obstacle = self._obstacle or obstacle
        if self._course.policy == "stop" and not _compat.in_backward():
            obstacle = ""
        ranks = self.ranks
        if ranks is not None and self.is_replicated is not False:
            self.is_replicated = is_replicated
        if ranks is not None and self._course.policy != "continue" and not obstacle:
            if self.is_replicated and not self.skips_spikes:  # each rank has its own loss
                is_everyone = ranks.all_have_traps()
            else:
                is_everyone = ranks.shares_alarms or ranks.start_sharing_alarms()
            obstacle = "" if is_everyone else "not every rank has a trap with a policy"
        if obstacle and self._course.policy != "continue":
            self.refuse(obstacle)

    def refuse(self, reason: str) -> None:
        text = outcomes.refusal_text(self._course.policy, reason)
        log.error("dbgstream: %s", text)
        self._publisher.note(NoteKind.NOTICE, {"text": text})
        self._course.policy = "continue"
        self.show()

    def begin_update(self) -> None:
        if self._is_changed and self.ranks is not None:
            self.ranks.announce_policy(self._course.policy)
        self._is_changed = False

    def decide(self, fault: Fault, models: Sequence[Model]) -> Verdict:
        """The same on every rank."""
        course, ranks = self._course, self.ranks
        key = ""
        if ranks is not None and (self.is_replicated or ranks.shares_alarms):
            key = ranks.moment()
            policy = ranks.announced_policy() or course.policy
            if self.is_replicated and not ranks.all_have_traps():
                policy = "continue"
            course.policy = cast(Policy, ranks.agree(f"{key}/policy", policy))
        decision, is_unattended = course.decide(fault.step), False
        if decision is None:
            decision, is_unattended = self._hold(fault, models, key)
        elif ranks is not None and key and course.policy != "continue":
            decision = cast(Decision, ranks.agree(f"{key}/decision", decision))
        if decision == "skip":
            return Verdict(
                decision, Outcome.SKIPPED_UNATTENDED if is_unattended else Outcome.SKIPPED
            )
        if decision == "stop":
            return Verdict(decision, Outcome.STOPPED)
        return Verdict(
            decision, Outcome.APPLIED_BY_CHOICE if course.policy == "pause" else Outcome.APPLIED
        )

    def _hold(self, fault: Fault, models: Sequence[Model], key: str) -> tuple[Decision, bool]:
        """Also tells whether the deadline has decided."""
        adapter, ranks = self._publisher.adapter, self.ranks if key else None
        why = self._course.hopeless(fault.step)
        warning = [outcomes.HOPELESS[why]] if why else []
        self._reporter.send(fault, None, Outcome.HELD.value, *warning)
        finding = fault.finding
        seconds = adapter.break_timeout
        if self.ranks is not None:
            seconds = min(seconds, self.ranks.timeout() / 2)
        if finding is None:
            return self._course.unattended(fault.step), True
        deadline = time.monotonic() + seconds
        weights = {each.name: each for model in models for each in model.parameters()}

        def lookup(name: str) -> Tensor | None:
            weight = weights[primal_of(name)].get() if primal_of(name) in weights else None
            if weight is None:
                return fault.case.tensors.get(name) if fault.case else None
            return weight.grad if is_gradient(name) else weight  # type: ignore[no-any-return]

        with adapter.hold(finding, seconds, lookup) as hold:
            decision, is_late = None, False
            while decision is None:
                decision = hold.wait(_POLL_SECONDS)
                if decision == "skip" and why is Hopeless.BAD_WEIGHTS:
                    decision = "stop"
                if decision is None and time.monotonic() >= deadline:
                    decision, is_late = self._course.unattended(fault.step), True
                if ranks is not None:
                    agreed = ranks.agree(f"{key}/decision", decision and f"{decision} {is_late}")
                    choice, _, late = (agreed or "").partition(" ")
                    decision, is_late = cast(Decision, choice) or None, late == str(True)
            hold.end(decision)
        return decision, is_late

    def stop(
        self,
        fault: Fault,
        models: Sequence[Model],
        optimizers: Sequence[Optimizer],
        why: Hopeless | None,
        *details: str,
    ) -> NoReturn:
        path, problem, ranks = None, "", self.ranks
        if self._course.state is State.RUINED:
            problem = "the weights are no longer good"
        elif ranks is not None and self.is_replicated and rank():
            problem = "rank 0 saves the weights"
        else:
            try:
                path = rescue.save_state(models, optimizers, fault.step, self.directory)
            except Exception as error:  # a full disk, or a `state_dict` of the job's own
                problem = f"{type(error).__name__}: {error}"
        text = outcomes.saved_text(path, problem)
        reasons = [outcomes.HOPELESS[why]] if why and self._course.policy != "stop" else []
        self._reporter.send(fault, "stopped", text, *details, *reasons)
        if ranks is not None and (self.is_replicated or ranks.shares_alarms):
            ranks.wait_for_all(
                f"{ranks.moment()}/saved", _SAVING_SECONDS if why is not Hopeless.BAD_UPDATE else 30
            )
        finding = fault.finding
        headline = [finding.lines()[0]] if finding else []
        raise Stopped(" ".join([*headline, *reasons, f"{text[0].upper()}{text[1:]}."]), path)
