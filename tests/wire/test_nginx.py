"""Jobs and clients behind a real nginx, on loopback."""

import asyncio
import getpass
import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest

from dbgstream import Client, Listener, Publisher, Unauthorized, Unavailable
from dbgstream._wire.grpc.statuses import NotGrpc, Unimplemented
from tests.faults.raw import dial
from tests.support import DEADLINE, eventually, free_port, soon

CONFIGURATION = """
daemon off; user {user}; pid nginx.pid; error_log error.log notice;
events {{}}
http {{
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
    uwsgi_temp_path t; scgi_temp_path t;
    server {{
        listen 127.0.0.1:{port} http2;
        client_max_body_size 0;
        location / {{ {location} }}
    }}
}}
"""


class Nginx:
    def __init__(self, program, directory, location):
        self.port, self._log = free_port(), directory / "error.log"
        self.url = f"grpc://127.0.0.1:{self.port}"
        text = CONFIGURATION.format(user=getpass.getuser(), port=self.port, location=location)
        (directory / "nginx.conf").write_text(text)
        command = [program, "-p", directory, "-c", "nginx.conf", "-e", self._log]
        self._process = subprocess.Popen(command)

    def is_up(self):
        assert self._process.poll() is None, self._log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    async def reload(self):
        self._process.send_signal(signal.SIGHUP)
        await eventually(lambda: "gracefully shutting down" in self._log.read_text())

    def stop(self):
        self._process.terminate()
        self._process.wait(DEADLINE)
        print(self._log.read_text())  # shown if the test fails


@pytest.fixture
def nginx(tmp_path):
    program = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("nginx is not installed")

    async def start(location):
        proxy = Nginx(program, tmp_path, location)
        stack.callback(proxy.stop)
        await eventually(proxy.is_up)
        return proxy

    with ExitStack() as stack:
        yield start


def pass_to(port):
    return f"grpc_pass grpc://127.0.0.1:{port};"


@pytest.mark.parametrize(
    ("code", "error", "status"),
    [
        (200, NotGrpc, "UNKNOWN"),
        (400, NotGrpc, "INTERNAL"),
        (401, Unauthorized, "UNAUTHENTICATED"),
        (403, Unauthorized, "PERMISSION_DENIED"),
        (404, Unimplemented, "UNIMPLEMENTED"),
        (429, Unavailable, "UNAVAILABLE"),
        (500, NotGrpc, "UNKNOWN"),
        (503, Unavailable, "UNAVAILABLE"),
        (504, Unavailable, "UNAVAILABLE"),
    ],
)
async def test_http_statuses_mean_what_grpc_says(nginx, code, error, status):
    proxy = await nginx(f"return {code} '<html>a page</html>';")
    with pytest.raises(error, match=f"HTTP status {code}.*{status}"):
        async with Client(proxy.url):
            pass


async def test_a_job_waits_out_a_bad_gateway(nginx):
    port = free_port()
    proxy = await nginx(pass_to(port))
    with pytest.raises(Unavailable, match="HTTP status 502"):
        async with Client(proxy.url):
            pass
    async with Publisher(proxy.url) as job:
        publishing = asyncio.create_task(job.publish("x", 1))
        async with Listener(port) as listener, listener.subscribe("x") as events:
            await soon(publishing)
            assert (await soon(anext(events))).value == 1


async def test_a_call_that_is_answered_before_its_half_close_succeeds(nginx, listener):
    proxy = await nginx(pass_to(listener.port))
    with await dial(proxy.url, listener.token) as connection:
        for attempt in range(400):
            with connection.open("/dbgstream.v1.Control/GetStatus") as stream:
                await stream.send()
                for _ in range(attempt % 9):
                    await asyncio.sleep(0)
                stream.end()
                assert await stream.receive()


async def test_idle_calls_outlast_the_timeouts_in_both_directions(nginx, listener, monkeypatch):
    monkeypatch.setattr("dbgstream._wire.grpc.connection._KEEPALIVE_SECONDS", 0.1)
    proxy = await nginx(pass_to(listener.port) + "grpc_read_timeout 2s; client_body_timeout 2s;")
    async with Client(proxy.url, token=listener.token) as client, Publisher(proxy.url) as job:
        await job.ready()
        async with client.subscribe("y") as events, client.breakpoints("x") as pauses:
            tapping = asyncio.create_task(job.tap("x", np.zeros(2)))
            pause = await soon(anext(pauses))
            assert not (await asyncio.wait([tapping], timeout=5))[0]
            await pause.resume(np.ones(2))
            assert (await soon(tapping)).tolist() == [1, 1]
            await job.publish("y", 3)
            assert (await soon(anext(events))).value == 3


async def test_a_reload_ends_no_call_and_new_ones_work(nginx, listener):
    proxy = await nginx(pass_to(listener.port))
    async with Client(proxy.url, token=listener.token) as client, Publisher(proxy.url) as job:
        await job.ready()
        async with client.subscribe("y") as events, client.breakpoints("x") as pauses:
            for reloads in (True, False):
                tapping = asyncio.create_task(job.tap("x", np.zeros(2)))
                pause = await soon(anext(pauses))
                if reloads:
                    await proxy.reload()
                    await job.publish("y", 3)  # by its arrival, the GOAWAY has been sent
                    assert (await soon(anext(events))).value == 3
                await pause.resume(np.ones(2))
                assert (await soon(tapping)).tolist() == [1, 1]
