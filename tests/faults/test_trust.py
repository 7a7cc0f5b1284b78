"""Who may publish, read and control. Nothing here binds beyond loopback."""

import asyncio
import hmac
import logging
import os
import pickle
import re
import ssl
import stat
import struct
from pathlib import Path

import grpc
import numpy as np
import pytest
import trustme

import dbgstream
from dbgstream import (
    Client,
    ConnectTimeout,
    Error,
    InvalidArgument,
    Listener,
    Publisher,
    Unauthorized,
    Unavailable,
    Unsupported,
)
from dbgstream._listen import listener as listener_module
from dbgstream._wire.addresses import parse_url, stored_token, token_for
from dbgstream._wire.messages import v1
from dbgstream._wire.native import calls
from dbgstream._wire.places import default_socket
from tests.cli.support import cli
from tests.faults.accounting import DEADLINE, LARGE, intact_numbers, no_leaks, numbered, take
from tests.faults.network import NO_PROXY, proxy_to
from tests.faults.processes import TOKEN
from tests.faults.raw import batch, call, dial, raw_job
from tests.support import eventually

PACKAGE = Path(dbgstream.__file__).parent
NEAR_MISSES = [None, TOKEN[:-1], TOKEN + "x", TOKEN.upper()]


def methods(proto, service):
    """From the schema, so that a new method is tested without being listed here."""
    text = (PACKAGE.parent / "protos" / proto).read_text()
    return [f"/{service}/{name}" for name in re.findall(r"rpc (\w+)", text)]


CONTROL = methods("dbgstream/v1/control.proto", "dbgstream.v1.Control")
INGEST = methods("dbgstream/v1/ingest.proto", "dbgstream.v1.Ingest")
TFDBG = methods("tensorflow/debugger.proto", "tensorflow.EventListener")


@pytest.fixture
def exposed(monkeypatch):
    """Listeners take 127.0.0.1 for an address that others can reach."""
    monkeypatch.setattr(listener_module, "is_loopback", lambda host: False)


async def guarded_methods(url, token):
    guarded = []
    with await dial(url, token) as connection:
        for method in CONTROL + INGEST + TFDBG:
            try:
                await call(connection, method, b"\xff")
            except Error as error:
                guarded += [method] * isinstance(error, Unauthorized)
    return guarded


@pytest.mark.parametrize("shown", NEAR_MISSES)
async def test_on_loopback_reading_and_control_need_the_token(sock, shown):
    assert len(CONTROL) >= 10
    async with Listener(0, socket=sock, token=TOKEN) as listener:
        assert await guarded_methods(listener.url, shown) == CONTROL
        assert await guarded_methods(listener.url, TOKEN) == []
        assert await guarded_methods(listener.urls[1], shown) == []


@pytest.mark.parametrize("allow_tensorflow", [False, True])
async def test_beyond_loopback_everything_needs_it(exposed, sock, allow_tensorflow):
    expected = CONTROL + INGEST + ([] if allow_tensorflow else TFDBG)
    async with Listener(0, socket=sock, token=TOKEN, allow_tensorflow=allow_tensorflow) as listener:
        for shown in NEAR_MISSES:
            assert await guarded_methods(listener.url, shown) == expected
        assert await guarded_methods(listener.url, TOKEN) == []
        assert await guarded_methods(listener.urls[1], None) == []


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1", "localhost.example.invalid"])
def test_beyond_loopback_a_listener_without_a_token_cannot_even_be_made(host, monkeypatch):
    monkeypatch.setenv("DBGSTREAM_TOKEN", " ")
    with pytest.raises(InvalidArgument, match="without a token"):
        Listener(0, host)
    with pytest.raises(InvalidArgument, match="token"):
        Listener(0, host, token="")


@pytest.mark.parametrize("protocol", ["auto", "tfdbg"])
async def test_a_job_with_the_wrong_token_is_told_and_unharmed(exposed, protocol, caplog):
    caplog.set_level(logging.DEBUG, "dbgstream")
    wrong = "another-secret"
    async with Listener(0, token=TOKEN) as listener, listener.subscribe() as events:
        async with Publisher(listener.url, token=wrong, protocol=protocol) as publisher:
            assert await publisher.tap("x", 1) == 1
            with pytest.raises(Unauthorized, match="the token is wrong") as refusal:
                await publisher.publish("x", 1)
        async with Publisher(listener.url, token=TOKEN, protocol=protocol) as publisher:
            await publisher.publish("x", 2)
        assert (await take(events, 1))[0].value == 2
        shown = [caplog.text, refusal.value, await listener.status(), listener, vars(publisher)]
    assert "the token is wrong" in caplog.text
    assert not re.search(f"{TOKEN}|{wrong}", repr(shown))


