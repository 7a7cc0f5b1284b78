"""The listener is absent, late, killed, frozen or cut off. Restarts that record: tests/store."""

import asyncio
import logging
import random
import socket
from contextlib import AsyncExitStack

import grpc
import pytest

from dbgstream import (
    Client,
    ConnectTimeout,
    FlushTimeout,
    LimitExceeded,
    Listener,
    Publisher,
    Unavailable,
    Undelivered,
)
from dbgstream._listen import listener as listener_module
from dbgstream._wire.messages import v1
from dbgstream._wire.native import calls
from dbgstream._wire.native.batch import Decoder
from tests.faults.accounting import (
    DEADLINE,
    EVERYTHING,
    LARGE,
    MEDIUM,
    SMALL,
    eventually,
    intact_numbers,
    no_leaks,
    numbered,
    take,
    tap_numbers,
    together,
)
from tests.faults.network import closed_port, proxy_to, silent_port
from tests.faults.processes import listener_process, spawn
from tests.faults.raw import raw_job


@pytest.mark.parametrize("port", [closed_port, silent_port])
async def test_with_nobody_there_taps_go_on_and_strict_calls_name_the_address(port, caplog):
    with port() as url:
        async with no_leaks():
            options = {"connect_timeout": 0.05, "close_timeout": 0.05, "max_bytes": 1 << 20}
            async with Publisher(url, **options) as publisher:
                await tap_numbers(publisher, range(100))
                assert publisher.counters().queued_bytes == 0
                await tap_numbers(publisher, range(100), MEDIUM, gated=False)
                assert publisher.counters().queued_bytes < (1 << 20) + 5 * MEDIUM
                for strict in (publisher.ready, publisher.flush, lambda: publisher.publish("x", 1)):
                    with pytest.raises(ConnectTimeout, match=url.removeprefix("grpc://")):
                        await strict()
    assert (publisher.counters().sent, publisher.counters().dropped) == (0, 100)
    assert f"14 tensor(s) unsent to {url}" in caplog.text


async def test_a_late_listener_gets_what_was_queued_and_the_count_of_the_rest(sock):
    async with no_leaks(), Publisher(str(sock), max_bytes=1 << 20) as publisher:
        await tap_numbers(publisher, range(100), MEDIUM, gated=False)
        async with Listener(None, socket=sock, rules=EVERYTHING) as listener:
            async with listener.subscribe() as events:
                await publisher.flush()
                await tap_numbers(publisher, [100])
                await publisher.flush()
            numbers = intact_numbers([event async for event in events])
            assert numbers == [*range(len(numbers) - 1), 100]
            assert len(numbers) + (await listener.status()).jobs[0].dropped == 101


async def test_a_killed_listener_shuts_the_gates_and_its_successor_gets_the_unacknowledged(sock):
    async with listener_process(port=None, socket=sock) as first, Publisher(first.url) as publisher:
        await publisher.ready()
        await tap_numbers(publisher, range(5), LARGE)
        await publisher.flush()
        await first.freeze()
        await tap_numbers(publisher, range(5, 10), LARGE)
        await tap_numbers(publisher, range(10, 5000))
        await first.kill()
        await eventually(lambda: not publisher.is_open("x"))
        async with Listener(None, socket=sock) as second, second.subscribe() as events:
            await publisher.flush()
            assert intact_numbers(await take(events, 4995)) == list(range(5, 5000))
            assert not publisher.is_open("x"), "the rule was the first listener's"
    assert (publisher.counters().sent, publisher.counters().dropped) == (5000, 0)


