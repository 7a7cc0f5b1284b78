"""Standard gRPC health checking, as grpcio sees it. The bytes are from the standard."""

import asyncio
import errno
from contextlib import ExitStack

import grpc
import pytest

from dbgstream import LimitExceeded, Listener, ProtocolError, Publisher, Unavailable
from dbgstream._core import limits
from dbgstream._listen import health
from dbgstream._store import Recorder
from tests.faults.accounting import DEADLINE
from tests.faults.network import NO_PROXY
from tests.faults.raw import call, dial

CHECK, WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
SERVING, NOT_SERVING, SERVICE_UNKNOWN = b"\x08\x01", b"\x08\x02", b"\x08\x03"


def request(service):
    return bytes([10, len(service)]) + service.encode()


def channel_to(listener):
    return grpc.insecure_channel(f"127.0.0.1:{listener.port}", [NO_PROXY])


async def test_check_needs_no_token_and_knows_the_services(listener):
    with channel_to(listener) as channel:
        check = channel.unary_unary(CHECK)
        for name in ("", "tensorflow.EventListener", "dbgstream.v1.Ingest", "dbgstream.v1.Control"):
            assert await asyncio.to_thread(check, request(name), DEADLINE) == SERVING
        with pytest.raises(grpc.RpcError) as refusal:
            await asyncio.to_thread(check, request("other"), DEADLINE)
        assert refusal.value.code() == grpc.StatusCode.NOT_FOUND
        answers = channel.unary_stream(WATCH)(request("other"), DEADLINE)
        assert await asyncio.to_thread(next, answers) == SERVICE_UNKNOWN


async def test_watch_follows_the_recording_and_the_shutdown(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with ExitStack() as stack:
        async with Listener(0, record=tmp_path) as listener, Publisher(listener.url) as publisher:
            channel = stack.enter_context(channel_to(listener))
            answers = channel.unary_stream(WATCH)(b"", DEADLINE)
            assert await asyncio.to_thread(next, answers) == SERVING
            with monkeypatch.context() as patch:
                patch.setattr(Recorder, "write_batches", fail)
                await publisher.publish("x", 1)
                assert await asyncio.to_thread(next, answers) == NOT_SERVING
                assert await asyncio.to_thread(channel.unary_unary(CHECK), b"") == NOT_SERVING
            assert await asyncio.to_thread(next, answers) == SERVING
        assert await asyncio.to_thread(list, answers) == [NOT_SERVING]


async def test_watchers_cannot_crowd_out_checks_or_jobs(listener):
    with await dial(listener.url) as connection, ExitStack() as calls:
        for _ in range(limits.HEALTH_CALLS):
            await calls.enter_context(connection.open(WATCH)).send()
        with pytest.raises(LimitExceeded, match="health call limit"):
            await call(connection, WATCH, b"")
        assert await call(connection, CHECK, b"") == [SERVING]
        async with Publisher(listener.url) as publisher:
            await publisher.ready()


async def test_a_caller_that_says_too_little_or_too_much_is_ended(listener, monkeypatch):
    with await dial(listener.url) as connection:
        with pytest.raises(ProtocolError, match="one request"):
            await call(connection, WATCH, b"", b"")
        monkeypatch.setattr(health, "_REQUEST_SECONDS", 0.01)
        with connection.open(CHECK) as silent, pytest.raises(Unavailable, match="no request"):
            await silent.receive()
