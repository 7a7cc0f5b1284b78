"""A peer that sends whatever bytes a test chooses."""

import asyncio
from contextlib import asynccontextmanager

from dbgstream._wire.addresses import parse_url
from dbgstream._wire.grpc.connection import connect
from dbgstream._wire.messages import v1
from dbgstream._wire.native import calls
from tests.faults.accounting import DEADLINE


async def dial(url, token=None):
    return await connect(parse_url(url), None, token)


async def call(connection, method, *messages, headers=None):
    """The answers, or the server's error."""
    async with asyncio.timeout(DEADLINE):
        with connection.open(method, headers) as stream:
            for message in messages:
                await stream.send(bytes(message))
            stream.end()
            answers = []
            while (answer := await stream.receive()) is not None:
                answers.append(bytes(answer))
            return answers


class RawJob:
    def __init__(self, connection, welcome):
        self.connection, self.welcome = connection, welcome
        self.ticket = {calls.TICKET: welcome.ticket}

    async def call(self, method, *messages):
        return await call(self.connection, calls.INGEST + method, *messages, headers=self.ticket)


@asynccontextmanager
async def raw_job(url, token=None, **hello):
    greeting = v1.FromJob(v1.Hello(**{"version": 1, "publisher": "raw", "run": "raw", **hello}))
    with await dial(url, token) as connection, connection.open(calls.INGEST + "Attach") as attach:
        await attach.send(bytes(greeting))
        yield RawJob(connection, (await calls.receive(attach, v1.ToJob)).welcome)


def batch(payload=b"\0\0\0\0", header=None, **columns):
    """By default a sound batch of one float32."""
    one = {"header": [0], "seq": [1], "step": [0], "iteration": [-1], "wall_time": [0.0]}
    fields = {**one, "size": [len(payload)], **columns}
    described = v1.Header(**{"name": "x", "dtype": "float32", **(header or {})})
    return v1.Batch(headers=[described], payload=payload, **fields)
