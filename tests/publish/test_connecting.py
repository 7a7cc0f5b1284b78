import asyncio
import logging

import anyio
import numpy as np
import pytest

import dbgstream
from dbgstream import Listener, Publisher, Rule
from tests.support import DEADLINE, eventually, free_port, names_so_far, soon, take


async def test_with_nothing_listening_publish_times_out_and_closing_succeeds(protocol):
    port = free_port()
    async with Publisher(f"grpc://127.0.0.1:{port}", connect_timeout=0.5, protocol=protocol) as pub:
        with pytest.raises(dbgstream.ConnectTimeout) as raised:
            await pub.publish("x", np.ones(2))
    assert str(raised.value) == (
        f"Failed to connect to gRPC channel at 127.0.0.1:{port} within a timeout of 0.5 s"
    )
    assert "no listener" in str(raised.value.__cause__)
    assert pub.counters() == dbgstream.Counters(0, 0, 0)


async def test_a_listener_that_starts_late_gets_the_tensor(protocol):
    port, device = free_port(), "/job:localhost/replica:0/task:0/cpu:0"
    async with Publisher([f"grpc://localhost:{port}"], protocol=protocol, run="r", rank=3) as pub:
        publishing = asyncio.create_task(
            pub.publish("foo", np.float32(42), slot=2, op="DebugNanCount", device=device)
        )
        done, _ = await asyncio.wait([publishing], timeout=1)
        assert not done
        async with Listener(port) as listener, listener.subscribe() as events:
            await soon(publishing)
            event = await soon(anext(events))
            await pub.flush()
    assert (event.device, event.name, event.slot, event.op) == (device, "foo", 2, "DebugNanCount")
    assert (event.key, event.run, event.rank, event.value) == ("foo:2:DebugNanCount", "r", 3, 42)


async def test_taps_are_harmless_until_a_listener_comes_with_its_rules():
    port, value = free_port(), np.ones(2)
    async with Publisher(f"127.0.0.1:{port}") as pub:
        assert await pub.tap("x", value) is value
        assert not pub.connected
        async with Listener(port, rules=[Rule("x", "values")]) as listener:
            await pub.ready()
            assert pub.is_open("x")
            await pub.flush()
            assert [(name.name, name.shape) for name in await listener.names()] == [("x", (2,))]
        await eventually(lambda: not pub.is_open("x"))
        async with Listener(port, rules=[Rule("y")]):
            await pub.ready()
            assert (pub.is_open("x"), pub.is_open("y")) == (False, True)


async def test_a_job_that_awaits_only_its_taps_still_hears_of_rules(listener, events):
    async def job():
        while not pub.counters().sent:
            await pub.tap("x", 1.0)

    async with Publisher(listener.url) as pub:
        running = asyncio.create_task(job())
        await listener.watch("x")
        await soon(running)
    assert (await anext(events)).name == "x"


async def test_both_protocols_work_on_a_unix_socket(tmp_path, protocol):
    async with Listener(None, socket=tmp_path / "a b.sock") as listener:
        async with (
            listener.subscribe() as events,
            Publisher(listener.url, protocol=protocol) as pub,
        ):
            await pub.publish("x", 7)
            assert (await soon(anext(events))).value == 7
        assert (await listener.status()).jobs[0].protocol == protocol
    assert not (tmp_path / "a b.sock").exists()


async def test_the_url_defaults_to_the_variable_and_then_to_the_private_socket(monkeypatch):
    (url,) = Publisher().urls
    async with Listener(0, socket=url.removeprefix("unix://")) as listener:
        async with Publisher() as pub, dbgstream.Client() as client:
            assert pub.connected
            assert (await client.status()).urls == listener.urls
        monkeypatch.setenv("DBGSTREAM_URL", f" {listener.url} , {url}")
        assert Publisher().urls == listener.urls


async def test_a_dead_url_starves_no_other(listener, events):
    dead = f"grpc://127.0.0.1:{free_port()}"
    async with Publisher([dead, listener.url], max_bytes=2000, close_timeout=0.1) as pub:
        publishing = asyncio.create_task(pub.publish("strict", 1))
        assert (await soon(anext(events))).name == "strict"
        assert not publishing.done()
        publishing.cancel()
        for number in range(50):
            await pub.tap("x", number, gated=False)
            assert (await soon(anext(events))).value == number
        assert await names_so_far(pub, events, [listener.url]) == []
        assert pub.counters(dead).dropped > 0 == pub.counters(listener.url).dropped
    assert pub.counters(dead) == dbgstream.Counters(sent=0, dropped=50)


