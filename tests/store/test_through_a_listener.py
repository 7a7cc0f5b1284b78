"""Recording as users meet it: a listener in a process of its own, and a real publisher."""

import asyncio
import resource
import sys
from contextlib import asynccontextmanager, suppress

import numpy as np
import pytest

import dbgstream
from tests.store.writer import value_of

SERVE = """
import asyncio, sys, dbgstream

async def main(socket, directory):
    async with dbgstream.Listener(port=None, socket=socket, record=directory):
        print("ready", flush=True)
        await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def socket(tmp_path_factory):
    return tmp_path_factory.mktemp("s") / "s"


@asynccontextmanager
async def listener_process(socket, directory):
    """Ends with SIGKILL."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", SERVE, socket, directory, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await asyncio.wait_for(process.stdout.readline(), 60) == b"ready\n"
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def until(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.005)


def recorded(directory):
    return sum(run.events for run in dbgstream.Recording(directory).runs())


def assert_each_once_in_order(directory, count):
    events = list(dbgstream.Recording(directory).events())
    assert [event.iteration for event in events] == list(range(count))
    for event in events:
        assert event.value.tobytes() == value_of(event.iteration).tobytes()


async def test_resends_after_sigkill_are_stored_once_in_order(socket, tmp_path):
    sent = 0

    async def publish_more():
        nonlocal sent
        for _ in range(10):
            await publisher.publish(f"t{sent % 3}", value_of(sent), iteration=sent)
            sent += 1
        return recorded(tmp_path) >= goal

    async with dbgstream.Publisher(f"unix://{socket}", connect_timeout=60) as publisher:
        for _ in range(3):
            async with listener_process(socket, tmp_path):
                await publisher.ready()
                goal = sent + 40
                await until(publish_more)
        async with listener_process(socket, tmp_path):
            await publisher.flush(60)
    assert_each_once_in_order(tmp_path, sent)


async def test_what_was_stored_but_never_acknowledged_is_not_stored_again(socket, tmp_path):
    """The relay passes the job's bytes on, and from some moment keeps the listener's back."""
    is_muted = False
    relays = []

    async def pump(reader, writer, to_job):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                if not (to_job and is_muted):
                    writer.write(data)
        writer.close()

    async def relay(job_reader, job_writer):
        relays.append(asyncio.current_task())
        try:
            reader, writer = await asyncio.open_unix_connection(socket)
        except OSError:
            job_writer.close()
        else:
            await asyncio.gather(pump(job_reader, writer, False), pump(reader, job_writer, True))

    async def all_stored():
        return recorded(tmp_path) == 3

    front = socket.with_name("front")
    async with (
        await asyncio.start_unix_server(relay, front),
        dbgstream.Publisher(f"unix://{front}", connect_timeout=60) as publisher,
    ):
        async with listener_process(socket, tmp_path):
            await publisher.ready()
            is_muted = True
            for number in range(3):
                await publisher.publish("x", value_of(number), iteration=number)
            await until(all_stored)
            assert publisher.counters().queued_bytes > 0
        async with listener_process(socket, tmp_path):
            is_muted = False
            await publisher.publish("x", value_of(3), iteration=3)
            await publisher.flush(60)
    await asyncio.gather(*relays)
    assert_each_once_in_order(tmp_path, 4)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs prlimit")
async def test_on_a_full_disk_the_job_lives_and_every_loss_is_counted(socket, tmp_path):
    url, value, taps = f"unix://{socket}", np.ones(1 << 14, np.float32), 0

    async def tap_until_dropping():
        nonlocal taps
        for _ in range(10):
            assert await publisher.tap("cell", value, iteration=taps, gated=False) is value
            taps += 1
        return (await client.status()).record_error and publisher.counters().dropped

    async with (
        listener_process(socket, tmp_path) as process,
        dbgstream.Client(url) as client,
        dbgstream.Publisher(url, max_bytes=1 << 20, shared_memory=False) as publisher,
    ):
        await publisher.ready()
        roomy = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2 << 20, roomy[1]))
        await until(tap_until_dropping)
        with pytest.raises(dbgstream.FlushTimeout):
            await publisher.flush(0.3)
        assert publisher.counters().sent <= recorded(tmp_path) <= 32
        assert all(event.value.all() for event in dbgstream.Recording(tmp_path).events())

        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, roomy)
        await publisher.publish("cell", value, iteration=taps)
        await publisher.flush(60)
        assert (await client.status()).record_error is None
        dropped = publisher.counters().dropped
    (run,) = dbgstream.Recording(tmp_path).runs()
    assert (run.dropped, run.events) == (dropped, taps + 1 - dropped)
    calls = [event.iteration for event in dbgstream.Recording(tmp_path).events()]
    assert calls == sorted(set(calls))


async def test_a_second_listener_on_the_directory_is_refused(socket, tmp_path):
    async with listener_process(socket, tmp_path):
        with pytest.raises(dbgstream.RecordingError, match="another writer"):
            async with dbgstream.Listener(port=0, record=tmp_path):
                pass


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs prlimit")
async def test_what_a_job_takes_with_it_from_a_full_disk_counts_as_dropped(socket, tmp_path):
    url = f"unix://{socket}"

    async def all_counted():
        return [(run.events, run.dropped) for run in dbgstream.Recording(tmp_path).runs()] == [
            (1, 5)
        ]

    async with listener_process(socket, tmp_path) as process:
        async with dbgstream.Publisher(url, shared_memory=False) as publisher:
            await publisher.publish("small", 1)
            await publisher.flush(60)
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
            for _ in range(5):
                await publisher.tap("large", np.ones(2 << 20, np.uint8), gated=False)
        await until(all_counted)
