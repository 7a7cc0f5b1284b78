"""A server's costs: entering a request, stalls of the event loop, throughput and latency."""

import asyncio
import gc
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import timeit
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from statistics import median

import numpy as np
import psutil

import dbgstream

from .harness import figure, interleave, listener_process, ratio

MIB = 1 << 20
CONNECTIONS = 8


def entering(url):
    with dbgstream.connect_sync(url) as pub:
        pub.ready()
        for title, code in (("with its id", "'checkout-42'"), ("with a new id", "")):
            timer = timeit.Timer(f"with pub.request({code}): pass", globals={"pub": pub})
            times = [seconds * 10 for seconds in timer.repeat(7, 100_000)]
            figure(f"entering and leaving a request, {title}", times, "µs", at_most=3)


async def longest_stall(work):
    """In ms: the longest time between two turns of a task that sleeps for 0.2 ms."""
    task, longest, last = asyncio.ensure_future(work), 0.0, time.perf_counter()
    while not task.done():
        await asyncio.sleep(0.0002)
        now = time.perf_counter()
        longest, last = max(longest, now - last), now
    task.result()
    return longest * 1e3


async def stalls(url, where):
    async def send(method, name, value):
        await method(name, value)
        await pub.flush()

    async with dbgstream.Client(url) as client, dbgstream.Publisher(url) as pub:
        await client.watch("values", mode="values")
        await client.watch("stats")
        await client.watch("if_nan", mode="values", when="nan")
        await pub.ready()
        for size in (2, 16, 64, 256):
            array = np.random.default_rng(0).random((size * 256, 1024), "f")
            cases = [(pub.tap, name, array) for name in ("values", "stats", "if_nan")]
            cases += [(pub.publish, "x", array), (pub.publish, "x", array.T)]
            times = [max([await longest_stall(send(*case)) for case in cases]) for _ in range(3)]
            figure(f"longest stall, {size} MiB, listener {where}", times, "ms", at_most=10)
        assert not pub.counters().dropped


async def stalls_beside_a_listener(home):
    async with dbgstream.Listener(None, socket=f"{home}/own.sock") as listener:
        await stalls(listener.url, "on the same loop")


async def many_ids(url):
    """Every request sends a tensor, and the listener keeps a history of 16 MiB.

    The first requests fill that history and its caches.
    """
    processes = [psutil.Process(), *psutil.Process().children()]
    async with dbgstream.Client(url) as client, dbgstream.Publisher(url, on_full="wait") as pub:
        await client.watch("x", mode="values")
        await pub.ready()
        value, sizes = np.zeros(2, "f"), []
        for first, stop in ((0, 600_000), (600_000, 1_600_000)):
            for number in range(first, stop):
                with pub.request(f"request-{number}"):
                    await pub.tap("x", value)
                if not number % 10_000:
                    await pub.flush()
            await pub.flush()
            gc.collect()
            sizes.append([process.memory_info().rss / MIB for process in processes])
    for who, before, after in zip(("job", "listener"), *sizes, strict=True):
        figure(f"growth of the {who} over a million ids", [after - before], "MiB", at_most=10)


def minilm_app(url):
    """The example's model and answer; with no `url`, on ONNX Runtime alone."""
    import onnxruntime
    from starlette.applications import Starlette
    from starlette.routing import Route

    from examples import embedding_server as example

    if url:
        return example.make_app(dbgstream.Publisher(url))
    session = onnxruntime.InferenceSession(example.model_path())

    async def embed(request):
        feeds = example.feeds_of(await request.json())
        (hidden,) = await asyncio.to_thread(session.run, ["last_hidden_state"], feeds)
        return example.answer_of(example.pooled(hidden, feeds))

    return Starlette(routes=[Route("/embed", embed, methods=["POST"])])


def small_app(url):
    """A handler of about 1 ms with three taps, where the middleware's own cost shows."""
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    pub, weights = url and dbgstream.Publisher(url), np.eye(192, dtype="f")

    async def embed(request):
        hidden = weights * len(await request.json())
        for name in "abc":
            hidden = np.tanh(np.einsum("ij,jk", hidden[:64], weights))
            if pub:
                hidden = await pub.tap(name, hidden)
        return JSONResponse(float(hidden.sum()))

    @asynccontextmanager
    async def lifespan(app):
        async with pub or asyncio.Lock():
            yield

    app = Starlette(routes=[Route("/embed", embed, methods=["POST"])], lifespan=lifespan)
    return dbgstream.asgi.Middleware(app, pub) if pub else app


def serve(make_app, url, listening):
    import uvicorn

    uvicorn.Server(uvicorn.Config(make_app(url), log_level="error")).run([listening])


@contextmanager
def server(make_app, url):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=serve, args=(make_app, url, listening))
        process.start()
        try:
            yield listening.getsockname()[1]
        finally:
            process.terminate()
            process.join()


async def load(port, count):
    """Seconds in all, and each request's. Plain sockets, so that the client costs little."""
    body = b'{"input_ids": [%s]}' % b",".join(b"%d" % token for token in range(2000, 2032))
    call = b"POST /embed HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    left, latencies = iter(range(count)), []

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for _ in left:
            sent = time.perf_counter()
            writer.write(call)
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), head
            await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
            latencies.append(time.perf_counter() - sent)
        writer.close()

    await asyncio.sleep(0.05)  # the other server's threads spin for a while
    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(CONNECTIONS)))
    return time.perf_counter() - start, latencies


def servers(title, make_app, url, count, rounds):
    with ExitStack() as stack:
        ports = [stack.enter_context(server(make_app, each)) for each in (url, None)]
        contenders = {port: partial(lambda p: asyncio.run(load(p, count)), port) for port in ports}
        ours, plain = interleave(contenders, rounds).values()
    rates = [[count / seconds for seconds, _ in side] for side in (ours, plain)]
    tails = [[np.percentile(times, 99) for _, times in side] for side in (ours, plain)]
    detail = "{:.0f} and {:.0f} a second".format(*map(median, rates))
    ratio(f"{title}: throughput / without", *rates, at_least=0.97, detail=detail)
    detail = "{:.1f} and {:.1f} ms".format(*(median(side) * 1e3 for side in tails))
    ratio(f"{title}: 99th percentile / without", *tails, at_most=1.03, detail=detail)


def main():
    """With arguments, only those of: entering, stalls, ids, small, minilm."""
    parts = {
        "entering": entering,
        "stalls": lambda url: (
            asyncio.run(stalls(url, "in another process")),
            asyncio.run(stalls_beside_a_listener(home)),
        ),
        "ids": lambda url: asyncio.run(many_ids(url)),
        "small": lambda url: servers("server of 1 ms, gates closed", small_app, url, 200, 101),
        "minilm": lambda url: servers("MiniLM server, gates closed", minilm_app, url, 100, 61),
    }
    for part in sys.argv[1:] or parts:
        with (
            tempfile.TemporaryDirectory(dir="/tmp") as home,
            listener_process(home, *(["--max-size", "16MiB"] if part == "ids" else [])) as url,
        ):
            os.environ["DBGSTREAM_HOME"] = home
            parts[part](url)


if __name__ == "__main__":
    main()