async def test_concurrent_publishers_all_arrive_whole(listener, events, protocol):
    def tensor(number):
        return np.full(300_000 if number % 2 else 5, number, "i8")

    async def job(first):
        async with Publisher(listener.url, protocol=protocol, shared_memory=first > 0) as pub:
            await asyncio.gather(
                *(pub.publish(f"t{n}", tensor(n)) for n in range(first, first + 8))
            )

    await asyncio.gather(*(job(first) for first in range(0, 32, 8)))
    received = {event.name: event.value for event in await take(events, 32)}
    assert all(np.array_equal(received[f"t{n}"], tensor(n)) for n in range(32))


async def test_leaving_raises_for_a_lost_publish_and_only_counts_lost_taps(caplog):
    async def lose(send):
        async with Listener(0) as listener, listener.subscribe(max_bytes=1, on_full="wait"):
            async with Publisher(listener.url, close_timeout=0.1) as pub:
                await pub.publish("fills the subscriber", 0)
                await pub.flush()
                await send(pub)
                with pytest.raises(dbgstream.FlushTimeout, match="did not acknowledge"):
                    await pub.flush(timeout=0.05)
        return pub.counters()

    with pytest.raises(dbgstream.Undelivered, match="1 for grpc://"):
        await lose(lambda pub: pub.publish("x", 1))
    with caplog.at_level(logging.WARNING):
        assert await lose(lambda pub: pub.tap("x", 1, gated=False)) == dbgstream.Counters(1, 1, 0)
    assert "1 tensor(s) unsent" in caplog.text


async def test_outside_its_block_a_publisher_refuses_strict_calls_and_ignores_taps(listener):
    pub = Publisher(listener.url)
    for _ in range(2):
        assert await pub.tap("x", 5, gated=False) == 5
        for call in (pub.ready, pub.flush, lambda: pub.publish("x", 5)):
            with pytest.raises(dbgstream.Closed):
                await call()
        if not (await listener.status()).jobs:
            async with pub:
                await pub.ready()
    assert pub.counters() == dbgstream.Counters(0, 0, 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"urls": "http://localhost:6064"}, "unknown scheme 'http'"),
        ({"urls": 6064}, "urls must be"),
        ({"rank": -1}, "rank must be"),
        ({"run": 5}, "run must be text"),
        ({"connect_timeout": "5"}, "connect_timeout must be"),
        ({"close_timeout": float("nan")}, "close_timeout must be"),
        ({"max_bytes": 0}, "max_bytes must be"),
        ({"on_full": "block"}, "use drop or wait"),
        ({"protocol": "grpc"}, "unknown protocol"),
    ],
)
def test_a_bad_argument_is_named(arguments, cause):
    with pytest.raises(dbgstream.InvalidArgument, match=cause):
        Publisher(**arguments)


def test_run_and_rank_come_from_the_launcher(monkeypatch):
    assert Publisher([]).run != Publisher([]).run
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "abc")
    monkeypatch.setenv("RANK", "3")
    assert Publisher([]).run == Publisher([]).run
    assert Publisher([]).rank == 3
    monkeypatch.setenv("DBGSTREAM_RUN", "mine")
    monkeypatch.setenv("DBGSTREAM_RANK", " 7 ")
    assert (Publisher([]).run, Publisher([]).rank) == ("mine", 7)


async def test_two_urls_of_one_listener_lose_nothing():
    async with Listener(port=0) as listener, listener.subscribe("*") as events:
        urls = [listener.url, f"grpc://localhost:{listener.port}"]
        async with Publisher(urls) as pub:
            for url in urls:
                await pub.publish(url, 1.0, urls=[url])
                await pub.flush()
        assert [event.name for event in await take(events, 2)] == urls


async def test_notes_alone_do_not_keep_the_close_waiting_for_a_listener():
    async with asyncio.timeout(DEADLINE):
        async with Publisher(f"grpc://127.0.0.1:{free_port()}", close_timeout=300) as pub:
            pub.note("mine", {})
            pub.note("trap", {})


async def test_a_finding_waits_at_the_close_for_a_listener_that_restarts():
    port = free_port()
    async with Listener(port) as listener:
        pub = await Publisher(listener.url, close_timeout=300).__aenter__()
        await pub.ready()
    await eventually(lambda: not pub.connected)
    pub.note("trap", {})
    closing = asyncio.create_task(pub.__aexit__(None, None, None))
    await anyio.wait_all_tasks_blocked()
    async with Listener(port, history=1 << 20) as listener:
        await soon(closing)
        assert len(await listener.notes("trap")) == 1
