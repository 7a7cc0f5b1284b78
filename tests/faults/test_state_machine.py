"""Rules, pauses and reconnects in any order, against a plain model."""

import asyncio
import tempfile
from contextlib import AsyncExitStack
from fnmatch import fnmatchcase

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from dbgstream import Client, InvalidArgument, Listener, PauseEnded, Publisher
from tests.faults.accounting import DEADLINE, eventually, take
from tests.faults.network import proxy_to

NAMES = ["a/x", "a/y", "b/x"]
wishes = st.fixed_dictionaries(
    {
        "pattern": st.sampled_from(["*", "*", "a/*", "*/x", "b/x"]),
        "when": st.sampled_from([None, None, "nan"]),
        "every": st.sampled_from([None, None, 2]),
        "rank": st.sampled_from([None, None, None, 1]),
    }
)
ENDINGS = ["edit", "resume", "step", "cancel", "cut", "leave", "restart"]
taps = st.tuples(st.sampled_from(NAMES), st.booleans(), st.sampled_from(ENDINGS))


def applies(wish, name, step):
    is_due = step % (wish["every"] or 1) == 0
    return fnmatchcase(name, wish["pattern"]) and wish["rank"] is None and is_due


def fires(wish, name, step, has_nan):
    return applies(wish, name, step) and (has_nan or not wish["when"])


class Debugging(RuleBasedStateMachine):
    def __init__(self, endings_seen):
        super().__init__()
        self.endings_seen = endings_seen
        self.runner = asyncio.Runner()
        self.watches, self.breakpoint, self.is_stepping = {}, None, False
        self.expected = []
        self.do(self.start())

    def do(self, coroutine):
        return self.runner.run(asyncio.wait_for(coroutine, DEADLINE))

    async def start(self):
        self.whole, self.listening, self.breaking = (AsyncExitStack() for _ in range(3))
        self.directory = self.whole.enter_context(tempfile.TemporaryDirectory())
        await self.listen()
        self.proxy = await self.whole.enter_async_context(proxy_to(self.listener.port))
        self.job = await self.whole.enter_async_context(Publisher(self.proxy.url, rank=0))
        await self.job.ready()

    async def listen(self):
        enter = self.listening.enter_async_context
        self.listener = await enter(Listener(0, record=self.directory))
        self.client = await enter(Client(self.listener.url, token=self.listener.token))

    def teardown(self):
        async def finish():
            async with self.whole, self.listening, self.breaking:
                await self.job.flush()
                events = self.listener.recording.events()
                found = [(e.name, e.step, e.stats.max, e.value is not None) for e in events]
                assert found == self.expected
                assert (self.job.counters().sent, self.job.counters().dropped) == (len(found), 0)

        with self.runner:
            self.do(finish())

    @rule(wish=wishes, mode=st.sampled_from(["stats", "values"]), is_remote=st.booleans())
    def watch(self, wish, mode, is_remote):
        active = self.do((self.client if is_remote else self.listener).watch(**wish, mode=mode))
        assert active.unconfirmed == ()
        self.watches[active.id] = wish, mode

    @precondition(lambda self: self.watches)
    @rule(index=st.integers(0, 9))
    def unwatch(self, index):
        number = list(self.watches)[index % len(self.watches)]
        self.do(self.client.unwatch(number))
        del self.watches[number]

    @precondition(lambda self: not self.breakpoint)
    @rule(wish=wishes, is_remote=st.booleans())
    def set_breakpoint(self, wish, is_remote):
        owner = self.client if is_remote else self.listener
        self.pauses = self.do(self.breaking.enter_async_context(owner.breakpoints(**wish)))
        self.breakpoint = wish

    async def leave(self):
        await self.breaking.aclose()
        self.breakpoint = None

    async def reconnected(self, epoch):
        await eventually(lambda: self.job.gate_epoch > epoch + 1 and self.job.connected)
        await self.listener.unwatch(await self.listener.watch("all is in force"))
        self.is_stepping = False

    async def cut(self):
        epoch = self.job.gate_epoch
        self.proxy.cut()
        await self.reconnected(epoch)

    async def restart(self):
        epoch = self.job.gate_epoch
        await self.listening.aclose()
        await self.leave()
        await self.listen()
        self.proxy.port, self.watches = self.listener.port, {}
        await self.reconnected(epoch)

    @precondition(lambda self: (self.watches or self.breakpoint) and not self.is_stepping)
    @rule(trouble=st.sampled_from(["leave", "cut", "restart"]))
    def disturb(self, trouble):
        self.do(getattr(self, trouble)())

    @initialize(pattern=st.sampled_from(["*", "a/*"]), is_remote=st.booleans())
    def begin_with_a_breakpoint(self, pattern, is_remote):
        wish = {"pattern": pattern, "when": None, "every": None, "rank": None}
        self.set_breakpoint(wish=wish, is_remote=is_remote)

    @rule(taps=st.lists(taps, min_size=2, max_size=4))
    def run_a_step(self, taps):
        for name, has_nan, ending in taps:
            self.do(self.tap(name, has_nan, ending))
        self.job.step()

    async def tap(self, name, has_nan, ending):
        step, mark = self.job.current_step, len(self.expected) + 1
        value = np.float32([mark, np.nan if has_nan else 0])
        modes = {mode for wish, mode in self.watches.values() if fires(wish, name, step, has_nan)}
        stops = self.is_stepping or (
            self.breakpoint and fires(self.breakpoint, name, step, has_nan)
        )
        if modes or stops:
            self.expected.append((name, step, mark, bool(stops) or "values" in modes))
        tapping = asyncio.create_task(self.job.tap(name, value))
        if not stops:
            assert await tapping is value
            return
        (pause,) = await take(self.pauses, 1)
        assert pause.event.value.tobytes() == value.tobytes()
        with pytest.raises(InvalidArgument):
            await pause.resume(np.float32([1, 2, 3]))
        assert not tapping.done()
        self.endings_seen.add(ending)
        self.is_stepping = ending == "step"
        if ending == "edit":
            await pause.resume(np.float32([-1, -2]))
            assert (await tapping).tolist() == [-1, -2]
        elif ending == "cancel":
            tapping.cancel()
        else:
            await getattr(pause if ending in ("resume", "step") else self, ending)()
            assert await tapping is value
        await pause.wait_ended()
        with pytest.raises(PauseEnded):
            await pause.resume()

    @invariant()
    def gates_follow_the_rules_and_nobody_is_held(self):
        current = [wish for wish, _ in self.watches.values()] + [self.breakpoint]
        for name in NAMES:
            wanted = any(wish and applies(wish, name, self.job.current_step) for wish in current)
            assert self.job.is_open(name) == (wanted or self.is_stepping)
        status = self.do(self.listener.status())
        assert status.pauses == ()
        assert len(status.rules) == len(self.watches) + bool(self.breakpoint)


def test_any_order_of_rules_pauses_and_reconnects(no_backoff):
    seen, effort = set(), settings(max_examples=40, stateful_step_count=20)
    run_state_machine_as_test(lambda: Debugging(seen), settings=effort)
    assert seen == set(ENDINGS)
