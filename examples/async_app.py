"""Taps in an asyncio application: a scorer that serves requests concurrently.

Run `dbgstream serve --watch 'scorer/*'` in another terminal to see them. With no listener
the application runs just the same.
"""

import asyncio

import numpy as np

import dbgstream

rng = np.random.default_rng(0)
weights = rng.normal(size=(16, 3))


async def score(publisher: dbgstream.Publisher, request: int, features: np.ndarray) -> int:
    with publisher.request(request):
        # Use what `tap` returns: it may be an edit.
        logits = await publisher.tap("scorer/logits", features @ weights)
        # Work that only a listener needs can be skipped while its gate is closed.
        if publisher.is_open("scorer/contributions"):
            await publisher.tap("scorer/contributions", features[:, None] * weights)
    return int(logits.argmax())


async def main() -> None:
    async with dbgstream.Publisher(run="scorer") as publisher:
        requests = [score(publisher, number, rng.normal(size=16)) for number in range(5)]
        print("classes:", await asyncio.gather(*requests))


if __name__ == "__main__":
    asyncio.run(main())
