"""The shared ring, and the memory that a job may take."""

import ctypes
import errno
import fcntl
import itertools
import os
import stat
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dbgstream import Listener, ProtocolError, Publisher
from dbgstream._listen import native as native_service
from dbgstream._wire.native.ring import Ring, map_ring
from tests.faults.accounting import (
    LARGE,
    MEDIUM,
    SMALL,
    eventually,
    intact_numbers,
    numbered,
    ring_files,
    rings,
    take,
    without_collector,
)
from tests.faults.network import proxy_to
from tests.faults.processes import linux_only, listener_process, spawn
from tests.faults.raw import batch, raw_job

pytestmark = linux_only
MIB = 1 << 20


async def share_through_the_socket(listener_options=(), **options):
    """How much of 20 large tensors crossed the socket. They arrive whole either way."""
    async with (
        Listener(0, **dict(listener_options)) as listener,
        listener.subscribe() as events,
        proxy_to(listener.port) as proxy,
    ):
        async with Publisher(proxy.url, **options) as publisher:
            for number in range(20):
                await publisher.publish("x", numbered(number, MEDIUM), iteration=number)
        assert intact_numbers(await take(events, 20)) == list(range(20))
    return proxy.uploaded / (20 * 4 * MEDIUM)


async def test_large_tensors_bypass_the_socket_unless_either_end_says_no():
    assert await share_through_the_socket() < 0.01
    assert await share_through_the_socket(shared_memory=False) > 1
    assert await share_through_the_socket({"shared_memory": False}) > 1


async def test_turned_off_no_ring_is_made(listener):
    before = ring_files()
    async with Publisher(listener.url, shared_memory=False) as publisher:
        await publisher.publish("x", numbered(0, LARGE))
        assert ring_files() == before


@pytest.mark.parametrize("call", ["memfd_create", "ftruncate", "readlink"])
async def test_the_socket_serves_where_either_end_cannot_have_the_ring(call, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "as in a container")

    monkeypatch.setattr(os, call, refuse)
    assert await share_through_the_socket() > 1


async def test_a_python_built_without_memory_files_still_has_the_ring(monkeypatch):
    for module in (os, fcntl):
        for name in dir(module):
            if name.startswith(("memfd", "MFD_")) or "SEAL" in name:
                monkeypatch.delattr(module, name)
    assert await share_through_the_socket() < 0.01
    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: object())  # nor has its C library
    assert await share_through_the_socket() > 1


async def test_a_peer_on_another_host_is_not_offered_the_ring(monkeypatch):
    monkeypatch.setattr(native_service, "is_loopback", lambda host: False)
    assert await share_through_the_socket() > 1


async def test_what_waits_in_the_ring_reaches_a_successor_that_cannot_map_it(sock):
    async with listener_process(port=None, socket=sock) as first, Publisher(first.url) as publisher:
        await publisher.ready()
        await first.freeze()
        sizes = [MEDIUM] * 60 + [SMALL, LARGE, 4 * LARGE, MEDIUM]
        for number, size in enumerate(sizes):
            await publisher.publish("x", numbered(number, size), iteration=number)
        await first.kill()
        second = Listener(None, socket=sock, shared_memory=False)
        async with second, second.subscribe() as events:
            assert intact_numbers(await take(events, len(sizes))) == list(range(len(sizes)))
            await publisher.flush()


async def test_values_outlive_the_reuse_of_their_space(listener, events):
    value = numbered(0, MEDIUM)
    async with Publisher(listener.url, max_bytes=200_000) as publisher:
        for number in range(300):
            value[:] = numbered(number, MEDIUM)
            await publisher.publish("x", value, iteration=number)
    received = await take(events, 300)
    assert intact_numbers(received) == list(range(300))
    assert not any(event.value.flags.writeable for event in received)


async def test_the_ring_is_private_and_nothing_is_left_when_the_job_is_killed(listener, events):
    named, mapped = set(os.listdir("/dev/shm")), set(rings())
    with without_collector():
        async with spawn("tap_until_stopped", url=listener.url, size=MEDIUM, max_bytes=MIB) as job:
            intact_numbers(await take(events, 3))
            for path in ring_files(job.pid):
                assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_nlink) == (0o600, 0)
            (mapping,) = set(rings()) - mapped
            assert " r--s " in mapping
            await job.kill()
        await eventually(lambda: set(rings()) <= mapped)
    assert not [name for name in set(os.listdir("/dev/shm")) - named if "dbgstream" in name]


