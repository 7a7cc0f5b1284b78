"""The job is killed, interrupted, forked or careless. The listener runs in the test."""

import asyncio
import os
import signal
import threading
from collections import Counter
from contextlib import suppress

import pytest

from dbgstream import Closed, Listener, PauseEnded, Publisher, Undelivered, connect_sync
from tests.faults.accounting import (
    LARGE,
    MEDIUM,
    SMALL,
    eventually,
    intact_numbers,
    no_leaks,
    numbered,
    ring_files,
    rings,
    take,
    together,
)
from tests.faults.network import proxy_to
from tests.faults.processes import spawn


async def departed(listener):
    """The first job's status, once it has gone."""

    async def gone():
        jobs = (await listener.status()).jobs
        return jobs and not jobs[0].connected and jobs[0]

    return await eventually(gone)


async def test_killed_mid_tensor_leaves_whole_tensors_only():
    async with no_leaks(), Listener(0) as listener, proxy_to(listener.port) as proxy:
        async with (
            listener.subscribe(mode="values") as events,
            spawn("tap_until_stopped", url=proxy.url, size=4_000_000, shared_memory=False) as job,
        ):
            received = await take(events, 1)
            await eventually(lambda: proxy.uploaded > 17_000_000)
            await job.kill()
            await departed(listener)
            async with Publisher(listener.url) as other:
                await other.publish("other", 1.0)
        received += [event async for event in events if event.name == "x"]
    assert {event.shape for event in received} == {(4_000_000,)}
    assert intact_numbers(received)[0] == 0


async def test_killed_mid_pause_ends_the_pause():
    async with no_leaks(), Listener(0) as listener, listener.breakpoints("x") as pauses:
        async with spawn("tap_until_stopped", url=listener.url) as job:
            (pause,) = await take(pauses, 1)
            await job.kill()
        await eventually(lambda: pause.ended)
        with pytest.raises(PauseEnded):
            await pause.resume()
        assert (await listener.status()).pauses == ()


async def test_ctrl_c_while_streaming_loses_at_most_the_tap_that_it_hit(listener, events):
    async with spawn("tap_until_stopped", url=listener.url, size=MEDIUM, max_bytes=1 << 20) as job:
        await job.hear()
        received = await take(events, 20)
        job.signal(signal.SIGINT)
        report = await job.hear()
        assert await job.exit() == ""
    *received, last = received + await take(events, report["sent"] - 20)
    assert (last.name, last.value) == ("last", report["interrupted"])
    assert len(intact_numbers(received)) + report["dropped"] - report["interrupted"] in (0, 1)


@pytest.mark.parametrize("program", ["tap_until_stopped", "tap_asynchronously"])
async def test_ctrl_c_at_a_breakpoint_frees_the_job_and_ends_the_pause(listener, program):
    async with listener.breakpoints("x") as pauses, spawn(program, url=listener.url) as job:
        (pause,) = await take(pauses, 1)
        job.signal(signal.SIGINT)
        assert await job.exit() == ""
        await eventually(lambda: pause.ended)


async def test_interrupts_at_any_instruction_leave_the_queue_whole(listener, events):
    async with spawn("be_interrupted_often", url=listener.url, times=2000) as job:
        report = await job.hear()
    assert report["sent"] == (await departed(listener)).received
    intact_numbers(await take(events, report["sent"]))
    assert report["queued_bytes"] == 0


async def test_a_signal_handler_may_tap_in_the_middle_of_a_tap(listener):
    async with spawn("tap_from_a_signal_handler", url=listener.url, times=5000) as job:
        report = await job.hear()
        assert await job.exit() == ""
    assert (await departed(listener)).received + report["dropped"] == report["offered"]


async def test_waiting_in_a_signal_handler_that_interrupted_a_tap_never_deadlocks(listener, events):
    async with spawn("wait_in_a_signal_handler", url=listener.url) as job:
        assert await job.hear() == ["flushed", "the publisher cannot wait inside one of its calls"]
        assert (await job.exit()).endswith("so it closes at exit instead\n")
    assert intact_numbers(await take(events, 1)) == [0]


