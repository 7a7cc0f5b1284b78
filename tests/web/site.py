"""A real listener with its page, and jobs to feed it."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx
import numpy as np

from dbgstream import Listener, Name, Publisher
from dbgstream._web import serve_page

DEADLINE = 60


@dataclass
class Site:
    listener: Listener
    link: str
    http: httpx.AsyncClient

    async def get(self, path, **params):
        response = await self.http.get(f"/api/{path}", params=params)
        assert response.status_code == 200, response.text
        return response.json()

    async def post(self, path, **body):
        response = await self.http.post(f"/api/{path}", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    @asynccontextmanager
    async def job(self, run="run", **options):
        async with Publisher(self.listener.url, run=run, **options) as publisher:
            await publisher.ready()
            yield publisher

    @asynccontextmanager
    async def session(self):
        """Yields the session's id, and a function that waits for its next pause's id."""
        async with self.http.stream("GET", "/api/session") as response:
            lines, seen = response.aiter_lines(), set()

            async def next_pause():
                while True:
                    if fresh := set(json.loads(await anext(lines))["pauses"]) - seen:
                        seen.add(min(fresh))
                        return min(fresh)

            yield json.loads(await anext(lines))["session"], next_pause


@asynccontextmanager
async def site(http_port=0, **options):
    kept = {} if "record" in options else {"history": 1 << 28}
    async with (
        Listener(**{"port": 0, **kept, **options}) as listener,
        serve_page(listener, port=http_port) as link,
        httpx.AsyncClient(
            base_url=link.partition("?")[0],
            headers={"authorization": f"Bearer {listener.token}"},
            timeout=DEADLINE,
            trust_env=False,
            verify=False,  # plain HTTP: spares loading the system's certificates
        ) as http,
    ):
        yield Site(listener, link, http)


async def until(condition):
    """Waits for a state that no event announces."""
    async with asyncio.timeout(DEADLINE):
        while not (result := await condition()):
            await asyncio.sleep(0.02)
    return result


MODEL = [
    Name("input", kind="Placeholder"),
    Name("block.0.dense", kind="MatMul", inputs=("input",)),
    Name("block.0.log", kind="Log", inputs=("block.0.dense:0",)),
    Name("block.1.dense", kind="MatMul", inputs=("block.0.log",)),
    Name("loss", kind="Mean", inputs=("block.1.dense", "^input")),
]


async def model_step(publisher, step, *, faulty=False, scale=2):
    """One step of `MODEL`, and its loss. If `faulty`, the logarithm makes a NaN at [1, 2, 3]."""
    publisher.step(step)
    x = np.arange(1, 25, dtype="float32").reshape(2, 3, 4) + step
    x = await publisher.tap("input", x)
    sign = np.where(faulty & (x == x.max()), -1, 1).astype("float32")
    x = await publisher.tap("block.0.dense", x * sign)
    with np.errstate(invalid="ignore"):
        x = await publisher.tap("block.0.log", np.log(x))
    x = await publisher.tap("block.1.dense", x * scale)
    return await publisher.tap("loss", x.mean())


async def train(publisher, steps, *, fault=None, scale=2):
    publisher.declare(MODEL)
    for step in range(steps):
        await model_step(publisher, step, faulty=step == fault, scale=scale)
    await publisher.flush()
