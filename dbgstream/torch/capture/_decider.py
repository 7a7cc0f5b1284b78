"""Has the ranks of a job decide alike on a bad update, and refuses what cannot be made safe."""

import functools
from collections.abc import Sequence
from typing import NoReturn, cast

from torch import Tensor
from torch.optim import Optimizer

from ..._adapt import decider
from ..._adapt.decider import Verdict
from ..._core.policies import Policy
from ..._core.refs import is_gradient, primal_of
from ..._diagnose.policy import Course, Hopeless
from .. import _compat
from .._sites import Model
from . import _rescue as rescue
from ._ranks import Ranks, rank, world_size
from ._reporter import Fault, Reporter

_SAVING_SECONDS = 600.0


class Decider(decider.Decider):
    def __init__(self, course: Course, reporter: Reporter) -> None:
        super().__init__(course, reporter)
        self.ranks: Ranks | None = None
        # Whether DistributedDataParallel shows every rank the same gradients. None until known.
        self.is_replicated: bool | None = None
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
        self._is_changed = True
        super().change(policy)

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

    def begin_update(self) -> None:
        if self._is_changed and self.ranks is not None:
            self.ranks.announce_policy(self._course.policy)
        self._is_changed = False

    def decide(self, fault: Fault, models: Sequence[Model]) -> Verdict:
        """The same on every rank."""
        course, ranks, agree = self._course, self.ranks, None
        seconds = self._publisher.adapter.break_timeout
        if ranks is not None:
            seconds = min(seconds, ranks.timeout() / 2)
        if ranks is not None and (self.is_replicated or ranks.shares_alarms):
            key = ranks.moment()
            policy = ranks.announced_policy() or course.policy
            if self.is_replicated and not ranks.all_have_traps():
                policy = "continue"
            course.policy = cast(Policy, ranks.agree(f"{key}/policy", policy))
            agree = functools.partial(ranks.agree, f"{key}/decision")

        def lookup(name: str) -> Tensor | None:
            weights = (each for model in models for each in model.parameters())
            weight = next((each.get() for each in weights if each.name == primal_of(name)), None)
            if weight is not None and is_gradient(name):
                weight = weight.grad
            return weight

        return self.choose(fault, lookup, seconds, agree)

    def stop(
        self,
        fault: Fault,
        models: Sequence[Model],
        optimizers: Sequence[Optimizer],
        why: Hopeless | None,
        *details: str,
    ) -> NoReturn:
        ranks = self.ranks
        if ranks is not None and self.is_replicated and rank():
            error = self.report_stop(fault, "rank 0 saves the weights", why, *details)
        else:
            save = functools.partial(
                rescue.save_state, models, optimizers, fault.step, self.directory
            )
            error = self.report_stop(fault, save, why, *details)
        if ranks is not None and (self.is_replicated or ranks.shares_alarms):
            ranks.wait_for_all(
                f"{ranks.moment()}/saved", _SAVING_SECONDS if why is not Hopeless.BAD_UPDATE else 30
            )
        raise error