async def test_exit_without_close_delivers_everything(listener, events):
    async with spawn(
        "emit_and_exit", url=listener.url, connects=True, count=300, size=MEDIUM
    ) as job:
        job.nudge()
        assert await job.exit() == ""
    assert intact_numbers(await take(events, 300)) == list(range(300))


async def test_forked_workers_neither_hang_nor_repeat_nor_harm_the_parent(listener, events):
    async with spawn("fork_workers", url=listener.url, count=3000) as job:
        assert await job.hear() == [0, 0, 0]
        assert await job.exit() == ""
    jobs = {(job.run, job.rank): job.received for job in (await listener.status()).jobs}
    assert jobs == {("parent", 0): 3000, ("own", 1): 1, ("own", 2): 1}
    received = await take(events, 3002)
    assert intact_numbers(e for e in received if e.run == "parent") == list(range(3000))


async def test_a_forked_child_does_not_hide_the_death_of_a_job_or_keep_its_ring(listener):
    async with spawn("leave_an_orphan", url=listener.url) as job:
        orphan = (await job.hear())["orphan"]
        job.signal(signal.SIGKILL)
        await departed(listener)
        os.kill(orphan, 0)
        assert (rings(orphan), ring_files(orphan)) == ([], [])


async def test_a_forked_child_does_not_keep_the_addresses_of_a_dead_listener(sock):
    async with spawn("leave_an_orphan", port=0, socket=sock) as first:
        port = int((await first.hear())["url"].rpartition(":")[2])
        first.signal(signal.SIGKILL)
        await eventually(lambda: first._process.returncode)
        async with Listener(port, socket=sock) as second, Publisher(second.urls) as publisher:
            await publisher.ready()


async def test_the_host_program_is_left_as_it_was(listener):
    async with spawn("compare_host_state", url=listener.url) as job:
        assert await job.hear() == []
        assert await job.exit() == ""


async def in_threads(count, work):
    threads = [threading.Thread(target=work, args=(index,)) for index in range(count)]
    for thread in threads:
        thread.start()
    await eventually(lambda: not any(thread.is_alive() for thread in threads))


@pytest.mark.parametrize("on_full", ["drop", "wait"])
async def test_taps_from_16_threads(listener, events, on_full):
    dbg = await asyncio.to_thread(connect_sync, listener.url, max_bytes=1 << 20, on_full=on_full)
    await asyncio.to_thread(dbg.ready)
    most_queued = [0] * 16

    def work(index):
        for number in range(200):
            size = SMALL if number % 5 else MEDIUM
            dbg.tap(f"thread{index}", numbered(number, size), iteration=number)
            most_queued[index] = max(most_queued[index], dbg.counters().queued_bytes)

    await in_threads(16, work)
    await asyncio.to_thread(dbg.close)
    counters, status = dbg.counters(), await departed(listener)
    assert (status.received, status.dropped) == (counters.sent, counters.dropped)
    assert counters.sent + counters.dropped == 16 * 200
    assert on_full == "drop" or counters.dropped == 0
    assert max(most_queued) < (1 << 20) + 4 * MEDIUM + 4096
    received = await take(events, counters.sent)
    for name in {event.name for event in received}:
        intact_numbers(event for event in received if event.name == name)


async def test_closing_under_publishing_threads_accounts_for_every_accepted_tensor(listener):
    value = numbered(0, 4 * LARGE)
    for _ in range(5):
        dbg = await asyncio.to_thread(connect_sync, listener.url, close_timeout=0)
        accepted = Counter()

        def work(index, dbg=dbg, accepted=accepted):
            with suppress(Closed):
                while True:
                    dbg.publish("x", value)
                    accepted[index] += 1

        async def close(dbg=dbg, accepted=accepted):
            await eventually(lambda: accepted.total() > 3)
            with suppress(Undelivered):
                await asyncio.to_thread(dbg.close)

        await together(in_threads(8, work), close())
        counters = dbg.counters()
        assert counters.sent + counters.dropped >= accepted.total()
        assert counters.queued_bytes == 0
