"""Loopback ports that misbehave."""

import asyncio
import socket
from contextlib import asynccontextmanager, contextmanager, suppress

# An option for grpcio, which would otherwise obey the proxy variables.
NO_PROXY = ("grpc.enable_http_proxy", 0)


@contextmanager
def closed_port():
    """A URL that refuses connections, and whose port nobody else can take meanwhile."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"grpc://127.0.0.1:{holder.getsockname()[1]}"


@contextmanager
def silent_port():
    """A URL that accepts connections and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"grpc://127.0.0.1:{server.getsockname()[1]}"


class Proxy:
    """Forwards to `port`. `budgets()` gives each connection the bytes that pass, up and down."""

    def __init__(self, port, budgets):
        self.port, self.url = port, ""
        self.cuts = self.uploaded = 0
        self.budgets = budgets
        self.seen = bytearray()
        self._tasks = set()
        self._writers = set()

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    def _accept(self, reader, writer):
        self._writers.add(writer)
        self._tasks.add(asyncio.create_task(self._serve(reader, writer)))

    async def _serve(self, reader, writer):
        up, down = self.budgets()
        writers = [writer]
        try:
            with suppress(OSError):
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
                writers.append(far_writer)
                await asyncio.gather(
                    self._pump(reader, writers, up, True),
                    self._pump(far_reader, writers[::-1], down, False),
                )
        finally:
            for each in writers:
                each.transport.abort()
            self._writers.discard(writer)

    async def _pump(self, reader, writers, budget, is_upward):
        with suppress(OSError):
            while budget and (data := await reader.read(min(budget, 1 << 18))):
                budget -= len(data)
                self.cuts += not budget
                if is_upward:
                    self.uploaded += len(data)
                    self.seen += data[: max((1 << 20) - len(self.seen), 0)]
                writers[1].write(data)
                await writers[1].drain()
        for writer in writers:
            writer.close()


@asynccontextmanager
async def proxy_to(port, budgets=lambda: (1 << 60, 1 << 60)):
    proxy = Proxy(port, budgets)
    server = await asyncio.start_server(proxy._accept, "127.0.0.1", 0)
    proxy.url = f"grpc://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield proxy
    finally:
        asyncio.get_running_loop().remove_reader(server.sockets[0].fileno())
        for _ in range(5):  # connections that were just accepted reach `_accept`
            await asyncio.sleep(0)
        server.close()
        proxy.cut()
        await asyncio.gather(*proxy._tasks)
