"""A listener's live state, which its services share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from .._core.errors import NotFound
from .._core.rules import ActiveRule, Rule
from .intake import Intake
from .jobs import Jobs
from .pauses import Breakpoints, Holds
from .rulebook import Rulebook
from .subscriptions import OnFull, Subscription
from .traps import Traps

_PASSES_TO_SEE_A_LOSS = 32


class Hub:
    def __init__(self, break_timeout: float) -> None:
        self.break_timeout = break_timeout
        self.closing = False
        self.jobs = Jobs()
        self.rulebook = Rulebook(self.jobs)
        self.holds = Holds(self.rulebook)
        self.traps = Traps(self.jobs, self.rulebook)
        self.intake = Intake(self.jobs)

    async def begin_closing(self) -> None:
        """From now on a job that leaves is not lost: the listener ends the connection."""
        # One that died a moment ago is. Its calls take this many turns of the loop to end.
        for _ in range(_PASSES_TO_SEE_A_LOSS):
            await asyncio.sleep(0)
        self.closing = True

    async def watch(self, rule: Rule) -> ActiveRule:
        active = self.rulebook.add(rule)
        try:
            return replace(active, unconfirmed=await self.rulebook.confirm(active))
        except BaseException:  # the caller would never learn of the rule
            self._remove_if_present(active)
            raise

    async def unwatch(self, number: int, expected: ActiveRule | None) -> None:
        found = self.rulebook.rules.get(number)
        if found and expected and found != replace(expected, unconfirmed=()):
            raise NotFound(f"rule {number} is another one now: the listener has restarted")
        await self.rulebook.confirm(self._remove(number))

    def _remove(self, number: int) -> ActiveRule:
        rule = self.rulebook.remove(number)
        self.holds.drop_rule(number)
        return rule

    def _remove_if_present(self, rule: ActiveRule) -> None:
        if rule.id in self.rulebook.rules:
            self._remove(rule.id)

    @asynccontextmanager
    async def _in_force(self, rule: ActiveRule) -> AsyncIterator[ActiveRule]:
        try:
            yield replace(rule, unconfirmed=await self.rulebook.confirm(rule))
        finally:
            self._remove_if_present(rule)
        await self.rulebook.confirm(rule)

    @asynccontextmanager
    async def subscribe(
        self, wanted: Rule, opens_gates: bool, max_bytes: int, on_full: OnFull
    ) -> AsyncIterator[Subscription]:
        subscription = Subscription(wanted, max_bytes, on_full, self.intake.room)
        self.intake.subscriptions.add(subscription)
        try:
            if opens_gates:
                async with self._in_force(self.rulebook.add(wanted, True)) as subscription.rule:
                    yield subscription
                    subscription._end()
            else:
                yield subscription
        finally:
            self.intake.subscriptions.discard(subscription)
            subscription._end()

    @asynccontextmanager
    async def breakpoints(self, rule: Rule) -> AsyncIterator[Breakpoints]:
        feed = Breakpoints(self.rulebook.add(rule, attached=True))
        self.holds.attach(feed)
        async with self._in_force(feed.rule) as feed.rule:
            yield feed
