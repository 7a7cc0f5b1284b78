"""The middleware, under a real server."""

import asyncio
import socket
from contextlib import asynccontextmanager

import httpx
import numpy as np
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from dbgstream import InvalidArgument
from dbgstream.asgi import Middleware
from tests.support import eventually, names_so_far, soon

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@asynccontextmanager
async def serving(pub, **handlers):
    app = Starlette(
        routes=[Route(f"/{k}", h, methods=["GET", "POST"]) for k, h in handlers.items()]
    )
    server = uvicorn.Server(uvicorn.Config(Middleware(app, pub), log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        task = asyncio.create_task(server.serve([listening]))
        url = f"http://127.0.0.1:{listening.getsockname()[1]}"
        try:
            async with httpx.AsyncClient(base_url=url, trust_env=False, verify=False) as http:
                yield http
        finally:
            server.should_exit = True
            await soon(task)


async def test_the_id_comes_from_the_headers_goes_back_and_opens_no_gate(pub, events):
    async def who(request):
        await pub.tap("x", 0)
        return JSONResponse(pub.current_request)

    parent = f"00-{TRACE}-00f067aa0ba902b7-01"
    async with serving(pub, who=who) as http:

        async def id_for(headers):
            response = await http.get("/who", headers=headers)
            assert response.headers["x-request-id"] == response.json()
            return response.json()

        assert await id_for({"traceparent": parent, "X-Request-ID": "mine"}) == "mine"
        assert await id_for({"traceparent": parent, "X-Request-ID": ""}) == TRACE
        assert await id_for({"X-Request-ID": "é*".encode()}) == "é*"
        assert await id_for({"X-Request-ID": b"a\tb\xff"}) == "a\\x09b\\xff"
        assert len(await id_for({"X-Request-ID": "x" * 9000})) == 256
        unusable = [
            {},
            {},
            {"traceparent": "junk"},
            {"traceparent": parent.replace(TRACE, "0" * 32)},
        ]
        made = {await id_for(headers) for headers in unusable}
        assert len(made) == 4 and not made & {"junk", "0" * 32}
        assert (await http.get("/absent")).headers["x-request-id"]
    assert await names_so_far(pub, events) == []


async def test_a_paused_request_holds_no_other_and_keeps_its_body(pub, listener):
    async def echo(request):
        await pub.tap("x", 0)
        return Response(await request.body())

    body = np.random.default_rng(0).bytes(3 << 20)
    async with serving(pub, echo=echo) as http, listener.breakpoints("x", request="a") as pauses:
        held = asyncio.create_task(http.post("/echo", content=body, headers={"x-request-id": "a"}))
        pause = await soon(anext(pauses))
        for _ in range(10):
            assert (await http.post("/echo", content=b"other")).content == b"other"
        assert not held.done()
        await pause.resume()
        assert (await soon(held)).content == body


@pytest.mark.parametrize("path", ["unread", "streaming", "threaded"])
async def test_a_client_that_leaves_ends_its_pause_and_gets_no_other(pub, blocking, listener, path):
    finished = []

    async def unread(request):
        await pub.tap("x", 0)
        finished.append(await pub.tap("x", 1))
        return Response()

    async def streaming(request):
        async def chunks():
            yield b"."
            try:
                await pub.tap("x", 0)
            finally:
                finished.append(1)

        return StreamingResponse(chunks())

    def threaded(request):
        blocking.tap("x", 0)
        finished.append(blocking.tap("x", 1))
        return Response()

    handlers = {"unread": unread, "streaming": streaming, "threaded": threaded}
    async with serving(blocking if path == "threaded" else pub, **handlers) as http:
        async with listener.breakpoints("x") as pauses:
            call = asyncio.create_task(http.post(f"/{path}", content=b"x" * 300_000))
            pause = await soon(anext(pauses))
            call.cancel()
            await soon(pause.wait_ended())
            await eventually(lambda: finished == [1])


async def test_work_after_the_response_can_pause(pub, listener):
    async def later(request):
        return Response(background=BackgroundTask(pub.tap, "x", 0))

    async with serving(pub, later=later) as http, listener.breakpoints("x") as pauses:
        response = await http.get("/later")
        pause = await soon(anext(pauses))
        await http.get("/absent")
        assert not pause.ended and pause.event.request == response.headers["x-request-id"]


async def test_a_blocking_tap_on_the_loop_is_sent_and_not_paused(blocking, listener, events):
    async def on_loop(request):
        return JSONResponse(blocking.tap("x", 4))

    await listener.watch("x", mode="break")
    async with serving(blocking, on_loop=on_loop) as http:
        assert (await http.get("/on_loop")).json() == 4
    await asyncio.to_thread(blocking.flush)
    assert (await soon(anext(events))).value == 4
    assert "call it in a thread" in (await listener.status()).jobs[0].notices[0]


@pytest.mark.parametrize(
    ("kind", "message", "request_id", "headers"),
    [
        ("lifespan", {"type": "lifespan.startup.complete"}, None, None),
        (
            "websocket",
            {"type": "websocket.accept"},
            "a\\x0d\\x0ab",
            [(b"x-request-id", rb"a\x0d\x0ab")],
        ),
        (
            "http",
            {"type": "http.response.start", "headers": [(b"X-Request-Id", b"own")]},
            "a\\x0d\\x0ab",
            [(b"X-Request-Id", b"own")],
        ),
    ],
)
async def test_other_scopes_and_an_apps_own_header(pub, kind, message, request_id, headers):
    async def app(scope, receive, send):
        assert pub.current_request == request_id
        await send(message)

    sent = asyncio.Queue()
    await Middleware(app, pub)(
        {"type": kind, "headers": [(b"x-request-id", b"a\r\nb")]}, None, sent.put
    )
    assert sent.get_nowait().get("headers") == headers


def test_it_needs_a_publisher():
    with pytest.raises(InvalidArgument, match="needs a publisher, not str"):
        Middleware(Starlette(), "grpc://localhost")