async def test_nothing_is_left_when_the_listener_is_killed():
    mapped, files = set(rings()), len(ring_files())
    with without_collector():
        async with (
            listener_process() as process,
            Publisher(process.url, close_timeout=0) as publisher,
        ):
            await publisher.ready()
            assert len(rings(process.pid)) == 1
            await process.freeze()
            await publisher.tap("x", numbered(0, LARGE))
            await process.kill()
        assert (set(rings()), len(ring_files())) == (mapped, files)


async def test_a_hello_cannot_make_the_listener_read_other_memory(listener, events, tmp_path):
    ring, secret = Ring(MIB), b"s" * 32
    unsealed = os.memfd_create("dbgstream-ring", os.MFD_ALLOW_SEALING)
    os.write(unsealed, secret)
    (tmp_path / "file").write_bytes(secret)
    with open(tmp_path / "file", "rb") as file, open(unsealed, "rb"):
        wrong = [(ring.descriptor, secret), (ring.descriptor, b""), (1 << 30, secret)]
        for descriptor, shown in [*wrong, (file.fileno(), secret), (unsealed, secret)]:
            hello = {"pid": os.getpid(), "ring_descriptor": descriptor, "ring_secret": shown}
            async with raw_job(listener.url, **hello) as job:
                assert not job.welcome.ring
    slot = ring.store(np.float32([7]))
    hello = {"pid": os.getpid(), "ring_descriptor": ring.descriptor, "ring_secret": ring.secret}
    async with raw_job(listener.url, **hello) as job:
        with pytest.raises(ProtocolError, match="outside the shared ring"):
            await job.call("Publish", batch(b"", size=[4], ring_offset=[2 * MIB]))
        await job.call("Publish", batch(b"", size=[4], ring_offset=[slot.offset]))
    assert (await take(events, 1))[0].value == 7
    # Shrinking it would kill the listener with SIGBUS.
    assert fcntl.fcntl(ring.descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
    ring.close()


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 30_000)), max_size=60))
def test_live_slots_never_overlap_and_all_space_comes_back(moves):
    ring, live = Ring(256 << 10), []
    with map_ring(os.getpid(), ring.descriptor, ring.secret) as seen:
        for number, (stores, size) in enumerate(moves):
            if not stores and live:
                ring.release(live.pop(size % len(live))[0])
            elif slot := ring.store(value := numbered(number, size)):
                live.append((slot, value.tobytes()))
            assert all(seen[s.offset : s.offset + len(s)] == data for s, data in live)
    for slot, _ in live:
        ring.release(slot)
    assert ring.store(np.zeros(256 << 10, np.uint8))
    ring.close()


def test_a_store_that_interrupts_another_gets_space_of_its_own():
    """A signal handler may run after any call, or at any turn of a loop, and it may tap."""
    for moment in range(30):
        ring, calls, stored = Ring(4 << 12), itertools.count(), []
        first, kept = ring.store(numbered(0, 2048)), ring.store(numbered(1, 1024))
        ring.release(first)

        def interrupt(frame, event, _, moment=moment, ring=ring, calls=calls, stored=stored):
            if event in ("return", "c_return") and next(calls) == moment:
                stored.append((ring.store(numbered(2, 1024)), 2))

        sys.setprofile(interrupt)
        stored.append((ring.store(numbered(3, 2048)), 3))
        sys.setprofile(None)
        for slot, number in [(kept, 1), *stored]:
            assert slot is None or slot.view() == numbered(number, len(slot) // 4).tobytes()
        ring.close()


async def test_against_a_frozen_listener_a_job_stays_within_its_memory_bound():
    max_bytes, slack = 16 * MIB, 8 * MIB  # for a batch being encoded, and the socket's buffer
    cases = [
        {"size": 1, "count": 100_000},
        {"size": 2, "count": 70_000, "vary": True},
        {"size": 7000, "count": 5000},
        {"size": MIB, "count": 100},
        {"size": MIB, "count": 100, "shared_memory": False},
        {"size": 10 * MIB, "count": 5, "shared_memory": False},
    ]
    async with listener_process() as process:
        for case in cases:
            async with spawn("flood", url=process.url, max_bytes=max_bytes, **case) as job:
                await job.hear()
                await process.freeze()
                job.nudge()
                report = await job.hear()
                await process.thaw()
            assert report["dropped"] > 0, case
            assert report["peak"] < max_bytes + 4 * case["size"] + slack, case
