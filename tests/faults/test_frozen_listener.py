"""A job takes ten seconds to give up on a frozen listener, so the cases share one wait."""

import asyncio

import pytest

from dbgstream import (
    Client,
    FlushTimeout,
    Listener,
    Publisher,
    Recording,
    Undelivered,
)
from tests.faults.accounting import (
    DEADLINE,
    EVERYTHING,
    LARGE,
    MEDIUM,
    eventually,
    intact_numbers,
    numbered,
    take,
    tap_numbers,
    together,
)
from tests.faults.processes import TOKEN, listener_process


async def frozen_while_streaming(frozen, thawed, directory, url, shared_memory):
    options = {"max_bytes": 4 << 20, "shared_memory": shared_memory, "run": f"{shared_memory}"}
    async with Publisher(url, **options) as publisher:
        await publisher.ready()
        await frozen.wait()
        await tap_numbers(publisher, range(200), MEDIUM)
        assert publisher.counters().queued_bytes < (4 << 20) + 5 * MEDIUM
        with pytest.raises(FlushTimeout, match=url):
            await publisher.flush(timeout=0.1)
        await eventually(lambda: not publisher.is_open("x"))
        await thawed.wait()
        await publisher.flush()
        await publisher.ready()
        await tap_numbers(publisher, range(200, 210), MEDIUM)
    with Recording(directory) as recording:
        numbers = intact_numbers(recording.events(run=options["run"]))
        gaps = [note.data["dropped"] for note in recording.notes("gap", run=options["run"])]
    assert len(numbers) == publisher.counters().sent == 210 - sum(gaps) < 210
    assert numbers[-10:] == list(range(200, 210))


async def frozen_at_a_breakpoint(frozen, thawed, url):
    async with (
        Publisher(url, run="paused") as publisher,
        Client(url, token=TOKEN) as client,
        client.breakpoints("x", run="paused") as pauses,
    ):
        await publisher.ready()
        tapping = asyncio.create_task(tap_numbers(publisher, [0]))
        (pause,) = await take(pauses, 1)
        await frozen.wait()
        await asyncio.wait_for(tapping, DEADLINE)
        assert not pause.ended
        await thawed.wait()
        await eventually(lambda: pause.ended)


async def frozen_at_close(frozen, thawed, url):
    with pytest.raises(Undelivered, match=f"3 for {url}"):
        async with Publisher(url, run="closing", close_timeout=0.2) as publisher:
            await publisher.ready()
            await frozen.wait()
            for number in range(3):
                await publisher.publish("x", numbered(number, LARGE))
    await thawed.wait()


async def frozen_beside_a_healthy_listener(frozen, thawed, url):
    async with Listener(0, rules=EVERYTHING) as healthy, healthy.subscribe() as events:
        options = {"run": "two", "max_bytes": 1 << 20, "close_timeout": 0}
        async with Publisher([url, healthy.url], **options) as publisher:
            await publisher.ready()
            await frozen.wait()
            for number in range(100):
                await tap_numbers(publisher, [number], MEDIUM)
                assert intact_numbers(await take(events, 1)) == [number]
            assert publisher.counters(url).dropped > 80
    await thawed.wait()


async def test_a_frozen_listener_is_given_up_on_and_loses_nothing_when_it_thaws(tmp_path):
    async with listener_process(record=tmp_path) as process:
        frozen, thawed = Gathering(5, process.freeze), Gathering(5, process.thaw)
        await together(
            frozen_while_streaming(frozen, thawed, tmp_path, process.url, shared_memory=True),
            frozen_while_streaming(frozen, thawed, tmp_path, process.url, shared_memory=False),
            frozen_at_a_breakpoint(frozen, thawed, process.url),
            frozen_at_close(frozen, thawed, process.url),
            frozen_beside_a_healthy_listener(frozen, thawed, process.url),
        )
        process.nudge()
        assert await process.exit() == ""


class Gathering:
    """A barrier that runs `action` before it lets anyone through."""

    def __init__(self, parties, action):
        self._barrier, self._action = asyncio.Barrier(parties), action

    async def wait(self):
        if await self._barrier.wait() == 0:
            await self._action()
        await self._barrier.wait()
