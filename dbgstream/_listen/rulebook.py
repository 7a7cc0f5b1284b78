"""A listener's rules, and which jobs have applied them."""

import itertools

from .._core import limits
from .._core.errors import LimitExceeded, NotFound
from .._core.rules import ActiveRule, Rule, RuleSet, rule_fields, selects_job
from .._wire.tasks import Signal
from .jobs import Job, Jobs

_CONFIRM_SECONDS = 2.0


class Rulebook:
    def __init__(self, jobs: Jobs) -> None:
        self.rules: dict[int, ActiveRule] = {}
        self.version = 0
        self.changed, self.confirmed = Signal(), Signal()
        self._jobs = jobs
        self._ids = itertools.count(1)
        self._sets: dict[tuple[str, int, str], RuleSet] = {}

    def add(self, rule: Rule, attached: bool = False) -> ActiveRule:
        if len(self.rules) >= limits.RULES:
            raise LimitExceeded(f"the listener is at its rule limit {limits.RULES}")
        active = ActiveRule(**rule_fields(rule), id=next(self._ids), attached=attached)
        self.rules[active.id] = active
        self._change()
        return active

    def remove(self, number: int) -> ActiveRule:
        if number not in self.rules:
            raise NotFound(f"there is no rule {number}")
        rule = self.rules.pop(number)
        self._change()
        return rule

    def _change(self) -> None:
        self.version += 1
        self._sets.clear()
        self.changed.notify()

    def for_job(self, job: Job) -> list[ActiveRule]:
        # A job that knows of no requests would apply such a rule to all its work.
        has_requests = job.protocol == "native" and job.version > 1
        return [
            rule
            for rule in self.rules.values()
            if selects_job(rule, job.run, job.rank) and (has_requests or rule.request is None)
        ]

    def set_for_job(self, job: Job) -> RuleSet:
        """The same object for as long as the rules are the same."""
        key = job.run, job.rank, job.protocol
        if key not in self._sets:
            if len(self._sets) > limits.STREAMS:
                self._sets.clear()
            self._sets[key] = RuleSet(self.for_job(job))
        return self._sets[key]

    async def confirm(self, rule: Rule) -> tuple[str, ...]:
        """Waits for the jobs that `rule` selects to apply the latest change. Names the rest."""
        version = self.version
        jobs = [job for job in self._jobs if selects_job(rule, job.run, job.rank)]

        def behind() -> list[Job]:
            return [job for job in jobs if job.connections and job.rules_version < version]

        # A tfdbg job hears of rules only when it next asks.
        await self.confirmed.until(
            lambda: all(job.protocol == "tfdbg" for job in behind()), _CONFIRM_SECONDS
        )
        return tuple(job.label for job in behind())
