"""A listener inside your own service: it records every job's NaNs and raises an alert for each.

    python examples/service.py alerts/           # prints its URL
    DBGSTREAM_URL=THAT_URL python examples/plain_loop.py

The condition is evaluated in the job, so healthy tensors never leave it.
"""

import asyncio
import contextlib
import sys

import dbgstream


async def main(directory: str) -> None:
    async with (
        dbgstream.Listener(port=0, record=directory) as listener,
        listener.subscribe("*", mode="values", when="nan", on_full="drop") as events,
    ):
        print(listener.url, flush=True)
        async for event in events:
            print(f"alert: NaN in {event.name!r}, run {event.run!r}, step {event.step}", flush=True)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main(sys.argv[1]))