async def test_the_token_is_compared_in_constant_time(listener, monkeypatch):
    monkeypatch.setattr(hmac, "compare_digest", lambda *_: False)
    with pytest.raises(Unauthorized):
        await Client(listener.url, token=listener.token).__aenter__()


def test_made_up_tokens_are_long_and_the_stored_one_stays_on_this_machine():
    first, second = Listener(0).token, Listener(0).token
    assert first != second and len(bytes.fromhex(first)) >= 16
    stored = stored_token(create=True)
    assert token_for(parse_url("localhost:1"), None) == stored
    assert token_for(parse_url("192.0.2.1:1"), None) is None


async def test_data_needs_the_ticket_of_a_live_job(listener):
    async with raw_job(listener.url) as job:
        await job.call("Publish", batch())
        with pytest.raises(Unavailable, match="no ticket"):
            await call(job.connection, calls.INGEST + "Publish", batch())


async def test_files_are_private_whatever_the_umask(sock, tmp_path, monkeypatch):
    monkeypatch.setenv("DBGSTREAM_HOME", str(sock.parent / "home"))
    before = os.umask(0)
    try:
        stored_token(create=True)
        async with (
            Listener(None, socket=default_socket(), record=tmp_path / "record"),
            Publisher([str(default_socket()), f"file://{tmp_path}/dump"]) as publisher,
        ):
            await publisher.publish("a/b", numbered(0, LARGE))
            await publisher.flush()
            made = [*sock.parent.rglob("*"), *tmp_path.rglob("*")]
            modes = {path: stat.S_IMODE(path.stat().st_mode) for path in made}
            assert modes == {path: 0o700 if path.is_dir() else 0o600 for path in made}
            assert default_socket() in made and len(made) > 10
    finally:
        os.umask(before)


async def test_another_users_default_socket_is_neither_used_nor_replaced(sock, monkeypatch):
    monkeypatch.setenv("DBGSTREAM_HOME", str(sock.parent))
    async with Listener(None, socket=default_socket()) as theirs:
        monkeypatch.setattr(os, "getuid", lambda: sock.parent.stat().st_uid + 1)
        with pytest.raises(Unavailable, match="another user"):
            await Client().__aenter__()
        with pytest.raises(Unavailable, match="another user"):
            await Listener(None, socket=default_socket()).__aenter__()
        async with Publisher() as publisher:
            assert not publisher.connected
        assert (await theirs.status()).jobs == ()


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


def serving(authority, name="127.0.0.1"):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(context)
    return context