async def test_clean_restarts_under_load_lose_and_repeat_nothing(sock):
    async with no_leaks(), Publisher(str(sock), max_bytes=1 << 20) as publisher:

        async def publish():
            for number in range(3000):
                size = SMALL if number % 10 else MEDIUM
                await publisher.publish("x", numbered(number, size), iteration=number)
            await publisher.flush()

        received, restarts, job = [], 0, asyncio.create_task(publish())
        while not job.done():
            # The subscription outlasts the listener, which accepts more as it closes.
            async with AsyncExitStack() as outer, Listener(None, socket=sock) as listener:
                events = await outer.enter_async_context(listener.subscribe())
                goal = min(publisher.counters().sent + 500, 3000)
                await eventually(lambda goal=goal: publisher.counters().sent >= goal)
            received += [event async for event in events]
            restarts += 1
        await job
    assert intact_numbers(received) == list(range(3000))
    assert restarts > 1


async def exits_and_says_what_was_unsent(url, trouble=None, **options):
    options.update(url=url, connects=bool(trouble), close_timeout=0.5, size=LARGE)
    async with spawn("emit_and_exit", **options) as job:
        await job.hear()
        await trouble(job) if trouble else job.nudge()
        assert await job.exit() == f"dbgstream: 1 tensor(s) unsent to {url}\n"
        assert await job.hear() == "tapped"
        report = await job.hear()
    assert (report["sent"], report["dropped"]) == (0, 1)
    assert report["seconds"] < 4.5, "neither the default close_timeout nor any other applies"


async def test_a_job_exits_with_its_listener_absent_silent_frozen_or_killed():
    async def with_a_process(kills):
        async def trouble(job):
            await process.freeze()
            job.nudge()
            if kills:
                await process.kill()

        async with listener_process() as process:
            await exits_and_says_what_was_unsent(process.url, trouble, shared_memory=kills)

    with closed_port() as absent, silent_port() as silent:
        await together(*map(exits_and_says_what_was_unsent, [absent, silent]))
        await together(*map(with_a_process, [False, True]))


async def test_a_client_hears_that_its_listener_was_killed_and_can_go_on_with_the_next(sock):
    async with no_leaks(), listener_process(port=None, socket=sock) as first:
        async with (
            Client(first.url) as client,
            client.subscribe() as events,
            client.breakpoints("x") as pauses,
            Publisher(first.url, close_timeout=0) as publisher,
        ):
            await publisher.ready()
            tapping = asyncio.create_task(tap_numbers(publisher, [0]))
            (pause,), _ = await take(pauses, 1), await take(events, 1)
            await first.kill()
            for feed in (events, pauses):
                with pytest.raises(Unavailable, match=str(sock)):
                    await take(feed, 1)
            assert pause.ended
            await asyncio.wait_for(tapping, DEADLINE)
            async with Listener(None, socket=sock):
                assert (await client.status()).rules == ()


async def test_a_listener_closes_though_its_peers_have_stopped_reading(monkeypatch):
    monkeypatch.setattr(listener_module, "_GRACE_SECONDS", 0.05)
    wish = v1.Subscription(v1.Rule(pattern="*"), max_bytes=1, on_full="wait")
    async with no_leaks(), AsyncExitStack() as peers, Listener(0) as listener:
        job = await peers.enter_async_context(raw_job(listener.url, listener.token))
        stream = job.connection.open(calls.CONTROL + "Subscribe")
        await stream.send(bytes(wish))
        await stream.receive()
        job.connection._transport.pause_reading()
        publisher = await peers.enter_async_context(Publisher(listener.url, close_timeout=0))
        await tap_numbers(publisher, range(20), LARGE, gated=False)
        with pytest.raises(FlushTimeout):
            await publisher.flush(timeout=0.2)


async def test_a_batch_that_the_listener_refuses_is_counted_and_passed_over(
    listener, events, monkeypatch
):
    def refuse_one(decoder, message):
        names, items = decode(decoder, message)
        if any(getattr(item, "iteration", None) == 1 for item in items):
            raise LimitExceeded("past the limit of another version")
        return names, items

    decode = Decoder.decode
    monkeypatch.setattr(Decoder, "decode", refuse_one)
    async with Publisher(listener.url) as publisher:
        for number in range(3):  # each is large enough for a batch of its own
            await publisher.publish("x", numbered(number, 2 * LARGE), iteration=number)
        with pytest.raises(Undelivered, match="1 for"):
            await publisher.flush()
        await publisher.flush()
    assert intact_numbers(await take(events, 2)) == [0, 2]
    assert (publisher.counters().sent, publisher.counters().dropped) == (2, 1)
    assert (await listener.status()).jobs[0].dropped == 1


