"""Many jobs, and a long time."""

import asyncio
import itertools
import os
import resource
from collections import defaultdict
from contextlib import AsyncExitStack

import pytest

from dbgstream import Client, Listener, Publisher
from tests.faults.accounting import (
    LARGE,
    MEDIUM,
    SMALL,
    intact_numbers,
    memory,
    no_leaks,
    numbered,
    take,
    together,
)
from tests.faults.processes import TOKEN, linux_only, listener_process, spawn


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("records", [False, True])
async def test_100_publishers_get_through_beside_a_flood(records, tmp_path, many_descriptors):
    """The flood, from another process, never stops: starving one would fail its flush."""

    async def publish(publisher):
        for number in range(20):
            size = SMALL if number % 10 else MEDIUM
            await publisher.publish("x", numbered(number, size), iteration=number)
            if number % 5 == 4:
                await publisher.flush(timeout=60)

    async with (
        no_leaks(),
        Listener(0, record=tmp_path if records else None, record_max_bytes=64 << 20) as listener,
        listener.subscribe(run="many", max_bytes=1 << 30) as events,
        listener.subscribe(mode="values", run="flood", max_bytes=1, on_full="drop") as flood,
        spawn("tap_until_stopped", url=listener.url, size=MEDIUM, run="flood", max_bytes=4 << 20),
        AsyncExitStack() as stack,
    ):
        await take(flood, 1)
        publishers = [Publisher(listener.url, run="many", rank=rank) for rank in range(100)]
        await together(*map(stack.enter_async_context, publishers))
        before = flood.dropped
        await together(*map(publish, publishers))
        assert flood.dropped > before, "the flood went on meanwhile"
        by_rank = defaultdict(list)
        for event in await take(events, 2000):
            by_rank[event.rank].append(event)
    assert [intact_numbers(by_rank[rank]) for rank in range(100)] == [list(range(20))] * 100


@linux_only
@pytest.mark.soak
@pytest.mark.timeout(1200)
async def test_memory_and_descriptors_stay_flat_over_millions_of_events(tmp_path):
    """In each round a job streams while jobs, clients, rules and pauses come and go."""
    rounds, count = 20, 100_000

    async def come_and_go(url, rank):
        name = f"y{rank}"
        async with Publisher(url, rank=rank) as visitor, Client(url, token=TOKEN) as client:
            await visitor.ready()
            async with client.breakpoints(name) as pauses, client.subscribe(name) as events:
                tapping = asyncio.create_task(visitor.tap(name, numbered(0, LARGE), iteration=0))
                await (await anext(pauses)).resume(numbered(1, LARGE))
                assert (await tapping)[0] == 1
                assert intact_numbers(await take(events, 1)) == [0]

    async def stream(job, events, numbers):
        job.nudge()
        for _ in range(count // 1000):
            assert intact_numbers(await take(events, 1000)) == [*itertools.islice(numbers, 1000)]
        assert (await job.hear())["dropped"] == 0

    async with (
        listener_process(record=tmp_path, record_max_bytes=64 << 20) as listener,
        Client(listener.url, token=TOKEN) as client,
        client.subscribe("x", max_bytes=4 << 20, on_full="wait") as events,
        spawn("stream_in_rounds", url=listener.url, count=count, max_bytes=4 << 20) as job,
    ):
        numbers, sizes, files = itertools.count(), [], []
        for _ in range(rounds):
            visits = [come_and_go(listener.url, rank) for rank in range(5)]
            await together(stream(job, events, numbers), *visits)
            pids = listener.pid, job.pid
            sizes.append([memory("RssAnon", pid) + memory("RssShmem", pid) for pid in pids])
            files.append([len(os.listdir(f"/proc/{pid}/fd")) for pid in pids])
    print("MiB of listener and job, by round:", [[size >> 20 for size in pair] for pair in sizes])
    # The last half has a million events, so 16 leaked bytes for each would show.
    for series, allowed in [(sizes, 16 << 20), (files, 5)]:
        for column in zip(*series, strict=True):
            assert min(column[-3:]) - max(column[rounds // 2 - 3 : rounds // 2]) < allowed, column