def trusting(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    return context


@pytest.mark.parametrize("protocol", ["auto", "tfdbg"])
async def test_tls_carries_tensors_and_hides_them_and_the_token(authority, exposed, protocol):
    secure = {"token": TOKEN, "ssl": trusting(authority)}
    async with no_leaks(), Listener(0, token=TOKEN, ssl=serving(authority)) as listener:
        assert listener.url.startswith("grpcs://")
        async with proxy_to(listener.port) as proxy:
            url = proxy.url.replace("grpc", "grpcs")
            async with (
                Client(url, **secure) as client,
                client.subscribe() as events,
                Publisher(url, protocol=protocol, shared_memory=False, **secure) as publisher,
            ):
                for number, size in enumerate([4, LARGE]):
                    await publisher.publish(
                        "confidential", numbered(number, size), iteration=number
                    )
                await publisher.flush()
                assert intact_numbers(await take(events, 2)) == [0, 1]
    assert len(proxy.seen) == 1 << 20
    assert b"confidential" not in proxy.seen and TOKEN.encode() not in proxy.seen


async def test_tls_with_a_grpcio_client(authority):
    def ask(port, token):
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
        with grpc.secure_channel(f"127.0.0.1:{port}", credentials, [NO_PROXY]) as channel:
            method = channel.unary_unary(calls.CONTROL + "GetStatus")
            return method(b"", DEADLINE, [("authorization", f"Bearer {token}")])

    async with Listener(0, token=TOKEN, ssl=serving(authority)) as listener:
        answer = await asyncio.to_thread(ask, listener.port, TOKEN)
        assert v1.Status.parse(answer).urls == [listener.url]
        with pytest.raises(grpc.RpcError) as refusal:
            await asyncio.to_thread(ask, listener.port, "wrong")
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize(
    ("name", "is_trusted", "reason"),
    [("127.0.0.1", False, "certificate verify failed"), ("other.invalid", True, "mismatch")],
)
async def test_a_bad_certificate_gets_nothing(authority, name, is_trusted, reason):
    context = trusting(authority) if is_trusted else None
    async with Listener(0, token=TOKEN, ssl=serving(authority, name)) as listener:
        with pytest.raises(Unavailable, match=reason):
            await Client(listener.url, token=TOKEN, ssl=context).__aenter__()
        async with Publisher(listener.url, ssl=context, connect_timeout=0.1) as publisher:
            with pytest.raises(ConnectTimeout):
                await publisher.ready()
        assert (await listener.status()).jobs == ()


async def test_the_wrong_one_of_grpc_and_grpcs_fails_and_names_the_address(authority, listener):
    async with Listener(0, ssl=serving(authority)) as secure:
        with pytest.raises(Unavailable, match="grpcs://"):
            await Client(f"grpc://127.0.0.1:{secure.port}").__aenter__()
    with pytest.raises(Unavailable, match=f"127.0.0.1:{listener.port}"):
        await Client(f"grpcs://127.0.0.1:{listener.port}", ssl=trusting(authority)).__aenter__()


async def test_a_listener_closes_connections_that_never_finish_their_handshake(authority):
    async with no_leaks():
        async with Listener(0, token=TOKEN, ssl=serving(authority)) as listener:
            reader, writer = await asyncio.open_connection("127.0.0.1", listener.port)
            async with Client(listener.url, token=TOKEN, ssl=trusting(authority)):
                pass
        assert await asyncio.wait_for(reader.read(), 5) == b""
        writer.close()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


async def test_nothing_received_is_unpickled_or_evaluated(listener, events, tmp_path):
    witness = tmp_path / "witness"
    pickled = pickle.dumps(Touch(witness))
    async with raw_job(listener.url, listener.token) as job:
        with pytest.raises(Unsupported, match="dtype"):
            await job.call("Publish", batch(pickled, {"dtype": "object"}))
        await job.call(
            "Publish", batch(struct.pack("<Q", len(pickled)) + pickled, {"dtype": "string"})
        )
        assert (await take(events, 1))[0].value.item() == pickled
        rule = v1.Rule(pattern="*", mode="stats", when=f"max > open({str(witness)!r}, 'w')")
        with pytest.raises(InvalidArgument, match="not a number"):
            await call(job.connection, calls.CONTROL + "Watch", rule)
    async with Publisher(listener.url) as publisher:
        with pytest.raises(Unsupported, match="object"):
            await publisher.publish("x", np.array([Touch(witness)]))
    assert not witness.exists()


def test_the_code_behind_a_socket_has_no_way_to_run_what_it_receives():
    runs_data = re.compile(r"\b(pickle|marshal|shelve)\b|(?<![\w.])(eval|exec|__import__)\(")
    parts = ("_core", "_wire", "_publish", "_listen")
    paths = [path for part in parts for path in (PACKAGE / part).rglob("*.py")]
    assert len(paths) > 40
    assert [path.name for path in paths if runs_data.search(path.read_text())] == []


async def test_a_job_that_only_taps_is_told_of_a_certificate_that_fails(authority, caplog):
    async with Listener(0, ssl=serving(authority)) as listener:
        async with Publisher(listener.url, ssl=trusting(trustme.CA())):
            await eventually(lambda: "certificate verify failed" in caplog.text)
        said = await asyncio.to_thread(cli, "status", "--url", listener.url, code=3)
    assert [record.levelname for record in caplog.records if "verify" in record.getMessage()] == [
        "WARNING"
    ]
    assert "SSL_CERT_FILE" in said.stderr and "Start a listener" not in said.stderr