async def through_cuts(seed, shared_memory, record):
    choices = random.Random(seed)
    sizes = choices.choices([SMALL, MEDIUM, LARGE // 2], [200, 30, 1], k=1500)

    def budgets():
        if proxy.cuts >= 12:
            return 1 << 60, 1 << 60
        up = int(2 ** choices.uniform(4, 17 if shared_memory else 22))
        return (up, 1 << 60) if choices.random() < 0.7 else (1 << 60, choices.randrange(1, 600))

    options = {"shared_memory": shared_memory, "max_bytes": 1 << 19}
    async with (
        Listener(0, record=record) as listener,
        proxy_to(listener.port, budgets) as proxy,
        listener.subscribe() as events,
    ):
        async with Publisher(proxy.url, **options) as publisher:
            for number, size in enumerate(sizes):
                await publisher.publish("x", numbered(number, size), iteration=number)
            await publisher.flush()
        assert publisher.counters().sent == (await listener.status()).jobs[0].received == 1500
        assert intact_numbers(await take(events, 1500)) == list(range(1500))
        if record:
            assert intact_numbers(listener.recording.events()) == list(range(1500))
    return proxy.cuts


async def test_connections_cut_at_random_offsets(tmp_path, caplog, no_backoff):
    async with no_leaks():
        cases = [through_cuts(n, n % 2, tmp_path / f"{n}" if n % 3 else None) for n in range(6)]
        assert sum(await together(*cases)) > 25
    assert [record for record in caplog.records if record.levelno > logging.INFO] == []


async def test_proxy_variables_do_not_apply_and_a_failure_names_the_address(listener, monkeypatch):
    with closed_port() as closed:
        for name in ("http_proxy", "https_proxy", "grpc_proxy", "all_proxy"):
            for spelling in (name, name.upper()):
                monkeypatch.setenv(spelling, closed.replace("grpc", "http"))
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        url = f"grpc://localhost:{listener.port}"
        async with Publisher(url) as publisher, Client(url, token=listener.token) as client:
            await publisher.publish("x", 1.0)
            await publisher.flush()
            assert (await client.status()).jobs[0].received == 1
        with pytest.raises(Unavailable, match=closed.removeprefix("grpc://")):
            await Client(closed).__aenter__()


async def test_a_taken_port_or_socket_is_named_and_never_shared(sock):
    async with no_leaks(), Listener(0, socket=sock) as first:
        with pytest.raises(Unavailable, match=f"port {first.port} is already in use"):
            await Listener(first.port, socket=sock.with_name("other")).__aenter__()
        with pytest.raises(Unavailable, match=f"{sock}: another listener"):
            await Listener(0, socket=sock).__aenter__()
        sock.with_name("s.lock").unlink()  # as a cleaner of /tmp would
        with pytest.raises(Unavailable, match=f"{sock}: another program"):
            await Listener(0, socket=sock).__aenter__()
        async with Publisher(first.urls) as publisher:
            await publisher.publish("x", 1.0)
        assert publisher.counters().sent == 2


async def test_grpcio_which_shares_ports_by_default_cannot_share_ours(listener):
    server = grpc.server(None)
    with pytest.raises(RuntimeError, match="Failed to bind"):
        server.add_insecure_port(f"127.0.0.1:{listener.port}")
    sharer = socket.create_server(("127.0.0.1", 0), reuse_port=True)
    with sharer, pytest.raises(Unavailable, match="already in use"):
        await Listener(sharer.getsockname()[1]).__aenter__()


async def test_a_file_in_the_place_of_the_socket_is_left_alone(sock):
    sock.write_text("precious")
    with pytest.raises(Unavailable, match="is not a socket"):
        await Listener(None, socket=sock).__aenter__()
    assert sock.read_text() == "precious"
