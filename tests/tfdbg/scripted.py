"""A tfdbg client and a tfdbg server on plain grpclib, which do what a test tells them."""

import asyncio
import json
from contextlib import asynccontextmanager, contextmanager

from grpclib.client import Channel
from grpclib.const import Cardinality, Handler
from grpclib.encoding.base import CodecBase
from grpclib.server import Server

from tests.tfdbg.reference import DISABLED, pb

SERVICE = "/tensorflow.EventListener/"
DEADLINE = 60


class Raw(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message, kind):
        return message if isinstance(message, bytes) else message.SerializeToString()

    def decode(self, data, kind):
        return kind.FromString(data)


def soon(awaitable):
    return asyncio.wait_for(awaitable, DEADLINE)


async def take(events, count):
    return [await soon(anext(events)) for _ in range(count)]


async def drain(subscription):
    """What a subscription that has ended holds."""
    return [event async for event in subscription]


@contextmanager
def channel_to(listener):
    channel = Channel("127.0.0.1", listener.port, codec=Raw())
    try:
        yield channel
    finally:
        channel.close()


class Client:
    """Keeps a gate table as TensorFlow does: by name here, and for longer than a stream."""

    def __init__(self, listener, **table):
        self.listener, self.table = listener, table
        self.changes = 0

    @asynccontextmanager
    async def stream(self):
        """On leaving, `unasked` is the number of replies that the test had not read."""
        with channel_to(self.listener) as channel:
            method = SERVICE + "SendEvents"
            async with channel.request(method, Cardinality.STREAM_STREAM, None, pb.Reply) as call:
                await call.send_request()
                self._call, self.unasked = call, 0
                yield self
                await call.end()
                while await self.read():
                    self.unasked += 1
                await call.recv_trailing_metadata()

    async def send(self, *messages):
        for message in messages:
            await self._call.send_message(message)

    async def read(self):
        reply = await soon(self._call.recv_message())
        for change in () if reply is None else reply.changes:
            self.changes += 1
            if change.state == DISABLED:
                del self.table[change.node_name]  # TensorFlow logs an error for an absent key
            else:
                self.table[change.node_name] = change.state
        return reply is not None

    async def ask(self, *messages):
        for message in messages:
            await self.send(message)
            assert await self.read()

    async def play(self, *messages):
        async with self.stream():
            await self.send(*messages)


class TfdbgServer:
    """Like TensorFlow's C++ test server, it sends `changes` only after the half-close."""

    def __init__(self):
        self.tensors, self.metadata, self.graphs = [], [], []
        self.changes, self.breakpoints = [], set()
        self.held, self.release = asyncio.Queue(), asyncio.Queue()
        self.refuses = lambda value: None
        self.thawed = asyncio.Event()
        self.thawed.set()

    def __mapping__(self):
        handler = Handler(self._send_events, Cardinality.STREAM_STREAM, pb.Event, None)
        return {SERVICE + "SendEvents": handler}

    @property
    def names(self):
        return [value.tag for value in self.tensors]

    async def _send_events(self, stream):
        async for event in stream:
            await self.thawed.wait()
            for value in event.summary.value:
                if error := self.refuses(value):
                    raise error
                self.tensors.append(value)
                if value.tag in self.breakpoints:
                    self.held.put_nowait(value)
                    await stream.send_message(await self.release.get())
            if event.graph_def:
                label, _, _, data = event.graph_def.split(b"|", 3)
                self.graphs.append((label.split(b",")[1].decode(), pb.Graph.FromString(data)))
            elif event.log_message.message:
                self.metadata.append(json.loads(event.log_message.message))
            else:
                continue
            await stream.send_message(b"")
        while self.changes:
            await stream.send_message(self.changes.pop(0))

    @asynccontextmanager
    async def serving(self):
        server = Server([self], codec=Raw())
        await server.start("127.0.0.1", 0)
        self.url = f"grpc://127.0.0.1:{server._server.sockets[0].getsockname()[1]}"
        try:
            yield self
        finally:
            server.close()
            await soon(server.wait_closed())
