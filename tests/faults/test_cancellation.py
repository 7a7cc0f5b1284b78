"""Each scenario is cancelled after 0, 1, 2... passes of the event loop, until it finishes first."""

import asyncio
import itertools
from contextlib import suppress

import anyio
import pytest

from dbgstream import Client, Listener, Publisher, Recording, Rule, Unavailable
from tests.faults.accounting import (
    DEADLINE,
    LARGE,
    SMALL,
    eventually,
    intact_numbers,
    no_leaks,
    numbered,
    take,
)
from tests.faults.processes import spawn


async def cancel_after(passes, scenario, style):
    """Whether it finished first. anyio cancels at every later await too; asyncio only once."""
    scope = anyio.CancelScope()

    async def run():
        with scope:
            await scenario()
            return True

    task = asyncio.create_task(run())
    for _ in range(passes):
        await asyncio.sleep(0)
    was_done = task.done()
    (scope if style == "anyio" else task).cancel()
    await asyncio.wait([task], timeout=DEADLINE)
    assert task.done(), f"it hangs when cancelled after {passes} passes"
    if style == "asyncio" and not was_done:
        assert task.cancelled(), f"it swallowed a cancellation after {passes} passes"
    return not task.cancelled() and task.result() and was_done


def passes():
    """Every pass at first; more sparsely if a thread makes the scenario take thousands."""
    yield from range(300)
    yield from (int(300 * 1.1**power) for power in itertools.count())


async def nobody_is_left(listener):
    status = await listener.status()
    return not (status.pauses or status.rules[1:] or any(job.connected for job in status.jobs))


styles = pytest.mark.parametrize("style", ["asyncio", "anyio"])


@styles
@pytest.mark.parametrize("shared_memory", [True, False])
async def test_a_publisher(listener, events, style, shared_memory):
    async with no_leaks():
        for count in passes():
            publisher = Publisher(listener.url, run=str(count), shared_memory=shared_memory)
            accepted = []

            async def scenario(publisher=publisher, accepted=accepted):
                async with publisher:
                    for number, size in enumerate([SMALL, LARGE // 2, SMALL]):
                        await publisher.publish("x", numbered(number, size), iteration=number)
                        accepted.append(number)
                        if number:
                            await publisher.flush()

            finished = await cancel_after(count, scenario, style)
            await eventually(lambda: nobody_is_left(listener))
            counters = publisher.counters()
            assert counters.sent + counters.dropped == len(accepted)
            jobs = (await listener.status()).jobs
            arrived = sum(job.received for job in jobs if job.run == str(count))
            assert counters.sent <= arrived <= len(accepted)
            assert intact_numbers(await take(events, arrived)) == accepted[:arrived]
            if finished:
                break
    assert count > 20


@styles
async def test_calls_on_a_publisher_that_stays_open(listener, events, style):
    async with Publisher(listener.url, max_bytes=1, shared_memory=False) as publisher:
        numbers, accepted = itertools.count(), []

        async def scenario():
            for number in itertools.islice(numbers, 2):
                await publisher.publish("x", numbered(number, LARGE // 2), iteration=number)
                accepted.append(number)
            await publisher.flush()

        for count in passes():
            if await cancel_after(count, scenario, style):
                break
    assert publisher.counters().sent == len(accepted)
    assert intact_numbers(await take(events, len(accepted))) == accepted


@styles
async def test_a_tap_at_a_breakpoint_and_the_client_that_edits_it(listener, style):
    async with no_leaks(), Publisher(listener.url) as publisher:
        await publisher.ready()

        async def debug(client):
            async with client.breakpoints("x") as pauses, anyio.create_task_group() as group:
                group.start_soon(publisher.tap, "x", numbered(1))
                await (await anext(pauses)).resume(numbered(2))

        async def scenario():
            async with (
                Client(listener.url, token=listener.token) as client,
                client.subscribe(mode="stats") as events,
            ):
                await debug(client)
                await anext(events)

        async def is_tidy():
            status = await listener.status()
            return not (status.pauses or status.rules[1:])

        for count in passes():
            finished = await cancel_after(count, scenario, style)
            await eventually(is_tidy)
            if finished:
                break
        assert count > 20


@styles
@pytest.mark.parametrize("history", [0, 1 << 20])
async def test_a_listener(sock, style, history):
    async def scenario():
        async with Listener(0, socket=sock, history=history, rules=[Rule("*")]) as listener:
            await listener.status()

    async with no_leaks():
        for count in (int(1.5**power) for power in itertools.count()) if history else passes():
            if await cancel_after(count, scenario, style):
                break
            assert not sock.exists()


async def test_the_end_of_asyncio_run_closes_a_listener_that_is_writing(tmp_path):
    async with spawn("abandon_tasks", record=tmp_path) as program:
        assert await program.hear() == ["MainThread"]
        assert "Traceback" not in await program.exit()
    with Recording(tmp_path) as recording:
        intact_numbers(recording.events())


async def test_a_listener_that_closes_while_peers_are_connecting(sock, caplog):
    async def visit(url, token):
        with suppress(Unavailable):
            async with Client(url, token=token) as client, client.subscribe() as events:
                await anext(events, None)

    async with no_leaks():
        for count in range(40):
            async with Listener(0, socket=sock) as listener:
                visits = asyncio.gather(*(visit(url, listener.token) for url in listener.urls))
                for _ in range(count):
                    await asyncio.sleep(0)
            await asyncio.wait_for(visits, DEADLINE)
    assert caplog.text == ""
