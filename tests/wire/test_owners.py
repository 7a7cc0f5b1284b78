"""On a loopback port, only the listener's own user publishes without the token."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from dbgstream import Listener, Publisher, Unauthorized
from dbgstream._wire import owners
from tests.support import soon

STRANGER = 54321
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can tell")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be a second user")

# Forwards a port, as SSH or a proxy does.
TUNNEL = """
import encodings.idna, os, socket, sys, threading
def copy(source, target):
    try:
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        pass
os.setuid(int(sys.argv[1]))
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], flush=True)
while True:
    ends = server.accept()[0], socket.create_connection(("127.0.0.1", int(sys.argv[2])))
    for pair in (ends, ends[::-1]):
        threading.Thread(target=copy, args=pair).start()
"""


@contextmanager
def tunnel(user, listener):
    command = [sys.executable, "-c", TUNNEL, str(user), str(listener.port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield f"grpc://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


async def delivers(listener, url, **options):
    async with listener.subscribe("x") as events, Publisher(url, **options) as job:
        await job.publish("x", 1)
        return (await soon(anext(events))).value == 1


def unsupported(*_):
    raise OSError("not supported")


@pytest.fixture(params=["any", "tables"])
def route(request, monkeypatch):
    if request.param == "tables":
        monkeypatch.setattr(owners, "_ask_kernel", unsupported)


@pytest.mark.parametrize("user", [os.geteuid(), pytest.param(STRANGER, marks=as_root)])
@pytest.mark.parametrize(
    ("bound", "dialled"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.2"),
        ("::1", "::1"),
        ("127.0.0.1", "::ffff:127.0.0.1"),
        ("::ffff:127.0.0.1", "127.0.0.1"),
    ],
)
def test_the_owner_of_a_connection(route, user, bound, dialled):
    def opened(host):
        return stack.enter_context(
            socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        )

    with ExitStack() as stack:
        own = os.geteuid()
        try:
            server = opened(bound)
            server.bind((bound, 0))
            os.seteuid(user)
            client = opened(dialled)
        except OSError as error:
            pytest.skip(f"this machine lacks the address: {error}")
        finally:
            os.seteuid(own)
        server.listen()
        client.connect((dialled, server.getsockname()[1]))
        accepted = stack.enter_context(server.accept()[0])
        assert owners.peer_user(accepted) == user
        client.close()  # which the kernel lists as root's
        assert owners.peer_user(accepted) == owners.NOBODY


async def test_the_own_users_tunnel_needs_no_token(listener, protocol):
    with tunnel(os.geteuid(), listener) as url:
        assert await delivers(listener, url, protocol=protocol)


@as_root
async def test_another_user_needs_the_token(listener, protocol, caplog):
    with tunnel(STRANGER, listener) as url:
        for token in (None, "wrong" * 8):
            with pytest.raises(Unauthorized, match="from other users"):
                async with Publisher(url, protocol=protocol, token=token) as job:
                    await job.publish("x", 1)
                    await job.flush()
        assert not (await listener.status()).jobs
        assert caplog.text.count(f"user id {STRANGER}") == 1
        assert await delivers(listener, url, protocol=protocol, token=listener.token)


@as_root
async def test_another_users_tensorflow_can_be_allowed():
    async with Listener(0, allow_tensorflow=True) as listener:
        with tunnel(STRANGER, listener) as url:
            assert await delivers(listener, url, protocol="tfdbg")
            with pytest.raises(Unauthorized):
                await delivers(listener, url, protocol="native")


async def test_a_sandbox_that_lists_no_sockets_admits_jobs(listener, monkeypatch):
    monkeypatch.setattr(owners, "_ask_kernel", unsupported)
    monkeypatch.setattr(owners, "_search_tables", lambda *_: owners.NOBODY)
    assert await delivers(listener, listener.url)
