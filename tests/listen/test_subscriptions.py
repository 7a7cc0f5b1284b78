import asyncio
from contextlib import AsyncExitStack

import numpy as np
import pytest

import dbgstream
from dbgstream import Client, Listener, Publisher
from tests.support import eventually, soon, take


async def publish_numbers(url, count, size=1000):
    async with Publisher(url) as pub:
        for number in range(count):
            await pub.publish("x", np.full(size, number))


async def test_a_subscription_filters_and_opens_no_gate_without_a_mode(control, listener):
    async with control.subscribe("a[0]/*", when="max > 0", slot=1, rank=0, every=2) as events:
        async with Publisher(listener.url) as pub:
            for name, value, slot, step in [
                *[("a0/x", 1, 1, 0), ("a[0]/x", 0, 1, 0), ("a[0]/x", 2, 0, 0)],
                *[("a[0]/x", 3, 1, 1), ("a[0]/x.y/z", 4, 1, 2)],
            ]:
                await pub.publish(name, value, slot=slot, step=step)
            assert not pub.is_open("a[0]/x", slot=1)
        assert (await soon(anext(events))).value == 4 and events.rule is None


async def test_with_a_mode_it_opens_gates_while_it_lasts(control, listener):
    async with Publisher(listener.url) as pub:
        await pub.ready()
        async with control.subscribe("x", mode="stats") as events:
            assert (await control.status()).rules == (events.rule,) and events.rule.attached
            await pub.tap("x", np.arange(3))
            event = await soon(anext(events))
        assert not pub.is_open("x") and not (await control.status()).rules
    assert (event.missing, event.stats.max, event.run) == ("stats only", 2, pub.run)


async def test_a_slow_subscriber_lags_after_reading_what_fitted(control, listener):
    async with control.subscribe(max_bytes=50_000) as events:
        await publish_numbers(listener.url, 50)  # acknowledgements do not wait for it
        read = []
        with pytest.raises(dbgstream.Lagged, match="max_bytes"):
            while True:
                read.append((await soon(anext(events))).value[0])
    assert read == list(range(len(read))) and 0 < len(read) < 50


async def test_a_dropping_subscriber_counts_what_it_misses(control, listener):
    async with control.subscribe(max_bytes=50_000, on_full="drop") as events:
        await publish_numbers(listener.url, 50)
        read = []

        async def keep_reading():
            async for event in events:
                read.append(event.value[0])

        reading = asyncio.create_task(keep_reading())
        await eventually(lambda: len(read) + events.dropped == 50)
    await soon(reading)
    assert events.dropped > 0 and read == sorted(set(read))


async def test_a_waiting_subscriber_gets_everything_even_oversize(control, listener):
    async with control.subscribe(max_bytes=50_000, on_full="wait") as events:
        job = asyncio.create_task(publish_numbers(listener.url, 40, 200_000))
        assert [event.value[-1] for event in await take(events, 40)] == list(range(40))
        await soon(job)


async def test_one_oversize_event_fits(control, listener):
    async with control.subscribe(max_bytes=10) as events:
        await publish_numbers(listener.url, 1, 1_000_000)
        assert (await soon(anext(events))).value.size == 1_000_000


async def test_a_closing_listener_lets_subscriptions_drain_and_then_ends_them():
    async with AsyncExitStack() as stack:
        async with Listener(0) as listener:
            client = await stack.enter_async_context(Client(listener.url, token=listener.token))
            both = [await stack.enter_async_context(c.subscribe()) for c in (listener, client)]
            await publish_numbers(listener.url, 300, 10_000)
        for events in both:
            assert [event.value[0] async for event in events] == list(range(300))
        with pytest.raises(dbgstream.Unavailable, match="no listener"):
            await client.status()
        with pytest.raises(dbgstream.Closed):
            await listener.watch("x")
        async with Listener(listener.port, token=listener.token):
            assert (await client.status()).jobs == ()


async def test_cancelling_a_read_loses_no_event(control, listener):
    async with control.subscribe() as events:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(events), 0.01)
        await publish_numbers(listener.url, 2)
        assert [event.value[0] for event in await take(events, 2)] == [0, 1]
